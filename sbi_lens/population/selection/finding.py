"""The chance that a survey finds a lens, and that the fit of its image succeeds."""

import math

import torch
from torch import Tensor

from sbi_lens.physics.distances import ARCSEC, SPEED_OF_LIGHT
from sbi_lens.population.mocks import exp10
from sbi_lens.runtime.columns import Columns

# The logistic function as three normal ones, each a share and a scale (Monahan & Stefanski 1992).
_PROBITS = ((0.252201578, 0.907930837), (0.585225059, 0.577787276), (0.162573363, 0.364037729))


def isothermal_radius(sigma_v: Tensor, distance_ratio: Tensor) -> Tensor:
    """4 pi (sigma / c)^2 D_ls / D_s, in arcsec."""
    return 4 * math.pi / (ARCSEC * SPEED_OF_LIGHT**2) * sigma_v.square() * distance_ratio


def finding_logit(hyper: Columns, radius: Tensor) -> Tensor:
    """P = 1 / (1 + exp(-a (theta - theta_0))), as in Sonnenfeld 2024, Eq. 22."""
    return exp10(hyper["log_a"]) * (radius - hyper["theta_0"])


def mean_finding(hyper: Columns, radius: Tensor, error: Tensor) -> Tensor:
    """P, averaged over a Gaussian error in the radius."""
    blur, logit = (exp10(hyper["log_a"]) * error).square(), finding_logit(hyper, radius)
    parts = (
        share / 2 * torch.erfc(-logit * torch.rsqrt(2 * blur + 2 / scale**2))
        for share, scale in _PROBITS
    )
    return sum(parts, torch.zeros_like(logit))


def fitting_logit(hyper: Columns, ring: Tensor, r_eff: Tensor) -> Tensor:
    """Of a status of `ok`, from the Einstein radius and the half-light radius in arcsec."""
    return hyper["mu_ok"] + hyper["xi_ok"] * r_eff.log() + hyper["beta_ok"] * ring.log()
