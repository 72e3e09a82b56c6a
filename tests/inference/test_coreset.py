from dataclasses import dataclass

import numpy as np
import pytest
import torch
from scipy import stats

from sbi_lens.inference.coreset import fisher_scoring, sample_through_coreset
from sbi_lens.inference.priors import LogUniform, Prior, Uniform, normal_log_prob
from sbi_lens.inference.sampling_settings import Sampling
from sbi_lens.runtime.random import Random

PRIOR = Prior({"mean": Uniform(uniform=(-5, 5)), "sigma": LogUniform(log_uniform=(0.1, 10))})


@dataclass
class Normals:
    data: torch.Tensor
    weights: torch.Tensor | float = 1.0

    def __len__(self):
        return len(self.data)

    def __call__(self, values):
        each = normal_log_prob(self.data, values["mean"][:, None], values["sigma"][:, None])
        yield (each * self.weights).sum(1)

    def shared(self, values):
        return 0 * values["mean"]

    def scores(self, prior, latent):
        each = torch.tensor(latent).repeat(len(self), 1).requires_grad_()
        values = normal_log_prob(self.data, *prior.from_normal(each).values())
        return np.column_stack([values.detach(), torch.autograd.grad(values.sum(), each)[0]])

    def subset(self, rows, weights):
        return Normals(self.data[rows], torch.tensor(weights))


@pytest.mark.parametrize("n", [12, 300, 30_000])
def test_it_gives_the_known_posterior_of_a_mean_and_scatter(n):
    data, random = np.random.default_rng(n).normal(1, 2, n), Random(0, "test")
    whole = Normals(torch.tensor(data))
    found = sample_through_coreset(
        whole, PRIOR, fisher_scoring(whole, PRIOR), ["sigma"], Sampling(), random
    )
    shares, spread = [0.16, 0.5, 0.84], data.std(ddof=1)
    expected = {
        "mean": stats.t(n - 1, data.mean(), spread / np.sqrt(n)).ppf(shares),
        "sigma": spread * np.sqrt((n - 1) / stats.chi2(n - 1).isf(shares)),
    }
    for name, percentiles in expected.items():
        ours = [found.summary[name][key] for key in ("lower", "median", "upper")]
        assert ours == pytest.approx(percentiles, abs=0.2 * found.sigma(name))
