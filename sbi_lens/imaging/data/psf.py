"""Point spread functions: a user's pixels, or one computed for a telescope like HST."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import scipy  # its parts take a second to import, and so are left to load when first used
import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from sbi_lens.physics.distances import ARCSEC

FWHM = math.sqrt(8 * math.log(2))  # of a Gaussian, in sigma
# A star from another time or place is off alike for all of a cutout, by this many `psf_error`.
SHARED_WIDENING = 5.0
_NEAR_NYQUIST, _WELL_SAMPLED = 0.42, 0.08  # cycles a sample; the most left there without harm

_PUPIL_SAMPLES, _FINEST_STEP, _VANE_WIDTH = 192, 0.03, 0.026  # a count; arcsec; metres


@dataclass(frozen=True)
class Mirror:
    diameter: float  # metres
    obscured: float  # a share of that
    vanes: int  # straight across it, each giving two spikes
    shortest: float  # wavelength, in microns
    longest: float
    reach: float  # of the PSF's stamp, in arcsec


@dataclass(frozen=True)
class Psf:
    """Square, of odd size and unit sum, with its centre within half a sample of the middle."""

    kernel: Tensor
    supersampling: int = 1  # samples along one side of an image pixel
    offset: tuple[float, float] = (0.0, 0.0)  # of the centre in x and y, in samples
    errors: Tensor | None = None  # of each sample, where they are known

    @classmethod
    def from_pixels(
        cls, pixels: np.ndarray, supersampling: int = 1, errors: np.ndarray | None = None
    ) -> "Psf":
        """From an array of any shape and sum, wherever in it the star lies."""
        total = np.sum(pixels, dtype=float)
        pixels = np.asarray(pixels, float) / total
        centre = _core_centroid(pixels)
        middle = np.floor(centre + 0.5).astype(int)
        after = np.array(pixels.shape) - 1 - middle
        half = max(*middle, *after)
        y, x = (centre - middle).tolist()

        def centred(values: np.ndarray) -> Tensor:
            margins = np.column_stack([half - middle, half - after])
            return torch.from_numpy(np.pad(values, margins)).float()

        stated = None if errors is None else centred(errors / total)
        return cls(centred(pixels), supersampling, (x, y), stated)

    @property
    def core_sigma(self) -> float:
        """In image pixels: that of a Gaussian with as many samples above half its peak."""
        return _core_sigma(self.kernel.numpy()) / self.supersampling

    @property
    def aliasing(self) -> float:
        """The share by which a sample may be off once the star is moved by part of one.

        That is what is left of its spectrum near the samples' limit, where a well sampled star has
        next to nothing.
        """
        waves = torch.exp(2j * math.pi * _NEAR_NYQUIST * torch.arange(len(self.kernel)))
        left = max(float((self.kernel.sum(axis) * waves).sum().abs()) for axis in (0, 1))
        return max(left - _WELL_SAMPLED, 0.0)

    def missing_wings(self, offsets: Tensor) -> Tensor:
        """Ways in which the PSF may go on beyond its edge, at complex offsets in pixels.

        Along a new first axis: round wings that fade by turns, and the rim's own spikes.
        """
        kernel, half = self.kernel.to(offsets.device), len(self.kernel) // 2
        places = torch.arange(-half, half + 1, device=offsets.device)
        radius = torch.hypot(places.float(), places[:, None].float())
        edge = float(torch.cat([radius[kernel == 0], places[-1:]]).min().clamp(min=2))
        rim = (radius > 0.7 * edge) & (radius < edge)
        # Light diffracted by a mirror falls as the radius cubed, and by a vane as its square.
        level = (kernel * (radius / edge) ** 3)[rim].mean().nan_to_num(0.0)
        nearness = (edge / self.supersampling / offsets.abs()).clamp(max=1)
        on_rim = torch.view_as_real(0.85 * edge * offsets.sgn()).round().long() + half
        spikes = (0.85**2 * kernel[on_rim[..., 1], on_rim[..., 0]] - level) * nearness**2
        wings = [level * nearness**power for power in (2, 3, 5)]
        # The edge falls between samples, so the last of them counts as partly beyond it.
        at = torch.view_as_real(offsets * self.supersampling / half).flatten(0, -2).float()
        known = grid_sample((kernel != 0).float()[None, None], at[None, None], align_corners=True)
        beyond = 1 - known.reshape(offsets.shape)
        return torch.stack([*wings, spikes]) * beyond * self.supersampling**2

    def rebinned(self, binning: int, supersampling: int) -> "Psf":
        """For pixels `binning` times as wide, with this many samples along each.

        The light within each new sample comes from a spline through the running sum of the old.
        """
        ratio, size = binning * self.supersampling / supersampling, len(self.kernel)
        if ratio == 1:
            return replace(self, supersampling=supersampling)
        half = math.ceil(size / ratio / 2 - 0.5)
        running = scipy.interpolate.CubicSpline(
            np.arange(size + 1) - size / 2, np.tri(size + 1, size, -1)
        )
        edges = ratio * (np.arange(-half, half + 2) - 0.5)
        along_x, along_y = (
            np.diff(running(np.clip(edges + offset, -size / 2, size / 2)), axis=0)
            for offset in self.offset
        )
        moved = self._with(lambda old: torch.from_numpy(along_y @ old.numpy() @ along_x.T).float())
        return replace(moved, supersampling=supersampling, offset=(0.0, 0.0))

    def within(self, reach: float) -> "Psf":
        """Without what lies over this many pixels out, and so with a sum below 1."""
        cut = max(len(self.kernel) // 2 - math.ceil(reach * self.supersampling), 0)
        return self._with(lambda old: old[cut : -cut or None, cut : -cut or None])

    def _with(self, change: Callable[[Tensor], Tensor]) -> "Psf":
        errors = None if self.errors is None else change(self.errors)
        return replace(self, kernel=change(self.kernel), errors=errors)

    def blurred(self, fwhm: float) -> "Psf":
        """With a Gaussian of this width in image pixels."""
        return replace(self, kernel=blur(self.kernel, torch.tensor([fwhm * self.supersampling]))[0])


def blur(kernel: Tensor, fwhm: Tensor) -> Tensor:
    """One kernel for each width, which is in samples."""
    places = torch.arange(len(kernel), device=fwhm.device)
    sigma = (fwhm / FWHM).clamp(min=1e-3)[:, None, None]
    spread = torch.exp(-0.5 * ((places[:, None] - places) / sigma).square().clamp(max=50))
    spread = spread / spread.sum(1, keepdim=True)
    return spread @ kernel.to(spread) @ spread.mT


def hst_like(pixel_scale: float) -> np.ndarray:
    """That of WFC3 in F160W."""
    return diffraction(Mirror(2.4, 0.33, 2, 1.42, 1.66, 2.56), pixel_scale)


def diffraction(mirror: Mirror, pixel_scale: float) -> np.ndarray:
    """By an obscured round mirror with vanes, averaged over each pixel."""
    across = mirror.diameter * ((np.arange(_PUPIL_SAMPLES) + 0.5) / _PUPIL_SAMPLES - 0.5)
    u, v = across[None], across[:, None]
    radius = np.hypot(u, v) / (mirror.diameter / 2)
    turns = np.pi * (np.arange(mirror.vanes)[:, None, None] + 0.5) / mirror.vanes
    vanes = (abs(u * np.sin(turns) - v * np.cos(turns)) < _VANE_WIDTH / 2).any(0)
    lengths = 1e-6 * np.linspace(mirror.shortest, mirror.longest, 5)[:, None, None]
    pupil = (radius < 1) & (radius > mirror.obscured) & ~vanes

    finest = 1e-6 * mirror.shortest / (4 * mirror.diameter * ARCSEC)
    size, fine = (
        2 * round(mirror.reach / pixel_scale) + 1,
        math.ceil(pixel_scale / min(finest, _FINEST_STEP)),
    )
    angles = (np.arange(size * fine) - (size * fine - 1) / 2) * pixel_scale / fine * ARCSEC
    # The pupil is even along both axes, so its transform needs only cosines.
    waves = np.cos(2 * np.pi * angles[:, None] * across / lengths)
    light = ((waves @ pupil @ waves.mT / lengths) ** 2).sum(0)
    taper = np.pad(scipy.signal.windows.tukey(size - 2, 0.25), 1)
    pixels = light.reshape(size, fine, size, fine).sum((1, 3)) * np.outer(taper, taper)
    return (pixels / pixels.sum()).round(10)


def _core_sigma(pixels: np.ndarray) -> float:
    return 2 * math.sqrt(np.count_nonzero(pixels >= pixels.max() / 2) / math.pi) / FWHM


def _core_centroid(pixels: np.ndarray) -> np.ndarray:
    """Row and column, under a Gaussian window, so that neither wings nor neighbours pull it."""
    y, x = (np.arange(n) ** np.arange(3.0)[:, None] for n in pixels.shape)
    centre = np.array(divmod(pixels.argmax(), pixels.shape[1]), float)
    width = max(_core_sigma(pixels), 1.5)
    for _ in range(40):
        along_y, along_x = (
            at * np.exp(-0.5 * ((at[1] - c) / width) ** 2)
            for at, c in zip((y, x), centre, strict=True)
        )
        sums = along_y @ pixels @ along_x.T
        _, mean, square = np.array([sums[:, 0], sums[0]]).T / sums[0, 0]
        # Newton's step: the mean follows the window by variance / width^2 of its move.
        step = (mean - centre) / (1 - ((square - mean**2) / width**2).clip(0, 0.7))
        centre = centre + step
        if abs(step).max() < 1e-8:
            break
    return centre.round(6)
