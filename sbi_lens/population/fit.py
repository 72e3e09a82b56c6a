"""The fit of the paper's model to lenses like the paper's, on its fast grid or by its network."""

from typing import TYPE_CHECKING

import torch

from sbi_lens.inference.coreset import climb
from sbi_lens.population.checks import Check, predictive_checks
from sbi_lens.population.exact import Scout
from sbi_lens.population.exact_fit import fit_exact
from sbi_lens.population.features import OWN
from sbi_lens.population.fitter import (
    OUTLIER,
    Found,
    PerLens,
    PopulationFit,
    PopulationFitter,
    Sieve,
    rows_where,
)
from sbi_lens.population.individual import impossible_lenses, lens_posteriors, tension
from sbi_lens.population.lenses import physical
from sbi_lens.population.model import beyond_the_grid
from sbi_lens.population.nodes import Nodes
from sbi_lens.population.slips import decimal_slips
from sbi_lens.population.unknown_selection import unbiased
from sbi_lens.runtime.columns import Columns, take
from sbi_lens.runtime.progress import log
from sbi_lens.runtime.random import Random

if TYPE_CHECKING:
    from sbi_lens.neural.column_estimator import ColumnEstimator

_LENS_DRAWS, _NEURAL_LENS_DRAWS = 64, 24
_SUSPECT = 4.8  # sigma: a lens that surprises the network this much goes to the grids


class GridFitter(PopulationFitter):
    def lenses(self, catalogue: Columns) -> Columns:
        return physical(catalogue, self.model)

    def checks(self, fit: PopulationFit, random: Random) -> dict[str, Check]:
        return predictive_checks(
            fit.fitted, self.model, self.lensing, self.prior, fit.posterior, random
        )

    def _unfit(self, sieve: Sieve, random: Random) -> None:
        used, slips = sieve.used, decimal_slips(sieve.kept, self.model, self.prior, random)
        sieve.reasons.update({used[index]: f"{OUTLIER}: {how}" for index, how in slips.items()})

    def _fit(self, sieve: Sieve, random: Random) -> Found:
        if self.estimator:
            return self._neural(self.estimator.to(random.device), sieve, random)
        return self._exact(sieve, random)

    def _exact(self, sieve: Sieve, random: Random) -> Found:
        def screen(lenses: Columns) -> tuple[Scout, dict[int, str]]:
            scout = self._scout(lenses)
            return scout, impossible_lenses(scout, self.prior)

        scout = sieve.sift(screen)
        posterior, likelihood = fit_exact(scout, self.prior, self.sampling, random)
        if self.lensing == "half-separation":
            posterior = unbiased(posterior, sieve.kept, self.model, self.prior, random)
        log("Finding each lens's posterior")
        found = lens_posteriors(scout, self._draws(posterior, _LENS_DRAWS))
        return Found(posterior, found, self._in_arcsec(likelihood.per_lens, sieve.kept))

    def _neural(self, estimator: "ColumnEstimator", sieve: Sieve, random: Random) -> Found:
        from sbi_lens.population.neural import NeuralLikelihood
        from sbi_lens.population.neural_fit import fit_neural, neural_lens_posteriors

        gridded = not beyond_the_grid(self.model, self.prior.variables)

        def screen(lenses: Columns) -> tuple[tuple, dict[int, str]]:
            likelihood = NeuralLikelihood(estimator, lenses, self.model, self.lensing)
            mode = climb(likelihood, self.prior)
            surprise = likelihood.surprise(
                self.prior.from_normal(torch.from_numpy(mode.mean[None]))
            )
            rows = rows_where(gridded & (surprise > _SUSPECT))
            found = (
                impossible_lenses(self._scout(take(lenses, rows)), self.prior) if len(rows) else {}
            )
            return (likelihood, mode, surprise), {int(rows[i]): why for i, why in found.items()}

        likelihood, mode, surprise = sieve.sift(screen)
        names = [sieve.names[row] for row in sieve.used]
        posterior = fit_neural(likelihood, mode, names, self.prior, self.sampling, random)
        log("Finding each lens's posterior")
        per_lens = self._in_arcsec(likelihood.per_lens, sieve.kept)
        draws = self._draws(posterior, _NEURAL_LENS_DRAWS)
        if not set(OWN.values()) <= set(estimator.contexts):  # estimators of 0.1.0
            return Found(posterior, lens_posteriors(self._scout(sieve.kept), draws), per_lens)
        found = neural_lens_posteriors(likelihood, draws)
        found["tension"] = tension(found, sieve.kept, self.model, draws).maximum(
            surprise * (surprise > _SUSPECT)
        )
        if len(rows := rows_where(gridded & (surprise > _SUSPECT))):
            for name, values in lens_posteriors(self._scout(take(sieve.kept, rows)), draws).items():
                found[name][rows] = values
        return Found(posterior, found, per_lens)

    def _scout(self, lenses: Columns) -> Scout:
        return Scout(Nodes(lenses, self.model, self.lensing))

    def _in_arcsec(self, per_lens: PerLens, lenses: Columns) -> PerLens:
        """From a density in kpc; for `positions`, to one in half-separation and asymmetry."""
        scale = lenses["kpc_per_arcsec"]
        if self.lensing.startswith("positions"):
            scale = scale * 2 * lenses["half_separation"]
        return lambda hyper: per_lens(hyper) + torch.log(scale)
