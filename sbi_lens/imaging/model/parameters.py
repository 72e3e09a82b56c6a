"""The parameters that a model's components declare, and the vector in which they are fitted."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from sbi_lens.inference.gauss_newton import Quadratic
from sbi_lens.runtime.columns import Columns

_NUDGE = 0.01  # of a parameter's scale: well above single-precision rounding


@dataclass(frozen=True)
class Parameter:
    """With a Gaussian prior, which a `sigma` of 0 makes a fixed value."""

    name: str
    mean: float
    sigma: float
    scale: float  # how far it moves before pixels stop following it linearly
    low: float = -math.inf
    high: float = math.inf


def pair(first: str, second: str, mean: complex, *rest: float) -> tuple[Parameter, Parameter]:
    """The two components of a position or a shape."""
    return Parameter(first, mean.real, *rest), Parameter(second, mean.imag, *rest)


class Space:
    """Rows of the free parameters, in double precision."""

    def __init__(self, parameters: Iterable[Parameter], device: torch.device) -> None:
        every = {parameter.name: parameter for parameter in parameters}.values()
        free = [parameter for parameter in every if parameter.sigma]
        self.names = [parameter.name for parameter in free]
        self.fixed = {parameter.name: parameter.mean for parameter in every if not parameter.sigma}
        table = [[p.mean, p.sigma, p.scale, p.low, p.high] for p in free]
        columns = torch.tensor(table, dtype=torch.float64, device=device).T
        self.mean, self.sigma, self.scales, self._low, self._high = columns
        self.nudges = _NUDGE * self.scales

    def scenes(self, points: Tensor) -> Columns:
        fixed = {name: torch.full_like(points[:, 0], value) for name, value in self.fixed.items()}
        return fixed | dict(zip(self.names, points.T, strict=True))

    def points(self, scenes: Columns) -> Tensor:
        """What the scenes lack starts at the prior's mean."""
        rows = max(map(len, scenes.values()), default=1)
        listed = zip(self.names, self.mean, strict=True)
        return torch.stack([scenes.get(k, mean).expand(rows).double() for k, mean in listed], 1)

    def confine(self, points: Tensor) -> Tensor:
        return points.clamp(self._low, self._high)

    def prior(self, points: Tensor) -> Quadratic:
        pulls = (points - self.mean) / self.sigma
        curvature = torch.diag(self.sigma**-2).expand(len(points), -1, -1)
        return Quadratic(pulls.square().sum(1), pulls / self.sigma, curvature)
