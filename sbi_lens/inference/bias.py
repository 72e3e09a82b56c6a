"""Removes the mean error of an approximate likelihood, which adds up over a catalogue's items.

The true log-likelihood's gradient has a mean of zero over mocks drawn where it is taken. An
approximation's does not, and to first order moves the posterior by its covariance times that mean.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from sbi_lens.inference.hierarchy import Hierarchy
from sbi_lens.inference.laplace import Gaussian
from sbi_lens.inference.posterior import Posterior
from sbi_lens.inference.priors import Prior
from sbi_lens.runtime.columns import Columns

# The correction's own noise is about 1 / sqrt(replicas) sigma. Few items need less of it,
# since their posterior has funnels many sigma away, where a linear tilt's error has grown large.
_LEAST_REPLICAS, _MOST_REPLICAS, _REPLICAS_FOR_1000 = 30, 1000, 100
_FEWEST_REPLICAS = 6  # where mocks are dear
_BIAS_REACH = 4.5  # sigma, for 300 items


@dataclass(frozen=True)
class LinearBias:
    """Linear in the parameters near the mode, where it is measured, and level far away."""

    prior: Prior
    mode: Gaussian
    slopes: Tensor
    n_items: int

    def __call__(self, values: Columns) -> Tensor:
        middle = torch.from_numpy(self.mode.mean)
        best = self.prior.from_normal(middle[None])
        offsets = torch.stack([values[name] - best[name] for name in self.prior.free], -1)
        apart = self.prior.to_normal(values) - middle
        precision = torch.from_numpy(self.mode.covariance).inverse()
        # A network's error changes over fixed distances, which are more sigma for more items.
        reach_squared = _BIAS_REACH**2 * max(self.n_items / 300, 1)
        far = (apart @ precision * apart).sum(-1) / reach_squared
        return offsets.double() @ self.slopes / (1 + far**2) ** 0.25


def replicas_for(n_items: int, most_mocks: float = np.inf, least_mocks: int = 0) -> int:
    """How many mock copies of a catalogue to measure the mean on."""
    wanted = max(_REPLICAS_FOR_1000 * (1000 / n_items) ** 2, least_mocks // n_items)
    wanted = np.clip(wanted, _LEAST_REPLICAS, _MOST_REPLICAS)
    return int(min(wanted, max(most_mocks / n_items, _FEWEST_REPLICAS)))


def stretch(prior: Prior, latent: np.ndarray) -> Tensor:
    """(free,): each parameter's derivative by its unit-normal coordinate, at this point."""
    point = torch.tensor(latent, requires_grad=True)
    values = prior.from_normal(point[None])
    return torch.autograd.grad([values[name].sum() for name in prior.free], point)[0]


def debiased(likelihood: Hierarchy, prior: Prior, mode: Gaussian, gradient: Tensor) -> Hierarchy:
    """Less one item's mean `gradient` at the mode, in the prior's unit-normal space, for each."""
    n, shared = len(likelihood), likelihood.shared
    bias = LinearBias(prior, mode, n * gradient / stretch(prior, mode.mean), n)
    return replace(likelihood, shared=lambda values: shared(values).cpu() - bias(values))


def moved(
    posterior: Posterior, prior: Prior, copies: int, gradient: Tensor | None = None
) -> Posterior:
    """Widened by the noise of a correction from this many copies; and moved against a catalogue's
    mean gradient, unless the likelihood was debiased already."""
    latent = prior.to_normal({name: torch.from_numpy(v) for name, v in posterior.draws.items()})
    found = torch.lerp(latent.mean((0, 1)), latent, (1 + 1 / copies) ** 0.5)
    if gradient is not None:
        found = found - torch.atleast_2d(latent.flatten(0, 1).T.cov()) @ gradient
    draws = prior.from_normal(found)
    return Posterior({name: draws[name].numpy() for name in prior.free}, posterior.diagnostics)
