"""An NFW halo that its stars contract, with any efficiency (Sonnenfeld 2025, A&A 697, A95).

A shell that began at r_i ends at the r where

    r_i (1 + e f) M_NFW(r_i) = r [M_NFW(r_i) + e M*(<r)],

for the efficiency e and f = M* / M200. With e = 1 this is Blumenthal et al. 1986's adiabatic
contraction. Stars enter only as e M*.
"""

import torch
from torch import Tensor

from sbi_lens.physics.mass.profile import LOG_RADII, Profile

_NEWTON_STEPS = 3  # the slope of the equation stays between 1 and 3, so it is nearly linear


def contracted_nfw(
    m200: Tensor, r200: Tensor, concentration: Tensor, unit: Tensor, stars: Profile | None
) -> Profile:
    """The halo's mass in spheres, on radii in this `unit`. `stars` is e M*(<r), on the same."""
    norm = (m200 / _nfw(concentration)[0])[:, None]
    start = LOG_RADII.values().to(m200) + torch.log(unit * concentration / r200)[:, None]
    if stars is None:
        mass, slope = _nfw(start.exp())
        return Profile(torch.stack([mass, mass * slope], 1) * norm[..., None], unit)
    star_mass, star_shells = (stars.samples / norm[..., None]).unbind(1)
    bare = start = start - torch.log1p(stars.samples[:, :1, -1] / m200[:, None])  # ln(r_i / r_s)
    for _ in range(_NEWTON_STEPS):
        mass, slope = _nfw(start.exp())
        total = mass + star_mass
        start = start + (bare - start + torch.log(total / mass)) / (1 + slope * star_mass / total)
    mass, slope = _nfw(start.exp())
    total = mass + star_mass
    stretch = (total + star_shells) / total.addcmul(slope, star_mass)  # d ln r_i / d ln r
    mass = mass * norm
    return Profile(torch.stack([mass, mass * slope * stretch], 1), unit)


def _nfw(x: Tensor) -> tuple[Tensor, Tensor]:
    """ln(1 + x) - x / (1 + x), and its logarithmic slope."""
    w = x / (1 + x)
    square = w * w
    # The two terms cancel at small x, where the series, a lower bound, takes over.
    series = square * (0.5 + w * (1 / 3 + 0.25 * w))
    mass = torch.maximum(series, torch.add(torch.log1p(x), w, alpha=-1 - 4e-7))
    return mass, square / mass
