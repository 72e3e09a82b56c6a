"""Distances and densities in a flat universe of matter and dark energy, without radiation."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

SPEED_OF_LIGHT = 299_792.458  # km/s
GRAVITY = 4.300917270e-6  # kpc (km/s)^2 / Msun
ARCSEC = math.pi / 648_000
# The delay in days for a time-delay distance of 1 Mpc and a Fermat potential of 1 square arcsec.
DAYS = 3.0856775814913673e19 / SPEED_OF_LIGHT / 86_400 * ARCSEC**2

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(8)


@dataclass(frozen=True)
class Cosmology:
    """H(z)^2 = h0^2 [omega_m (1 + z)^3 + (1 - omega_m) (1 + z)^(3 + 3 w)]; w = -1 is LCDM.

    Parameters that are tensors broadcast against the redshifts.
    """

    h0: float | Tensor
    omega_m: float | Tensor
    w: float | Tensor = -1.0

    def comoving_distance(self, z_near: Tensor, z_far: Tensor) -> Tensor:
        """In kpc, between two redshifts."""
        # In s = (1 + z)^(-1/2) the integrand is so smooth that eight nodes serve any redshift.
        s_near, s_far = (1 + z_near).rsqrt(), (1 + z_far).rsqrt()
        half_width = (z_far - z_near) * (s_near * s_far) ** 2 / (2 * (s_near + s_far))
        s = (s_far + half_width)[..., None] + half_width[..., None] * s_far.new_tensor(_NODES)
        omega_m = torch.as_tensor(self.omega_m, dtype=s.dtype, device=s.device)[..., None]
        power = -3 * (self.w[..., None] if isinstance(self.w, Tensor) else self.w)
        integrand = 2 * (omega_m + (1 - omega_m) * s.square().pow(power)).rsqrt()
        weighted = (integrand * s.new_tensor(_WEIGHTS)).sum(-1)
        return 1000 * SPEED_OF_LIGHT / self.h0 * half_width * weighted

    def angular_distance(self, z: Tensor) -> Tensor:
        """In Mpc."""
        return self.comoving_distance(torch.zeros_like(z), z) / (1000 * (1 + z))

    def kpc_per_arcsec(self, z: Tensor) -> Tensor:
        return 1000 * ARCSEC * self.angular_distance(z)

    def lensing_scales(self, z_lens: Tensor, z_source: Tensor) -> tuple[Tensor, Tensor]:
        """The kpc per arcsec at the lens, and the critical surface density in Msun / kpc^2."""
        to_lens, ratio = self._to_lens_and_ratio(z_lens, z_source)
        d_lens = to_lens / (1 + z_lens)
        return d_lens * ARCSEC, SPEED_OF_LIGHT**2 / (4 * math.pi * GRAVITY) * ratio / d_lens

    def time_delay_distance(self, z_lens: Tensor, z_source: Tensor) -> Tensor:
        """(1 + z_lens) D_l D_s / D_ls, in Mpc."""
        to_lens, ratio = self._to_lens_and_ratio(z_lens, z_source)
        return to_lens * ratio / 1000

    def source_distance_ratio(self, z_lens: Tensor, z_source: Tensor) -> Tensor:
        """D_s / D_ls, which does not depend on H0."""
        return self._to_lens_and_ratio(z_lens, z_source)[1]

    def r200(self, m200: Tensor, z: Tensor) -> Tensor:
        """Radius in kpc within which the mean density is 200 times the critical density at z."""
        dark_energy = (1 - self.omega_m) * (1 + z) ** (3 + 3 * self.w)
        hubble_squared = (self.h0 / 1000) ** 2 * (self.omega_m * (1 + z) ** 3 + dark_energy)
        return torch.exp(torch.log(GRAVITY * m200 / (100 * hubble_squared)) / 3)

    def _to_lens_and_ratio(self, z_lens: Tensor, z_source: Tensor) -> tuple[Tensor, Tensor]:
        to_lens = self.comoving_distance(torch.zeros_like(z_lens), z_lens)
        return to_lens, 1 + to_lens / self.comoving_distance(z_lens, z_source)
