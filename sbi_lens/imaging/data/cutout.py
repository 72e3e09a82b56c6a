"""One observed lens: its pixels, and what is known of its quasar's images."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch
from scipy.ndimage import distance_transform_edt, gaussian_filter
from torch import Tensor
from torch.nn.functional import avg_pool2d

from sbi_lens.imaging.data.psf import Psf
from sbi_lens.imaging.data.registration import Origin, Registration
from sbi_lens.imaging.model.camera import Camera, Rendering

LABELS = "abcd"


class Unfit(Exception):
    """Ends the fit of one lens. The message becomes its status."""


@dataclass(frozen=True)
class Cutout:
    """Positions are x + iy in arcsec, x along the columns, from the middle of the whole image."""

    image: Tensor  # counts per second; 0 where masked
    noise: Tensor  # 1 sigma; infinite where masked
    psf: Psf
    pixel_scale: float
    zero_point: float
    positions: Tensor  # of images A to D; NaN where not given
    delays: Tensor  # days after image `delays_from`; NaN where not given, and for that one
    delay_errors: Tensor
    origin: Origin = field(kw_only=True)
    position_error: float | None = None  # None: the positions are only rough
    rendering: Rendering = "accurate"
    exact_psf: bool = False
    quasar: bool | None = None  # None: not known
    centre: complex = 0j  # of these pixels, if they are part of the whole
    registration: Registration = Registration()
    delays_from: int = 0
    delay_correlation: list[list[float]] | None = None  # of the errors; None: they are independent
    perturbers: tuple[tuple[complex, float, float], ...] = ()  # places, Einstein radii, errors

    @cached_property
    def camera(self) -> Camera:
        return self.camera_with()

    def camera_with(self, **rays: float) -> Camera:
        rows, columns = self.image.shape
        return Camera(
            (rows, columns),
            self.pixel_scale,
            self.zero_point,
            self.psf,
            self.rendering,
            self.centre,
            self.image.device,
            **rays,
        )

    @property
    def file_zero_point(self) -> float:
        """For the pixels in the unit of their file."""
        return self.zero_point - 2.5 * math.log10(self.origin.gain)

    @cached_property
    def good(self) -> Tensor:
        return self.noise.isfinite()

    @cached_property
    def blank_noise(self) -> float:
        """That of a pixel with little light."""
        return float(np.quantile(self.noise.cpu().numpy()[self.good.cpu().numpy()], 0.2))

    @cached_property
    def filled(self) -> np.ndarray:
        """The image with masked pixels filled from their neighbours, for starting a fit."""
        image, bad = self.image.cpu().numpy(), ~self.good.cpu().numpy()
        if not bad.any():
            return image
        filled = image[tuple(distance_transform_edt(bad, return_indices=True)[1])]
        for _ in range(3):
            filled = np.where(bad, gaussian_filter(filled, 0.7), image)
        return filled

    @cached_property
    def grid(self) -> Tensor:
        """The position of every pixel."""
        y, x = (torch.arange(n, device=self.image.device) - (n - 1) / 2 for n in self.image.shape)
        return self.centre + self.pixel_scale * (x + 1j * y[:, None])

    def psf_variance(self, positions: Tensor, fluxes: Tensor) -> Tensor | float:
        """What the errors stated for the PSF add to the pixels, around stars of these fluxes."""
        if (errors := self.psf.errors) is None:
            return 0.0
        stars = replace(self, psf=replace(self.psf, kernel=errors)).camera.stars(positions[None])[0]
        return (float(errors.sum()) * fluxes[:, None, None] * stars).square().sum(0)

    def place_of(self, position: complex) -> tuple[float, float]:
        """The row and column."""
        place = (position - complex(self.grid[0, 0])) / self.pixel_scale
        return place.imag, place.real

    def around(self, position: complex, reach: float) -> "Cutout":
        """The pixels within this many arcsec of a position, along both axes.

        A coarse rendering depends on where its edges are, and so is left whole.
        """
        half = reach / self.pixel_scale
        window = tuple(
            slice(max(math.ceil(middle - half), 0), max(math.floor(middle + half) + 1, 0))
            for middle in self.place_of(position)
        )
        if self.rendering == "coarse" or not self.good[window].any():
            return self
        corners = self.grid[window][[0, -1], [0, -1]]
        return replace(
            self, image=self.image[window], noise=self.noise[window], centre=complex(corners.mean())
        )

    def keeping(self, kept: Tensor) -> "Cutout":
        """With all other pixels masked."""
        noise = self.noise.where(kept, math.inf)
        return replace(self, image=self.image.where(kept, 0.0), noise=noise)

    def circle(self, position: complex, reach: float) -> "Cutout":
        part = self.around(position, reach)
        return part.keeping((part.grid - position).abs() <= reach)

    def binned(self, factor: int, supersampling: int = 1) -> "Cutout":
        """With pixels summed in squares. One that is partly masked is scaled up from the rest."""
        psf = self.psf.rebinned(factor, supersampling)
        if factor == 1:
            return replace(self, psf=psf)
        planes = torch.stack([self.good.float(), self.image, self.noise.where(self.good, 0.0) ** 2])
        share, image, variance = avg_pool2d(planes, factor)
        spare_y, spare_x = (n % factor for n in self.image.shape)
        return replace(
            self,
            image=factor**2 * image / share.clamp(min=0.1),
            noise=factor * variance.sqrt() / share.clamp(min=0.1),
            psf=psf,
            pixel_scale=factor * self.pixel_scale,
            centre=self.centre - self.pixel_scale * complex(spare_x, spare_y) / 2,
        ).keeping(share >= 0.5)
