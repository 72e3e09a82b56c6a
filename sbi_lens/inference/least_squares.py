"""The mode of squared residuals that are cheap in batches, and have no slopes of their own."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from sbi_lens.inference.gauss_newton import Quadratic, descend

Residuals = Callable[[Tensor], Tensor]  # rows of parameters to rows of residuals, in sigma

_DIFFERENCE = 0.25  # sigma: wide enough to step over kinks and single-precision rounding


@dataclass(frozen=True)
class Mode:
    """A point, and the Gaussian that the residuals' slopes describe around it.

    The columns of `axes` are its principal axes, one sigma long, from the loosest to the tightest.
    """

    point: Tensor
    axes: Tensor
    residuals: Tensor
    slopes: Tensor  # of the residuals along each axis, as orthonormal rows

    @property
    def chi2(self) -> float:
        return float(self.residuals.square().sum().nan_to_num(math.inf))

    @property
    def sigma(self) -> Tensor:
        return self.axes.norm(dim=1)


def minimise(
    function: Residuals,
    point: Tensor,
    scales: Tensor,
    axes: Tensor | None = None,
    tolerance: float = 0.1,
    calls: int = 40,
) -> Mode:
    """`descend`, with slopes by differences.

    `scales` are how far each parameter can move before the function bends. Differences are taken
    along the current principal axes, first those given, so that no degeneracy drowns in rounding.
    """
    first, best = torch.diag(0.01 * scales) if axes is None else axes, list[Mode]()

    def expand(points: Tensor, _: Tensor) -> Quadratic:
        mode, quadratic = _linearise(function, points[0], best[0].axes if best else first, scales)
        best[:] = [min([*best, mode], key=lambda found: found.chi2)]
        return quadratic

    n_residuals = function(point[None]).shape[1]
    descend(expand, point[None], scales, lambda points: points, calls, tolerance, n_residuals)
    return best[0]


def _linearise(
    function: Residuals, point: Tensor, axes: Tensor, scales: Tensor
) -> tuple[Mode, Quadratic]:
    steps = axes * (0.2 / (axes / scales[:, None]).norm(dim=0)).clamp(max=_DIFFERENCE)
    found = function(torch.cat([point[None], point + steps.T, point - steps.T]))
    residuals, (ahead, behind) = found[0].clone(), found[1:].chunk(2)
    slopes = torch.linalg.solve((steps / scales[:, None]).T, (ahead - behind).nan_to_num(0.0) / 2)
    normal = slopes @ slopes.T  # in units of the scales
    tightness, directions = torch.linalg.eigh(normal)
    whiten = directions / tightness.clamp(min=1e-4).sqrt()
    mode = Mode(point.clone(), scales[:, None] * whiten, residuals, whiten.T @ slopes)
    gradient, curvature = slopes @ residuals / scales, normal / scales.outer(scales)
    return mode, Quadratic(point.new_tensor([mode.chi2]), gradient[None], curvature[None])
