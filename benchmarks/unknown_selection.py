"""The bias that is left in a default fit of 20,000 lenses, whose selection is not stated.

    python benchmarks/unknown_selection.py

The fit subtracts the likelihood's mean gradient over mocks with the limit that it has inferred. To
first order, what is left is the difference from the mean gradient with the true limit, divided by
the Fisher matrix. Both means use the same random numbers, which takes out most of their noise.
"""

import numpy as np
import torch

import sbi_lens
from sbi_lens.population.exact import CoarseLikelihood
from sbi_lens.population.exact_fit import focused
from sbi_lens.population.lenses import physical
from sbi_lens.population.mocks import replicate
from sbi_lens.population.nodes import Nodes
from sbi_lens.population.unknown_selection import likely_limit
from sbi_lens.runtime.columns import split
from sbi_lens.runtime.random import Random
from sbi_lens.runtime.simulator import simulate_rows

N, DEFAULTS = 20_000, sbi_lens.Config()
MODEL, PRIOR = DEFAULTS.model, DEFAULTS.prior.for_model("extended")


def gradients(lenses, centre):
    step = 0.002 * torch.eye(centre.shape[1])
    hyper = PRIOR.from_normal(torch.cat([centre + step, centre - step]))
    grids = (
        CoarseLikelihood(Nodes(part, MODEL, "half-separation")) for part in split(lenses, 4000)
    )
    values = torch.cat([focused(coarse, PRIOR, hyper).per_lens(hyper) for coarse in grids], 1)
    return torch.sub(*values.chunk(2)).numpy() / 0.004


def main():
    for limit in (1.0, 3.0):
        config = sbi_lens.load_config("quickstart", model={"min_magnification": limit})
        simulator = config.simulator("survey")
        lenses = physical(simulate_rows(simulator, 7, 0, N), MODEL)
        truth = {name: torch.tensor([value]).double() for name, value in simulator.hyper}
        centre = PRIOR.to_normal(truth)
        own = gradients(lenses, centre)
        covariance = np.linalg.inv(N * np.cov(own))
        uncorrected = PRIOR.from_normal(centre + torch.from_numpy(covariance @ own.sum(1)))
        inferred = likely_limit(lenses, MODEL, uncorrected, Random(0, "limit"))
        each = {name: value.float().repeat(N) for name, value in truth.items()}
        true, assumed = (
            gradients(replicate(MODEL, each, lenses, Random(0, "copies"), value), centre)
            for value in (limit, inferred)
        )
        left = covariance @ (true - assumed) / np.sqrt(covariance.diagonal())[:, None]
        bias, noise = left.sum(1), np.sqrt(N) * left.std(1)
        worst = np.abs(bias).argmax()
        print(
            f"Limit {limit:g}, inferred {inferred:.3f}: the largest bias is {bias[worst]:+.2f} ± "
            f"{noise[worst]:.2f} sigma, in {list(PRIOR.free)[worst]}",
            flush=True,
        )


if __name__ == "__main__":
    main()
