"""Importance sampling of many small integrals at once, on shifted lattices."""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from torch import Tensor

from sbi_lens.runtime.random import Random

_TAILS = 0.35  # a normal n becomes sinh(_TAILS n) / _TAILS
_INFLATION = 1.7  # which also covers populations wider than those adapted to


@dataclass(frozen=True)
class Proposals:
    """For each item, a Gaussian with heavier tails over its `active` coordinates.

    Weights then vanish at the faces of the unit cube, so the integrand is smooth and periodic
    there, and a lattice converges far faster than random points (Sloan & Joe 1994).
    """

    mean: Tensor  # (item, coordinate); the value of a coordinate that is not active
    covariance: Tensor
    active: Tensor

    def __getitem__(self, rows: Tensor | slice) -> "Proposals":
        return Proposals(self.mean[rows], self.covariance[rows], self.active[rows])

    def points(self, count: int, random: Random) -> tuple[Tensor, Tensor]:
        """(item, count, coordinate), and ln of each one's weight. `count` is a power of two."""
        active, size = self.active[:, None], self.mean.shape[1]
        vector = torch.tensor(_generating_vector(count, size), device=active.device)
        steps = vector[(active.cumsum(2) - 1).clamp(min=0)]
        places = (torch.arange(count, device=active.device)[:, None] * steps % count) / count
        shares = torch.frac(places + random.uniform(len(active), 1, size).float())
        normal = math.sqrt(2) * torch.erfinv((2 * shares - 1).clamp(-1 + 1e-6, 1 - 1e-6)) * active
        spread = torch.eye(size, device=active.device).where(~(active & active.mT), self.covariance)
        factor = _INFLATION * torch.linalg.cholesky_ex(spread.double())[0].float()
        widths = math.sqrt(2 * math.pi) * factor.diagonal(dim1=1, dim2=2)[:, None]
        volumes = normal**2 / 2 + torch.log(widths * torch.cosh(_TAILS * normal))
        points = self.mean[:, None] + torch.sinh(_TAILS * normal) / _TAILS @ factor.mT
        return points, (volumes * active).sum(2) - math.log(count)

    def adapt(self, rows: Tensor, points: Tensor, shares: Tensor) -> None:
        """Those rows take the moments of points with these `shares`, which add to 1 for each.

        Where few points hold the weight, they keep part of their old width.
        """
        mean = (shares[..., None] * points).sum(1)
        offsets = points - mean[:, None]
        doubt = shares.square().sum(1)[:, None, None] ** 1.5 / 3 + 1e-4
        covariance = (shares[..., None] * offsets).mT @ offsets + doubt * self.covariance[rows]
        self.mean[rows] = mean.where(self.active[rows], self.mean[rows])
        self.covariance[rows] = covariance


@cache
def _generating_vector(count: int, size: int) -> tuple[int, ...]:
    """Each component in turn minimises the worst error for smooth periodic functions (P_2)."""
    index, candidates = np.arange(count), np.arange(1, max(count // 2, 2), 2)
    x = candidates[:, None] * index % count / count
    factors, vector = 1 + 0.3 * 2 * np.pi**2 * (x * x - x + 1 / 6), [1]
    product = factors[0]
    for _ in range(size - 1):
        best = int((factors @ product).argmin())
        vector, product = [*vector, int(candidates[best])], product * factors[best]
    return tuple(vector)
