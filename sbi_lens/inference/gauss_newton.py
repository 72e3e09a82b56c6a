"""Damped Gauss-Newton from many starts at once, for a cost that brings its own slopes."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

_DAMPINGS = torch.cat([torch.zeros(1), torch.logspace(-1, 9, 51)]).double()
_LEAST_SHARE = 0.003  # of the cost: a gain that even the poorest fit goes on for


class Quadratic(NamedTuple):
    """cost(point + step) = cost + 2 gradient . step + step . curvature . step, for each row.

    The cost is minus twice a log density, so the curvature is the inverse of its covariance.
    """

    cost: Tensor  # (rows,)
    gradient: Tensor  # (rows, parameters)
    curvature: Tensor  # (rows, parameters, parameters)

    def plus(self, other: "Quadratic") -> "Quadratic":
        return Quadratic(*map(torch.add, self, other))

    def minus(self, other: "Quadratic") -> "Quadratic":
        return Quadratic(*map(torch.sub, self, other))


def descend(
    expand: Callable[[Tensor, Tensor], Quadratic],
    points: Tensor,
    scales: Tensor,
    confine: Callable[[Tensor], Tensor],
    calls: int,
    tolerance: float,
    good_cost: float = math.inf,
) -> tuple[Tensor, Quadratic]:
    """Each row's best point after at most `calls` of `expand`, and the quadratic there.

    That is given some points, and the numbers of their rows.
    Steps keep within a trust region, in units of `scales`. A row stops once its next step is
    expected to gain less than `tolerance`, which is wider for a fit above a good one's cost.
    """
    points = confine(points).clone()
    best = expand(points, torch.arange(len(points), device=points.device))
    reach = torch.ones_like(points[:, 0])
    best.cost.nan_to_num_(torch.inf)
    for _ in range(calls - 1):
        step, expected = _trusted_step(best, points, scales, confine, reach)
        poorness = (best.cost / good_cost).nan_to_num(1.0, 1.0).clamp(min=1)
        worthwhile = (tolerance * poorness**2).minimum(_LEAST_SHARE * best.cost)
        rows = (expected > worthwhile.clamp(min=tolerance)).nonzero()[:, 0]
        if not len(rows):
            break
        tried = expand(points[rows] + step[rows], rows)
        share = ((best.cost[rows] - tried.cost) / expected[rows]).nan_to_num(-1.0)
        length = (step[rows] / scales).norm(dim=1)
        reach[rows] = torch.where(share > 0.25, reach[rows].maximum(2 * length), 0.35 * length)
        better = rows[share > 0]
        points[better] += step[better]
        for kept, new in zip(best, tried, strict=True):
            kept[better] = new[share > 0]
    return points, best


def _trusted_step(
    quadratic: Quadratic,
    points: Tensor,
    scales: Tensor,
    confine: Callable[[Tensor], Tensor],
    reach: Tensor,
) -> tuple[Tensor, Tensor]:
    """Of steps with all dampings, the best within the limits and `reach`; and its expected gain."""
    gradient, curvature = (t.nan_to_num(0.0, 0.0, 0.0) for t in quadratic[1:])
    # A parameter that is pushed against a limit is held there, so that the rest step freely.
    downhill = points - 1e-9 * scales * gradient.sign()
    free = (scales * (confine(downhill) == downhill))[:, None]
    tightness, axes = torch.linalg.eigh(curvature * free * free.mT)
    pull = (gradient[:, None] * free) @ axes
    steps = -pull / (tightness.clamp(min=1e-6)[:, None] + _DAMPINGS.to(pull)[:, None])
    steps = confine(points[:, None] + steps @ axes.mT * free) - points[:, None]
    gains = -((2 * gradient[:, None] + steps @ curvature) * steps).sum(2)
    gain, chosen = (gains * ((steps / scales).norm(dim=2) <= reach[:, None])).max(1)
    return steps.take_along_dim(chosen[:, None, None], 1)[:, 0], gain
