"""A mock survey of images, fitted lens by lens and then jointly."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from sbi_lens.analyses.estimators import ImageNetworks
from sbi_lens.analyses.images.config import ImageConfig, ImageFitOptions
from sbi_lens.analyses.trial import DRAWS, Trial, one_draw, receipt
from sbi_lens.cosmography.constraints import LensConstraints
from sbi_lens.cosmography.distances import Distance
from sbi_lens.cosmography.gaussian_lenses import GaussianLens, GaussianLenses, as_gaussians
from sbi_lens.cosmography.hubble import SingleLens
from sbi_lens.cosmography.hyper import EXPANSION
from sbi_lens.cosmography.joint_fit import TooFewDraws, fit_jointly
from sbi_lens.errors import InputError
from sbi_lens.imaging.data.observation import Observation
from sbi_lens.imaging.fit.fitter import LensFitter
from sbi_lens.imaging.fit.lens_fit import LensFit
from sbi_lens.imaging.fit.settings import MORE_DRAWS
from sbi_lens.imaging.mocks.cutouts import mock_cutout, mock_values
from sbi_lens.imaging.mocks.simulator import ImageSimulator
from sbi_lens.imaging.model.scene import SHAPES
from sbi_lens.imaging.model.scene_prior import Modulus
from sbi_lens.imaging.network.marks import mock_marks
from sbi_lens.imaging.network.posterior import NetworkFitter, batch_size
from sbi_lens.imaging.network.stamps import mock_stamps
from sbi_lens.inference.posterior import PERCENTILES
from sbi_lens.inference.priors import Prior, TruncatedNormal, bounds
from sbi_lens.inference.results import OK
from sbi_lens.runtime.blocks import Receipt
from sbi_lens.runtime.columns import Columns, n_rows, split, take, to_device
from sbi_lens.runtime.devices import CPU
from sbi_lens.runtime.random import Random
from sbi_lens.runtime.simulator import simulate_rows

_SCENE_KEYS = {
    "slope": "gamma",
    "theta_e": "theta_e",
    "ellipticity": "mass_shape",
    "shear": "shear",
}


@dataclass(frozen=True)
class ImageTrial(Trial):
    settings: ImageConfig
    mocks: ImageConfig | None
    options: ImageFitOptions

    @property
    def fit_options(self) -> dict[str, Any]:
        return self.options.model_dump()

    def _fit(self, index: int) -> Receipt:
        settings, model = self.settings, self.settings.model
        random = Random(settings.seed, "calibration", index, self.device)
        simulator = (self.mocks or settings).seen_as(self.options).simulator("survey")
        truth: dict[str, float] = {}
        if self.mocks is None:
            simulator, truth = _drawn_universe(simulator, settings, random)
        networks = ImageNetworks.with_own(self.estimator_file, self.device)
        mocks = simulate_rows(simulator, random.integer(), 0, self.n_lenses, self.device)
        rows: Any = pd.DataFrame(mock_values(simulator.universe, mocks)).to_dict("records")
        lenses = {name: np.full((3, n_rows(mocks)), np.nan) for name in ("theta_e", "gamma")}
        constraints, statuses = dict[int, LensConstraints](), [""] * len(rows)
        fit = _by_network if self.options.method == "neural" else _by_pixels
        wanting, sheet = list(range(len(rows))), bool(simulator.universe.sigma_v_err)
        for factor in (1, *MORE_DRAWS):
            sampled = settings.model_copy(update={"sampling": settings.sampling.times(factor)})
            some = [rows[row] | {"name": str(row + 1)} for row in wanting]
            chosen = take(mocks, torch.tensor(wanting, device=self.device))
            fits = list(fit(networks, sampled, simulator, chosen, some, random))
            allowed = SingleLens(model).estimates([lens for _, lens, _ in fits], sheet)
            for row, (status, lens, draws), own in zip(wanting, fits, allowed, strict=True):
                statuses[row] = status
                constraints.pop(row, None)
                if statuses[row] != OK:
                    continue
                for name, found in lenses.items():
                    found[:, row] = _scored(draws[name].numpy(), mocks[f"true_{name}"][row].item())
                if own is not None:
                    constraints[row] = lens
            try:
                posterior = fit_jointly(
                    [*constraints.values()], model, settings.prior.gamma, random, DRAWS
                )
                break
            except TooFewDraws as error:
                if factor == MORE_DRAWS[-1]:
                    raise
                wanting = [[*constraints][index] for index in error.lenses]
        if not constraints or not posterior.draws:
            raise InputError("No lens gave anything to fit jointly.")
        # A power law's H0 is not meant to be right where there is a sheet.
        posterior = replace(
            posterior, draws={k: v for k, v in posterior.draws.items() if k != "h0_power_law"}
        )
        return receipt(
            _moments(simulator) | dict(simulator.universe) | truth, posterior, lenses, statuses
        )


def _by_pixels(
    networks: ImageNetworks,
    settings: ImageConfig,
    simulator: ImageSimulator,
    mocks: Columns,
    rows: list[dict],
    random: Random,
) -> Iterator[tuple[str, LensConstraints, Columns]]:
    """Each lens's status, what it says to the joint fit, and its draws."""
    fitter = LensFitter(networks, settings.prior, settings.model, settings.sampling)
    for values, mock in zip(rows, split(mocks, 1), strict=True):
        try:
            fit = fitter(Observation((mock_cutout(simulator, mock),)), random)
        except (RuntimeError, ValueError) as error:  # as in a survey, it stops no other lens
            fit = LensFit(f"failed: {error}")
        timed = fit.status == OK and "ddt_model" in fit.draws
        distance = Distance.of_lens(values, fit.draws) if timed else None
        yield fit.status, LensConstraints(values, distance, fit.draws, settings.prior), fit.draws


