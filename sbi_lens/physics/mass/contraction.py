"""An NFW halo that its stars contract, with an efficiency e from 0 to 1.

The stars enter only as e M*(<r). Every profile here is of the mass in spheres.
"""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

from sbi_lens.physics.mass.profile import LOG_RADII, Profile

Recipe = Literal["adiabatic", "simulated"]
BARYON_FRACTION = 0.157
_NEWTON_STEPS = 3  # the slope of the equation stays between 1 and 3, so it is nearly linear


def contracted_nfw(
    m200: Tensor,
    r200: Tensor,
    concentration: Tensor,
    unit: Tensor,
    stars: Profile | None,
    recipe: Recipe,
) -> Profile:
    """On radii in this `unit`, as are those of `stars`, which is e M*(<r)."""
    norm = m200 / _nfw(concentration)[0]
    log_x = LOG_RADII.values().to(m200) + torch.log(unit * concentration / r200)[:, None]
    if stars is None:
        mass, slope = _nfw(log_x.exp())
        return Profile(torch.stack([mass, mass * slope], 1), unit) * norm
    star_mass, star_shells = (stars * (1 / norm)).samples.unbind(1)
    if recipe == "adiabatic":
        log_x = log_x - torch.log1p(stars.samples[:, :1, -1] / m200[:, None])
    contract: Callable = _adiabatic if recipe == "adiabatic" else _simulated
    return Profile(torch.stack(contract(log_x, star_mass, star_shells), 1), unit) * norm


def simulated_shells(
    mass: Tensor, shells: Tensor, star_mass: Tensor, star_shells: Tensor
) -> tuple[Tensor, Tensor]:
    """M and dM / d ln r of Cautun et al. 2020's fit to simulations, from those without stars:

    M = M_NFW [0.45 + 0.38 (eta + 1.16)^0.53],    eta = (M* / M_NFW) (1 - f_bar) / f_bar.
    """
    baryons = (1 - BARYON_FRACTION) / BARYON_FRACTION
    eta = baryons * star_mass / mass
    boost = 0.38 * torch.exp(0.53 * torch.log(eta + 1.16))
    growth = 0.53 * boost / (eta + 1.16) * (baryons * star_shells - eta * shells)
    return mass * (0.45 + boost), shells * (0.45 + boost) + growth


def _simulated(log_x: Tensor, star_mass: Tensor, star_shells: Tensor) -> tuple[Tensor, Tensor]:
    """As in Sonnenfeld & Cautun 2021's mock, the density never falls below NFW's."""
    bare, slope = _nfw(log_x.exp())
    mass, shells = simulated_shells(bare, bare * slope, star_mass, star_shells)
    lacking = (1 - shells / (bare * slope)).clamp(min=0)
    between = (lacking[:, 1:] + lacking[:, :-1]) / 2 * bare.diff()
    refilled = torch.cat([lacking[:, :1] * bare[:, :1], between], 1).cumsum(1)
    return mass + refilled, shells.maximum(bare * slope)


def _adiabatic(log_x: Tensor, star_mass: Tensor, star_shells: Tensor) -> tuple[Tensor, Tensor]:
    """A shell that began at r_i ends at the r where (Sonnenfeld 2025, A&A 697, A95)

        r_i (1 + e M* / M200) M_NFW(r_i) = r [M_NFW(r_i) + e M*(<r)].

    With e = 1 this is Blumenthal et al. 1986. `log_x` is ln(r_i / r_s) if no stars lay within r.
    """
    start = log_x
    for _ in range(_NEWTON_STEPS):
        mass, slope = _nfw(start.exp())
        total = mass + star_mass
        start = start + (log_x - start + torch.log(total / mass)) / (1 + slope * star_mass / total)
    mass, slope = _nfw(start.exp())
    total = mass + star_mass
    return mass, mass * slope * (total + star_shells) / total.addcmul(slope, star_mass)


def _nfw(x: Tensor) -> tuple[Tensor, Tensor]:
    """ln(1 + x) - x / (1 + x), and its logarithmic slope."""
    w = x / (1 + x)
    square = w * w
    # The two terms cancel at small x, where the series, a lower bound, takes over.
    series = square * (0.5 + w * (1 / 3 + 0.25 * w))
    mass = torch.maximum(series, torch.add(torch.log1p(x), w, alpha=-1 - 4e-7))
    return mass, square / mass
