"""The likelihood of one object, given the parameters of its population."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from sbi_lens.errors import InputError
from sbi_lens.inference.coreset import fisher_scoring, sample_through_coreset
from sbi_lens.inference.hierarchy import Hierarchy
from sbi_lens.inference.posterior import Posterior
from sbi_lens.inference.priors import Prior
from sbi_lens.inference.sampling_settings import Sampling
from sbi_lens.neural.densities import density
from sbi_lens.neural.scaling import Compression, Numbers, flat
from sbi_lens.neural.simulator_estimator import LATENT, SimulatorEstimator, rebuilt_parts
from sbi_lens.neural.training_settings import Architecture, Density
from sbi_lens.runtime.columns import Columns, n_rows, split
from sbi_lens.runtime.random import Random

MAX_VALUES = 64
_COST = 64  # nodes of an exact hierarchy that take as much cache as one object here
_GOLDEN = 0.6180339887498949


class LikelihoodEstimator(SimulatorEstimator):
    """The density of an object's outputs, given the parameters and the outputs that are `given`.

    In training, whole numbers are spread evenly over a unit's width, so that they have a density.
    """

    target = "likelihood"
    whole: Tensor

    def __init__(
        self,
        prior: Prior,
        architecture: Architecture,
        kind: Density | None,
        examples: Columns,
        given: tuple[str, ...] = (),
    ) -> None:
        super().__init__(prior, architecture, kind, examples)
        self.given, self.modelled = given, [name for name in self.shapes if name not in given]
        values = self.values(examples)
        if values.shape[1] > MAX_VALUES or not values.isfinite().all():
            raise InputError(
                f'With target = "likelihood", an object is at most {MAX_VALUES} numbers, none of '
                "them NaN. Summarise it, or name fewer outputs in training.observed."
            )
        self.register_buffer("whole", (values == values.round()).all(0))
        self.scaling = Compression.suited(values)
        self.parameter_embedding = nn.Linear(len(prior.free), architecture.width)
        self.embeddings = nn.ModuleList(Numbers(examples[k], architecture.width) for k in given)
        self.density = density(kind or "flow", values.shape[1], architecture)

    def values(self, columns: Columns) -> Tensor:
        return torch.cat([flat(columns[name]) for name in self.modelled], 1)

    def summary(self, columns: Columns) -> Tensor:
        pairs = zip(self.given, self.embeddings, strict=True)
        return sum(
            (embed(columns[k]) for k, embed in pairs), self.parameter_embedding(columns[LATENT])
        )

    def loss(self, columns: Columns) -> Tensor:
        values = self.values(columns)
        if self.training:  # an even sequence, since rows come in a random order
            steps = (
                torch.arange(1, values.numel() + 1, device=values.device).view(values.shape[::-1]).T
            )
            values = values + self.whole * (torch.frac(_GOLDEN * steps.double()) - 0.5)
        found = self.density.loss(self.scaling(values), self.summary(columns))
        return found - self.scaling.log_slope(values).float()

    def likelihood(self, objects: Columns) -> Hierarchy:
        """Of a catalogue, as a function of the prior's parameters."""
        nodes = {name: objects[name][:, None] for name in self.shapes}
        zeros = self.whole.new_zeros(n_rows(nodes), 1, dtype=torch.float32)
        return Hierarchy(nodes | {"log_weight": zeros}, self._log_terms, cost=_COST)

    @property
    def design(self) -> dict[str, Any]:
        return super().design | {"given": self.given}

    @classmethod
    def rebuild(cls, design: dict[str, Any], probes: Columns) -> Self:
        return cls(*rebuilt_parts(design, probes), tuple(design["given"]))

    def _log_terms(self, hyper: Columns, nodes: Columns) -> Tensor:
        shape = n_rows(hyper), n_rows(nodes)
        latent = self.prior.to_normal(
            {name: hyper[name][..., 0].double() for name in self.prior.free}
        )
        columns = {
            k: nodes[k][:, 0].expand(*shape, *s).flatten(0, 1) for k, s in self.shapes.items()
        }
        columns[LATENT] = latent.expand(*shape, -1).flatten(0, 1).float()
        return -self.loss(columns).view(*shape, 1)

    def _posteriors(self, columns: Columns, n: int, seed: int) -> list[Posterior]:
        """Each from its one object."""
        random, sampling = Random(seed, "posterior"), Sampling(effective_draws=max(n // 4, 100))
        return [
            sample_through_coreset(
                one, self.prior, fisher_scoring(one, self.prior), (), sampling, random
            )
            for one in map(self.likelihood, split(columns, 1))
        ]

    def _sbi_posterior(self) -> Any:
        from sbi_lens.neural.sbi_objects import mcmc_posterior

        return mcmc_posterior(self)
