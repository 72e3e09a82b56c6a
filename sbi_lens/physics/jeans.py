"""The velocity dispersion of a spherical lens, as a spectrograph sees it.

The stars' anisotropy, beta = 1 - sigma_t^2 / sigma_r^2, is constant, or r^2 / (r^2 + r_ani^2) after
Osipkov and Merritt. Angles are in arcsec.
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
LOG_ANGLES = torch.linspace(-8.0, 7.0, 91, dtype=torch.float64)
_STEP = float(LOG_ANGLES[1] - LOG_ANGLES[0])
_NODES, _WEIGHTS = (torch.from_numpy(x) for x in np.polynomial.legendre.leggauss(24))
_SHARES, _BLUR_REACH = (_NODES + 1) / 2, 5.0


@dataclass(frozen=True)
class Aperture:
    """A circle, or with a `length` a rectangle, on the galaxy's centre, under Gaussian seeing."""

    width: float  # the diameter of a circle
    seeing: float  # FWHM
    length: float | None = None
    hole: float = 0.0  # the diameter of a circle's middle that is left out

    @property
    def reach(self) -> float:
        """The distance from the centre beyond which no light enters."""
        return math.hypot(self.width, self.length or 0) / 2 + _BLUR_REACH * self._sigma

    @property
    def _sigma(self) -> float:
        return max(self.seeing, LEAST_SEEING) / math.sqrt(8 * math.log(2))

    def weights(self) -> Tensor:
        """For each shell of stars: the share that is seen, and that share times sin^2 of the
        angle to the line of sight."""
        if self.hole:
            return (
                Aperture(self.width, self.seeing).weights()
                - Aperture(self.hole, self.seeing).weights()
            )
        reach = self.reach
        radii = LOG_ANGLES.exp()[:, None]
        widest = (reach / radii).clamp(max=1).asin()
        # Four panels, since an aperture in good seeing has a sharp edge.
        sines = torch.sin(widest * (torch.arange(4)[:, None] + _SHARES).flatten() / 4)
        table = torch.linspace(0, reach, 400, dtype=torch.float64)
        shares = np.interp(radii * sines, table, self.throughput(table))
        seen = torch.tensor(shares) * sines * widest * _WEIGHTS.repeat(4)
        return torch.stack([seen.sum(1), (seen * sines**2).sum(1)]) / 8

    def throughput(self, radius: Tensor) -> Tensor:
        """The share of the light at these distances from the centre that enters."""
        radius, sigma = radius[:, None], self._sigma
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
    """Of a power law with Hernquist's stars, as in lenstronomy's Galkin.

    In km/s, for D_s / D_ls = 1 and no mass sheet; its square grows with either. `anisotropy` is
    beta, or r_ani over the half-light radius. `weights` are from an `Aperture`.
    """
    log_radii, size = LOG_ANGLES.to(gamma), r_eff[..., None]
    light = torch.exp(2 * log_radii) / (1 + log_radii.exp() / (_HERNQUIST * size)) ** 3
    orbits = anisotropy[..., None] * (1 if kind == "constant" else size)
    kernel = jeans_kernel(light, orbits, weights.to(gamma), kind)
    mean = (kernel * torch.exp((2 - gamma[..., None]) * log_radii)).sum(-1)
    deprojection = torch.exp(torch.lgamma(gamma / 2) - torch.lgamma((gamma - 1) / 2))
    circular = ARCSEC * theta_e ** (gamma - 1) * deprojection / (2 * math.sqrt(math.pi))
    return SPEED_OF_LIGHT * (circular * mean).sqrt()


def jeans_kernel(light: Tensor, orbits: Tensor, weights: Tensor, kind: Anisotropy) -> Tensor:
    """K on LOG_ANGLES, such that the squared dispersion is sum_r K(r) G M(<r) / r.

    `light` is dL / d ln r on those shells, and `orbits` (..., 1) is beta or r_ani. With
    d ln f / d ln r = 2 beta, Jeans's equation makes f rho sigma_r^2 the integral of f rho G M / r
    over ln r, outwards. Summed over an aperture's `weights` (s, t), and in the other order,

        K(r) = f rho (integral within r of r^3 (s - beta t) / f, d ln r) / (sum of s dL / d ln r).
    """
    log_radii, (seen, sideways) = LOG_ANGLES.to(light), weights
    if kind == "constant":
        beta, stretch = orbits, torch.exp(2 * orbits * log_radii)
    else:
        stretch = 1 + (log_radii.exp() / orbits) ** 2
        beta = 1 - 1 / stretch
    volume = torch.exp(3 * log_radii) / stretch
    load = volume * (seen - beta * sideways)
    within = load.cumsum(-1) - load / 2
    within -= torch.gradient(load, dim=-1)[0] / 12  # Euler and Maclaurin's end correction
    return _STEP * within * light / (volume * (light * seen).sum(-1, keepdim=True))
