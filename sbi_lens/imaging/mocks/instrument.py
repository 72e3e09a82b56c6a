"""The telescope and detector that mocks are seen with."""

import math
from typing import Any, Self, cast

import numpy as np
import torch
from pydantic import Field, model_validator
from torch import Tensor

from sbi_lens.imaging.data.psf import hst_like
from sbi_lens.imaging.mocks.telescopes import TELESCOPES, Name
from sbi_lens.imaging.model.camera import Rendering
from sbi_lens.inference.priors import Variable, bounds
from sbi_lens.physics.light.sersic import counts
from sbi_lens.runtime.columns import Columns, batch_pixels
from sbi_lens.runtime.random import normal_fields
from sbi_lens.runtime.settings import Settings, off_by_default

MAX_PIXELS, MAX_PSF_SAMPLES, MAX_SUPERSAMPLING = 2048, 1024, 10
PIXEL_SCALES = (0.01, 1.0)
CONDITIONS = ("seeing", "exposure", "sky")  # each mock has its own


class Instrument(Settings):
    """The defaults are two HST orbits with WFC3 in F160W, as in Park et al. 2021."""

    pixels: int | tuple[int, int] = 64  # or rows and columns
    pixel_scale: float = Field(0.08, ge=PIXEL_SCALES[0], le=PIXEL_SCALES[1])
    zero_point: float = 25.9463  # AB magnitude of one electron a second
    psf: str | None = None  # a FITS file; None: computed for HST
    psf_supersampling: int = Field(1, ge=1, le=MAX_SUPERSAMPLING)
    seeing: Variable = 0.0  # FWHM of a Gaussian that blurs the PSF further
    exposure: Variable = 5400.0  # seconds
    sky: Variable = 22.0  # magnitudes per square arcsec
    read_noise: float = Field(4.0, ge=0)  # electrons
    rendering: Rendering = "accurate"
    noise_correlation: Variable = off_by_default()  # between neighbouring pixels
    name: Name | None = off_by_default(None)  # gives the PSF, and defaults for the rest

    @model_validator(mode="before")
    @classmethod
    def _named(cls, values: Any) -> Any:
        if isinstance(values, dict) and isinstance(name := values.get("name"), str):
            known = TELESCOPES.get(cast(Name, name.lower()))
            return (known.settings if known else {}) | values | {"name": name.lower()}
        return values

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not 8 <= min(self.shape) <= max(self.shape) <= MAX_PIXELS:
            raise ValueError(f"pixels must be between 8 and {MAX_PIXELS}")
        if bounds(self.exposure)[0] <= 0 or bounds(self.seeing)[0] < 0:
            raise ValueError("exposure must be positive, and seeing not negative")
        low, high = bounds(self.noise_correlation)
        if low < 0 or high > 0.7:
            raise ValueError("noise_correlation must stay between 0 and 0.7")
        return self

    @property
    def conditions(self) -> tuple[str, ...]:
        """The columns that each mock has of its own."""
        return (*CONDITIONS, *["noise_correlation"] * bool(self.noise_correlation))

    def computed_psf(self) -> np.ndarray:
        step = self.pixel_scale / self.psf_supersampling
        return TELESCOPES[self.name].psf(step) if self.name else hst_like(step)

    @property
    def shape(self) -> tuple[int, int]:
        return (self.pixels, self.pixels) if isinstance(self.pixels, int) else self.pixels

    def sky_noise(self, mocks: Columns) -> Tensor:
        """Of a blank pixel, in counts per second."""
        sky = counts(mocks["sky"], self.zero_point) * self.pixel_scale**2
        return torch.sqrt(sky * mocks["exposure"] + self.read_noise**2) / mocks["exposure"]

    def observe(self, mocks: Columns) -> Columns:
        """The noisy, sky-subtracted `image` that `noise_seed` stands for, and its 1-sigma `noise`.

        Photon noise is Gaussian with the variance of a Poisson distribution. Where there is a
        `mask`, the image is 0 and the noise infinite.
        """
        clean, seeds = mocks["noise_free"], mocks["noise_seed"]
        blank, exposure = self.sky_noise(mocks)[:, None, None], mocks["exposure"][:, None, None]
        image, noise = torch.empty_like(clean), torch.empty_like(clean)
        size = max(batch_pixels(clean.device) // math.prod(self.shape), 1)
        for rows in (slice(start, start + size) for start in range(0, len(clean), size)):
            variance = clean[rows].clamp(min=0).div_(exposure[rows]).add_(blank[rows] ** 2)
            pulls = normal_fields(seeds[rows], math.prod(self.shape)).unflatten(1, self.shape)
            if "noise_correlation" in mocks:
                pulls = _correlated(pulls, mocks["noise_correlation"][rows, None, None])
            torch.addcmul(
                clean[rows], pulls, torch.sqrt(variance, out=noise[rows]), out=image[rows]
            )
            if "mask" in mocks:
                masked = self._masked(mocks["mask"][rows])
                image[rows].masked_fill_(masked, 0.0)
                noise[rows].masked_fill_(masked, math.inf)
        return {"image": image, "noise": noise}

    def _masked(self, circles: Tensor) -> Tensor:
        """From (mock, circle, 3) of x, y and a radius, which is negative to mask the outside."""
        y, x = (
            self.pixel_scale * (torch.arange(n, device=circles.device) - (n - 1) / 2)
            for n in self.shape
        )
        at_x, at_y, radius = circles[..., None].unbind(2)
        inside = (radius.square() - (x - at_x).square()) * radius.sign()
        return (inside[:, :, None] - ((y - at_y).square() * radius.sign())[..., None]).amax(1) > 0


def _correlated(pulls: Tensor, correlation: Tensor) -> Tensor:
    """The kernel (a, 1, a) along both axes correlates neighbours by 2a / (1 + 2a^2)."""
    side = correlation / (1 + torch.sqrt(1 - 2 * correlation**2))
    for axis in (1, 2):
        pulls = pulls.addcmul(side, pulls.roll(1, axis).add_(pulls.roll(-1, axis)))
    return pulls.div_(1 + 2 * side**2)
