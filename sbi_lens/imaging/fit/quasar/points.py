"""The point-like sources of a cutout. Each is subtracted before the next is looked for, since the
rings and spikes of a bright one outshine a faint one."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sbi_lens.imaging.data.cutout import Cutout
from sbi_lens.imaging.data.filters import smooth
from sbi_lens.imaging.data.noise import PixelNoise
from sbi_lens.imaging.fit.peaks import find_peaks
from sbi_lens.imaging.fit.quasar.point_images import PointImages

_MOST_POINTS, _MOST_TRIES, _FAINTEST = 8, 12, 2e-3  # counts; a share of the strongest peak
_APART, _APART_CORELESS, _DISC, _HALOES = 1.2, 3.0, 4.0, (1.5, 4.0)  # core sigmas
_STAR_ERROR, _LIGHT_ERROR, _HIDES = 0.1, 0.05, 0.25  # shares of the light in a pixel


@dataclass(frozen=True)
class Points:
    images: PointImages
    sharpness: Tensor  # the share of each one's central light that is a point, and no halo
    haloes: Tensor  # the light around each, once the points are taken off
    significance: Tensor
    chi2: float

    @classmethod
    def fitted(cls, cutout: Cutout, positions: Tensor, fluxes: Tensor, steps: int) -> "Points":
        """To the pixels near them. Round haloes stand in for all other light."""
        width, n = cutout.psf.core_sigma, len(positions)
        images = PointImages.at(cutout, positions, fluxes, 0.0)
        for _ in range(steps):
            stars = images.stars
            light = images.fluxes[:, None, None] * stars.images
            narrow, wide = (smooth(light, size * width) for size in _HALOES)
            level = (stars.radius < 2 * _DISC) * wide.amax((1, 2), keepdim=True)
            tilts = [5 * width * slope for slope in torch.gradient(wide, dim=(1, 2))]
            patterns = torch.cat([images.moves, narrow, 5 * wide, 5 * level, *tilts])
            errors = torch.hypot(_STAR_ERROR * images.envelope, _LIGHT_ERROR * cutout.image)
            near = stars.radius.amin(0) < _DISC + 1 / width
            noise = PixelNoise(torch.hypot(cutout.noise, errors).where(near, torch.inf), patterns)
            left = cutout.image - images.image
            means, variances = noise.amplitudes(left)
            last, images = images, images.moved(means, variances)
        halo = (last.fluxes * means[3 * n : 4 * n]).clamp(min=0)
        significance = images.fluxes / last.flux_errors(variances)
        chi2 = float(noise.whiten(left).square().sum())
        around = (stars.radius > 2) & (stars.radius < 2 * _DISC) & cutout.good
        floor = cutout.image[cutout.good].quantile(0.2)
        outside = left.where(around, torch.nan).flatten(1).nanmedian(1).values - floor
        sharpness = images.fluxes / (images.fluxes + halo)
        return cls(images, sharpness, outside.nan_to_num(0.0).clamp(min=0), significance, chi2)

    @property
    def positions(self) -> Tensor:
        return self.images.positions

    @property
    def fluxes(self) -> Tensor:
        return self.images.fluxes

    @property
    def distinct(self) -> bool:
        """Whether the last is no part of another. Without its core, one can look like two."""
        stars, good = self.images.stars, self.images.cutout.good
        coreless = ((stars.radius[:-1] < 1) & ~good).flatten(1).any(1)
        apart = (self.positions[:-1] - self.positions[-1]).abs() / self.images.core
        return bool((apart > torch.where(coreless, _APART_CORELESS, _APART)).all())

    def plus(self, position: complex, flux: float, steps: int = 6) -> "Points":
        positions = torch.cat([self.positions, self.positions.new_tensor([position])])
        fluxes = torch.cat([self.fluxes, self.fluxes.new_tensor([flux])])
        return Points.fitted(self.images.cutout, positions, fluxes, steps)

    def split(self, index: int, step: complex) -> "Points":
        """With one of them as two, which start this far to either side. The new one comes last."""
        positions = torch.cat([self.positions, self.positions[index, None] + step])
        fluxes = torch.cat([self.fluxes, self.fluxes[index, None] / 2])
        positions[index] -= step
        fluxes[index] /= 2
        return Points.fitted(self.images.cutout, positions, fluxes, 8)


def find_points(cutout: Cutout, centre: complex) -> Points | None:
    width = cutout.psf.core_sigma * cutout.pixel_scale
    rows, columns = cutout.image.shape
    star = cutout.camera.stars(cutout.grid[rows // 2, columns // 2].reshape(1, 1))[0, 0]
    unit = find_peaks(replace(cutout, image=star, noise=0 * star), centre).strengths[0]
    found: Points | None = None
    rest, tried = cutout, list[complex]()
    for _ in range(_MOST_TRIES):
        peaks = find_peaks(rest, centre)
        for known in [*tried, *(found.positions.tolist() if found else ())]:
            peaks = peaks.away_from(known, _APART * width)
        if not len(peaks.positions) or (found and len(found.fluxes) == _MOST_POINTS):
            break
        position, flux = peaks.positions[:1].to(cutout.grid), (peaks.strengths[:1] / unit).float()
        if found and flux < _FAINTEST * found.fluxes.max():
            break
        tried.append(position.item())
        if not found:
            found = Points.fitted(cutout, position, flux, 5)
        elif (more := found.plus(tried[-1], flux.item(), 4)).distinct:
            found = more
        left = (cutout.image - found.images.image) * cutout.good
        noise = torch.hypot(cutout.noise, _HIDES * found.images.envelope)
        rest = replace(cutout, image=left, noise=noise)
    return found and Points.fitted(cutout, found.positions, found.fluxes, 3)
