"""The telescope and detector that mocks are seen with."""

import math
from typing import Self

import torch
from pydantic import Field, model_validator
from torch import Tensor

from sbi_lens.imaging.model.camera import Rendering
from sbi_lens.inference.priors import Variable, bounds
from sbi_lens.physics.light.sersic import counts
from sbi_lens.runtime.columns import Columns, batch_pixels
from sbi_lens.runtime.random import normal_fields
from sbi_lens.runtime.settings import Settings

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

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not 8 <= min(self.shape) <= max(self.shape) <= MAX_PIXELS:
            raise ValueError(f"pixels must be between 8 and {MAX_PIXELS}")
        if bounds(self.exposure)[0] <= 0 or bounds(self.seeing)[0] < 0:
            raise ValueError("exposure must be positive, and seeing not negative")
        return self

    @property
    def shape(self) -> tuple[int, int]:
        return (self.pixels, self.pixels) if isinstance(self.pixels, int) else self.pixels

    def sky_noise(self, mocks: Columns) -> Tensor:
        """Of a blank pixel, in counts per second."""
        sky = counts(mocks["sky"], self.zero_point) * self.pixel_scale**2
        return torch.sqrt(sky * mocks["exposure"] + self.read_noise**2) / mocks["exposure"]

    def observe(self, mocks: Columns) -> Columns:
        """The noisy, sky-subtracted `image` that `noise_seed` stands for, and its 1-sigma `noise`.

        Photon noise is Gaussian with the variance of a Poisson distribution.
        """
        clean, seeds = mocks["noise_free"], mocks["noise_seed"]
        blank, exposure = self.sky_noise(mocks)[:, None, None], mocks["exposure"][:, None, None]
        image, noise = torch.empty_like(clean), torch.empty_like(clean)
        size = max(batch_pixels(clean.device) // math.prod(self.shape), 1)
        for rows in (slice(start, start + size) for start in range(0, len(clean), size)):
            variance = clean[rows].clamp(min=0).div_(exposure[rows]).add_(blank[rows] ** 2)
            pulls = normal_fields(seeds[rows], math.prod(self.shape)).unflatten(1, self.shape)
            torch.addcmul(
                clean[rows], pulls, torch.sqrt(variance, out=noise[rows]), out=image[rows]
            )
        return {"image": image, "noise": noise}
