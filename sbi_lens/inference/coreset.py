"""A likelihood that is a sum over many items, sampled through a few weighted ones.

Over a posterior, the items' log-likelihoods span few functions. About a hundred items, chosen and
weighted to match the sum's values and gradients, then stand for any number of them. Unlike a
polynomial, they have the right shape in the tails too.
"""

from collections.abc import Collection, Iterator
from typing import Protocol

import numpy as np
import torch
from scipy.optimize import nnls
from torch import Tensor

from sbi_lens.inference.laplace import Gaussian, LogLikelihood, laplace, log_posterior, upper_tails
from sbi_lens.inference.mcmc import sample
from sbi_lens.inference.posterior import Posterior
from sbi_lens.inference.priors import Prior
from sbi_lens.inference.sampling_settings import Sampling
from sbi_lens.runtime.columns import Columns
from sbi_lens.runtime.random import Random

# An error in the log-likelihood that scatters by x over the posterior moves no mean by more than
# about x sigma, and a typical one by far less.
MAX_ERROR = 0.2
_FEW_ITEMS, _CANDIDATES, _MOST_CHOSEN, _AT_ONCE = 160, 2000, 400, 12
_POINTS, _INFLATION, _TOLERANCE, _ATTEMPTS = 32, 1.5, 0.04, 4
_MANY_ITEMS = 20_000
_MAX_ITERATIONS, _MAX_STEP = 60, 0.8
_STEP_SHARES = np.array([[2.0], [1.0], [0.3], [0.05]])


class ItemLikelihood(Protocol):
    def __len__(self) -> int: ...

    def __call__(self, values: Columns, /) -> Iterator[Tensor]: ...

    def scores(self, prior: Prior, latent: np.ndarray) -> np.ndarray:
        """At one point, a row for each item: its log-likelihood, and then its gradient."""

    def shared(self, values: Columns) -> Tensor:
        """The term that belongs to no item."""

    def subset(self, rows: np.ndarray, weights: np.ndarray) -> "ItemLikelihood": ...


def fisher_scoring(
    likelihood: ItemLikelihood, prior: Prior, start: Gaussian | None = None
) -> Gaussian:
    """The mode by Fisher scoring, where the items' own gradients give the curvature."""
    size, n = len(prior.free), len(likelihood)
    if start is None and n > 2 * _CANDIDATES:
        rows = np.linspace(0, n - 1, _CANDIDATES).astype(int)
        start = fisher_scoring(likelihood.subset(rows, np.ones(len(rows))), prior)
    mode = start.mean if start else np.zeros(size)
    for _ in range(_MAX_ITERATIONS):
        point = torch.tensor(mode[None], requires_grad=True)
        shared = likelihood.shared(prior.from_normal(point)).sum() - point.square().sum() / 2
        scores = likelihood.scores(prior, mode)
        slopes = scores[:, 1:] - scores[:, 1:].mean(0)
        covariance = np.linalg.inv(slopes.T @ slopes + np.eye(size))
        step = covariance @ (
            scores[:, 1:].sum(0) + torch.autograd.grad(shared, point)[0][0].numpy()
        )
        trials = mode + _STEP_SHARES * step / max(1.0, np.abs(step).max() / _MAX_STEP)
        gains = log_posterior(likelihood, prior, trials) - scores[:, 0].sum() - shared.item()
        if gains.max() > 0:
            mode = trials[gains.argmax()]
        if gains.max() < 0.1:
            break
    return Gaussian(mode, covariance)