def _by_network(
    networks: ImageNetworks,
    settings: ImageConfig,
    simulator: ImageSimulator,
    mocks: Columns,
    rows: list[dict],
    random: Random,
) -> Iterator[tuple[str, LensConstraints, Columns]]:
    fitter = NetworkFitter(networks(simulator.scenes.quasar), settings.prior, settings.model)
    values = iter(rows)
    for part in split(mocks, batch_size(random.device)):
        fits = fitter(mock_stamps(simulator, part), marks := mock_marks(simulator, part))
        draws = to_device(fits.draws, CPU)
        among = GaussianLenses(as_gaussians(draws, marks["delays"].norm(dim=1).cpu()), fits.prior)
        for row, status in enumerate(fits.statuses):
            lens = LensConstraints.of_network(next(values), GaussianLens(among, row))
            yield status, lens, {name: draws[name][row] for name in ("theta_e", "gamma")}


def _drawn_universe(
    simulator: ImageSimulator, settings: ImageConfig, random: Random
) -> tuple[ImageSimulator, dict[str, float]]:
    """With all that the joint fit infers drawn from its prior."""
    model, prior = settings.model, settings.prior
    shared = ["h0", *EXPANSION, *model.of_dispersions * bool(simulator.universe.sigma_v_err)]
    truth = one_draw(Prior({k: getattr(model, k) for k in shared} | model.of_population()), random)
    scenes: dict[str, Any] = {}
    for name in model.population:
        entry = getattr(prior, key := _SCENE_KEYS[name])
        shape = key in SHAPES
        low, high = (
            sorted(entry.convert(torch.tensor(bounds(entry.given))).tolist())
            if shape
            else bounds(entry)
        )
        if low < high:
            moments = truth[f"mu_{name}"], max(truth[f"sigma_{name}"], 1e-6)
            normal = TruncatedNormal(truncated_normal=(*moments, low, high))
            scenes[key] = Modulus(modulus=normal) if shape else normal
    drawn = {name: truth[name] for name in shared} | {"anisotropy": model.anisotropy}
    universe = simulator.universe.model_copy(update=drawn)
    changes = {"universe": universe, "scenes": prior.model_copy(update=scenes)}
    return simulator.model_copy(update=changes), truth


def _moments(simulator: ImageSimulator) -> dict[str, float]:
    """The mean and scatter of each quantity among a simulator's scenes."""
    scenes, moments = simulator.scenes.sample(Random(0, "moments"), 100_000), dict[str, float]()
    for name, key in _SCENE_KEYS.items():
        values = torch.hypot(*(scenes[k] for k in SHAPES[key])) if key in SHAPES else scenes[key]
        moments |= {f"mu_{name}": values.mean().item(), f"sigma_{name}": values.std().item()}
    return moments


def _scored(draws: np.ndarray, truth: float) -> tuple[float, float, float]:
    lower, median, upper = np.percentile(draws, PERCENTILES).tolist()
    return float(np.mean(draws < truth)), median - truth, (upper - lower) / 2
