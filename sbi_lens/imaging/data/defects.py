"""What the pixels themselves show of their noise, and of cosmic rays and dead pixels."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import max_pool2d, pad

from sbi_lens.imaging.data.cutout import Cutout
from sbi_lens.imaging.data.filters import robust_scatter
from sbi_lens.imaging.data.psf import Psf

_OUTLYING = 5.0  # sigma
_SHARPER = 0.45  # of a star's light beside its peak, which nothing on the sky can fall below
_FLOOR = 0.25  # the quantile of the pixels around one that is taken for the light beneath it
_DEAD = 0.5  # of the light around it, which a pixel must lack
_LEVEL, _LINEAR = 0.03, 0.85  # of a saturated level: its spread, and where a detector nears it
_UP, _RIGHT = torch.tensor([[0, 0, 1, -1], [1, -1, 0, 0]])
_FEWEST_PAIRS, _LONGEST_LAG = 400, 4


@dataclass(frozen=True)
class Grain:
    """The noise as measured, relative to what the noise map says."""

    scatter: float = 1.0  # of one pixel
    correlation: float = 0.0  # between neighbours
    scale: float = 1.0  # the white noise that would hide a compact source as well


def grain_of(pulls: Tensor, good: Tensor, core_sigma: float, known: Grain | None = None) -> Grain:
    """From residuals over their stated noise. What is smooth in them, or rare, does not count.

    Second differences at lag l have the variance 6 c(0) - 8 c(l) + 2 c(2 l), for the noise's
    covariance c, which is taken to end before the longest lag. A source with the autocorrelation
    s then sees the variance sum(c s) over all lags. With too few pixels, it stays as `known`.
    """
    pulls, variances = pulls.where(good, math.nan), []
    longest = max(min(round(1.5 * core_sigma), 2 * _LONGEST_LAG), _LONGEST_LAG - 1)
    for lag in range(1, longest + 1):
        bends = [
            (p[2 * lag :] + p[: -2 * lag] - 2 * p[lag:-lag]).flatten() for p in (pulls, pulls.T)
        ]
        values = torch.cat(bends)
        values = values[values.isfinite()]
        if len(values) < _FEWEST_PAIRS or not (spread := robust_scatter(values)):
            return known or Grain()
        variances.append(float(values[values.abs() < 3.5 * spread].square().mean()) / 0.994)
    variance, covariance = variances[-1] / 6, [0.0] * (2 * longest + 1)
    for lag in range(longest - 1, 0, -1):
        covariance[lag] = (6 * variance + 2 * covariance[2 * lag] - variances[lag - 1]) / 8
    overlap = [math.exp(-((lag / (2 * max(core_sigma, 1.0))) ** 2)) for lag in range(longest)]
    along_axis = 1 + 2 * sum(c * s for c, s in zip(covariance, overlap, strict=False)) / variance
    scatter = math.sqrt(variance)
    return Grain(scatter, covariance[1] / variance, scatter * max(along_axis, 1.0))


def bad_pixels(cutout: Cutout) -> Tensor:
    """Cosmic rays, and hot and dead pixels."""
    image = cutout.image.new_tensor(cutout.filled)
    noise = cutout.noise * grain_of(image / cutout.noise, cutout.good, 1.0).scatter
    around = _quantile(image, 2, 0.5)
    struck = _hits(image, around, noise, cutout.psf)
    return (struck | _dead(image, around, noise, cutout.good)) & cutout.good


def saturated(cutout: Cutout) -> Tensor:
    """The brightest pixels, if more of them share one level than stars could give."""
    level = cutout.image.max()
    flat, star = cutout.image > (1 - _LEVEL) * level, cutout.psf.rebinned(1, 1).kernel
    usual = int((star > (1 - _LEVEL) * star.max()).sum())
    clipped = int(flat.sum()) > 2 * usual + 2 or int((cutout.image == level).sum()) > 1
    return (cutout.image > _LINEAR * level) & clipped


def hits(image: Tensor, noise: Tensor, psf: Psf) -> Tensor:
    """Bright pixels that are sharper than the PSF allows."""
    return _hits(image, _quantile(image, 2, 0.5), noise, psf)


def _hits(image: Tensor, around: Tensor, noise: Tensor, psf: Psf) -> Tensor:
    star = pad(psf.rebinned(1, 1).kernel, (1, 1, 1, 1))
    middle, height, floor = len(star) // 2, image - around, _quantile(image, 2, _FLOOR)
    star = star - _quantile(star, 2, _FLOOR)[middle, middle]
    beside = star[middle + _UP, middle + _RIGHT].reshape(2, 2).mean(1).min() / star.max()
    least = floor + _SHARPER * float(beside) * (image - floor)
    hit = (least - _sides(image).amin(0) > noise) & (height > _OUTLYING * noise)
    hit &= height > _DEAD * around  # on bright light, a slight spike is the PSF's error
    beside_one = max_pool2d(hit[None].float(), 3, 1, 1)[0] > 0
    return hit | (beside_one & (height > 3 * noise + 0.3 * around))


def _dead(image: Tensor, around: Tensor, noise: Tensor, good: Tensor) -> Tensor:
    lack = _quantile(image, 1, 0.5).minimum(around) - image
    sky = image[good].quantile(0.05)
    dead = lack > _OUTLYING * noise + _DEAD * (image + lack - sky)
    return dead & (image < sky + _OUTLYING * noise)  # a star's dark ring is dim, but not empty


def _sides(image: Tensor) -> Tensor:
    """The brighter of each pixel's two neighbours, along the rows and along the columns."""
    edged = pad(image[None], (1, 1, 1, 1), mode="replicate")[0]
    pairs = (edged[1:-1, 2:], edged[1:-1, :-2]), (edged[2:, 1:-1], edged[:-2, 1:-1])
    return torch.stack([torch.maximum(*pair) for pair in pairs])


def _quantile(image: Tensor, reach: int, share: float) -> Tensor:
    """Of the pixels within `reach` of each."""
    edged, side = pad(image[None], (reach,) * 4, mode="replicate")[0], 2 * reach + 1
    strips = edged.unfold(0, side, 1).unfold(1, side, 1).split(64)  # each is copied side^2 times
    return torch.cat([s.flatten(2).kthvalue(math.ceil(share * side**2), 2).values for s in strips])
