"""What a mass gives to see, beyond its images: a power-law model's slope, and a cross-section."""

import math
from functools import cache

import numpy as np
import torch
from torch import Tensor

from sbi_lens.physics.circular import CircularLens, Selection
from sbi_lens.physics.jeans import Aperture
from sbi_lens.physics.tables import Axis, Table
from sbi_lens.population.selection.settings import Fibre

_SIDES = (1.3, 0.7)  # where arcs usually lie, in Einstein radii
_STEPS = (0.0, 0.15, 0.3, 0.5, 0.75, 1.0)  # of the inner image, from the ring to its limit


def power_law_slope(lens: CircularLens, ring: Tensor) -> Tensor:
    """The slope of the power law with the same ratio of radial magnifications across the ring.

    No mass sheet changes that ratio, so it is what arcs measure (Sonnenfeld 2018; Kochanek 2020).
    For a power law, 1 / mu_r = 1 - (2 - gamma) (theta / theta_E)^(1 - gamma).
    """
    outer, inner = lens.at(ring * ring.new_tensor(_SIDES)[:, None])[1]
    log_ratio = (inner / outer).clamp(0.45, 2.1).log()
    slope = torch.zeros_like(log_ratio)
    for coefficient in _slope_of_ratio():
        slope = slope * log_ratio + coefficient
    return slope


@cache
def _slope_of_ratio() -> list[float]:
    gamma = np.linspace(0.705, 3.2, 100)
    outer, inner = (1 - (2 - gamma) * side ** (1 - gamma) for side in _SIDES)
    return np.polyfit(np.log(inner / outer), gamma, 5).tolist()


def source_limit(
    lens: CircularLens, ring: Tensor, faint: Selection, fibre: Fibre | None, kpc_per_arcsec: Tensor
) -> Tensor:
    """The radius, in kpc, of the disc of sources that a survey can find.

    Within it the second image is bright enough, and both images put enough light into the fibre.
    An image at x has |mu| beta = x |mu_r|, which stays finite as the source nears the axis.
    """
    if fibre is None:
        return faint.beta_max
    inner = torch.lerp(ring, faint.inner_limit, ring.new_tensor(_STEPS)[:, None])
    mean, inner_radial = lens.at(inner)
    beta, outer = (mean - 1) * inner, 2 * ring - inner
    for _ in range(2):
        mean, outer_radial = lens.at(outer)
        outer = outer + (beta - (1 - mean) * outer) / outer_radial
    radii, radial = torch.stack([outer, inner]), torch.stack([outer_radial, inner_radial])
    axis, table = _throughput(fibre, ring.device)
    entering = table((radii / kpc_per_arcsec).clamp(0, axis.high).flatten()).view_as(radii)
    margin = (entering * radii / radial.clamp(min=0.05)).sum(0) - fibre.min_magnification * beta
    before, after = margin[:-1].clamp(min=0), margin[1:].clamp(max=0)
    shares = (before / (before - after + 1e-20)).where((margin[:-1] > 0).cummin(0)[0], 0.0)
    return (shares * beta.diff(dim=0)).sum(0)


def cross_section(limit: Tensor, source_radius: Tensor) -> Tensor:
    """In square arcsec. A source that only reaches into that disc is found too."""
    return math.pi * (limit + source_radius).square()


@cache
def _throughput(fibre: Fibre, device: torch.device) -> tuple[Axis, Table]:
    aperture = Aperture(2 * fibre.radius, fibre.seeing)
    axis = Axis(0.0, aperture.reach, 400)
    return axis, Table(aperture.throughput(axis.values())[:, None], axis, device=device)
