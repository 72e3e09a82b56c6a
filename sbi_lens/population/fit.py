"""One population fit, from a checked catalogue to posteriors and a status for each lens."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from sbi_lens.errors import InputError, some_of
from sbi_lens.inference.coreset import climb
from sbi_lens.inference.posterior import Posterior
from sbi_lens.inference.priors import Prior
from sbi_lens.inference.results import OK
from sbi_lens.inference.sampling_settings import Sampling
from sbi_lens.population.checks import MIN_LENSES
from sbi_lens.population.exact import Scout
from sbi_lens.population.exact_fit import fit_exact
from sbi_lens.population.features import OWN
from sbi_lens.population.individual import MAX_TENSION, impossible_lenses, lens_posteriors, tension
from sbi_lens.population.model import Lensing, Model, beyond_the_grid
from sbi_lens.population.nodes import Nodes
from sbi_lens.population.slips import decimal_slips
from sbi_lens.population.unknown_selection import unbiased
from sbi_lens.runtime.columns import Columns, take
from sbi_lens.runtime.progress import log
from sbi_lens.runtime.random import Random

if TYPE_CHECKING:
    from sbi_lens.neural.column_estimator import ColumnEstimator

LEFT_OUT, OUTLIER = "left out", "outlier"
_LENS_DRAWS, _NEURAL_LENS_DRAWS = 64, 24
_SUSPECT = 4.8  # sigma: a lens that surprises the network this much goes to the grids
_MOST_FITS, _MOST_OUTLIERS, _NEARLY = 4, 0.1, 5.5  # a count; a share of the lenses; sigma


@dataclass(frozen=True)
class PopulationFit:
    posterior: Posterior
    fitted: Columns  # the lenses that were not left out
    lenses: Columns  # the posteriors of every lens given, NaN for those left out
    statuses: list[str]


@dataclass(frozen=True)
class PopulationFitter:
    """With an estimator the likelihood is neural, and without one it is exact."""

    model: Model
    lensing: Lensing
    prior: Prior
    sampling: Sampling
    estimator: "ColumnEstimator | None"

    def __call__(self, names: list[str], lenses: Columns, random: Random) -> PopulationFit:
        """A lens's true value, in a column named as in lenses.csv, gets a `_rank` there."""
        log(f"Solving {len(names):,} lenses")
        no_images = lenses["ring"].isnan().nonzero()[:, 0].tolist()
        reasons = dict.fromkeys(no_images, f"{LEFT_OUT}: this mock is no lens")
        sieve = _Sieve(names, lenses, reasons)
        reasons |= _copies(lenses) | reasons
        if used := sieve.used:
            slips = decimal_slips(sieve.kept, self.model, self.prior, random)
            reasons |= {used[index]: f"{OUTLIER}: {how}" for index, how in slips.items()}
        for left in reversed(range(_MOST_FITS)):
            if self.estimator:
                posterior, found = self._neural(self.estimator.to(random.device), sieve, random)
            else:
                posterior, found = self._exact(sieve, random)
            used, tensions = sieve.used, found["tension"]
            if not (tensions > MAX_TENSION).any():
                break
            # Without the worst, the population narrows, and the next worst would pass the limit.
            far = {used[i]: float(tensions[i]) for i in _rows(tensions > _NEARLY).tolist()}
            if not left or len(far) > _MOST_OUTLIERS * len(used) + 1:
                raise InputError(
                    f"The model does not describe this catalogue: {len(far):,} lenses lie over "
                    f"{_NEARLY:g} sigma from its best population, among them "
                    f"{some_of([names[row] for row in far], 5)}. Check the units and the errors "
                    "with sbi-lens info, or widen the prior."
                )
            log(f"Fitting again without {len(far):,} outliers")
            reasons |= {
                row: f"{OUTLIER}: it lies {sigma:.1f} sigma from the population"
                for row, sigma in far.items()
            }
        statuses = [reasons.get(row, OK) for row in range(len(names))]
        table = {name: torch.full((len(names),), torch.nan) for name in found}
        for name, values in found.items():
            table[name][used] = values.cpu()
        return PopulationFit(posterior, sieve.kept, table, statuses)

    def _exact(self, sieve: "_Sieve", random: Random) -> tuple[Posterior, Columns]:
        def screen(lenses: Columns) -> tuple[Scout, dict[int, str]]:
            scout = self._scout(lenses)
            return scout, impossible_lenses(scout, self.prior)

        scout = sieve.sift(screen)
        posterior = fit_exact(scout, self.prior, self.sampling, random)
        if self.lensing == "half-separation":
            posterior = unbiased(posterior, sieve.kept, self.model, self.prior, random)
        log("Finding each lens's posterior")
        return posterior, lens_posteriors(scout, self._draws(posterior, _LENS_DRAWS))

    def _neural(
        self, estimator: "ColumnEstimator", sieve: "_Sieve", random: Random
    ) -> tuple[Posterior, Columns]:
        from sbi_lens.population.neural import NeuralLikelihood
        from sbi_lens.population.neural_fit import fit_neural, neural_lens_posteriors

        gridded = not beyond_the_grid(self.model, self.prior.variables)

        def screen(lenses: Columns) -> tuple[tuple, dict[int, str]]:
            likelihood = NeuralLikelihood(estimator, lenses, self.model, self.lensing)
            mode = climb(likelihood, self.prior)
            surprise = likelihood.surprise(
                self.prior.from_normal(torch.from_numpy(mode.mean[None]))
            )
            rows = _rows(gridded & (surprise > _SUSPECT))
            found = (
                impossible_lenses(self._scout(take(lenses, rows)), self.prior) if len(rows) else {}
            )
            return (likelihood, mode, surprise), {int(rows[i]): why for i, why in found.items()}

        likelihood, mode, surprise = sieve.sift(screen)
        names = [sieve.names[row] for row in sieve.used]
        posterior = fit_neural(likelihood, mode, names, self.prior, self.sampling, random)
        log("Finding each lens's posterior")
        draws = self._draws(posterior, _NEURAL_LENS_DRAWS)
        if not set(OWN.values()) <= set(estimator.contexts):  # estimators of 0.1.0
            return posterior, lens_posteriors(self._scout(sieve.kept), draws)
        found = neural_lens_posteriors(likelihood, draws)
        found["tension"] = tension(found, sieve.kept, self.model, draws).maximum(
            surprise * (surprise > _SUSPECT)
        )
        if len(rows := _rows(gridded & (surprise > _SUSPECT))):
            for name, values in lens_posteriors(self._scout(take(sieve.kept, rows)), draws).items():
                found[name][rows] = values
        return posterior, found

    def _scout(self, lenses: Columns) -> Scout:
        return Scout(Nodes(lenses, self.model, self.lensing))

    def _draws(self, posterior: Posterior, n: int) -> Columns:
        return self.prior.complete(posterior.thinned(n))


