"""Muon (Jordan et al. 2024): momentum whose singular values are all set to about 1.

torch's own takes no convolutions, and works in a precision that most CPUs only emulate.
"""

import math
from collections import defaultdict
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
        alike = defaultdict[torch.Size, list[Tensor]](list)  # small matrices are quicker together
        for weights in group["params"]:
            alike[weights.shape].append(weights)
        for matrices in alike.values():
            changes = _orthogonal(torch.stack([self._ahead(w).flatten(1) for w in matrices]))
            rate = group["lr"] * _LIKE_ADAM * math.sqrt(max(changes.shape[1:]))
            for weights, change in zip(matrices, changes, strict=True):
                weights.sub_(change.reshape(weights.shape), alpha=rate)

    def _ahead(self, weights: Any) -> Tensor:
        """Nesterov's momentum."""
        if not (state := self.state[weights]):
            state["momentum"] = torch.zeros_like(weights)
        return weights.grad.lerp(state["momentum"].lerp_(weights.grad, 1 - _MOMENTUM), _MOMENTUM)


def _orthogonal(matrices: Tensor) -> Tensor:
    """X <- (a + b G + c G^2) X, with G = X X^T, for X of the shape (matrix, row, column).

    The product of those factors is formed first, since they are smaller than a wide X.
    """
    rows, columns = matrices.shape[1:]
    if rows > columns:
        return _orthogonal(matrices.mT).mT
    (a, b, c), eye = _NEWTON_SCHULZ, torch.eye(rows, device=matrices.device)
    matrices = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    gram, product = matrices @ matrices.mT, eye
    for _ in range(_STEPS):
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c).add_(eye, alpha=a)
        product, gram = factor @ product, factor @ gram @ factor
    return product @ matrices
