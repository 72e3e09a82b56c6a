"""Levenberg-Marquardt for a function that is cheap in batches and has no gradient."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

Residuals = Callable[[Tensor], Tensor]  # rows of parameters to rows of residuals, in sigma

_DAMPINGS = (0.0, 3.0, 30.0, 1e3, 3e4, 1e6)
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
        return float(self.residuals.square().sum())

    @property
    def sigma(self) -> Tensor:
        return self.axes.norm(dim=1)


def minimise(
    function: Residuals,
    point: Tensor,
    scales: Tensor,
    axes: Tensor | None = None,
    tolerance: float = 0.1,
    max_steps: int = 30,
) -> Mode:
    """Stops when a step gains less than `tolerance` in chi2, scaled up if the fit is poor.

    `scales` are how far each parameter can move before the function bends. Differences are taken
    along the current principal axes, first those given, so that no degeneracy drowns in rounding.
    """
    axes = torch.diag(0.01 * scales) if axes is None else axes
    dampings = point.new_tensor(_DAMPINGS)[:, None]
    residuals = function(point[None])[0]
    for _ in range(max_steps):
        mode, tightness = _linearise(function, point, residuals, axes, scales)
        axes, trust = mode.axes, tightness / (tightness + dampings)
        steps = -trust * (mode.slopes @ residuals)
        first = function(point + steps @ axes.T)
        # What each step missed by shows how the valley curves, and a second try follows it.
        missed = (first - residuals - steps @ mode.slopes).nan_to_num(0.0, 0.0, 0.0)
        bent = steps - trust * (missed @ mode.slopes.T)
        tried = torch.cat([first, function(point + bent @ axes.T)])
        chi2, best = tried.square().sum(1).nan_to_num(torch.inf).min(0)
        gain = mode.chi2 - float(chi2)
        if gain > 0:
            point, residuals = point + axes @ torch.cat([steps, bent])[best], tried[best]
        if not gain > tolerance * max(float(chi2) / len(residuals), 1) ** 2:
            break
    return Mode(point, axes, residuals, mode.slopes)


def _linearise(
    function: Residuals, point: Tensor, residuals: Tensor, axes: Tensor, scales: Tensor
) -> tuple[Mode, Tensor]:
    """Also returns each new axis's precision, in units of the scales."""
    steps = axes * (0.2 / (axes / scales[:, None]).norm(dim=0)).clamp(max=_DIFFERENCE)
    ahead, behind = function(torch.cat([point + steps.T, point - steps.T])).chunk(2)
    slopes = torch.linalg.solve((steps / scales[:, None]).T, (ahead - behind).nan_to_num(0.0) / 2)
    tightness, directions = torch.linalg.eigh(slopes @ slopes.T)
    tightness = tightness.clamp(min=1e-4)
    whiten = directions / tightness.sqrt()
    return Mode(point, scales[:, None] * whiten, residuals, whiten.T @ slopes), tightness
