"""Distances and densities in a flat LCDM universe without radiation."""

import math

import numpy as np
import torch
from torch import Tensor

SPEED_OF_LIGHT = 299_792.458  # km/s
GRAVITY = 4.300917270e-6  # kpc (km/s)^2 / Msun
ARCSEC = math.pi / 648_000
# The delay in days for a time-delay distance of 1 Mpc and a Fermat potential of 1 square arcsec.
DAYS = 3.0856775814913673e19 / SPEED_OF_LIGHT / 86_400 * ARCSEC**2

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(8)


def comoving_distance(z_near: Tensor, z_far: Tensor, h0: float, omega_m: float | Tensor) -> Tensor:
    """Comoving distance in kpc between two redshifts."""
    # In s = (1 + z)^(-1/2) the integrand is so smooth that eight nodes serve any redshift.
    s_near, s_far = (1 + z_near).rsqrt(), (1 + z_far).rsqrt()
    half_width = (z_far - z_near) * (s_near * s_far) ** 2 / (2 * (s_near + s_far))
    s = (s_far + half_width)[..., None] + half_width[..., None] * s_far.new_tensor(_NODES)
    omega_m = torch.as_tensor(omega_m, dtype=s.dtype, device=s.device)[..., None]
    integrand = 2 * (omega_m + (1 - omega_m) * s.square().pow(3)).rsqrt()
    weighted = (integrand * s.new_tensor(_WEIGHTS)).sum(-1)
    return 1000 * SPEED_OF_LIGHT / h0 * half_width * weighted


def lensing_scales(
    z_lens: Tensor, z_source: Tensor, h0: float, omega_m: float
) -> tuple[Tensor, Tensor]:
    """The kpc per arcsec at the lens, and the critical surface density in Msun / kpc^2."""
    to_lens = comoving_distance(torch.zeros_like(z_lens), z_lens, h0, omega_m)
    lens_to_source = comoving_distance(z_lens, z_source, h0, omega_m)
    d_lens = to_lens / (1 + z_lens)
    constant = SPEED_OF_LIGHT**2 / (4 * math.pi * GRAVITY)
    return d_lens * ARCSEC, constant * (1 + to_lens / lens_to_source) / d_lens


def r200(m200: Tensor, z: Tensor, h0: float, omega_m: float) -> Tensor:
    """Radius in kpc within which the mean density is 200 times the critical density at z."""
    hubble_squared = (h0 / 1000) ** 2 * (omega_m * (1 + z) ** 3 + 1 - omega_m)
    return torch.exp(torch.log(GRAVITY * m200 / (100 * hubble_squared)) / 3)


def time_delay_distance(
    z_lens: Tensor, z_source: Tensor, h0: float, omega_m: float | Tensor
) -> Tensor:
    """(1 + z_lens) D_l D_s / D_ls, in Mpc."""
    to_lens = comoving_distance(torch.zeros_like(z_lens), z_lens, h0, omega_m)
    return to_lens * (1 + to_lens / comoving_distance(z_lens, z_source, h0, omega_m)) / 1000


def source_distance_ratio(z_lens: Tensor, z_source: Tensor, omega_m: float | Tensor) -> Tensor:
    """D_s / D_ls, which does not depend on H0."""
    to_lens = comoving_distance(torch.zeros_like(z_lens), z_lens, 1.0, omega_m)
    return 1 + to_lens / comoving_distance(z_lens, z_source, 1.0, omega_m)
