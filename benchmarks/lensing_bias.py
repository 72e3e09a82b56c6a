"""The bias of each --lensing on gNFW mocks, in sigma of a fit to 1000 lenses.

python benchmarks/lensing_bias.py [N_LENSES]

To first order the bias is the mean gradient at the truth, divided by the Fisher matrix.
"""

import sys

import numpy as np
import torch

import sbi_lens
from sbi_lens.population.exact import CoarseLikelihood, ExactLikelihood
from sbi_lens.population.lenses import physical
from sbi_lens.population.nodes import Nodes
from sbi_lens.runtime.columns import split
from sbi_lens.runtime.simulator import simulate_rows

CASES = [
    ("positions", True),
    ("half-separation", True),
    ("half-separation", False),
    ("einstein-radius", True),
]


def main(n):
    config = sbi_lens.load_config("quickstart")
    simulator, names = config.simulator("survey"), list(config.prior.for_model("extended").free)
    hyper = {name: torch.full((2 * len(names),), value).double() for name, value in simulator.hyper}
    for index, name in enumerate(names):
        hyper[name][[index, len(names) + index]] += torch.tensor([0.002, -0.002])
    print(f"{'':26}", *names, f"(noise {np.sqrt(1000 / n):.2f})")
    for lensing, with_ratio in CASES:
        mocks, parts = simulate_rows(simulator, 7, 0, n), []
        if not with_ratio:
            del mocks["radial_mag_ratio"]
        for lenses in split(physical(mocks, config.model), 10_000):
            coarse = CoarseLikelihood(Nodes(lenses, config.model, lensing))
            parts.append(ExactLikelihood(coarse, hyper, 0.01).per_lens(hyper).numpy())
        scores = np.subtract(*np.split(np.hstack(parts), 2))
        inverse = np.linalg.inv(np.cov(scores))
        bias = inverse @ scores.mean(1) / np.sqrt(np.diag(inverse) / 1000)
        label = lensing + ("" if with_ratio else ", no ratio")
        print(f"{label:26}", *(f"{x:+{len(name)}.2f}" for x, name in zip(bias, names, strict=True)))


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 100_000)
