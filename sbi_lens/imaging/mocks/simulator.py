"""Mock lenses: scenes, their images and delays, and noise-free pixels."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import ClassVar, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from sbi_lens.errors import InputError
from sbi_lens.imaging.data.psf import Psf, blur
from sbi_lens.imaging.mocks.instrument import Instrument
from sbi_lens.imaging.model.camera import Camera
from sbi_lens.imaging.model.scene import as_columns, fermat_potentials, quasar_rays, solve
from sbi_lens.imaging.model.scene_prior import ScenePrior
from sbi_lens.inference.priors import Normal, Variable, draw
from sbi_lens.physics.distances import DAYS, Cosmology
from sbi_lens.physics.jeans import Anisotropy, Aperture, dispersion
from sbi_lens.physics.lens_equation import MAX_IMAGES
from sbi_lens.runtime.columns import Columns, concatenate, n_rows, take
from sbi_lens.runtime.random import Random
from sbi_lens.runtime.settings import Settings, off_by_default

_SAMPLES_PER_BATCH = {"coarse": 2**22, "accurate": 2**19}
_MAX_ROUNDS = 200
_LEAST_Z_LENS, _LEAST_Z_GAP = 0.05, 0.2


class Universe(Settings):
    """What a survey's lenses have in common, besides the distribution of their scenes."""

    h0: float = Field(70.0, gt=0)
    omega_m: float = Field(0.3, gt=0, le=1)
    w: float = off_by_default(-1.0, ge=-3, le=0.5)
    z_lens: Variable = Normal(normal=(0.5, 0.2))
    z_source: Variable = Normal(normal=(2.0, 0.4))
    kappa_ext_err: float = Field(0.025, ge=0, le=0.2)  # the scatter of 1 / (1 - kappa_ext)
    delay_err: float = Field(0.25, gt=0)  # days
    position_err: float = Field(0.005, gt=0)  # arcsec
    min_magnification: float = Field(2.0, ge=0)  # of all images together
    mu_lambda: float = off_by_default(1.0, ge=0.3, le=2)  # the internal mass sheet
    sigma_lambda: float = off_by_default(ge=0, le=0.3)
    sigma_v_err: float = off_by_default(ge=0, le=0.3)  # relative; with 0 there are no dispersions
    anisotropy: Anisotropy = off_by_default("osipkov-merritt")
    mu_anisotropy: float = off_by_default(ge=-1.3, le=1.5)  # log10 of r_ani over the light's radius
    sigma_anisotropy: float = off_by_default(ge=0, le=0.6)
    mu_beta_ani: float = off_by_default(ge=-0.5, le=0.5)  # where the anisotropy is constant
    sigma_beta_ani: float = off_by_default(ge=0, le=0.2)
    aperture_radius: float = off_by_default(0.75, ge=0.02, le=30)  # arcsec
    sigma_v_seeing: float = off_by_default(0.7, ge=0, le=5)

    def anisotropies(self, pulls: Tensor) -> Tensor:
        """Beta, or the anisotropy radius over the light's."""
        if self.anisotropy == "constant":
            return (self.mu_beta_ani + self.sigma_beta_ani * pulls).clamp(-0.8, 0.8)
        return 10 ** (self.mu_anisotropy + self.sigma_anisotropy * pulls)


