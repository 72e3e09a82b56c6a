"""An elliptical power-law lens with external shear: lenstronomy's EPL and SHEAR.

A lens is columns `theta_e`, `gamma`, `e1`, `e2`, `gamma1` and `gamma2`, one row each. Positions are
in arcsec from its centre, about which the shear acts too, and have the rows as their first axis.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

Lens = Mapping[str, Tensor]
MASS = ("theta_e", "gamma", "e1", "e2", "gamma1", "gamma2")

_SERIES_ERROR = {torch.float32: 3e-7, torch.float64: 1e-11}
_MOST_ELLIPTICAL = 0.85  # an axis ratio of 0.08; it only limits the length of the series
_LEAST_RADIUS_SQUARED = 1e-18


def per_row(values: Tensor, like: Tensor) -> Tensor:
    """One value a row, shaped to broadcast against positions."""
    return values.reshape(-1, *[1] * (like.ndim - 1))


def linear(x: Tensor, y: Tensor, along_x: Tensor, along_y: Tensor) -> Tensor:
    """On a grid, where x is a row and y a column, this takes one pass over the pixels."""
    return along_x * x + along_y * y


def power(base: Tensor, exponent: Tensor, log_factor: Tensor) -> Tensor:
    """exp(log_factor) * base ** exponent, several times quicker on a CPU than `pow`."""
    return base.log().mul_(exponent / math.log(2)).add_(log_factor / math.log(2)).exp2_()


def galaxy_deflection(lens: Lens, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The power law's deflection in x and y, and its (b / R) ** (gamma - 1).

    This is the series of Tessore & Metcalf 2015, Eq. 29, in zeta = z - e z* for complex position z
    and ellipticity e, so that nothing is rotated and a round lens is no special case.
    """
    theta_e, gamma, e1, e2 = (per_row(lens[name], x) for name in MASS[:4])
    t, e_squared = gamma - 1, e1**2 + e2**2
    zeta_x, zeta_y = linear(x, y, 1 - e1, -e2), linear(x, y, -e2, 1 + e1)
    turned_x = linear(x, y, e1 - e_squared, e2)  # e zeta*
    turned_y = linear(x, y, e2, -e1 - e_squared)
    r_squared = (zeta_x * zeta_x).addcmul_(zeta_y, zeta_y).clamp_(min=_LEAST_RADIUS_SQUARED)
    overlap = (zeta_x * turned_x).addcmul_(zeta_y, turned_y).div_(r_squared)

    # Clenshaw's recurrence sums a real polynomial at a complex point in real arithmetic.
    order = torch.arange(_series_terms(e_squared), device=t.device)
    ratios = (order + t[..., None] / 2) / (order + 2 - t[..., None] / 2)
    *coefficients, last = (torch.ones_like(t), *ratios.cumprod(-1).unbind(-1))
    total, previous = last.expand_as(overlap).clone(), torch.zeros_like(overlap)
    minus_e_squared = -e_squared
    for coefficient in reversed(coefficients):
        previous.mul_(minus_e_squared).add_(coefficient).addcmul_(overlap, total, value=-2)
        total, previous = previous, total

    scale = power(r_squared, -t / 2, t / 2 * torch.log(theta_e**2 * (1 - e_squared)))
    alpha_x = zeta_x.mul_(total).addcmul_(turned_x, previous).mul_(scale)
    alpha_y = zeta_y.mul_(total).addcmul_(turned_y, previous).mul_(scale)
    return alpha_x, alpha_y, scale


def _series_terms(e_squared: Tensor) -> int:
    """A rendering on a GPU takes as many as any lens could need, so as not to wait to be told."""
    largest = _MOST_ELLIPTICAL
    if e_squared.numel() and (e_squared.device.type == "cpu" or e_squared.dtype == torch.float64):
        largest = float(e_squared.nan_to_num(0.0).max().sqrt().clamp(1e-3, _MOST_ELLIPTICAL))
    return math.ceil(math.log(_SERIES_ERROR[e_squared.dtype]) / math.log(largest))


class Rays:
    """The lens mapping and its derivatives at a few positions, as complex numbers x + iy."""

    def __init__(self, lens: Lens, position: Tensor) -> None:
        alpha_x, alpha_y, scale = galaxy_deflection(lens, position.real, position.imag)
        alpha, mirrored = torch.complex(alpha_x, alpha_y), position.conj()
        t = per_row(lens["gamma"], position) - 1
        external = per_row(torch.complex(lens["gamma1"], lens["gamma2"]), position)
        self.position = position
        self.source = position - alpha - external * mirrored
        self.convergence = (2 - t) / 2 * scale
        self.shear = ((1 - t) * alpha - self.convergence * position) / mirrored + external
        self.potential = (mirrored * (alpha / (2 - t) + external * mirrored / 2)).real

    @property
    def magnification(self) -> Tensor:
        """Negative for a saddle point."""
        return 1 / ((1 - self.convergence) ** 2 - squared(self.shear))

    def fermat_potential(self, source: Tensor) -> Tensor:
        """In square arcsec."""
        return squared(self.position - source) / 2 - self.potential

    def step_to(self, source: Tensor) -> Tensor:
        """How far each image must move, to first order, for its ray to meet the source."""
        miss = source - self.source
        return self.magnification * ((1 - self.convergence) * miss + self.shear * miss.conj())


def squared(z: Tensor) -> Tensor:
    return z.real**2 + z.imag**2
