"""What a worker does for one survey of a calibration: draws a truth, simulates, and fits."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from sbi_lens.cosmography.distances import Distance
from sbi_lens.cosmography.hubble import Cosmology
from sbi_lens.engine.blocks import Receipt
from sbi_lens.engine.columns import n_rows, split
from sbi_lens.engine.devices import torch_threads
from sbi_lens.engine.posterior import PERCENTILES, Posterior
from sbi_lens.engine.priors import Prior
from sbi_lens.engine.progress import quiet
from sbi_lens.engine.random import Random
from sbi_lens.engine.simulator import simulate_rows
from sbi_lens.errors import InputError
from sbi_lens.population.features import OWN
from sbi_lens.population.fit import PopulationFitter
from sbi_lens.population.lenses import physical
from sbi_lens.population.model import Lensing
from sbi_lens.population.truth import true_galaxies, true_hyper
from sbi_lens.workflows.custom_config import CustomConfig
from sbi_lens.workflows.estimators import load_estimator
from sbi_lens.workflows.image_config import ImageConfig, ImageFitOptions
from sbi_lens.workflows.population_config import Config, FitOptions

_DRAWS = 200  # kept of each posterior; sampling for more would not sharpen a rank test
_RANKED_LENSES = 200


@dataclass(frozen=True)
class _Trial(ABC):
    n_lenses: int
    estimator: Path
    device: torch.device

    def __call__(self, index: int) -> Receipt:
        """A survey that the fit refuses is a finding, and stops no other."""
        try:
            with quiet(), torch_threads(1):
                return self._fit(index)
        except InputError as error:
            return {"refused": str(error)}

    @abstractmethod
    def _fit(self, index: int) -> Receipt: ...


@dataclass(frozen=True)
class PopulationTrial(_Trial):
    settings: Config
    mocks: Config | None  # None: the fit's own model, with a truth drawn from its prior
    options: FitOptions
    lensing: Lensing

    def fitter(self) -> PopulationFitter:
        settings, network = self.settings, None
        if self.options.method == "neural":
            network = load_estimator(self.estimator, "catalogues", self.device)
        sampling = settings.sampling.model_copy(update={"effective_draws": _DRAWS})
        prior = settings.prior.for_model(self.options.model)
        return PopulationFitter(settings.model, self.lensing, prior, sampling, network)

    def _fit(self, index: int) -> Receipt:
        random, fitter = (
            Random(self.settings.seed, "calibration", index, self.device),
            self.fitter(),
        )
        simulator = (self.mocks or self.settings).simulator("survey")
        if self.mocks is None:
            hyper = simulator.hyper.model_copy(update=_one_draw(fitter.prior, random))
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
        return _receipt(truth, fit.posterior, lenses, fit.statuses)


@dataclass(frozen=True)
class ImageTrial(_Trial):
    settings: ImageConfig
    mocks: ImageConfig | None
    options: ImageFitOptions

    def _fit(self, index: int) -> Receipt:
        from sbi_lens.imaging.fit import LensFitter
        from sbi_lens.imaging.mock_cutouts import mock_cutout
        from sbi_lens.imaging.verdict import OK

        settings, model = self.settings, self.settings.model
        random = Random(settings.seed, "calibration", index, self.device)
        simulator = (self.mocks or settings).seen_as(self.options).simulator("survey")
        if self.mocks is None:
            drawn = _one_draw(Prior({"h0": model.h0, "omega_m": model.omega_m}), random)
            universe = simulator.universe.model_copy(update=drawn)
            simulator = simulator.model_copy(
                update={"universe": universe, "scenes": settings.prior}
            )
        network = load_estimator(self.estimator, "images", self.device)
        fitter = LensFitter(network, self.options.method, settings.prior, model, settings.sampling)
        cosmology, mocks = (
            Cosmology(model.h0_prior, model.omega_m),
            simulate_rows(simulator, random.integer(), 0, self.n_lenses, self.device),
        )
        lenses = {name: np.full((3, n_rows(mocks)), np.nan) for name in ("theta_e", "gamma")}
        distances, statuses = [], []
        for row, mock in enumerate(split(mocks, 1)):
            fit = fitter(mock_cutout(simulator, mock), random)
            statuses.append(fit.status)
            if fit.status == OK:
                for name, found in lenses.items():
                    found[:, row] = _scored(fit.draws[name].numpy(), mock[f"true_{name}"].item())
                lens = {name: mock[name].item() for name in ("z_lens", "z_source")}
                lens |= {"kappa_ext": 0.0, "kappa_ext_err": simulator.universe.kappa_ext_err}
                distances.append(Distance.of_lens(lens, fit.draws))
        if not (distances := [distance for distance in distances if cosmology.allows(distance)]):
            raise InputError("No lens gave a distance.")
        return _receipt(
            dict(simulator.universe), cosmology.joint(distances, random), lenses, statuses
        )


@dataclass(frozen=True)
class CustomTrial(_Trial):
    settings: CustomConfig
    mocks: CustomConfig | None
    options: ImageFitOptions = field(default=ImageFitOptions(method="neural"))

    def _fit(self, index: int) -> Receipt:
        random, config = (
            Random(self.settings.seed, "calibration", index),
            self.mocks or self.settings,
        )
        mock = {k: v[0] for k, v in config.simulator("survey").one_success(random).items()}
        network = load_estimator(self.estimator, "custom", self.device)
        posterior = network.posterior(
            {k: v.numpy() for k, v in mock.items()}, _DRAWS, random.integer()
        )
        drawn = {
            k.removeprefix("true_"): v.item() for k, v in mock.items() if k.startswith("true_")
        }
        return _receipt(config.prior | drawn, posterior, {}, [])


def _one_draw(prior: Prior, random: Random) -> dict[str, float]:
    return {name: value.item() for name, value in prior.sample(random, 1).items()}


def _scored(draws: np.ndarray, truth: float) -> tuple[float, float, float]:
    lower, median, upper = np.percentile(draws, PERCENTILES).tolist()
    return float(np.mean(draws < truth)), median - truth, (upper - lower) / 2


def _receipt(
    truth: dict[str, Any], posterior: Posterior, lenses: dict[str, Any], statuses: list[str]
) -> Receipt:
    """`lenses` has, for each quantity, every lens's rank, error and sigma."""

    def plain(values: Any) -> list[float | None]:
        return [
            float(f"{v:.6g}") if np.isfinite(v) else None for v in values[:_RANKED_LENSES].tolist()
        ]

    return {
        "truth": {name: truth[name] for name in posterior.draws},
        "draws": {name: values.tolist() for name, values in posterior.thinned(_DRAWS).items()},
        "lenses": {name: [plain(values) for values in found] for name, found in lenses.items()},
        "converged": posterior.diagnostics.get("converged", True),
        "lenses_not_ok": sum(status != "ok" for status in statuses),
    }