class ImageSimulator(Settings):
    """Doubles and quads. Image arrays are in order of arrival, with NaN for absent images."""

    axes: ClassVar[dict[str, tuple[str, ...]]] = {
        "noise_free": ("pixel_y", "pixel_x"),
        **dict.fromkeys(
            ("x", "y", "dt", "true_image_x", "true_image_y", "true_image_mag"), ("quasar_image",)
        ),
        **dict.fromkeys(("true_dt", "true_magnification"), ("quasar_image",)),
    }

    camera_kind: ClassVar[Callable[..., Camera]] = Camera

    kind: Literal["images"] = "images"
    purpose: str
    scenes: ScenePrior
    universe: Universe
    instrument: Instrument
    psf: tuple[tuple[float, ...], ...]  # the pixels themselves, so that a store needs no other file
    least_batch: int = off_by_default(0, ge=0)

    @property
    def batch_size(self) -> int:
        instrument = self.instrument
        samples = math.prod(instrument.shape) * instrument.psf_supersampling**2
        return max(_SAMPLES_PER_BATCH[instrument.rendering] // samples, self.least_batch, 1)

    def __call__(self, random: Random) -> Columns:
        n, universe, instrument = self.batch_size, self.universe, self.instrument
        scene = self._draw_lenses(random)
        scatter = self.scenes.flux_scatter * random.normal(n, MAX_IMAGES)
        if "quasar_mag" in scene:
            gain = scene["magnification"].abs().log() + scatter
            scene["image_mag"] = scene["quasar_mag"][:, None] - 2.5 / math.log(10) * gain
        seen = {name: draw(getattr(instrument, name), random, n) for name in instrument.conditions}
        varied = {} if isinstance(instrument.seeing, float) else {"seeing": seen["seeing"]}
        light, kept = self._dressed(scene, random)
        camera = _camera(type(self).camera_kind, instrument, self.psf, random.device)
        pixels, seen = camera.render(scene | varied | light), seen | kept
        pixels += (scene["background"] * instrument.sky_noise(seen))[:, None, None]

        z_lens = draw(universe.z_lens, random, n, above=_LEAST_Z_LENS)
        z_source = draw(universe.z_source, random, n, above=z_lens + _LEAST_Z_GAP)
        cosmology = Cosmology(universe.h0, universe.omega_m, universe.w)
        scene["ddt"] = cosmology.time_delay_distance(z_lens, z_source)
        scene["kappa_ext"] = 1 - 1 / (1 + universe.kappa_ext_err * random.normal(n))
        pull_x, pull_y, pull_dt = random.normal(3, n, MAX_IMAGES)
        pull_dt[:, 0] = 0
        seeds, (pull_sheet, pull_orbits, pull_dispersion) = random.seeds(n), random.normal(3, n)
        sheet = 1 - scene["kappa_ext"]  # it changes no pixel, since the source scales with it
        if (universe.mu_lambda, universe.sigma_lambda) != (1, 0):
            scene["lambda"] = (universe.mu_lambda + universe.sigma_lambda * pull_sheet).clamp(
                min=0.05
            )
            sheet = sheet * scene["lambda"]
        scene["dt"] = DAYS * (scene["ddt"] * sheet)[:, None] * scene.pop("lag")
        if universe.sigma_v_err:
            scene["anisotropy"] = universe.anisotropies(pull_orbits)
            aperture = Aperture(2 * universe.aperture_radius, universe.sigma_v_seeing)
            theta_e, gamma, radius = (scene[k] for k in ("theta_e", "gamma", "light_radius"))
            scene["sigma_v"] = dispersion(
                theta_e, gamma, radius, scene["anisotropy"], aperture.weights(), universe.anisotropy
            )
            scene["sigma_v"] *= torch.sqrt(
                sheet * cosmology.source_distance_ratio(z_lens, z_source)
            )
            seen["sigma_v_err"] = universe.sigma_v_err * scene["sigma_v"]
            seen["sigma_v"] = scene["sigma_v"] + seen["sigma_v_err"] * pull_dispersion
        seen |= {
            "z_lens": z_lens,
            "z_source": z_source,
            "x": scene["image_x"] + universe.position_err * pull_x,
            "y": scene["image_y"] + universe.position_err * pull_y,
            "dt": scene["dt"] + universe.delay_err * pull_dt,
            "noise_free": pixels,
            "noise_seed": seeds,
        }
        return seen | {f"true_{name}": values for name, values in scene.items()}

    def psf_in(self, seeing: float) -> Psf:
        return _blurred(self.instrument, self.psf, seeing)

    def psfs(self, seeing: Tensor) -> Tensor:
        """The kernel of each row."""
        samples = self.instrument.psf_supersampling / self.instrument.pixel_scale
        return blur(self.psf_in(0.0).kernel, samples * seeing)

    def _sample(self, random: Random, n: int) -> Columns:
        return self.scenes.sample(random, n)

    def _dressed(self, scene: Columns, random: Random) -> tuple[Columns, Columns]:
        """Further columns for the camera, and for the store."""
        return {}, {}

    def _timed(self, scene: Columns) -> Columns:
        """Each image's `magnification`, and its `lag` behind the first in Fermat potential."""
        rays = quasar_rays(scene)
        arrival = fermat_potentials(scene, rays)
        return {"magnification": rays.magnification, "lag": arrival - arrival[:, :1]}

    def _draw_lenses(self, random: Random) -> Columns:
        parts, drawn, kept = list[Columns](), 0, 0
        while kept < self.batch_size:
            if len(parts) == _MAX_ROUNDS:
                raise InputError(
                    f"Only {kept} of {drawn:,} scenes are doubles or quads that are magnified "
                    "enough. Draw sources nearer the lens, or lower min_magnification."
                )
            missing = self.batch_size - kept
            n = min(math.ceil(1.1 * missing * (drawn + 1) / (kept + 1)) + 16, 8 * missing + 256)
            parts.append(self._select(self._sample(random, n)))
            drawn, kept = drawn + n, kept + n_rows(parts[-1])
        return take(concatenate(parts), slice(self.batch_size))

    @torch.inference_mode()
    def _select(self, drawn: Columns) -> Columns:
        scene = {name: values.double() for name, values in drawn.items()}
        images, number = solve(scene)
        scene |= as_columns("image", images[:, :MAX_IMAGES])
        scene |= self._timed(scene)
        bright = scene["magnification"].abs().nansum(1) > self.universe.min_magnification
        scene = take(scene, bright & ((number == 2) | (number == 4)))
        return {name: values.float() for name, values in scene.items()}


def _blurred(instrument: Instrument, pixels: tuple, seeing: float) -> Psf:
    sharp = Psf.from_pixels(np.array(pixels), instrument.psf_supersampling)
    return sharp.blurred(seeing / instrument.pixel_scale)


@lru_cache(maxsize=4)
def _camera(
    kind: Callable[..., Camera], instrument: Instrument, pixels: tuple, device: torch.device
) -> Camera:
    psf = _blurred(
        instrument, pixels, instrument.seeing if isinstance(instrument.seeing, float) else 0.0
    )
    return kind(
        instrument.shape,
        instrument.pixel_scale,
        instrument.zero_point,
        psf,
        instrument.rendering,
        device=device,
    )
