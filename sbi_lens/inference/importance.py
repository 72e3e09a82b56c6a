"""Draws from near a mode: by importance sampling, or by MCMC where that is inefficient."""

import math
from dataclasses import dataclass
from typing import Protocol

import emcee
import numpy as np
import torch
from torch import Tensor

from sbi_lens.inference.least_squares import Mode
from sbi_lens.inference.mcmc import ensemble
from sbi_lens.inference.posterior import chain_statistics
from sbi_lens.runtime.random import Random

_BENT_AXES, _BENT_WIDENING, _STENCIL = 12, 1.1, 1.0
_CANDIDATES, _ADAPTATIONS = 4000, 6
_LEAST_EFFICIENCY = 0.06
_WALKERS, _STEPS = 64, 30


class Density(Protocol):
    """Its logarithm is the costly `marginal`, plus the cheap `correction`.

    Minus half the squared `residuals` is close to the former, and shapes the proposal.
    """

    def residuals(self, points: Tensor) -> Tensor: ...

    def marginal(self, points: Tensor, random: Random) -> tuple[Tensor, Tensor]:
        """It may be an unbiased estimate, before its log. Also gives the points, each with a draw
        of any variables that were marginalised over as further columns."""

    def correction(self, points: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class Draws:
    points: Tensor  # of equal weight, as `marginal` completes them
    effective: float  # how many independent draws they are worth
    calls: int  # of the residuals
    method: str

    @property
    def diagnostics(self) -> dict[str, float]:
        efficiency = self.effective / self.calls
        return {"efficiency": efficiency, "ess": self.effective, "mcmc": self.method == "mcmc"}


def sample_near(
    density: Density, mode: Mode, effective: int, n: int, max_calls: int, random: Random
) -> Draws:
    """n draws, worth at least `effective` independent ones unless `max_calls` is reached first."""
    space = _StraightSpace(density, mode, random)
    proposal = _adapt(space, random)
    points, wholes, log_weights = [], [], []
    while True:
        candidates, log_proposal = proposal.draw(_CANDIDATES, random)
        log_cheap = space.log_cheap(candidates) - log_proposal
        # Only candidates that the cheap density favours are worth a call.
        chance = _chances(log_cheap, min(n, _CANDIDATES // 4))
        kept = random.uniform(_CANDIDATES) < chance
        points.append(candidates[kept])
        log_exact, whole = space.log_exact(points[-1])
        wholes.append(whole)
        log_weights.append(log_exact - (log_proposal + chance.log())[kept])
        weights = torch.cat(log_weights)
        found, calls = _effective(weights), max(len(weights), 1)
        if found >= effective or not found or calls >= max_calls:
            chosen = resample(weights, n, random) if found else slice(0)
            return Draws(torch.cat(wholes)[chosen], found, calls, "importance")
        if len(points) > 1 and found < _LEAST_EFFICIENCY * calls:
            break
    walkers = torch.cat(points)[resample(0.7 * weights, _WALKERS, random)]
    chain, found, more = _run_chain(space, proposal, walkers, effective, max_calls - calls, random)
    chosen = chain[torch.linspace(0, len(chain) - 1, n).long()]
    return Draws(chosen, found, calls + more, "mcmc")


class _StraightSpace:
    """Coordinates in which the residuals are linear to second order, and the posterior near normal.

    Moving along an axis that bends shifts the best place on the others. Each axis is shifted by a
    quadratic in those that bend more, so the map is one to one and leaves volumes unchanged.
    """

    def __init__(self, density: Density, mode: Mode, random: Random) -> None:
        def bends(steps: Tensor) -> Tensor:
            ahead, behind = (
                density.residuals(mode.point + s * steps) for s in (_STENCIL, -_STENCIL)
            )
            second = (ahead + behind - 2 * mode.residuals) / _STENCIL**2
            return (second @ mode.slopes.T).nan_to_num(0.0)

        own = bends(mode.axes.T)
        order = own.norm(dim=1).argsort(descending=True)
        axes, own = mode.axes.T[order], own[order]
        self._density, self._point, self._axes = density, mode.point, axes
        self._random, self._size = random, density.marginal(mode.point[None], random)[1].shape[1]
        rank, bent = torch.arange(len(axes), device=axes.device), min(_BENT_AXES, len(axes))
        first, second = torch.triu_indices(bent, bent, 1).to(rank)
        mixed = bends(axes[first] + axes[second]) - own[first] - own[second]
        self._pairs = torch.cat([rank, first]), torch.cat([rank, second])
        self._shifts = torch.cat([own, mixed])[:, order] / 2 * (rank > self._pairs[1][:, None])
        self.widths = torch.where(rank < bent, _BENT_WIDENING, 1.0).to(axes)

    def to_points(self, straight: Tensor) -> Tensor:
        first, second = self._pairs
        bent = straight - (straight[:, first] * straight[:, second]) @ self._shifts
        return self._point + bent @ self._axes

    def log_cheap(self, straight: Tensor) -> Tensor:
        normal = -(straight / self.widths).square().sum(1) / 2
        return _finite(normal + self._density.correction(self.to_points(straight)))

    def log_exact(self, straight: Tensor) -> tuple[Tensor, Tensor]:
        """And the density's own whole rows."""
        points = self.to_points(straight)
        values = _finite(self._density.correction(points))
        whole = points.new_zeros(len(points), self._size)
        for rows in values.isfinite().nonzero()[:, 0].split(_WALKERS):
            if len(rows):
                marginal, whole[rows] = self._density.marginal(points[rows], self._random)
                values[rows] += marginal
        return _finite(values), whole


@dataclass(frozen=True)
class _Normal:
    mean: Tensor
    root: Tensor  # of the covariance

    def draw(self, n: int, random: Random) -> tuple[Tensor, Tensor]:
        normal = random.normal(n, len(self.mean)).double()
        log_density = -normal.square().sum(1) / 2 - self.root.diag().log().sum()
        return self.mean + normal @ self.root.T, log_density

    def updated(self, points: Tensor, weights: Tensor, worth: float) -> "_Normal":
        """Moved towards the points as far as their effective number warrants."""
        mean, trust = weights @ points, worth / (worth + 8 * len(self.mean))
        spread = (points - mean).T @ (weights[:, None] * (points - mean))
        return _Normal(
            mean, torch.linalg.cholesky(torch.lerp(self.root @ self.root.T, spread, trust))
        )


def _adapt(space: _StraightSpace, random: Random) -> _Normal:
    """The proposal follows the cheap density into whatever corner its limits leave."""
    proposal = _Normal(0 * space.widths, space.widths.diag())
    for _ in range(_ADAPTATIONS):
        points, log_proposal = proposal.draw(_CANDIDATES, random)
        log_weights = space.log_cheap(points) - log_proposal
        worth = _effective(log_weights)
        if worth > _CANDIDATES / 5:
            break
        if worth:
            proposal = proposal.updated(points, log_weights.softmax(0), worth)
        else:
            proposal = _Normal(proposal.mean, 1.3 * proposal.root)
    return proposal


def _run_chain(
    space: _StraightSpace,
    reference: _Normal,
    walkers: Tensor,
    effective: int,
    max_calls: int,
    random: Random,
) -> tuple[Tensor, float, int]:
    """The chain after its warm-up, the least effective number of draws, and the calls made."""

    def move(points: np.ndarray, generator: np.random.RandomState) -> tuple[np.ndarray, np.ndarray]:
        return _crank_nicolson(reference, points, generator)

    def log_prob_and_blobs(points: np.ndarray) -> np.ndarray:
        return torch.column_stack(space.log_exact(walkers.new_tensor(points))).cpu().numpy()

    sampler = ensemble(len(walkers), walkers.shape[1], log_prob_and_blobs, emcee.moves.MHMove(move))
    seeded = np.random.RandomState(random.integer()).get_state()
    state = emcee.State(walkers.cpu().numpy(), random_state=seeded)
    while True:
        state = sampler.run_mcmc(state, _STEPS, skip_initial_state_check=True)
        chain = sampler.get_chain(discard=sampler.iteration // 3)
        found = float(np.nan_to_num(chain_statistics().ess(chain.T)).min())
        points, calls = walkers.new_tensor(chain).flatten(0, 1), sampler.iteration * _WALKERS
        if found >= effective or calls >= max_calls:
            whole = sampler.get_blobs(discard=sampler.iteration // 3, flat=True)
            return walkers.new_tensor(whole), found, calls
        reference = reference.updated(
            points, points.new_full(points.shape[:1], 1 / len(points)), 3 * found
        )


def _crank_nicolson(
    reference: _Normal, points: np.ndarray, generator: np.random.RandomState, freedom: float = 10.0
) -> tuple[np.ndarray, np.ndarray]:
    """Preconditioned Crank-Nicolson steps of all lengths, which leave a Student's t unchanged."""
    mean, root = reference.mean.cpu().numpy(), reference.root.cpu().numpy()
    old = np.linalg.solve(root, (points - mean).T).T
    shape = (freedom + old.shape[1]) / 2
    before = freedom + (old**2).sum(1, keepdims=True)
    variance = before / 2 / generator.gamma(shape, size=before.shape)
    step = generator.uniform(0.1, 1, before.shape)
    new = np.sqrt(1 - step**2) * old + step * np.sqrt(variance) * generator.normal(size=old.shape)
    return mean + new @ root.T, shape * np.log((freedom + (new**2).sum(1)) / before[:, 0])


def _chances(log_weights: Tensor, n: int) -> Tensor:
    """In proportion to the weights but at most 1, and about n in all."""
    chances = log_weights.softmax(0).nan_to_num(0.0)
    for _ in range(5):
        chances = (chances * n / chances.sum()).nan_to_num(0.0).clamp(max=1)
    return chances


def _effective(log_weights: Tensor) -> float:
    return 1 / float(log_weights.softmax(0).square().sum()) if log_weights.isfinite().any() else 0.0


def resample(log_weights: Tensor, n: int, random: Random) -> Tensor:
    shares = (torch.arange(n, device=log_weights.device) + random.uniform(1)) / n
    return torch.searchsorted(log_weights.softmax(0).cumsum(0), shares).clamp(
        max=len(log_weights) - 1
    )


def _finite(values: Tensor) -> Tensor:
    return values.nan_to_num(-math.inf, -math.inf, -math.inf)
