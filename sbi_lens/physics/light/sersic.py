"""Magnitudes, and the elliptical Sersic profile of lenstronomy's SERSIC_ELLIPSE."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from sbi_lens.physics.mass.power_law import linear, per_row, power

_CORE = 1e-4  # arcsec; as in lenstronomy, the profile is flat within this radius
_FAINTEST = -100.0  # log2 of a brightness; below it, denormal numbers would slow a CPU down


def counts(magnitude: Tensor, zero_point: float) -> Tensor:
    """Counts per second."""
    return 10 ** (-0.4 * (magnitude - zero_point))


@dataclass(frozen=True)
class Sersic:
    """One profile a row. The half-light radius is the geometric mean of the axes, in arcsec."""

    flux: Tensor
    radius: Tensor
    index: Tensor
    e1: Tensor
    e2: Tensor
    core: float = field(default=_CORE, kw_only=True)

    @property
    def _b(self) -> Tensor:
        return 1.9992 * self.index - 0.3271

    @property
    def log_amplitude(self) -> Tensor:
        """Of the brightness at the half-light radius, per square arcsec."""
        n, b = self.index, self._b
        shape = b - 2 * n * b.log() + torch.lgamma(2 * n)
        return torch.log(self.flux / (2 * math.pi * n * self.radius**2)) - shape

    def share_within(self, radius: float) -> Tensor:
        reach = self._b * (radius / self.radius) ** (1 / self.index)
        return torch.special.gammainc(2 * self.index, reach)

    def brightness(self, x: Tensor, y: Tensor) -> Tensor:
        """Per square arcsec, at offsets from the centre."""
        radius, n, e1, e2, b, log_amplitude = (
            per_row(values, x)
            for values in (self.radius, self.index, self.e1, self.e2, self._b, self.log_amplitude)
        )
        stretch = (1 - e1**2 - e2**2).rsqrt()
        u = linear(x, y, stretch * (1 - e1), -stretch * e2)
        v = linear(x, y, -stretch * e2, stretch * (1 + e1))
        r_squared = u.mul_(u).addcmul_(v, v).clamp_(min=self.core**2)
        fall = power(r_squared, 0.5 / n, torch.log(b / math.log(2)) - radius.log() / n)
        return fall.neg_().add_((log_amplitude + b) / math.log(2)).clamp_(min=_FAINTEST).exp2_()
