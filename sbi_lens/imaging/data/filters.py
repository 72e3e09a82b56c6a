"""Smoothing and peak finding, on a cutout's own device."""

import math

import torch
from torch import Tensor
from torch.nn.functional import max_pool2d, pad

from sbi_lens.physics.light.gaussians import along_axis

_MAD = 1.4826  # a Gaussian's sigma over its median absolute deviation


def smooth(images: Tensor, width: float) -> Tensor:
    """With a Gaussian of unit sum, `width` pixels wide, and nothing beyond the edges."""
    rows, columns = (torch.arange(n).to(images) for n in images.shape[-2:])
    total = float(torch.exp(-0.5 * (torch.arange(-50, 51) / width) ** 2).sum())
    return along_axis(rows, rows, width) @ images @ along_axis(columns, columns, width) / total**2


def significance(differences: Tensor, sigma: Tensor, width: float) -> Tensor:
    """The signal to noise of a Gaussian blob centred on each pixel."""
    information = smooth(sigma**-2, width / math.sqrt(2)) / (4 * math.pi * width**2)
    return smooth(differences / sigma**2, width) / (information + 1e-6 * information.max()).sqrt()


def average(image: Tensor, good: Tensor, width: float) -> Tensor:
    """Smoothed, over the good pixels alone."""
    return smooth(image * good, width) / smooth(good.to(image), width).clamp(min=0.02)


def bends(images: Tensor) -> Tensor:
    """Second differences along x, along y and across: what a change of width or shape looks like.

    They are joined along the first axis.
    """
    edged = pad(images.reshape(-1, *images.shape[-2:]), (1, 1, 1, 1), mode="replicate")
    twist = (edged[:, 2:, 2:] + edged[:, :-2, :-2] - edged[:, 2:, :-2] - edged[:, :-2, 2:]) / 4
    return torch.cat([edged[:, 1:-1].diff(2, dim=2), edged[:, :, 1:-1].diff(2, dim=1), twist])


def peaks(image: Tensor, reach: int = 1) -> Tensor:
    """Where a pixel is the highest within `reach` pixels."""
    return image == max_pool2d(image[None], 2 * reach + 1, 1, reach)[0]


def robust_scatter(values: Tensor) -> float:
    return _MAD * float((values - values.median()).abs().median())