def sample_through_coreset(
    likelihood: ItemLikelihood,
    prior: Prior,
    start: Gaussian,
    funnels: Collection[str],
    settings: Sampling,
    random: Random,
) -> Posterior:
    """The posterior, with the measured `coreset_error`. `funnels` are as in `upper_tails`."""
    if len(likelihood) <= _FEW_ITEMS:
        mode = laplace(likelihood, prior, start)
        return sample(
            likelihood, prior, mode, settings, random, upper_tails(likelihood, prior, mode, funnels)
        )
    matcher = _Matcher(likelihood, prior, start, random)
    # Each point is a pass over every item. With very many, `start` has the posterior's shape.
    many = len(likelihood) > _MANY_ITEMS
    count = min(len(prior.free) + 2, _POINTS) if many else _POINTS
    few = matcher.refit(start.draw(random, count, _INFLATION).numpy())
    mode = laplace(few, prior, start)
    few = few if many else matcher.refit(mode.draw(random, count, _INFLATION).numpy())
    if tails := upper_tails(few, prior, mode, funnels):
        each = max(_POINTS // len(tails), 4)
        few = matcher.refit(np.concatenate([tail.draw(random, each) for tail in tails]))
    for attempt in range(1, _ATTEMPTS + 1):
        posterior = sample(few, prior, mode, settings, random, tails)
        points = prior.to_normal(posterior.thinned(_POINTS // 4 if many else _POINTS)).numpy()
        error = float(
            np.std(log_posterior(few, prior, points) - log_posterior(likelihood, prior, points))
        )
        if error <= MAX_ERROR or attempt == _ATTEMPTS:
            break
        few = matcher.refit(
            prior.to_normal(posterior.thinned(count if many else 2 * count)).numpy()
        )
    return Posterior(posterior.draws, posterior.diagnostics | {"coreset_error": error})


class _Matcher:
    """Chooses items to match the whole at all the points that it has been shown."""

    def __init__(
        self, whole: ItemLikelihood, prior: Prior, start: Gaussian, random: Random
    ) -> None:
        self._whole, self._prior = whole, prior
        self._axes = np.linalg.cholesky(start.covariance)
        # Among very many items, the candidates are the most influential and a random lot.
        influence = np.square(whole.scores(prior, start.mean)[:, 1:] @ self._axes).sum(1)
        lot = random.numpy.permutation(len(whole))[:_CANDIDATES]
        self._rows = np.union1d(influence.argsort()[-_CANDIDATES // 4 :], lot)
        self._seen: list[np.ndarray] = []

    def refit(self, points: np.ndarray) -> LogLikelihood:
        for point in points:
            scores = self._whole.scores(self._prior, point)
            scores[:, 1:] = scores[:, 1:] @ self._axes / 2  # the change over half a sigma
            self._seen.append(np.vstack([scores[self._rows], scores.sum(0)]).T)
        table = np.stack(self._seen)
        table[:, 0] -= table[:, 0].mean(0)
        table = table.reshape(-1, table.shape[-1])
        chosen, weights = _sparse_fit(table[:, :-1], table[:, -1])
        return self._whole.subset(self._rows[chosen], weights)


def _sparse_fit(columns: np.ndarray, target: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Few columns, with positive weights, that add up to the target."""
    lengths = np.linalg.norm(columns, axis=0).clip(min=1e-12)
    chosen, weights, left = np.empty(0, int), np.empty(0), target
    rest = columns / lengths  # what the columns chosen so far cannot make of each
    for _ in range(2 * _MOST_CHOSEN // _AT_ONCE):
        added = []
        for _ in range(_AT_ONCE):
            merit = left @ rest / np.sqrt(np.einsum("ij,ij->j", rest, rest) + 1e-10)
            added.append(merit.argmax())
            unit = rest[:, added[-1]] / max(np.linalg.norm(rest[:, added[-1]]), 1e-12)
            left, rest = left - unit * (unit @ left), rest - np.outer(unit, unit @ rest)
        chosen = np.union1d(chosen, added)
        basis, triangle = np.linalg.qr(columns[:, chosen] / lengths[chosen])
        weights = nnls(triangle, basis.T @ target, maxiter=50 * len(chosen))[0] / lengths[chosen]
        chosen, weights = chosen[weights > 0], weights[weights > 0]
        left = target - columns[:, chosen] @ weights
        if np.sqrt(np.mean(left**2)) < _TOLERANCE or len(chosen) >= _MOST_CHOSEN:
            break
        basis = np.linalg.qr(columns[:, chosen])[0]
        rest = (columns - basis @ (basis.T @ columns)) / lengths
    return chosen, weights
