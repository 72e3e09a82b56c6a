"""The neural fit of any lenses, with the networks' mean error measured on mocks and removed."""

import math
from collections.abc import Set
from dataclasses import replace

from sbi_lens.errors import InputError
from sbi_lens.inference.bias import debiased, moved, replicas_for
from sbi_lens.inference.coreset import fisher_scoring, sample_through_coreset
from sbi_lens.inference.hierarchy import Hierarchy
from sbi_lens.inference.laplace import Gaussian
from sbi_lens.neural.column_estimator import ColumnEstimator
from sbi_lens.population.amortised.compressed import CompressedFit
from sbi_lens.population.amortised.likelihood import Networks
from sbi_lens.population.fitter import Found, LensSample, rows_where
from sbi_lens.population.galaxies import Population
from sbi_lens.population.measurements import unsure_sources
from sbi_lens.population.mode import FOCUS_DRAWS, INFLATION, find_mode
from sbi_lens.population.neural_fit import RANGE_DRAWS, check_range
from sbi_lens.population.selection.normaliser import normalised, per_lens
from sbi_lens.population.selection.settings import SelectionSettings
from sbi_lens.population.surveys.bias import mean_gradient
from sbi_lens.population.surveys.simulator import SurveySimulator
from sbi_lens.population.weighted.fit import FUNNELS
from sbi_lens.population.weighted.fitter import WeightedFitter
from sbi_lens.population.weighted.nodes import LensNodes
from sbi_lens.runtime.columns import Columns, n_rows, take
from sbi_lens.runtime.progress import log
from sbi_lens.runtime.random import Random

_SEARCHED_LENSES, _MANY_LENSES = 300, 2000
_MOST_MOCKS = 600_000
_DESCRIBED_PAIRS = 80_000  # of a lens and a draw; many lenses leave the population little room
_NORMALISER_DRAWS = 2**13
_SUSPECT = 4.8  # sigma: a lens that surprises the networks this much goes to the exact nodes


class AmortisedFitter(WeightedFitter):
    def _fit(self, sample: LensSample, random: Random) -> Found:
        assert self.estimator
        lenses, prior = sample.screened(self._possible(random)).lenses, self.prior
        names, n = [sample.names[row] for row in sample.used], n_rows(lenses)
        networks = Networks(self.estimator.to(random.device), self.population)
        some = take(lenses, slice(None, None, math.ceil(n / _SEARCHED_LENSES)))

        def searched(population: Population, _: Columns) -> Hierarchy:
            return replace(networks, population=population).likelihood(some)

        log("Finding the mode")
        mode, items = (
            find_mode(searched, self.population, some, prior, random),
            networks.likelihood(lenses),
        )
        count = replicas_for(n, _MOST_MOCKS)
        if n > _MANY_LENSES:
            fit = CompressedFit(networks, self.lensing, prior, random)
            posterior = fit.posterior(lenses, mode, count, self.sampling)
            focus = prior.complete(posterior.thinned(FOCUS_DRAWS))
            whole = normalised(items, self.population, lenses, focus, _NORMALISER_DRAWS, random)
        else:
            for mocks in [0] * (n > _SEARCHED_LENSES) + [count * n]:
                focus = prior.from_normal(mode.draw(random, FOCUS_DRAWS, INFLATION))
                likelihood = whole = normalised(
                    items, self.population, lenses, focus, _NORMALISER_DRAWS, random
                )
                if mocks:
                    likelihood = self._corrected(networks, whole, lenses, mode, mocks, random)
                mode = fisher_scoring(likelihood, prior, mode)
            posterior = sample_through_coreset(
                likelihood, prior, mode, FUNNELS, self.sampling, random
            )
            posterior = moved(posterior, prior, count)

        log("Finding each lens's posterior")
        draws = self._draws(posterior, min(max(_DESCRIBED_PAIRS // n, 2), RANGE_DRAWS))
        found, outside = networks.describe(items, draws)
        suspect = found["tension"] > _SUSPECT
        check_range({name: shares * ~suspect for name, shares in outside.items()}, names)
        if len(rows := rows_where(suspect)):
            nodes = LensNodes.of(self.population, take(lenses, rows), self.lensing)
            self._look_again(found, nodes, rows, draws, random)
        if not unsure_sources(lenses).any():
            found = {name: values for name, values in found.items() if "z_source" not in name}
        return Found(posterior, found, per_lens(whole))

    def _corrected(
        self,
        networks: Networks,
        whole: Hierarchy,
        lenses: Columns,
        mode: Gaussian,
        count: int,
        random: Random,
    ) -> Hierarchy:
        """Less the mean gradient over `count` mocks at the mode."""
        parts = whole.shared, self.population, lenses, self.prior, mode.mean
        gradient = mean_gradient(networks.likelihood, *parts, count, random)
        return debiased(whole, self.prior, mode, gradient)


def check_estimator(estimator: ColumnEstimator, population: Population, have: Set[str]) -> None:
    """Refuses an estimator that was trained for another model, and lenses that none can take."""
    remedy = "Use --method exact, or run sbi-lens train with the fit's config."
    if "failures" in have:
        raise InputError("Lenses whose image fit is not ok can only be fitted by --method exact.")
    if "measuring" not in (record := estimator.provenance["simulator"]):
        raise InputError(f"The estimator knows only the lenses of the paper's model. {remedy}")
    trained_on, model = SurveySimulator(**record), population.model
    keys = {"gnfw": ("scale_radius", "slope_range"), "contracted": ("contraction", "concentration")}
    names = ["mass", *keys.get(model.mass, ()), *["dispersions", "beta_ani"] * ("sigma_v" in have)]
    pairs = {name: (getattr(trained_on.model, name), getattr(model, name)) for name in names}
    if selection := population.selection:
        known = trained_on.selection or SelectionSettings()
        pairs["fibre"] = known.fibre, selection.fibre
        pairs["min_magnification"] = trained_on.population.faintest, population.faintest
    for name, (trained, wanted) in pairs.items():
        if trained != wanted:
            raise InputError(
                f"The estimator was trained with {name} = {trained}, and this fit has {wanted}. "
                + remedy
            )
    if unknown := sorted(
        have & {"sigma_v", "gamma", "unsure_sources"} - trained_on.measuring.lenses_have
    ):
        what = unknown[0].replace("unsure_sources", "missing or uncertain source redshifts")
        raise InputError(f"The estimator was trained on mocks without {what}. {remedy}")
