"""A mock catalogue, and its population fit."""

from dataclasses import dataclass

from sbi_lens.analyses.catalogues.config import Config, FitOptions
from sbi_lens.analyses.estimators import load_estimator
from sbi_lens.analyses.trial import DRAWS, Trial, one_draw, receipt
from sbi_lens.population.features import OWN
from sbi_lens.population.fit import PopulationFitter
from sbi_lens.population.lenses import physical
from sbi_lens.population.model import Lensing
from sbi_lens.population.truth import true_galaxies, true_hyper
from sbi_lens.runtime.blocks import Receipt
from sbi_lens.runtime.random import Random
from sbi_lens.runtime.simulator import simulate_rows


@dataclass(frozen=True)
class PopulationTrial(Trial):
    settings: Config
    mocks: Config | None  # None: the fit's own model, with a truth drawn from its prior
    options: FitOptions
    lensing: Lensing

    def fitter(self) -> PopulationFitter:
        settings, network = self.settings, None
        if self.options.method == "neural":
            network = load_estimator(self.estimator, "catalogues", self.device)
        sampling = settings.sampling.model_copy(update={"effective_draws": DRAWS})
        prior = settings.prior.for_model(self.options.model)
        return PopulationFitter(settings.model, self.lensing, prior, sampling, network)

    def _fit(self, index: int) -> Receipt:
        random = Random(self.settings.seed, "calibration", index, self.device)
        fitter = self.fitter()
        simulator = (self.mocks or self.settings).simulator("survey")
        if self.mocks is None:
            hyper = simulator.hyper.model_copy(update=one_draw(fitter.prior, random))
            simulator = simulator.model_copy(update={"hyper": hyper, "contraction": None})
        mocks = simulate_rows(simulator, random.integer(), 0, self.n_lenses, self.device)
        galaxies = true_galaxies(simulator, mocks)
        if self.options.ignore_magnification:
            del mocks["radial_mag_ratio"]
        true = {name: galaxies[name.removesuffix("_true")] for name in OWN}
        names = [str(row + 1) for row in range(self.n_lenses)]
        fit = fitter(names, physical(mocks, fitter.model) | true, random)
        lenses = {
            name: [
                fit.lenses[f"{name}_rank"],
                fit.lenses[name] - values.cpu(),
                fit.lenses[f"{name}_err"],
            ]
            for name, values in true.items()
        }
        truth = true_hyper(simulator, galaxies, self.options.model)
        return receipt(truth, fit.posterior, lenses, fit.statuses)
