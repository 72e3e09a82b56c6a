"""A mock catalogue, and its population fit."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sbi_lens.analyses.catalogues.config import Config, FitOptions
from sbi_lens.analyses.catalogues.fitter import choose_lensing, population_fitter
from sbi_lens.analyses.catalogues.truth import survey_truth, with_truth
from sbi_lens.analyses.estimators import estimator_path
from sbi_lens.analyses.trial import DRAWS, Trial, one_draw, receipt
from sbi_lens.population.fit import GridFitter
from sbi_lens.population.fitter import PopulationFitter
from sbi_lens.population.surveys.simulator import with_gaps
from sbi_lens.runtime.blocks import Receipt
from sbi_lens.runtime.random import Random
from sbi_lens.runtime.simulator import simulate_rows


@dataclass(frozen=True)
class PopulationTrial(Trial):
    settings: Config
    mocks: Config | None  # None: the fit's own model, with a truth drawn from its prior
    options: FitOptions

    def fitter(self) -> PopulationFitter:
        sampling = self.settings.sampling.model_copy(update={"effective_draws": DRAWS})
        settings = self.settings.model_copy(update={"sampling": sampling})
        survey = (self.mocks or settings).survey
        have = survey.lenses_have - (
            {"sigma_v"} if settings.model.dispersions == "unused" else set()
        )
        have |= (
            {"theta_e_err"} if settings.model.relative_theta_e_err and not survey.images else set()
        )
        lensing = choose_lensing(settings, self.options, {survey.images})
        return population_fitter(settings, self.options, lensing, have, self.estimator, self.device)

    @property
    def estimator_file(self) -> Path:
        paper = isinstance(self.fitter(), GridFitter)
        return estimator_path(self.estimator, "catalogues" if paper else self.settings.model.mass)

    @property
    def fit_options(self) -> dict[str, Any]:
        return self.options.model_dump()

    def _fit(self, index: int) -> Receipt:
        random = Random(self.settings.seed, "calibration", index, self.device)
        fitter = self.fitter()
        simulator = (self.mocks or self.settings).simulator("survey")
        if self.mocks is None:
            simulator = with_truth(simulator, one_draw(fitter.prior, random))
        mocks = with_gaps(simulate_rows(simulator, random.integer(), 0, self.n_lenses, self.device))
        galaxies, truth = survey_truth(simulator, mocks, self.options.model)
        if self.options.ignore_magnification:
            mocks.pop("radial_mag_ratio", None)
        quantities = fitter.population.mass.quantities
        true = {
            k: galaxies[own] for k in quantities if (own := k.removesuffix("_true")) in galaxies
        }
        lenses = fitter.lenses(mocks) | {f"true_{name}": values for name, values in true.items()}
        unlensed = mocks["true_theta_e"].isnan().nonzero()[:, 0].tolist()
        names = [str(row + 1) for row in range(self.n_lenses)]
        fit = fitter(names, lenses, random, dict.fromkeys(unlensed, "this mock is no lens"))
        found = {
            name: [
                fit.lenses[f"{name}_rank"],
                fit.lenses[name] - values.cpu(),
                fit.lenses[f"{name}_err"],
            ]
            for name, values in true.items()
        }
        return receipt(truth, fit.posterior, found, fit.statuses)
