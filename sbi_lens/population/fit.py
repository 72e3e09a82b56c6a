"""The fit of the paper's model to lenses like the paper's, on its fast grid or by its network."""

from typing import TYPE_CHECKING

import torch

from sbi_lens.inference.coreset import fisher_scoring
from sbi_lens.inference.laplace import Gaussian
from sbi_lens.inference.posterior import Posterior
from sbi_lens.population.checks import Check, predictive_checks
from sbi_lens.population.exact import CoarseLikelihood, ExactLikelihood
from sbi_lens.population.exact_fit import find_mode, fit_exact
from sbi_lens.population.features import OWN
from sbi_lens.population.fitter import (
    OUTLIER,
    Found,
    LensSample,
    PerLens,
    PopulationFit,
    PopulationFitter,
    rows_where,
)
from sbi_lens.population.individual import MAX_TENSION, impossible_lenses, lens_posteriors, tension
from sbi_lens.population.lenses import physical
from sbi_lens.population.model import beyond_the_grid
from sbi_lens.population.nodes import Nodes
from sbi_lens.population.slips import decimal_slips
from sbi_lens.population.unknown_selection import unbiased
from sbi_lens.runtime.columns import Columns, n_rows, take
from sbi_lens.runtime.progress import log
from sbi_lens.runtime.random import Random

if TYPE_CHECKING:
    from sbi_lens.neural.column_estimator import ColumnEstimator

_LENS_DRAWS, _NEURAL_LENS_DRAWS = 64, 24
_MANY_LENSES, _ONE_SUSPECT_IN = 400, 25
_SUSPECT = 4.8  # sigma: a lens that surprises the network this much goes to the grids


class GridFitter(PopulationFitter):
    def lenses(self, catalogue: Columns) -> Columns:
        return physical(catalogue, self.model)

    def checks(self, fit: PopulationFit, random: Random) -> dict[str, Check]:
        return predictive_checks(
            fit.fitted, self.model, self.lensing, self.prior, fit.posterior, random
        )

    def _unfit(self, sample: LensSample, random: Random) -> None:
        used, slips = sample.used, decimal_slips(sample.kept, self.model, self.prior, random)
        sample.reasons.update({used[index]: f"{OUTLIER}: {how}" for index, how in slips.items()})

    def _fit(self, sample: LensSample, random: Random) -> Found:
        if self.estimator:
            return self._neural(self.estimator.to(random.device), sample, random)
        return self._exact(sample, random)

    def _exact(self, sample: LensSample, random: Random) -> Found:
        def screen(lenses: Columns) -> tuple[CoarseLikelihood, dict[int, str]]:
            coarse = self._coarse(lenses)
            return coarse, impossible_lenses(coarse, self.prior)

        coarse = sample.screened(screen)
        log("Finding the mode")
        mode = find_mode(coarse, self.prior, random)
        if len(sample.used) >= _MANY_LENSES and (early := self._outliers_at(*mode, sample.kept)):
            return early
        posterior, likelihood = fit_exact(coarse, mode, self.prior, self.sampling, random)
        if self.lensing == "half-separation":
            posterior = unbiased(posterior, sample.kept, self.model, self.prior, random)
        log("Finding each lens's posterior")
        found = lens_posteriors(coarse, self._draws(posterior, _LENS_DRAWS))
        return Found(posterior, found, self._in_arcsec(likelihood.per_lens, sample.kept))

    def _outliers_at(
        self, likelihood: ExactLikelihood, mode: Gaussian, lenses: Columns
    ) -> Found | None:
        """Tensions at the mode, if one calls for another fit: then this one is not worth sampling.

        Large catalogues nearly always have such a lens. Only the least likely are looked at.
        """
        hyper = self.prior.from_normal(torch.from_numpy(mode.mean[None]))
        rows = likelihood.per_lens(hyper)[0].argsort()[: n_rows(lenses) // _ONE_SUSPECT_IN]
        own = lens_posteriors(self._coarse(take(lenses, rows)), hyper)["tension"]
        if not (own > MAX_TENSION).any():
            return None
        tensions = own.new_zeros(n_rows(lenses)).index_copy(0, rows, own)
        return Found(Posterior({}), {"tension": tensions}, likelihood.per_lens)

    def _neural(self, estimator: "ColumnEstimator", sample: LensSample, random: Random) -> Found:
        from sbi_lens.population.neural import NeuralLikelihood
        from sbi_lens.population.neural_fit import fit_neural, neural_lens_posteriors

        gridded = not beyond_the_grid(self.model, self.prior.variables)

        def screen(lenses: Columns) -> tuple[tuple, dict[int, str]]:
            likelihood = NeuralLikelihood(estimator, lenses, self.model, self.lensing)
            mode = fisher_scoring(likelihood, self.prior)
            surprise = likelihood.surprise(
                self.prior.from_normal(torch.from_numpy(mode.mean[None]))
            )
            rows = rows_where(gridded & (surprise > _SUSPECT))
            found = (
                impossible_lenses(self._coarse(take(lenses, rows)), self.prior) if len(rows) else {}
            )
            return (likelihood, mode, surprise), {int(rows[i]): why for i, why in found.items()}

        likelihood, mode, surprise = sample.screened(screen)
        names = [sample.names[row] for row in sample.used]
        posterior = fit_neural(likelihood, mode, names, self.prior, self.sampling, random)
        log("Finding each lens's posterior")
        per_lens = self._in_arcsec(likelihood.per_lens, sample.kept)
        draws = self._draws(posterior, _NEURAL_LENS_DRAWS)
        if not set(OWN.values()) <= set(estimator.contexts):  # estimators of 0.1.0
            return Found(posterior, lens_posteriors(self._coarse(sample.kept), draws), per_lens)
        found = neural_lens_posteriors(likelihood, draws)
        found["tension"] = tension(found, sample.kept, self.model, draws).maximum(
            surprise * (surprise > _SUSPECT)
        )
        if len(rows := rows_where(gridded & (surprise > _SUSPECT))):
            for name, values in lens_posteriors(
                self._coarse(take(sample.kept, rows)), draws
            ).items():
                found[name][rows] = values
        return Found(posterior, found, per_lens)

    def _coarse(self, lenses: Columns) -> CoarseLikelihood:
        return CoarseLikelihood(Nodes(lenses, self.model, self.lensing))

    def _in_arcsec(self, per_lens: PerLens, lenses: Columns) -> PerLens:
        """From a density in kpc; for `positions`, to one in half-separation and asymmetry."""
        scale = lenses["kpc_per_arcsec"]
        if self.lensing.startswith("positions"):
            scale = scale * 2 * lenses["half_separation"]
        return lambda hyper: per_lens(hyper) + torch.log(scale)
