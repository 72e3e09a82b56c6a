"""Any circular profile made elliptical, as a sum of cored steep ellipsoids (Oguri 2021).

One of core s has a convergence of (s^2 + x^2 + y^2 / q^2)^(-3/2) / 2, and a deflection in closed
form. Angles are in arcsec, and positions are complex numbers.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

RADII = torch.logspace(-2.3, 1.7, 80, dtype=torch.float64)  # where the profile is matched
_CORES = torch.logspace(-2.7, 2.0, 20, dtype=torch.float64)


@dataclass(frozen=True)
class Ellipsoids:
    """The surface density at the radius sqrt(q x^2 + y^2 / q) is that of the circular profile."""

    amplitudes: Tensor
    axis_ratio: float
    direction: complex  # of the major axis

    @classmethod
    def matching(
        cls, mean_convergence: Tensor, axis_ratio: float, direction: complex
    ) -> "Ellipsoids":
        """From the circular profile's mean convergence within each of RADII."""
        reach = torch.hypot(RADII[:, None], _CORES)
        design = 1 / (_CORES * reach * (reach + _CORES) * mean_convergence[:, None])
        scale = design.norm(dim=0)
        fitted = torch.linalg.lstsq(design / scale, torch.ones_like(RADII)[:, None]).solution
        return cls(fitted[:, 0] / scale, axis_ratio, direction)

    def deflection(self, position: Tensor) -> Tensor:
        q, turned = self.axis_ratio, position / self.direction * self.axis_ratio**0.5
        x, y = turned.real.contiguous(), turned.imag.contiguous()
        along, across = torch.zeros_like(x), torch.zeros_like(x)
        radius, flat = (q * x) ** 2 + y**2, (1 - q**2) * x**2
        for amplitude, core in zip(self.amplitudes.tolist(), _CORES.tolist(), strict=True):
            psi = torch.sqrt(radius + (q * core) ** 2)
            common = amplitude / core / (psi * ((psi + core) ** 2 + flat))
            along.addcmul_(common, psi + q**2 * core)
            across.addcmul_(common, psi + core)
        return torch.complex(x * along, y * across) * q**0.5 * self.direction
