"""Trains densities on a known score, and not on draws alone (Brehmer et al. 2020).

A network sees columns c that depend on parameters eta. With J = dc / d eta, its score is
J^T d ln q / dc. A draw tells only where the density is high, and a score tells how it changes.
"""

from typing import Any, Self

import torch
from torch import Tensor, nn

from sbi_lens.neural.column_estimator import ColumnEstimator
from sbi_lens.neural.estimator import Estimator
from sbi_lens.runtime.columns import Columns

_LIKELIHOOD_WEIGHT = 0.01  # keeps the tails, of which a score says little


class ScoreRegression(Estimator):
    """Gives some of an estimator's densities another loss, while they are trained.

    Examples have the `inputs`; `J_NAME` for each, and the `score` to match, both of shape (row,
    parameter); a `weight`; and `uses_TARGET`, which says whether that density counts in a row.
    """

    def __init__(self, network: ColumnEstimator, targets: list[str], inputs: list[str]) -> None:
        super().__init__(network.architecture, {})
        self.network, self.targets, self.inputs = network.requires_grad_(False), targets, inputs
        for target in targets:
            network.densities[target].requires_grad_(True)

    @torch.enable_grad()
    def loss(self, columns: Columns) -> Tensor:
        """The mean square miss of the score, which counts only as its root when it is above 1."""
        seen = {name: columns[name].detach().requires_grad_() for name in self.inputs}
        log_q = sum(self.network.log_prob(k, seen) * columns[f"uses_{k}"] for k in self.targets)
        assert isinstance(log_q, Tensor)
        slopes = torch.autograd.grad(log_q.sum(), list(seen.values()), create_graph=self.training)
        jacobian = torch.stack([columns[f"J_{name}"] for name in seen], 1)
        miss = (torch.stack(slopes, 1)[..., None] * jacobian).sum(1) - columns["score"]
        loss = 2 * torch.sqrt(1 + miss.square().mean(1)) - 2
        loss = loss - _LIKELIHOOD_WEIGHT * log_q if self.training else loss.detach()
        return loss * columns["weight"]

    def matrices(self) -> list[nn.Parameter]:
        return [weights for weights in self.network.matrices() if weights.requires_grad]

    @classmethod
    def rebuild(cls, design: dict[str, Any], probes: Columns) -> Self:
        raise TypeError("Only the estimator within is saved.")
