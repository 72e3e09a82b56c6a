"""Batched root finding with a fixed number of steps, so that no device waits on a test."""

from collections.abc import Callable

import torch
from torch import Tensor


def find_root(function: Callable[[Tensor], Tensor], a: Tensor, b: Tensor, steps: int) -> Tensor:
    """A root between a and b, elementwise, by the Anderson-Bjorck method."""
    at_a, at_b = function(a), function(b)

    def secant() -> Tensor:
        return torch.lerp(b, a, (at_b / (at_b - at_a)).nan_to_num(0.0).clamp(0, 1))

    for _ in range(steps):
        c = secant()
        at_c = function(c)
        progress = (at_c / at_b).nan_to_num(0.0, 0.0, 0.0)
        crossed = (-progress).sign().clamp(min=0)  # 0 or 1: blending is quicker than `where`
        a = torch.lerp(a, b, crossed)
        at_a = torch.lerp(at_a * (1 - progress).clamp(0.1, 1), at_b, crossed)
        b, at_b = c, at_c
    return secant()
