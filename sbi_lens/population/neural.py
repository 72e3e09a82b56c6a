"""A neural likelihood for each lens, summed over the catalogue."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from sbi_lens.errors import InputError
from sbi_lens.inference.bias import LinearBias, replicas_for
from sbi_lens.inference.laplace import Gaussian
from sbi_lens.inference.priors import Prior, Variable
from sbi_lens.neural.column_estimator import ColumnEstimator
from sbi_lens.population.features import (
    BEYOND_THE_GRID,
    CONTEXTS,
    DESCRIPTIONS,
    features,
    log_jacobian,
)
from sbi_lens.population.mocks import PopulationSimulator, replicate
from sbi_lens.population.model import Lensing, Model, beyond_the_grid
from sbi_lens.population.unknown_selection import FEW_LENSES, likely_limit
from sbi_lens.runtime.columns import Columns, batch_rows, n_rows, split, take
from sbi_lens.runtime.random import Random

_LEAST_MOCKS = 250_000  # or their noise would be as large as the network's own error
_NO_LENS = -100.0  # the log density where the population's typical galaxy does not lens


@dataclass(frozen=True)
class NeuralLikelihood:
    """The log-likelihood of a catalogue, less the network's mean error, as a `bias`."""

    estimator: ColumnEstimator
    lenses: Columns
    model: Model
    lensing: Lensing
    bias: LinearBias | None = None

    def __len__(self) -> int:
        return n_rows(self.lenses)

    def __call__(self, hyper: Columns) -> Iterator[Tensor]:
        for seen, lenses in self.pairs(hyper):
            values = self._log_density(seen, lenses).double() * lenses.get("weight", 1.0)
            yield values.view(n_rows(hyper), -1).sum(1)
        if self.bias:
            yield self.shared(hyper)

    def per_lens(self, hyper: Columns) -> Tensor:
        """As the exact likelihood's, with the bias left in."""
        parts = [self._log_density(*pair).view(n_rows(hyper), -1) for pair in self.pairs(hyper)]
        return torch.cat(parts, 1) + log_jacobian(self.lenses, self.lensing)

    def shared(self, values: Columns) -> Tensor:
        return -self.bias(values) if self.bias else 0 * values["mu_dm"]

    def scores(self, prior: Prior, latent: np.ndarray) -> np.ndarray:
        parts = []
        for lenses in self._parts(1):
            each = torch.tensor(latent).repeat(n_rows(lenses), 1).requires_grad_()
            hyper = {name: v.to(lenses["ring"]) for name, v in prior.from_normal(each).items()}
            values = self._log_density(self.model.given_noisy_light(hyper, lenses), lenses)
            slopes = torch.autograd.grad(values.sum(), each)[0].nan_to_num(0.0, 0.0, 0.0)
            parts.append(torch.column_stack([values.detach().cpu(), slopes]))
        return torch.cat(parts).numpy()

    def subset(self, rows: np.ndarray, weights: np.ndarray) -> "NeuralLikelihood":
        device = self.lenses["ring"].device
        lenses = take(self.lenses, torch.tensor(rows, device=device))
        return replace(self, lenses=lenses | {"weight": torch.tensor(weights, device=device)})

    def corrected(
        self, prior: Prior, mode: Gaussian, random: Random, replicas: int | None = None
    ) -> "NeuralLikelihood":
        """Less the network's mean gradient over mocks of this catalogue, drawn at the mode.

        The true likelihood's is zero. The network's errors add up as N while the posterior shrinks
        as 1 / sqrt(N), and to first order this removes that bias.
        """
        hyper, free = prior.from_normal(torch.from_numpy(mode.mean[None])), list(prior.free)
        limit = PopulationSimulator(**self.estimator.provenance["simulator"]).min_magnification
        if (
            self.lensing == "half-separation"
            and self.lenses["asymmetry"].isfinite().sum() > FEW_LENSES
        ):
            limit = self.model.min_magnification or likely_limit(
                self.lenses, self.model, hyper, random
            )
        replicas = replicas or replicas_for(len(self), least_mocks=_LEAST_MOCKS)
        like = self.lenses["ring"]
        total = like.new_zeros(len(free), dtype=torch.float64)
        for lenses in self._parts(replicas):
            copies = {name: values.repeat(replicas) for name, values in lenses.items()}
            each = {name: value.to(like).repeat(n_rows(copies)) for name, value in hyper.items()}
            mocks = replicate(self.model, each, copies, random, limit)
            varied = [each[name].requires_grad_() for name in free]
            values = self._log_lensing(self.model.given_noisy_light(each, mocks), mocks)[0]
            slopes = torch.autograd.grad(values.sum(), varied, materialize_grads=True)
            lensed = torch.stack(slopes)[:, mocks["ring"].isfinite()]
            total += lensed.nan_to_num(0.0, 0.0, 0.0).double().sum(1) / replicas
        return replace(self, bias=LinearBias(prior, mode, total.cpu(), len(self)))

    def surprise(self, hyper: Columns) -> Tensor:
        """For each lens, about how many sigma its lensing lies from what one row predicts."""
        values = [self._log_lensing(seen, lenses)[1] for seen, lenses in self.pairs(hyper)]
        return (-2 * torch.cat(values).nan_to_num(_NO_LENS)).clamp(min=0).sqrt()

    def outside_training(self, hyper: Columns) -> dict[str, Tensor]:
        """For each quantity, the share of these rows at which each lens is beyond its range."""
        known = self.estimator.contexts["ring"]
        shares: dict[str, list[Tensor]] = {name: [] for name in known}
        for seen, lenses in self.pairs(hyper):
            columns = features(self.model, seen, lenses)
            for name in known:
                inside = self.estimator.knows(name, columns[name])
                shares[name].append(1 - inside.view(n_rows(hyper), -1).float().mean(0))
        return {(DESCRIPTIONS | BEYOND_THE_GRID)[k]: torch.cat(v) for k, v in shares.items()}

    def pairs(self, hyper: Columns) -> Iterator[tuple[Columns, Columns]]:
        """In parts: the population as seen, and the lens, for each row of hyper with each lens."""
        hyper = {name: values.to(self.lenses["ring"])[:, None] for name, values in hyper.items()}
        for lenses in self._parts(n_rows(hyper)):
            shape = (n_rows(hyper), n_rows(lenses))
            seen = self.model.given_noisy_light(hyper, lenses)
            yield (
                {name: values.expand(shape).flatten() for name, values in seen.items()},
                {name: values.expand(shape).flatten() for name, values in lenses.items()},
            )

    def measured(self, seen: Columns, lenses: Columns) -> tuple[Columns, Tensor, Tensor]:
        """The features, and which lenses' images and ratios count."""
        has_images = lenses["asymmetry"].isfinite() & (self.lensing != "einstein-radius")
        # Gaps are filled first, because a NaN that is masked later still spoils the gradient.
        filled = {name: values.nan_to_num(0.5) for name, values in lenses.items()}
        return features(self.model, seen, filled), has_images, lenses["ratio"].isfinite()

    def _parts(self, copies: int) -> Iterator[Columns]:
        return split(self.lenses, max(1, batch_rows(self.lenses["ring"].device) // (2 * copies)))

    def _log_density(self, seen: Columns, lenses: Columns) -> Tensor:
        return seen["log_light"] + self._log_lensing(seen, lenses)[0].nan_to_num(_NO_LENS)

    def _log_lensing(self, seen: Columns, lenses: Columns) -> tuple[Tensor, Tensor]:
        """The log density of the lensing, up to a constant for each lens; and of its targets."""
        columns, *has = self.measured(seen, lenses)
        targets = torch.zeros_like(columns["ring"])
        for target, rows in used_targets(self.lensing, *has).items():
            if rows.any():
                targets = targets + self.estimator.log_prob(target, columns).where(rows, 0.0)
        return targets - columns["log_spread"], targets  # the separation's or the ring's Jacobian


def used_targets(lensing: Lensing, has_images: Tensor, has_ratio: Tensor) -> Columns:
    """For each density, the lenses in whose likelihood it counts."""
    return {
        "asymmetry": has_images & (lensing == "positions"),
        "separation": has_images,
        "ring": ~has_images,
        "ratio": has_ratio,
    }


def check_estimator(
    estimator: ColumnEstimator, model: Model, hyper: Mapping[str, Variable], lensing: Lensing
) -> None:
    """Refuses an estimator that was trained for another model."""
    if not set(CONTEXTS) <= set(estimator.contexts):
        raise InputError(
            "The estimator is not a population likelihood. Make one with sbi-lens train."
        )
    trained_on = PopulationSimulator(**estimator.provenance["simulator"])
    known = beyond_the_grid(trained_on.model, trained_on.hyper)
    if unknown := [name for name in beyond_the_grid(model, hyper) if name not in known]:
        raise InputError(
            f"The estimator was trained without {' and '.join(unknown)}. Run sbi-lens train with "
            "the fit's config, and give the result as --estimator."
        )
    pairs = {
        name: (getattr(trained_on.model, name), getattr(model, name))
        for name in ("scale_radius", "slope_range")
    }
    if lensing == "positions":
        pairs["min_magnification"] = trained_on.min_magnification, model.min_magnification
    for name, (trained, wanted) in pairs.items():
        if trained != wanted:
            raise InputError(
                f"The estimator was trained with {name} = {trained}, and this fit has {wanted}. "
                "Use --method exact, or run sbi-lens train with the fit's config."
            )
