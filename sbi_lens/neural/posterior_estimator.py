"""The posterior of any simulator's parameters, given its numbers, arrays and images."""

import math
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import torch
from pydantic import TypeAdapter
from sbi.neural_nets.estimators.mixture_density_estimator import (
    MixtureDensityEstimator,
)
from torch import Tensor, nn

from sbi_lens.errors import InputError
from sbi_lens.inference.posterior import Posterior
from sbi_lens.inference.priors import Prior, Variable
from sbi_lens.neural.estimator import Estimator
from sbi_lens.neural.layers import ImageEmbedding, mixture_head
from sbi_lens.neural.training_settings import Architecture
from sbi_lens.runtime.columns import Columns, take, to_device
from sbi_lens.runtime.random import Random
from sbi_lens.runtime.simulator import failed

_LATENT, _LEAST_IMAGE, _CHAINS = "_latent", 16, 4
_VARIABLES = TypeAdapter(dict[str, Variable])


def training_examples(prior: Prior, observed: list[str], random: Random, mocks: Columns) -> Columns:
    """Leaving out failed rows biases nothing, since a real observation is one that did not fail."""
    mocks = to_device(take(mocks, ~failed(mocks)), random.device)
    latent = prior.to_normal({name: mocks[f"true_{name}"] for name in prior.free})
    return {name: mocks[name] for name in observed} | {_LATENT: latent.float()}


class PosteriorEstimator(Estimator):
    """Its density is over the space in which the prior is a unit normal, so no draw leaves it."""

    reads = "custom"

    def __init__(self, prior: Prior, architecture: Architecture, examples: Columns) -> None:
        super().__init__(architecture, examples)
        self.prior, width, size = prior, architecture.width, len(prior.free)
        self.shapes = {k: tuple(examples[k].shape[1:]) for k in sorted(examples) if k != _LATENT}
        self.embeddings = nn.ModuleList(_embedding(examples[name], width) for name in self.shapes)
        mixture = mixture_head(size, width, architecture.depth, architecture.components)
        self.density = MixtureDensityEstimator(mixture, torch.Size([size]), torch.Size([width]))

    def loss(self, columns: Columns) -> Tensor:
        return self.density.loss(columns[_LATENT], self._summary(columns))

    def posterior(self, observation: Mapping[str, Any], n: int = 4000, seed: int = 0) -> Posterior:
        """About n draws, given one observation in the form that the simulator returns."""
        like, columns = next(self.parameters()), {}
        for name, shape in self.shapes.items():
            if name not in observation or np.shape(observation[name]) != shape:
                raise InputError(f"The observation needs {name}, with the shape {shape}.")
            columns[name] = torch.tensor(
                np.array(observation[name], float)[None], device=like.device
            )
            if not shape and not columns[name].isfinite():
                raise InputError(f"The observation's {name} is not a finite number.")
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.manual_seed(seed)
            latent = self.density.sample(
                torch.Size([_CHAINS * -(-n // _CHAINS)]), self._summary(columns)
            )
        drawn = self.prior.from_normal(latent.double().cpu().reshape(_CHAINS, -1, latent.shape[-1]))
        return Posterior({name: drawn[name].numpy() for name in self.prior.free})

    @property
    def design(self) -> dict[str, Any]:
        return super().design | {"prior": _VARIABLES.dump_python(self.prior.variables, mode="json")}

    @classmethod
    def rebuild(cls, design: dict[str, Any], probes: Columns) -> Self:
        prior = Prior(_VARIABLES.validate_python(design["prior"]))
        return cls(prior, Architecture(**design["architecture"]), probes)

    def _summary(self, columns: Columns) -> Tensor:
        pairs = zip(self.shapes, self.embeddings, strict=True)
        return torch.stack([embed(columns[name]) for name, embed in pairs]).sum(0)


def _embedding(examples: Tensor, width: int) -> nn.Module:
    if examples.ndim == 3 and min(examples.shape[1:]) >= _LEAST_IMAGE:
        return _Image(examples, width)
    return _Numbers(examples, width)


class _Image(ImageEmbedding):
    def __init__(self, examples: Tensor, width: int) -> None:
        pixels = examples.float().nan_to_num(0.0, 0.0, 0.0)
        super().__init__(pixels, width)
        # An image with no noise is mostly zeros.
        self.softening.clamp_(min=1e-3 * float(pixels.std()) + 1e-30)

    def forward(self, pixels: Tensor) -> Tensor:
        return super().forward(pixels.float().nan_to_num(0.0, 0.0, 0.0))


class _Numbers(nn.Linear):
    """Each is scaled by its usual range, with compressed tails, and marked if it is absent."""

    middle: Tensor
    spread: Tensor

    def __init__(self, examples: Tensor, width: int) -> None:
        super().__init__(2 * math.prod(examples.shape[1:]), width)
        values = examples.reshape(len(examples), -1).double()
        middle = values.nanmedian(0).values.nan_to_num(0.0, 0.0, 0.0)
        apart = (values - middle).abs()
        spread = 3 * apart.where(apart > 0, torch.nan).nanmedian(0).values
        self.register_buffer("middle", middle)
        self.register_buffer("spread", spread.nan_to_num(1.0, 1.0))

    def forward(self, values: Tensor) -> Tensor:
        scaled = 2 * ((values.reshape(len(values), -1) - self.middle) / self.spread).asinh().float()
        return super().forward(torch.cat([scaled.nan_to_num(0.0, 0.0, 0.0), ~scaled.isfinite()], 1))
