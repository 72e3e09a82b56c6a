"""The posterior of any simulator's parameters, given its numbers, arrays and images."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from sbi_lens.inference.posterior import Posterior
from sbi_lens.inference.priors import Prior
from sbi_lens.neural.densities import density
from sbi_lens.neural.layers import ImageEmbedding
from sbi_lens.neural.scaling import Numbers
from sbi_lens.neural.simulator_estimator import LATENT, SimulatorEstimator, rebuilt_parts
from sbi_lens.neural.training_settings import Architecture, Density
from sbi_lens.runtime.columns import Columns, batch_rows, split

_LEAST_IMAGE, _CHAINS = 16, 4


class PosteriorEstimator(SimulatorEstimator):
    """Its density is over the space in which the prior is a unit normal, so no draw leaves it."""

    target = "posterior"

    def __init__(
        self, prior: Prior, architecture: Architecture, kind: Density | None, examples: Columns
    ) -> None:
        super().__init__(prior, architecture, kind, examples)
        self.embeddings = nn.ModuleList(
            _embedding(examples[name], architecture.width, bool(kind)) for name in self.shapes
        )
        self.density = density(kind or "mixture", len(prior.free), architecture)

    def loss(self, columns: Columns) -> Tensor:
        return self.density.loss(columns[LATENT], self.summary(columns))

    def summary(self, columns: Columns) -> Tensor:
        pairs = zip(self.shapes, self.embeddings, strict=True)
        return torch.stack([embed(columns[name]) for name, embed in pairs]).sum(0)

    @classmethod
    def rebuild(cls, design: dict[str, Any], probes: Columns) -> Self:
        return cls(*rebuilt_parts(design, probes))

    def _posteriors(self, columns: Columns, n: int, seed: int) -> list[Posterior]:
        count, found = _CHAINS * -(-n // _CHAINS), []
        rows = max(batch_rows(next(self.parameters()).device) // count, 1)
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.manual_seed(seed)
            for part in split(columns, rows):
                latent = self.density.sample(torch.Size([count]), self.summary(part)).double().cpu()
                for each in latent.unflatten(0, (_CHAINS, -1)).unbind(2):
                    drawn = self.prior.from_normal(each)
                    found.append(Posterior({name: drawn[name].numpy() for name in self.prior.free}))
        return found

    def _sbi_posterior(self) -> Any:
        from sbi_lens.neural.sbi_objects import direct_posterior

        return direct_posterior(self)


def _embedding(examples: Tensor, width: int, decades: bool) -> nn.Module:
    if examples.ndim == 3 and min(examples.shape[1:]) >= _LEAST_IMAGE:
        return _Image(examples, width)
    return Numbers(examples, width, decades)


class _Image(ImageEmbedding):
    def __init__(self, examples: Tensor, width: int) -> None:
        pixels = examples.float().nan_to_num(0.0, 0.0, 0.0)
        super().__init__(pixels, width)
        # An image with no noise is mostly zeros.
        self.softening.clamp_(min=1e-3 * float(pixels.std()) + 1e-30)

    def forward(self, pixels: Tensor) -> Tensor:
        return super().forward(pixels.float().nan_to_num(0.0, 0.0, 0.0))
