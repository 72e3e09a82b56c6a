"""Muon (Jordan et al. 2024): momentum whose singular values are all set to about 1.

torch's own takes no convolutions, and works in a precision that most CPUs only emulate.
"""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_MOMENTUM, _STEPS = 0.95, 5
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_LIKE_ADAM = 0.2  # the size of Adam's usual step, over its learning rate (Liu et al. 2025)


class Muon(torch.optim.Optimizer):
    def __init__(self, matrices: Iterable[Tensor]) -> None:
        super().__init__([{"params": list(matrices)}], {"lr": 0.0})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        for weights in group["params"]:
            momentum = self.state[weights].setdefault("momentum", torch.zeros_like(weights))
            ahead = weights.grad.lerp(momentum.lerp_(weights.grad, 1 - _MOMENTUM), _MOMENTUM)
            change = _orthogonal(ahead.flatten(1))
            rate = group["lr"] * _LIKE_ADAM * math.sqrt(max(change.shape))
            weights.sub_(change.reshape(weights.shape), alpha=rate)


def _orthogonal(matrix: Tensor) -> Tensor:
    """X <- (a + b G + c G^2) X, with G = X X^T. For a wide X, the product is formed first."""
    if len(matrix) > matrix.shape[1]:
        return _orthogonal(matrix.T).T
    (a, b, c), matrix = _NEWTON_SCHULZ, matrix / (matrix.norm() + 1e-12)
    gram, eye = matrix @ matrix.T, torch.eye(len(matrix), device=matrix.device)
    product = eye
    for _ in range(_STEPS):
        factor = torch.addmm(gram, gram, gram, beta=b, alpha=c).add_(eye, alpha=a)
        product, gram = factor @ product, factor @ gram @ factor
    return product @ matrix
