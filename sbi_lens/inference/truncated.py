"""Draws from a correlated Gaussian that has limits."""

import math

import torch
from torch import Tensor
from torch.special import erfc, ndtri

from sbi_lens.runtime.random import Random


def draw_within(
    mean: Tensor, covariance: Tensor, low: Tensor, high: Tensor, random: Random
) -> tuple[Tensor, Tensor]:
    """One draw for each row of (rows, variables) means, and the log of its importance weight.

    This is the GHK simulator (Geweke 1991): each variable in turn is drawn within its limits, given
    those before it. The weight is the product of the shares that the limits leave, and its mean is
    the Gaussian's probability within them.
    """
    root, shares = torch.linalg.cholesky_ex(covariance).L, random.uniform(*mean.shape)
    drawn, log_weight = mean.clone(), torch.zeros_like(mean[:, 0])
    for n in range(mean.shape[1]):
        first, last = ((limit[:, n] - drawn[:, n]) / root[:, n, n] for limit in (low, high))
        side = torch.where(first > 0, -1.0, 1.0)  # only the lower tail is precise
        first, last = (erfc(-side * limit / math.sqrt(2)) / 2 for limit in (first, last))
        drawn += root[:, :, n] * (side * ndtri(first.lerp(last, shares[:, n])))[:, None]
        log_weight += (last - first).abs().log()
    return drawn, log_weight
