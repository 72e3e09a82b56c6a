import math

import numpy as np
import pytest
import torch
from scipy.stats import multivariate_normal, norm

from sbi_lens.inference.truncated import draw_within
from sbi_lens.runtime.random import Random


def drawn(*given, n=40_000):
    rows = (torch.tensor(values).double().expand(n, *np.shape(values)) for values in given)
    return draw_within(*rows, Random(0, "test"))


def test_weighted_draws_are_those_of_a_gaussian_cut_at_its_limits():
    mean, covariance = [0.3, -0.2, 1.0], [[1, 0.6, -0.3], [0.6, 2, 0.2], [-0.3, 0.2, 0.5]]
    low, high = [0, -math.inf, 0.5], [2, 0.5, math.inf]
    draws, log_weights = drawn(mean, covariance, low, high)
    whole = multivariate_normal(mean, covariance, seed=0)
    assert log_weights.exp().mean() == pytest.approx(whole.cdf(high, lower_limit=low), rel=0.01)
    plain = whole.rvs(400_000)
    kept = plain[((plain > low) & (plain < high)).all(1)]
    assert (log_weights.softmax(0) @ draws).numpy() == pytest.approx(kept.mean(0), abs=0.02)


def test_a_limit_far_in_the_upper_tail_keeps_its_precision():
    draws, log_weights = drawn([0.0], [[1.0]], [12.0], [math.inf], n=100)
    assert log_weights.numpy() == pytest.approx(norm.logsf(12), rel=1e-6)
    assert draws.min() > 12 and draws.max() < 13
