"""A simulator built on lenstronomy, for the mass and light profiles that the fast one lacks.

A component is a table with its `profile`, and lenstronomy's keywords for it. Each value is a
number, or the name of a parameter of the prior. Light has a `magnitude` in place of `amp`.
"""

import json
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from sbi_lens.errors import InputError
from sbi_lens.imaging.data.psf import Psf, hst_like
from sbi_lens.imaging.mocks.instrument import CONDITIONS, Instrument
from sbi_lens.physics.distances import DAYS, Cosmology
from sbi_lens.physics.lens_equation import MAX_IMAGES
from sbi_lens.physics.light.sersic import counts

Component = dict[str, Any]
_FINE = 3  # rays along a pixel's side


def simulate(
    parameters: dict[str, float],
    rng: np.random.Generator,
    lens: list[Component],
    source: list[Component],
    lens_light: list[Component] | None = None,
    quasar: Component | None = None,
    instrument: dict[str, Any] | None = None,
) -> dict[str, np.ndarray] | None:
    """The noisy `image`, and its `noise`. A quasar adds `x`, `y` and `dt` for its images.

    It needs `center_x`, `center_y`, `magnitude`, `z_lens`, `z_source` and `h0`. The row fails
    unless it has two to four images, the central one aside.
    """

    def filled(component: Component) -> Component:
        named = {k: v for k, v in component.items() if isinstance(v, str) and k != "profile"}
        if unknown := [name for name in named.values() if name not in parameters]:
            raise InputError(f"The simulator's options name {unknown[0]}, which [prior] lacks.")
        return component | {key: parameters[name] for key, name in named.items()}

    seen = {k: v for k, v in (instrument or {}).items() if k in CONDITIONS}
    seen = {name: Instrument.model_fields[name].default for name in CONDITIONS} | filled(seen)
    fixed = {k: v for k, v in (instrument or {}).items() if k not in CONDITIONS}
    parts = [[filled(part) for part in group or []] for group in (lens, source, lens_light)]
    profiles = [[part.pop("profile") for part in group] for group in parts]
    detector, camera = _camera(json.dumps([profiles, fixed, seen["seeing"]]))
    for model, group in zip((camera.SourceModel, camera.LensLightModel), parts[1:], strict=True):
        fluxes = [_counts(part.pop("magnitude"), detector) for part in group]
        unit_fluxes = model.total_flux([part | {"amp": 1.0} for part in group])
        for part, flux, unit in zip(group, fluxes, unit_fluxes, strict=True):
            part["amp"] = flux / unit

    found: dict[str, np.ndarray] = {}
    point = {"ra_image": np.empty(0), "dec_image": np.empty(0), "point_amp": np.empty(0)}
    if quasar:
        if not (images := _quasar(camera.LensModel, parts[0], filled(quasar), detector, rng)):
            return None
        point, found = images
    clean = torch.tensor(camera.image(*parts, [point], point_source_add=bool(quasar)))[None].float()
    mock = {name: torch.tensor([float(value)]) for name, value in seen.items()}
    mock |= {"noise_free": clean, "noise_seed": torch.tensor([rng.integers(2**63)])}
    return {name: pixels[0].numpy() for name, pixels in detector.observe(mock).items()} | found


def fine_psf(instrument: Instrument, seeing: float) -> np.ndarray:
    """The kernel that mocks are made with: HST's, blurred, with three samples to a pixel."""
    sharp = Psf.from_pixels(hst_like(instrument.pixel_scale / _FINE), _FINE)
    return sharp.blurred(seeing / instrument.pixel_scale).kernel.double().numpy()


def _quasar(
    model: Any,
    lens: list[Component],
    quasar: Component,
    detector: Instrument,
    rng: np.random.Generator,
) -> tuple[Component, dict[str, np.ndarray]] | None:
    from lenstronomy.LensModel.Solver.lens_equation_solver import LensEquationSolver

    x, y = LensEquationSolver(model).image_position_from_source(
        quasar["center_x"],
        quasar["center_y"],
        lens,
        search_window=max(detector.shape) * detector.pixel_scale,
        min_distance=detector.pixel_scale / 2,
        arrival_time_sort=True,
    )
    gain = model.magnification(x, y, lens)
    outer = (gain < 0) | (model.kappa(x, y, lens) < 1)
    x, y, gain = x[outer], y[outer], gain[outer]
    if not 2 <= len(x) <= MAX_IMAGES:
        return None
    redshifts = (torch.tensor(quasar[name], dtype=torch.float64) for name in ("z_lens", "z_source"))
    distance = Cosmology(quasar["h0"], quasar.get("omega_m", 0.3)).time_delay_distance(*redshifts)
    arrival = model.fermat_potential(x, y, lens)
    pulls = rng.normal(size=(4, len(x)))
    pulls[2, 0] = 0
    measured = {
        "x": x + quasar.get("position_err", 0.005) * pulls[0],
        "y": y + quasar.get("position_err", 0.005) * pulls[1],
        "dt": DAYS * float(distance) * (arrival - arrival[0])
        + quasar.get("delay_err", 0.25) * pulls[2],
    }
    flux = (
        _counts(quasar["magnitude"], detector)
        * abs(gain)
        * np.exp(quasar.get("flux_scatter", 0.1) * pulls[3])
    )
    padded = {
        k: np.pad(v, (0, MAX_IMAGES - len(x)), constant_values=np.nan) for k, v in measured.items()
    }
    return {"ra_image": x, "dec_image": y, "point_amp": flux}, padded


def _counts(magnitude: float, detector: Instrument) -> float:
    return counts(torch.tensor(magnitude, dtype=torch.float64), detector.zero_point).item()


@lru_cache(maxsize=2)
def _camera(key: str) -> tuple[Instrument, Any]:
    try:
        from lenstronomy.Data.pixel_grid import PixelGrid
        from lenstronomy.Data.psf import PSF
        from lenstronomy.ImSim.image_model import ImageModel
        from lenstronomy.LensModel.lens_model import LensModel
        from lenstronomy.LightModel.light_model import LightModel
        from lenstronomy.PointSource.point_source import PointSource
    except ImportError:
        raise InputError("This simulator needs lenstronomy: pip install lenstronomy.") from None

    (lens, source, lens_light), settings, seeing = json.loads(key)
    if unused := sorted(set(settings) & {"psf", "psf_supersampling", "rendering"}):
        raise InputError(f"The lenstronomy simulator's instrument has no {unused[0]}.")
    detector = Instrument(**settings)
    (rows, columns), scale = detector.shape, detector.pixel_scale
    grid = PixelGrid(
        columns, rows, scale * np.eye(2), scale * (1 - columns) / 2, scale * (1 - rows) / 2
    )
    psf = PSF(
        "PIXEL",
        kernel_point_source=fine_psf(detector, seeing),
        point_source_supersampling_factor=_FINE,
    )
    numerics = {
        "supersampling_factor": _FINE,
        "supersampling_convolution": True,
        "supersampling_kernel_size": None,
        "point_source_supersampling_factor": _FINE,
    }
    models = LensModel(lens), LightModel(source), LightModel(lens_light), PointSource(["UNLENSED"])
    return detector, ImageModel(grid, psf, *models, kwargs_numerics=numerics)
