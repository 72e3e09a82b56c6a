"""Finds the lens and the point-like sources in a cutout."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.ndimage import gaussian_filter, maximum_filter
from torch import Tensor

from sbi_lens.imaging.data.cutout import Cutout

_MOST_PEAKS, _LEAST_SIGNIFICANCE = 9, 5.0
_STARLIKE, _LONE_STAR, _NEAR = 0.65, 0.75, 3.0  # of a star's curvature for its height; arcsec
_BRIGHT = 15.0  # times the noise of a pixel
_BLURRED, _STANDS_OUT, _AROUND = 0.55, 6.5, (4.5, 6.0)  # as above; a ratio; core sigmas
_SYSTEM_SIZE, _OFF_CENTRE, _FARTHEST = 0.7, 4.0, 5.5  # arcsec


@dataclass(frozen=True)
class Peaks:
    positions: Tensor  # from the strongest down
    strengths: Tensor

    def away_from(self, position: complex, distance: float) -> "Peaks":
        far = (self.positions - position).abs() > distance
        return Peaks(self.positions[far], self.strengths[far])


def rough_centre(cutout: Cutout) -> complex:
    """The middle of the lens system: where compressed, blurred light peaks near the cutout's."""
    compressed = np.arcsinh(cutout.filled / (3 * cutout.blank_noise))
    smooth = gaussian_filter(compressed, _SYSTEM_SIZE / cutout.pixel_scale, mode="nearest")
    grid = cutout.grid.cpu().numpy()
    nearness = np.exp(-0.5 * (abs(grid - cutout.centre) / _OFF_CENTRE) ** 2)
    return complex(grid.flat[((smooth - smooth.min()) * nearness).argmax()])


def shows_quasar(cutout: Cutout) -> bool:
    """Whether two strong peaks are nearly as sharp as a star, or one near the lens fully so.

    Arcs are sharp in one direction alone. A close pair, or an image that is wider than the PSF,
    is less sharp, but outshines all the light around it as no arc does.
    """
    centre = rough_centre(cutout)
    positions, sharpness = _starlikeness(cutout, centre)
    near = abs(positions - centre) < _NEAR
    blurred = positions[near & (sharpness > _BLURRED)]
    return bool(
        (sharpness > _STARLIKE).sum() >= 2
        or (sharpness[near] > _LONE_STAR).any()
        or any(_contrast(cutout, position) > _STANDS_OUT for position in blurred)
    )


def _contrast(cutout: Cutout, position: complex) -> float:
    """Of a peak over the brighter part of a ring around it."""
    light = cutout.filled - np.quantile(cutout.filled, 0.2)
    radius = (cutout.grid - position).abs().cpu().numpy() / (
        cutout.psf.core_sigma * cutout.pixel_scale
    )
    ring = light[(radius > _AROUND[0]) & (radius < _AROUND[1])]
    level = max(np.quantile(ring, 0.8), cutout.blank_noise) if len(ring) else np.inf
    return light.flat[radius.argmin()] / level


def stars_in(cutout: Cutout, foreground: Tensor, centre: complex, reach: float) -> int:
    """How many of the cutout's starlike peaks within `reach` are mostly in a model's foreground."""
    positions, sharpness = _starlikeness(cutout, centre)
    stars = positions[(sharpness > _STARLIKE) & (abs(positions - centre) < reach)]
    pixels = cutout.filled.astype(float), foreground.cpu().numpy().astype(float)
    whole, own = (_curvature(light, _filter_width(cutout)) for light in pixels)
    places = (tuple(map(round, cutout.place_of(star))) for star in stars)
    return sum(own[place] > whole[place] / 2 for place in places)


def _starlikeness(cutout: Cutout, centre: complex) -> tuple[np.ndarray, np.ndarray]:
    """The strong peaks, and each one's curvature for its height, over that of a star."""
    peaks, sigma = find_peaks(cutout, centre), _filter_width(cutout)
    rows, columns = cutout.image.shape
    stars = cutout.camera.stars(cutout.grid[rows // 2, columns // 2].reshape(1, 1))
    star = stars[0, 0].cpu().numpy().astype(float)
    sharpest = _curvature(star, sigma).max() / gaussian_filter(star, sigma).max()
    smooth = gaussian_filter(cutout.filled - np.quantile(cutout.filled, 0.2), sigma)
    places = [cutout.place_of(position) for position in peaks.positions.tolist()]
    heights = np.array([smooth[round(row), round(column)] for row, column in places])
    strengths = peaks.strengths.cpu().numpy()
    strong = (strengths > 0.04 * strengths[:1]) & (heights > _BRIGHT * cutout.blank_noise)
    return peaks.positions.cpu().numpy()[strong], strengths[strong] / (sharpest * heights[strong])


def _filter_width(cutout: Cutout) -> float:
    return max(0.55 * cutout.psf.core_sigma, 0.6)


def _curvature(pixels: np.ndarray, sigma: float) -> np.ndarray:
    """The lesser of the two principal curvatures is small along an arc, and large at a point."""
    xx, yy, xy = (gaussian_filter(pixels, sigma, order) for order in ((0, 2), (2, 0), (1, 1)))
    return -(xx + yy) / 2 - 0.7 * np.hypot((xx - yy) / 2, xy)


def find_peaks(cutout: Cutout, centre: complex) -> Peaks:
    """Maxima of the image's curvature on the scale of the PSF's core."""
    sigma = _filter_width(cutout)
    pointed = _curvature(cutout.filled.astype(float), sigma)
    noise = np.where(cutout.good.cpu(), cutout.noise.cpu(), cutout.blank_noise) * 0.2 / sigma**3
    found = (pointed == maximum_filter(pointed, 3)) & (pointed > _LEAST_SIGNIFICANCE * noise)
    found &= (cutout.grid - centre).abs().cpu().numpy() < _FARTHEST
    rows, columns = (at + 1 for at in found[1:-1, 1:-1].nonzero())
    strongest = np.argsort(-pointed[rows, columns])[:_MOST_PEAKS]
    rows, columns = rows[strongest], columns[strongest]

    def vertex(before: np.ndarray, after: np.ndarray) -> np.ndarray:
        return (after - before) / (4 * pointed[rows, columns] - 2 * (before + after) + 1e-30)

    shift = vertex(pointed[rows, columns - 1], pointed[rows, columns + 1])
    shift = shift + 1j * vertex(pointed[rows - 1, columns], pointed[rows + 1, columns])
    positions = cutout.grid.cpu().numpy()[rows, columns] + cutout.pixel_scale * shift
    device = cutout.image.device
    return Peaks(
        torch.tensor(positions, device=device), torch.tensor(pointed[rows, columns], device=device)
    )