@dataclass(frozen=True)
class _Sieve:
    """The lenses of a catalogue, and the statuses of those that are left out."""

    names: list[str]
    lenses: Columns
    reasons: dict[int, str]

    @property
    def used(self) -> list[int]:
        return [row for row in range(len(self.names)) if row not in self.reasons]

    @property
    def kept(self) -> Columns:
        return take(self.lenses, torch.tensor(self.used, device=self.lenses["ring"].device))

    def sift[Found](self, screen: Callable[[Columns], tuple[Found, dict[int, str]]]) -> Found:
        """Leaves out what `screen` objects to until nothing is, and returns its last result."""
        while used := self.used:
            found, impossible = screen(self.kept)
            if not impossible:
                return found
            self.reasons.update({used[i]: f"{LEFT_OUT}: {why}" for i, why in impossible.items()})
        raise InputError(
            f"The model can produce none of the lenses. For {self.names[0]}, "
            f"{self.reasons[0].partition(': ')[2]}. Check the units and the columns with "
            "sbi-lens info."
        )


def _copies(lenses: Columns) -> dict[int, str]:
    """Copies of a handful of lenses lie exactly on some relation, so every scatter would vanish."""
    first: dict[tuple, int] = {}
    found = {}
    for row, values in enumerate(torch.stack(list(lenses.values()), 1).nan_to_num(0.0).tolist()):
        if (original := first.setdefault(tuple(values), row)) != row:
            found[row] = f"{LEFT_OUT}: it is a copy of row {original + 1}"
        if len(first) >= MIN_LENSES:
            return {}
    return found


def _rows(chosen: Tensor) -> Tensor:
    return chosen.nonzero()[:, 0]
