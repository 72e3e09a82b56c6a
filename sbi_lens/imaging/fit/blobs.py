"""Patches of light that may be neighbouring galaxies, because they are not drawn out into arcs."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sbi_lens.imaging.data.cutout import Cutout
from sbi_lens.imaging.data.filters import average, peaks, significance
from sbi_lens.imaging.data.noise import PixelNoise
from sbi_lens.imaging.fit.foreground import blob_width

_SIGNIFICANT, _MOST_BLOBS, _NEAREST = 6.0, 12, 0.5  # sigma; a count; arcsec from the lens
_MOST_STRETCHED = 1.7  # its length around the lens over its width
_LARGEST, _STEPS = 0.45, 10  # arcsec, for the window that its shape is measured under


@dataclass(frozen=True)
class Blob:
    position: complex
    reach: float  # arcsec, within which it shows
    pixels: Tensor  # whether each is within that


def find_blobs(
    cutout: Cutout,
    left: Tensor,
    sigma: Tensor,
    centre: complex,
    nearest: float = _NEAREST,
    round_only: bool = True,
) -> list[Blob]:
    """From the most significant down. `left` is the image less the lens's light and the sky."""
    width, found = blob_width(cutout), list[Blob]()
    strength = significance(left, sigma, width)
    strength = (strength * peaks(strength) * ((cutout.grid - centre).abs() > nearest)).flatten()
    top = strength.topk(min(_MOST_BLOBS, len(strength)))
    filled = left.where(cutout.good, average(left, cutout.good, width))
    for height, index in zip(top.values.tolist(), top.indices.tolist(), strict=True):
        position = complex(cutout.grid.flatten()[index])
        if height < _SIGNIFICANT or any(abs(position - b.position) < b.reach for b in found):
            continue
        outward = (position - centre) / abs(position - centre)
        offset = (cutout.grid - position) / outward
        across, along = _widths(filled, offset, width * cutout.pixel_scale)
        if along < _MOST_STRETCHED * across or not round_only:
            reach = max(across, along) * (1.0 + 0.6 * math.log(height))
            found.append(Blob(position, reach, offset.abs() < reach))
    return found


def without(noise: PixelNoise, blobs: list[Blob]) -> PixelNoise:
    """With next to no weight on their pixels."""
    if not blobs:
        return noise
    masked = torch.stack([blob.pixels for blob in blobs]).any(0)
    return replace(noise, sigma=noise.sigma.where(~masked, 1e3 * noise.sigma))


def _widths(image: Tensor, offset: Tensor, least: float) -> list[float]:
    """Along the real and the imaginary axis: those of the Gaussian window that matches the blob.

    Under its own window, a Gaussian's second moments are half its variances.
    """
    near = offset.abs() < 3 * _LARGEST
    squares, image = torch.view_as_real(offset[near]).square(), image[near]
    variances = image.new_full((2,), least**2)
    for _ in range(_STEPS):
        weights = image * torch.exp(-0.5 * (squares @ (1 / variances)).clamp(max=40))
        variances = (2 * weights @ squares / weights.sum()).clamp(0.4 * least**2, _LARGEST**2)
    return variances.sqrt().nan_to_num(least).tolist()
