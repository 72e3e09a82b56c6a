"""Dark matter haloes. Equation numbers are those of Sonnenfeld & Cautun 2021."""

import math
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from sbi_lens.physics.mass.contraction import simulated_shells
from sbi_lens.physics.mass.profile import Profile
from sbi_lens.physics.mass.projection import LOG_SHELLS, accumulate, in_cylinders, in_spheres
from sbi_lens.physics.mass.stars import stellar_shells
from sbi_lens.physics.tables import Axis, Table

APERTURE = 5.0  # kpc: the radius within which M_DM,5 is projected
SLOPES = Axis(0.0, 2.5, 1251)

# Sizes step by two shells, so that one row of stellar shells serves them all, shifted.
_LOG_SIZES = Axis(-7.0, -7.0 + 2 * 116 * LOG_SHELLS.step, 117)  # ln(R_e / r_s)
_LOG_MASS_RATIOS = Axis(-9.0, 3.0, 121)  # ln(M* / 4 pi rho_0 r_s^3)


def gnfw(slope: Tensor, scale_radius: Tensor) -> Profile:
    """Projected mass of a generalised NFW halo (Eq. 20), in units of 4 pi rho_0 r_s^3."""
    return Profile(_gnfw_table(in_cylinders, slope.device)(slope), scale_radius)


def gnfw_in_spheres(slope: Tensor, scale_radius: Tensor) -> Profile:
    """The same halo's mass in three dimensions."""
    return Profile(_gnfw_table(in_spheres, slope.device)(slope), scale_radius)


def aperture_mass(halo: Profile) -> Tensor:
    """M_DM,5."""
    return halo.at(torch.full_like(halo.scale_radius, APERTURE))[0]


def contracted(
    m200: Tensor, r200: Tensor, concentration: float, stellar_mass: Tensor, r_eff: Tensor
) -> Profile:
    """Projected mass of an NFW halo contracted by its stars (Cautun et al. 2020; Eq. 19)."""
    scale_radius = r200 / concentration
    unit_mass = m200 / (math.log1p(concentration) - concentration / (1 + concentration))
    table = _contracted_table(m200.device)
    samples = table(torch.log(r_eff / scale_radius), torch.log(stellar_mass / unit_mass))
    return Profile(samples, scale_radius) * unit_mass


def _gnfw_shells(slope: Tensor | float) -> Tensor:
    return torch.sigmoid(LOG_SHELLS.values()) ** (3 - slope)


@cache
def _gnfw_table(enclose: Callable[[Tensor], Tensor], device: torch.device) -> Table:
    return Table(enclose(_gnfw_shells(SLOPES.values()[:, None])), SLOPES, device=device)


@cache
def _contracted_table(device: torch.device) -> Table:
    nfw_shells = _gnfw_shells(1.0)
    nfw_mass = accumulate(nfw_shells)
    span = Axis(
        LOG_SHELLS.low - _LOG_SIZES.high,
        LOG_SHELLS.high - _LOG_SIZES.low,
        LOG_SHELLS.size + 2 * (_LOG_SIZES.size - 1),
    )
    all_shells = stellar_shells(span.values()).clamp(min=1e-100)
    stars = torch.stack([accumulate(all_shells), all_shells])
    ratios, rows = _LOG_MASS_RATIOS.values().exp()[:, None], []
    for star_mass, star_shells in stars.unfold(1, LOG_SHELLS.size, 2).flip(1).unbind(1):
        shells = simulated_shells(nfw_mass, nfw_shells, ratios * star_mass, ratios * star_shells)[1]
        # The published mock has no factor (1 - f_bar) here, and never falls below NFW.
        rows.append(torch.maximum(shells, nfw_shells))
    return Table(in_cylinders(torch.stack(rows)), _LOG_SIZES, _LOG_MASS_RATIOS, device=device)
