"""Gaussians, from which flexible galaxies and sources are summed."""

import math

import torch
from scipy.optimize import nnls
from torch import Tensor

from sbi_lens.physics.mass.power_law import per_row

_FAINTEST = -40.0  # log2; products of smaller numbers are denormal, and would slow a CPU down
_CACHED = 2**17  # values that stay in a CPU's cache from one operation to the next
_HALF = -0.5 / math.log(2)


def rounded(x: Tensor, y: Tensor, e1: Tensor, e2: Tensor) -> tuple[Tensor, Tensor]:
    """Offsets in the frame of equal area where an ellipse is a circle, as in lenstronomy."""
    e1, e2 = per_row(e1, x), per_row(e2, x)
    stretch = (1 - e1**2 - e2**2).rsqrt()
    return stretch * ((1 - e1) * x - e2 * y), stretch * ((1 + e1) * y - e2 * x)


def concentric(x: Tensor, y: Tensor, e1: Tensor, e2: Tensor, widths: Tensor) -> Tensor:
    """exp(-R^2 / 2 width^2) at offsets of shape (scenes, ...), as (scenes, widths, ...)."""
    u, v = rounded(x, y, e1, e2)
    fall = (_HALF / widths**2).reshape(-1, *[1] * (x.ndim - 1))
    return ((u * u + v * v)[:, None] * fall).clamp_(min=_FAINTEST).exp2_()


def decomposed(radii: Tensor, brightness: Tensor) -> tuple[Tensor, Tensor]:
    """The fluxes and widths of concentric Gaussians that sum to a falling profile."""
    widths, weights = radii[::7], 1 / (brightness + 1e-4 * brightness[0])
    design = torch.exp(-0.5 * (radii[:, None] / widths) ** 2) * weights[:, None]
    peaks = nnls(design.cpu().numpy(), (brightness * weights).cpu().numpy(), maxiter=1000)[0]
    fluxes = 2 * math.pi * widths**2 * widths.new_tensor(peaks)
    return fluxes[fluxes > 0], widths[fluxes > 0]


def scattered(x: Tensor, y: Tensor, centres: Tensor, widths: Tensor, peaks: Tensor) -> Tensor:
    """Round Gaussians at complex centres, as (centres, points). The exponents are one product."""
    powers = torch.stack([x * x + y * y, x, y, torch.ones_like(x)])
    factors = [torch.ones_like(widths), -2 * centres.real, -2 * centres.imag, centres.abs() ** 2]
    rows = torch.stack(factors, 1) * (_HALF / widths**2)[:, None]
    values, size = x.new_empty(len(rows), len(x)), max(_CACHED // len(x), 1)
    parts = zip(rows.split(size), peaks.split(size), values.split(size), strict=True)
    for part, heights, out in parts if x.is_cpu else [(rows, peaks, values)]:
        torch.mm(part, powers, out=out).clamp_(min=_FAINTEST).exp2_().mul_(heights[:, None])
    return values


def along_axis(places: Tensor, nodes: Tensor, width: float) -> Tensor:
    """One factor of the Gaussians on a square grid, as (nodes, places)."""
    return (places - nodes[:, None]).square_().mul_(_HALF / width**2).clamp_(min=_FAINTEST).exp2_()
