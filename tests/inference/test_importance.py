import math

import numpy as np
import pytest
import torch

from sbi_lens.inference import importance
from sbi_lens.inference.importance import sample_near
from sbi_lens.inference.least_squares import minimise
from sbi_lens.runtime.random import Random


class Banana:
    """x is a unit normal above a limit, y follows its square closely, and the rest are narrow."""

    def __init__(self, limit):
        self.limit = limit

    def residuals(self, points):
        x, y = points[:, :1], points[:, 1:2]
        return torch.cat([x, (y - x**2) / 0.01, (points[:, 2:] - 3) / 1e-4], 1)

    def marginal(self, points, random):
        return -self.residuals(points).square().sum(1) / 2, points

    def correction(self, points):
        return (points[:, 0] > self.limit).double().log()


def draws_of(density, effective=1000):
    ones = torch.ones(8, dtype=torch.float64)
    mode = minimise(density.residuals, 2 * ones, ones, tolerance=1e-6, calls=100)
    assert mode.chi2 < 1e-4
    return sample_near(density, mode, effective, 4000, 100_000, Random(0, "test"))


@pytest.mark.parametrize("limit", [-math.inf, 0.0, 2.5])
def test_a_thin_curved_posterior_with_an_edge(limit):
    from scipy.stats import truncnorm

    draws, truth = draws_of(Banana(limit)), truncnorm(limit, math.inf)
    x, y, z = draws.points[:, :3].T.numpy()
    assert draws.method == "importance"
    assert draws.effective > 0.3 * draws.calls
    assert x.mean() == pytest.approx(truth.mean(), abs=0.12 * truth.std())
    np.testing.assert_allclose(
        [x.std(), (y - x**2).std(), z.std()], [truth.std(), 0.01, 1e-4], rtol=0.1
    )


def test_mcmc_takes_over_and_gives_the_same_posterior(monkeypatch):
    monkeypatch.setattr(importance, "_LEAST_EFFICIENCY", 2)
    draws = draws_of(Banana(0.0), 3000)
    x, y = draws.points[:, :2].T.numpy()
    assert draws.method == "mcmc"
    expected = [math.sqrt(2 / math.pi), math.sqrt(1 - 2 / math.pi), 0.01]
    np.testing.assert_allclose([x.mean(), x.std(), (y - x**2).std()], expected, rtol=0.07)
