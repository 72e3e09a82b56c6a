"""What every population fit does: from a checked catalogue to posteriors and a status a lens."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from sbi_lens.errors import InputError, some_of
from sbi_lens.inference.posterior import Posterior
from sbi_lens.inference.priors import Prior
from sbi_lens.inference.results import OK
from sbi_lens.inference.sampling_settings import Sampling
from sbi_lens.population.checks import MIN_LENSES, Check
from sbi_lens.population.galaxies import Population
from sbi_lens.population.individual import MAX_TENSION
from sbi_lens.population.model import Lensing, Model
from sbi_lens.runtime.columns import Columns, device_of, take
from sbi_lens.runtime.progress import log
from sbi_lens.runtime.random import Random

if TYPE_CHECKING:
    from sbi_lens.neural.column_estimator import ColumnEstimator

LEFT_OUT, OUTLIER, UNMEASURED = "left out", "outlier", "selection only"
_MOST_FITS, _MOST_OUTLIERS, _NEARLY = 4, 0.1, 5.5  # a count; a share of the lenses; sigma

# From rows of hyper-parameters to each lens's log density, (row, lens), with angles in arcsec.
PerLens = Callable[[Columns], Tensor]


class Found(NamedTuple):
    posterior: Posterior
    lenses: Columns  # each one's posterior, and its `tension`
    log_likelihoods: PerLens


@dataclass(frozen=True)
class PopulationFit:
    posterior: Posterior
    fitted: Columns  # the lenses that were not left out
    lenses: Columns  # the posteriors of every lens given, NaN for those left out
    statuses: list[str]
    log_likelihoods: PerLens  # of those fitted


@dataclass(frozen=True)
class PopulationFitter(ABC):
    """With an estimator the likelihood is neural, and without one it is exact."""

    population: Population
    lensing: Lensing
    prior: Prior
    sampling: Sampling
    estimator: "ColumnEstimator | None"

    @property
    def model(self) -> Model:
        return self.population.model

    @abstractmethod
    def lenses(self, catalogue: Columns) -> Columns:
        """A catalogue's columns as this fit takes them."""

    @abstractmethod
    def checks(self, fit: PopulationFit, random: Random) -> dict[str, Check]: ...

    def comparison(self, fit: PopulationFit, random: Random) -> dict[str, Any]:
        """The parent galaxies beside the lenses, if there is a selection."""
        return {}

    @abstractmethod
    def _unfit(self, sample: "LensSample", random: Random) -> None:
        """Gives a status to the lenses that can be seen, before any fit, not to belong."""

    @abstractmethod
    def _fit(self, sample: "LensSample", random: Random) -> Found: ...

    def __call__(
        self, names: list[str], lenses: Columns, random: Random, left_out: dict[int, str]
    ) -> PopulationFit:
        """`left_out` says why some rows cannot be used. A lens's true value, in a column named as
        in lenses.csv with `true_` before it, gets a `_rank` there."""
        log(f"Solving {len(names):,} lenses")
        reasons = copies(lenses) | {row: f"{LEFT_OUT}: {why}" for row, why in left_out.items()}
        sample = LensSample(names, lenses, reasons)
        if sample.used:
            self._unfit(sample, random)
        for left in reversed(range(_MOST_FITS)):
            posterior, found, log_likelihoods = self._fit(sample, random)
            used, tensions = sample.used, found["tension"]
            if not (tensions > MAX_TENSION).any():
                break
            # Without the worst, the population narrows, and the next worst would pass the limit.
            far = {used[i]: float(tensions[i]) for i in rows_where(tensions > _NEARLY).tolist()}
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
        return PopulationFit(posterior, sample.kept, table, statuses, log_likelihoods)

    def _draws(self, posterior: Posterior, n: int) -> Columns:
        return self.prior.complete(posterior.thinned(n))


@dataclass(frozen=True)
class LensSample:
    """The lenses of a catalogue, and the statuses of those that are left out."""

    names: list[str]
    lenses: Columns
    reasons: dict[int, str]

    @property
    def used(self) -> list[int]:
        return [row for row in range(len(self.names)) if row not in self.reasons]

    @property
    def kept(self) -> Columns:
        return take(self.lenses, torch.tensor(self.used, device=device_of(self.lenses)))

    def screened[Found](self, screen: Callable[[Columns], tuple[Found, dict[int, str]]]) -> Found:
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


def copies(lenses: Columns) -> dict[int, str]:
    """Copies of a handful of lenses lie exactly on some relation, so every scatter would vanish."""
    first: dict[tuple, int] = {}
    found = {}
    for row, values in enumerate(
        torch.column_stack([v.view(len(v), -1) for v in lenses.values()]).nan_to_num(0.0).tolist()
    ):
        if (original := first.setdefault(tuple(values), row)) != row:
            found[row] = f"{LEFT_OUT}: it is a copy of row {original + 1}"
        if len(first) >= MIN_LENSES:
            return {}
    return found


def rows_where(chosen: Tensor) -> Tensor:
    return chosen.nonzero()[:, 0]
