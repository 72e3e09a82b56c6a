"""Sersic stars of unit total mass. An index of 4 is Sonnenfeld & Cautun 2021's Eq. 11.

The surface density is proportional to exp(-u), with u = b (R / R_e)^(1 / n).
"""

import math
from functools import cache

import torch
from scipy.special import gammaincinv
from torch import Tensor

from sbi_lens.physics.mass.profile import LOG_RADII, Mass, Profile
from sbi_lens.physics.mass.projection import accumulate, sight_line
from sbi_lens.physics.tables import Axis, Table

LOG_INDICES = Axis(math.log(0.5), math.log(16), 31)  # an index of 4 is one of its values
_LOG_SIZES = Axis(-10.0, 4.0, 2801)  # ln(R_e / scale radius)
# Sizes step by a whole part of the radii's step, so that one long row serves them all, shifted.
_PARTS = 22
_SERSIC_SIZES = Axis(-10.0, -10.0 + 700 * LOG_RADII.step / _PARTS, 701)


def de_vaucouleurs(r_eff: Tensor, scale_radius: Tensor) -> Profile:
    """Projected mass of a unit stellar mass, on the radii of a halo with this scale radius."""
    return Profile(_table(r_eff.device)(torch.log(r_eff / scale_radius)), scale_radius)


def sersic_stars(r_eff: Tensor, index: Tensor, scale_radius: Tensor) -> Mass:
    """The same for any index from 0.5 to 16, and in spheres too."""
    samples = _sersic_table(r_eff.device)(index.log(), torch.log(r_eff / scale_radius))
    return Mass(*(Profile(part.contiguous(), scale_radius) for part in samples.unbind(1)))


def stellar_shells(log_radius: Tensor, index: float = 4.0) -> Tensor:
    """dM / d ln r in three dimensions at ln(r / R_e), by Abel's inversion."""
    cosh, weights = sight_line()
    u = _depth(log_radius[..., None] + cosh.log(), index)
    return (_ring(u, index) * u / cosh**3 * weights).sum(-1) * 2 / (math.pi * index)


def _depth(log_radius: Tensor, index: float) -> Tensor:
    """u, with the b that puts half of the mass inside R_e."""
    return float(gammaincinv(2 * index, 0.5)) * torch.exp(log_radius / index)


def _ring(u: Tensor, index: float) -> Tensor:
    """dM / d ln R in projection."""
    return torch.exp(2 * index * u.log() - u) / (index * math.gamma(2 * index))


def _projected(log_radius: Tensor, index: float) -> Tensor:
    u = _depth(log_radius, index)
    enclosed = torch.special.gammainc(torch.full_like(u, 2 * index), u)
    ring = _ring(u, index).clamp(min=1e-12)  # arithmetic on subnormal numbers is slow
    return torch.stack([enclosed, ring], -2)


@cache
def _table(device: torch.device) -> Table:
    log_radii = LOG_RADII.values() - _LOG_SIZES.values()[:, None]
    return Table(_projected(log_radii, 4.0), _LOG_SIZES, device=device)


@cache
def _sersic_table(device: torch.device) -> Table:
    reach = _PARTS * (LOG_RADII.size - 1)
    low, high = LOG_RADII.low - _SERSIC_SIZES.high, LOG_RADII.high - _SERSIC_SIZES.low
    span, rows = Axis(low, high, reach + _SERSIC_SIZES.size), []
    for index in LOG_INDICES.values().exp().tolist():
        shells = stellar_shells(span.values(), index)
        in_spheres = torch.stack([accumulate(shells, span.step), shells]).clamp(min=1e-24)
        both = torch.stack([_projected(span.values(), index), in_spheres])
        rows.append(both.unfold(-1, reach + 1, 1)[..., ::_PARTS].movedim(2, 0).flip(0))
    return Table(torch.stack(rows), LOG_INDICES, _SERSIC_SIZES, device=device)
