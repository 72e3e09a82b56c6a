"""De Vaucouleurs stars of unit total mass (Sonnenfeld & Cautun 2021, Eq. 11)."""

import math
from functools import cache

import torch
from torch import Tensor

from sbi_lens.physics.mass.profile import LOG_RADII, Profile
from sbi_lens.physics.mass.projection import sight_line
from sbi_lens.physics.tables import Axis, Table

_B = 7.669249443  # puts half of the mass inside R_e
_LOG_SIZES = Axis(-10.0, 4.0, 2801)  # ln(R_e / scale radius)


def de_vaucouleurs(r_eff: Tensor, scale_radius: Tensor) -> Profile:
    """Projected mass of a unit stellar mass, on the radii of a halo with this scale radius."""
    return Profile(_table(r_eff.device)(torch.log(r_eff / scale_radius)), scale_radius)


def stellar_shells(log_radius: Tensor) -> Tensor:
    """dM / d ln r in three dimensions at ln(r / R_e), by Abel's inversion."""
    cosh, weights = sight_line()
    u = _depth(log_radius[..., None] + cosh.log())
    return (_ring(u) * u / cosh**3 * weights).sum(-1) / (2 * math.pi)


def _depth(log_radius: Tensor) -> Tensor:
    return _B * torch.exp(log_radius / 4)


def _ring(u: Tensor) -> Tensor:
    """dM / d ln R in projection, where the surface density is proportional to exp(-u)."""
    return torch.exp(8 * u.log() - u) / (4 * math.gamma(8))


@cache
def _table(device: torch.device) -> Table:
    u = _depth(LOG_RADII.values() - _LOG_SIZES.values()[:, None])
    enclosed = torch.special.gammainc(torch.full_like(u, 8), u)
    ring = _ring(u).clamp(min=1e-12)  # arithmetic on subnormal numbers is slow
    return Table(torch.stack([enclosed, ring], -2), _LOG_SIZES, device=device)
