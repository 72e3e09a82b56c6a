"""A neural likelihood for each lens, summed over the catalogue."""

from collections.abc import Iterator

import torch
from torch import Tensor

from sbi_lens.engine.column_estimator import ColumnEstimator
from sbi_lens.engine.columns import Columns, batch_rows, n_rows, split, take
from sbi_lens.engine.laplace import laplace, upper_tails
from sbi_lens.engine.mcmc import Sampling, sample
from sbi_lens.engine.posterior import Posterior
from sbi_lens.engine.priors import Prior
from sbi_lens.engine.progress import log
from sbi_lens.engine.random import Random
from sbi_lens.engine.simulator import failed
from sbi_lens.errors import InputError, some_of
from sbi_lens.population.features import CONTEXTS, DESCRIPTIONS, features
from sbi_lens.population.mocks import PopulationSimulator, replicate
from sbi_lens.population.model import HALO_SCATTERS, Lensing, Model
from sbi_lens.population.nodes import Nodes

# The correction's own noise is about 1 / sqrt(this) sigma.
_REPLICAS = 200
_RANGE_DRAWS = 50


class NeuralLikelihood:
    """The log-likelihood of a catalogue, less a tilt that removes the network's mean error."""

    def __init__(
        self, estimator: ColumnEstimator, lenses: Columns, model: Model, lensing: Lensing
    ) -> None:
        self._estimator, self._lenses = estimator, lenses
        self._model, self._lensing = model, lensing
        self._tilt: Columns = {}

    def __call__(self, hyper: Columns) -> Iterator[Tensor]:
        for lenses in self._parts(n_rows(hyper)):
            seen, rows = self._pairs(hyper, lenses)
            values = seen["log_light"] + self._log_lensing(seen, rows)
            yield values.view(n_rows(hyper), -1).double().sum(1)
        if self._tilt:
            tilts = [slope * hyper[name].to(slope) for name, slope in self._tilt.items()]
            yield -torch.stack(tilts).sum(0)

    def correct(self, hyper: Columns, random: Random) -> None:
        """Subtract the network's mean gradient over mocks of this catalogue, drawn at one row.

        The true likelihood's is zero. The network's errors add up as N while the posterior shrinks
        as 1 / sqrt(N), and to first order this removes that bias.
        """
        trained_on = PopulationSimulator(**self._estimator.provenance["simulator"])
        like = self._lenses["ring"]
        point = {name: value.to(like).detach().requires_grad_() for name, value in hyper.items()}
        total = torch.zeros(len(point), dtype=torch.float64, device=like.device)
        for lenses in self._parts(_REPLICAS):
            copies = {name: values.repeat(_REPLICAS) for name, values in lenses.items()}
            each = {name: value.detach().expand(n_rows(copies)) for name, value in point.items()}
            mocks = replicate(self._model, each, copies, random, trained_on.min_magnification)
            mocks = take(mocks, ~failed({"ring": mocks["ring"]}))
            log_density = self._log_lensing(*self._pairs(point, mocks)).sum() / _REPLICAS
            total += torch.cat(torch.autograd.grad(log_density, list(point.values())))
        self._tilt = dict(zip(point, total, strict=True))

    def outside_training(self, hyper: Columns) -> dict[int, str]:
        """Lenses that are beyond the range trained on for most of these rows, and in what way."""
        found, start = dict[int, str](), 0
        for lenses in self._parts(n_rows(hyper)):
            columns = features(self._model, *self._pairs(hyper, lenses))
            for name, description in reversed(DESCRIPTIONS.items()):
                low, high = self._estimator.ranges[name]
                margin = 0.05 * (high - low) + 1e-3
                inside = (columns[name] > low - margin) & (columns[name] < high + margin)
                outside = inside.view(n_rows(hyper), -1).float().mean(0) < 0.5
                found |= dict.fromkeys((start + outside.nonzero()[:, 0]).tolist(), description)
            start += n_rows(lenses)
        return dict(sorted(found.items()))

    def _parts(self, copies: int) -> Iterator[Columns]:
        return split(self._lenses, max(1, batch_rows(self._lenses["ring"].device) // (2 * copies)))

    def _pairs(self, hyper: Columns, lenses: Columns) -> tuple[Columns, Columns]:
        """The population as seen, and the lens, for every pair of a row of hyper and a lens."""
        hyper = {name: values.to(lenses["ring"])[:, None] for name, values in hyper.items()}
        shape = n_rows(hyper), n_rows(lenses)
        seen = self._model.given_light(hyper, lenses)
        return (
            {name: values.expand(shape).flatten() for name, values in seen.items()},
            {name: values.expand(shape).flatten() for name, values in lenses.items()},
        )

    def _log_lensing(self, seen: Columns, lenses: Columns) -> Tensor:
        """The log density of what was measured of the images, up to a constant for each lens."""
        has_images = lenses["asymmetry"].isfinite() & (self._lensing != "einstein-radius")
        used = {
            "asymmetry": has_images & (self._lensing == "positions"),
            "separation": has_images,
            "ring": ~has_images,
            "ratio": lenses["ratio"].isfinite(),
        }
        # Gaps are filled first, because a NaN that is masked later still spoils the gradient.
        lenses = {name: values.nan_to_num(0.5) for name, values in lenses.items()}
        columns = features(self._model, seen, lenses)
        total = -columns["log_spread"]  # the Jacobian of the separation or the ring
        for target, rows in used.items():
            if rows.any():
                total = total + self._estimator.log_prob(target, columns).where(rows, 0.0)
        return total


def fit_neural(
    estimator: ColumnEstimator,
    names: list[str],
    nodes: Nodes,
    prior: Prior,
    sampling: Sampling,
    random: Random,
) -> Posterior:
    """The posterior; or a refusal, where it would rest on extrapolation."""
    likelihood = NeuralLikelihood(
        estimator.to(random.device), nodes.lenses, nodes.model, nodes.lensing
    )
    log("Finding the mode")
    approximation = laplace(likelihood, prior)
    likelihood.correct(prior.from_normal(torch.from_numpy(approximation.mean[None])), random)
    approximation = laplace(likelihood, prior, approximation)
    near_mode = prior.from_normal(approximation.draw(random, _RANGE_DRAWS))
    if outside := likelihood.outside_training(near_mode):
        lenses = some_of([f"{names[row]} ({what})" for row, what in outside.items()])
        raise InputError(
            f"At the best fit, {len(outside):,} of {len(names):,} lenses lie outside the range "
            f"that the estimator was trained on: {lenses}. "
            "Use --method exact, or train an estimator that covers them."
        )
    tails = upper_tails(likelihood, prior, approximation, HALO_SCATTERS)
    return sample(likelihood, prior, approximation, sampling, random, tails)


def check_estimator(estimator: ColumnEstimator, model: Model, lensing: Lensing) -> None:
    """Refuses an estimator that was trained for another model."""
    if lensing == "positions-unbounded":
        raise InputError(
            "Sources with no bound cannot be simulated: positions-unbounded needs --method exact."
        )
    if estimator.contexts != CONTEXTS:
        raise InputError(
            "The estimator is not a population likelihood. Make one with sbi-lens train."
        )
    trained_on = PopulationSimulator(**estimator.provenance["simulator"])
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
