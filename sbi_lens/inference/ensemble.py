"""Draws moved to agree with a measurement, with no weights and no derivatives."""

from functools import cache

import torch
from scipy.stats import qmc
from torch import Tensor
from torch.special import ndtri


def assimilated(draws: Tensor, misses: Tensor) -> tuple[Tensor, Tensor]:
    """The square-root ensemble Kalman update (Whitaker & Hamill 2002), and each item's chi2.

    `draws` z are (item, draw, value). `misses` y are (item, draw, datum): each draw's prediction
    less the data, over their independent errors. With C = cov(z, y) and L L^T = cov(y) + 1,

        z <- z - C L^-T [L^-1 mean(y) + (L + 1)^-1 (y - mean(y))].
    """
    mean, n = misses.double().mean(1, keepdim=True), draws.shape[1]
    spread, eye = (misses - mean).mT, torch.eye(misses.shape[2], device=draws.device)
    root = torch.linalg.cholesky_ex(spread @ spread.mT / n + eye).L

    def solved(lower: Tensor, values: Tensor) -> Tensor:
        return torch.linalg.solve_triangular(lower, values, upper=False)

    gain, pulls = solved(root, spread @ draws.double() / n), solved(root, mean.mT)
    change = (pulls + solved(root + eye, spread)).mT @ gain
    return draws - change.to(draws.dtype), pulls.square().sum((1, 2))


@cache
def balanced_normals(n: int, size: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """n rows, in opposite pairs, with exactly the mean and covariance of unit normals; and for
    each row a share from 0 to 1, evenly spread, which a pair has in common."""
    points = torch.from_numpy(qmc.Sobol(size + 1, rng=0).random(n // 2))
    half = ndtri(points[:, 1:])
    half = half @ torch.linalg.cholesky(half.T @ half / len(half)).inverse().T
    shares = (points[:, 0].argsort().argsort() + 0.5) / len(half)
    return torch.cat([half, -half]).float().to(device), shares.repeat(2).float().to(device)
