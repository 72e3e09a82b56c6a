"""The likelihood of a population, from weighted nodes that stand for each item's unknowns."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from sbi_lens.inference.priors import Prior
from sbi_lens.runtime.columns import Columns, batch_pixels, device_of, n_rows, split, take

NO_WEIGHT = -1e9  # the log weight of a node that does not count; -inf would spoil gradients
_FAINTEST = -60.0  # below an item's best node; smaller powers are slow, and add nothing


def _nothing(hyper: Columns) -> Tensor:
    return 0 * next(iter(hyper.values()))


@dataclass(frozen=True)
class Hierarchy:
    """ln L(eta) = shared(eta) + sum_i ln sum_k exp(term_ik(eta)), over items i and their nodes k.

    Columns of `nodes` have the shape (item, node or 1, ...). `log_terms` takes hyper-parameters of
    shape (row, 1 or item, 1) and some items' nodes, and returns (row, item, node).
    """

    nodes: Columns
    log_terms: Callable[[Columns, Columns], Tensor]
    shared: Callable[[Columns], Tensor] = _nothing
    cost: int = 1  # the size of the arrays that one node needs
    weights: Tensor | None = None  # how many items each stands for

    def __len__(self) -> int:
        return n_rows(self.nodes)

    def __call__(self, hyper: Columns) -> Iterator[Tensor]:
        for nodes, terms in self.node_terms(hyper):
            yield _log_sum(terms).double() @ nodes["weight"]
        yield self.shared(hyper)

    def node_terms(self, hyper: Columns) -> Iterator[tuple[Columns, Tensor]]:
        """For some items at a time: their nodes, and the terms."""
        rows = {name: values[:, None, None] for name, values in self._placed(hyper).items()}
        for nodes in self._parts(n_rows(hyper)):
            yield nodes, self.log_terms(rows, nodes)

    def per_item(self, hyper: Columns) -> Tensor:
        """(row, item), without the shared term."""
        return torch.cat([_log_sum(terms) for _, terms in self.node_terms(hyper)], 1)

    def scores(self, prior: Prior, latent: np.ndarray) -> np.ndarray:
        parts = []
        for nodes in self._parts(1):
            each = torch.tensor(latent).repeat(n_rows(nodes), 1).requires_grad_()
            hyper = {k: v[None, :, None] for k, v in self._placed(prior.from_normal(each)).items()}
            values = _log_sum(self.log_terms(hyper, nodes))[0] * nodes["weight"]
            slopes = torch.autograd.grad(values.sum(), each)[0].nan_to_num(0.0, 0.0, 0.0)
            parts.append(torch.column_stack([values.detach().cpu(), slopes]))
        return torch.cat(parts).numpy()

    def subset(self, rows: np.ndarray, weights: np.ndarray) -> "Hierarchy":
        device = device_of(self.nodes)
        chosen, factors = (torch.tensor(x, device=device) for x in (rows, weights))
        own = 1.0 if self.weights is None else self.weights[chosen]
        return replace(self, nodes=take(self.nodes, chosen), weights=own * factors.double())

    def _placed(self, hyper: Columns) -> Columns:
        return {k: v.to(device_of(self.nodes), torch.float32) for k, v in hyper.items()}

    def _parts(self, rows: int) -> Iterator[Columns]:
        device = device_of(self.nodes)
        ones = torch.ones(len(self), dtype=torch.float64, device=device)
        size = rows * self.cost * self.nodes["log_weight"].shape[1]
        nodes = self.nodes | {"weight": ones if self.weights is None else self.weights}
        return split(nodes, max(batch_pixels(device) // size, 1))


def _log_sum(terms: Tensor) -> Tensor:
    peak = terms.detach().amax(-1, keepdim=True)
    return (terms - peak).clamp_(min=_FAINTEST).exp_().sum(-1).log() + peak[..., 0]
