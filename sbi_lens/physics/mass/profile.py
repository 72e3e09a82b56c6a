"""Batches of circular mass profiles, sampled on one logarithmic grid of radii."""

from dataclasses import dataclass

import torch
from torch import Tensor

from sbi_lens.physics.tables import Axis

# ln(R / scale radius): 2 pc to 1.4 Mpc for a scale radius of 100 kpc.
LOG_RADII = Axis(-11.0, 2.64, 32)


@dataclass(frozen=True)
class Profile:
    """The enclosed mass of n galaxies as a function of radius.

    Profiles with one scale radius add and scale sample by sample, so the lens equation costs the
    same for any mix of components.
    """

    samples: Tensor  # (n, 2, radii): M(<R), and dM / d ln R
    scale_radius: Tensor  # (n,), kpc

    def __add__(self, other: "Profile") -> "Profile":
        return Profile(self.samples + other.samples, self.scale_radius)

    def __mul__(self, factor: Tensor) -> "Profile":
        return Profile(self.samples * factor[:, None, None], self.scale_radius)

    def at(self, radius: Tensor) -> tuple[Tensor, Tensor]:
        """M(<R) and d ln M / d ln R, at radii in kpc of shape (..., n)."""
        log_mass, slope = self.interpolate(torch.log(radius / self.scale_radius))
        return log_mass.exp(), slope

    def surface_density(self, radius: Tensor) -> Tensor:
        """Of a projected profile, in Msun / kpc^2."""
        mass, slope = self.at(radius)
        return mass * slope / (2 * torch.pi * radius**2)

    def interpolate(self, log_radius: Tensor) -> tuple[Tensor, Tensor]:
        """ln M and its slope at ln(R / scale radius), by a cubic Hermite spline."""
        cell, t = LOG_RADII.locate(log_radius)
        size, flat = LOG_RADII.size, self.samples.reshape(-1)
        first = cell + torch.arange(0, len(flat), 2 * size, device=flat.device)
        inner, outer, inner_ring, outer_ring = (
            flat[offset:].index_select(0, first.reshape(-1)).view(first.shape)
            for offset in (0, 1, size, size + 1)
        )
        inner_slope, outer_slope = inner_ring / inner, outer_ring / outer
        mean_slope = torch.log(outer / inner) / LOG_RADII.step
        cubic = inner_slope + outer_slope - 2 * mean_slope
        quadratic = mean_slope - inner_slope - cubic
        bend = torch.addcmul(quadratic, cubic, t)
        chord = torch.addcmul(inner_slope, bend, t)
        log_mass = torch.addcmul(inner.log(), chord, t, value=LOG_RADII.step)
        return log_mass, torch.addcmul(chord, torch.addcmul(bend, cubic, t), t)


@dataclass(frozen=True)
class Mass:
    """One mass as lensing feels it, within cylinders, and as the stars do, within spheres."""

    projected: Profile
    spherical: Profile

    def __add__(self, other: "Mass") -> "Mass":
        return Mass(self.projected + other.projected, self.spherical + other.spherical)

    def __mul__(self, factor: Tensor) -> "Mass":
        return Mass(self.projected * factor, self.spherical * factor)
