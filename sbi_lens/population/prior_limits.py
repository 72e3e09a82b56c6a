"""Which parameters the prior decides, wholly or on one side."""

from dataclasses import dataclass

import numpy as np
import torch

from sbi_lens.inference.posterior import Posterior
from sbi_lens.inference.priors import Prior


@dataclass(frozen=True)
class PriorLimits:
    unconstrained: list[str]
    against_edge: dict[str, float]

    @property
    def warnings(self) -> list[str]:
        edges = [f"{name} (at {limit:g})" for name, limit in self.against_edge.items()]
        messages = {
            "The data barely constrain {}: the prior sets the range.": self.unconstrained,
            "The posterior lies against the prior's edge for {}.": edges,
        }
        return [message.format(", ".join(names)) for message, names in messages.items() if names]


def prior_limits(posterior: Posterior, prior: Prior) -> PriorLimits:
    found = PriorLimits([], {})
    for name, distribution in prior.free.items():
        shares = distribution.cdf(torch.from_numpy(posterior.draws[name])).numpy().ravel()
        lower, upper = np.percentile(shares, [16, 84])
        if upper - lower > 0.5:  # the prior itself gives 0.68
            found.unconstrained.append(name)
            continue
        # A Gaussian 1.7 sigma from an edge has 3.5% of its draws within 0.3 sigma of it.
        reach = 0.15 * (upper - lower)
        for limit, distances in zip(distribution.bounds, (shares, 1 - shares), strict=True):
            if np.isfinite(limit) and np.mean(distances < reach) > 0.035:
                found.against_edge[name] = limit
    return found
