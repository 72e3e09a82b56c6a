"""The velocity dispersion of a spherical power-law lens, as a spectrograph sees it.

The stars follow Hernquist's profile, as in lenstronomy's Galkin. Their anisotropy, beta = 1 -
sigma_t^2 / sigma_r^2, is constant, or r^2 / (r^2 + r_ani^2) after Osipkov and Merritt. Angles are
in arcsec.
"""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.special import i0e, ndtr

from sbi_lens.physics.distances import ARCSEC, SPEED_OF_LIGHT

Anisotropy = Literal["osipkov-merritt", "constant"]
LEAST_SEEING = 0.03
_HERNQUIST = 0.551  # its scale radius, in half-light radii
_LOG_RADII = torch.linspace(-8.0, 7.0, 91, dtype=torch.float64)
_STEP = float(_LOG_RADII[1] - _LOG_RADII[0])
_NODES, _WEIGHTS = (torch.from_numpy(x) for x in np.polynomial.legendre.leggauss(24))
_SHARES, _BLUR_REACH = (_NODES + 1) / 2, 5.0


@dataclass(frozen=True)
class Aperture:
    """A circle, or with a `length` a rectangle, on the galaxy's centre, under Gaussian seeing."""

    width: float  # the diameter of a circle
    seeing: float  # FWHM
    length: float | None = None
    hole: float = 0.0  # the diameter of a circle's middle that is left out

    def weights(self) -> Tensor:
        """For each shell of stars: the share that is seen, and that share times sin^2 of the
        angle to the line of sight."""
        if self.hole:
            return (
                Aperture(self.width, self.seeing).weights()
                - Aperture(self.hole, self.seeing).weights()
            )
        sigma = max(self.seeing, LEAST_SEEING) / math.sqrt(8 * math.log(2))
        reach = math.hypot(self.width, self.length or 0) / 2 + _BLUR_REACH * sigma
        radii = _LOG_RADII.exp()[:, None]
        widest = (reach / radii).clamp(max=1).asin()
        # Four panels, since an aperture in good seeing has a sharp edge.
        sines = torch.sin(widest * (torch.arange(4)[:, None] + _SHARES).flatten() / 4)
        table = torch.linspace(0, reach, 400, dtype=torch.float64)
        shares = np.interp(radii * sines, table, self._throughput(table[:, None], sigma))
        seen = torch.tensor(shares) * sines * widest * _WEIGHTS.repeat(4)
        return torch.stack([seen.sum(1), (seen * sines**2).sum(1)]) / 8

    def _throughput(self, radius: Tensor, sigma: float) -> Tensor:
        """The share of the light at this distance from the centre that enters."""
        if self.length:
            angles = math.pi / 2 * _SHARES
            sides = ((self.width, radius * angles.cos()), (self.length, radius * angles.sin()))
            along, across = (
                ndtr((s / 2 - x) / sigma) - ndtr((-s / 2 - x) / sigma) for s, x in sides
            )
            return along * across @ _WEIGHTS / 2
        low, high = ((radius + k * _BLUR_REACH * sigma).clamp(0, self.width / 2) for k in (-1, 1))
        r = torch.lerp(low, high, _SHARES)
        rice = (
            r
            / sigma**2
            * torch.exp(-0.5 * ((r - radius) / sigma) ** 2)
            * i0e(r * radius / sigma**2)
        )
        return rice * (high - low) @ _WEIGHTS / 2


def dispersion(
    theta_e: Tensor,
    gamma: Tensor,
    r_eff: Tensor,
    anisotropy: Tensor,
    weights: Tensor,
    kind: Anisotropy = "osipkov-merritt",
) -> Tensor:
    """In km/s, for D_s / D_ls = 1 and no mass sheet; its square grows with either.

    `anisotropy` is beta, or r_ani over the half-light radius. `weights` are from an `Aperture`.
    """
    log_radii, (seen, sideways) = _LOG_RADII.to(gamma), weights.to(gamma)
    radii, slope = log_radii.exp(), gamma[..., None]
    light = radii**2 / (1 + radii / (_HERNQUIST * r_eff[..., None])) ** 3  # in each step of ln r
    if kind == "constant":
        beta = anisotropy[..., None]
        stretch = torch.exp(2 * beta * log_radii)
    else:
        stretch = 1 + (radii / (anisotropy * r_eff)[..., None]) ** 2
        beta = 1 - 1 / stretch
    # Jeans's equation: stretch rho sigma_r^2 is the integral of this over ln r, outwards.
    load = stretch * light * torch.exp((-1 - slope) * log_radii)
    beyond = load.flip(-1).cumsum(-1).flip(-1) - load / 2
    beyond += torch.gradient(load, dim=-1)[0] / 12  # Euler and Maclaurin's end correction
    radial = _STEP * beyond / stretch * radii**3
    mean = (radial * (seen - beta * sideways)).sum(-1) / (light * seen).sum(-1)
    deprojection = torch.exp(torch.lgamma(gamma / 2) - torch.lgamma((gamma - 1) / 2))
    circular = ARCSEC * theta_e ** (gamma - 1) * deprojection / (2 * math.sqrt(math.pi))
    return SPEED_OF_LIGHT * (circular * mean).sqrt()
