"""An independence proposal that learns the posterior's shape as the chain runs."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import logsumexp
from scipy.stats import multivariate_t
from sklearn.mixture import GaussianMixture

from sbi_lens.inference.laplace import Gaussian
from sbi_lens.inference.surrogate import Surrogate
from sbi_lens.runtime.random import Random

_REMEMBERED, _CANDIDATES = 6000, 4096
# The proposal aims at the posterior to this power: wider, so that it runs ahead into curved tails.
_TEMPERING = 0.9
_FILTER_DEPTH = 6.0  # the filter passes at least exp(-this) of any region, so none is shut off
_UNTHINNED = 0.002  # the least share of points that always pass it
_PATCHES, _PATCH_SHARE = 16, 0.01  # the most that are kept, and each one's share of the proposals


class Proposal:
    """A mixture of Student's t distributions, thinned by a surrogate of the posterior.

    The mixture follows the chain's draws. The surrogate is fitted to the density's values at the
    points tried, which say far more than the draws do. A poor fit costs time but not accuracy: the
    Metropolis-Hastings test uses the true posterior.

    For points x (row, parameter), a mixture m, a surrogate posterior s and a ceiling c:

        q(x) ~ m(x) clip(s(x)^T / (c m(x)), exp(-D), 1) + the patches,

    with T = _TEMPERING and D = _FILTER_DEPTH. A draw from m is kept with the clipped chance, so q
    is s^T wherever nothing is clipped. That is rejection sampling with an imperfect envelope, which
    the chain then corrects (Tierney 1994).
    """

    def __init__(self, start: Gaussian, tails: Sequence[Gaussian], random: Random) -> None:
        """The Gaussians in `tails` stay in the mixture, wherever the chain goes."""
        self._tails = [multivariate_t(tail.mean, 1.3 * tail.covariance, df=8) for tail in tails]
        self._tried: list[tuple[np.ndarray, np.ndarray]] = []
        self._stock: np.ndarray  # points drawn in advance
        self._patches: list[Any] = []
        self._passing = 1.0  # about the share of candidates that pass the filter
        self._surrogate = Surrogate(start, random)
        self._set_mixture([start], np.ones(1), start)

    def __call__(
        self, walkers: np.ndarray, generator: np.random.RandomState
    ) -> tuple[np.ndarray, np.ndarray]:
        """New points, and the log Hastings factors, as emcee's MHMove wants them."""
        proposed = self.draw(len(walkers), generator)
        before, after = self.log_density(np.concatenate([walkers, proposed])).reshape(2, -1)
        return proposed, before - after

    @property
    def upcoming(self) -> np.ndarray:
        """The next points that it will propose, wherever the walkers then are."""
        return self._stock

    def draw(self, n: int, generator: np.random.RandomState) -> np.ndarray:
        while len(self._stock) < n:
            points, thinned = self._candidates(generator)
            passed = generator.exponential(size=len(points)) > -self._log_densities(points)[1]
            passed[thinned:] = True
            self._stock = np.concatenate([self._stock, generator.permutation(points[passed])])
        drawn, self._stock = np.split(self._stock, [n])
        return drawn

    def log_density(self, points: np.ndarray) -> np.ndarray:
        """Up to a constant."""
        terms = [np.add(*self._log_densities(points)), *(p.logpdf(points) for p in self._patches)]
        return logsumexp(np.stack(terms, -1), axis=-1, b=[1, *self._patch_shares])

    def patch(self, place: Gaussian) -> None:
        """Adds a part that is never thinned, where the posterior has more than was proposed."""
        new = multivariate_t(place.mean, place.covariance, df=8)
        self._patches, self._stock = [*self._patches, new][-_PATCHES:], self._stock[:0]

    @property
    def _patch_shares(self) -> list[float]:
        return [_PATCH_SHARE * self._passing] * len(self._patches)

    def remember(self, points: np.ndarray, log_posterior: np.ndarray) -> None:
        self._tried.append((points.copy(), log_posterior.copy()))

    def fit(self, chain: np.ndarray, random: Random) -> None:
        points, values = (
            np.concatenate(part)[-_REMEMBERED:] for part in zip(*self._tried, strict=True)
        )
        self._tried, size = [(points, values)], chain.shape[1]
        # Rejected points that are not far down say where the posterior goes on beyond the chain.
        near = points[values > values.max() - size / 2 - 2.5 * math.sqrt(size) - 2]
        chain = np.concatenate([chain[:: 1 + len(chain) // _REMEMBERED], near])
        scale = _scale(chain)
        whole = Gaussian(chain.mean(0), scale @ scale.T)
        count = int(np.clip(len(np.unique(chain[:, 0])) // (3 * size**2 + 50), 1, 6))
        # The default start, by k-means, warns wherever it cannot count the machine's cores.
        start = {"init_params": "random_from_data", "random_state": random.integer()}
        mixture = GaussianMixture(count, reg_covar=0.02, tol=0.01, **start)
        mixture.fit(np.linalg.solve(scale, (chain - whole.mean).T).T)
        components = [
            Gaussian(whole.mean + scale @ mean, 1.4 * scale @ covariance @ scale.T)
            for mean, covariance in zip(mixture.means_, mixture.covariances_, strict=True)
        ]
        self._set_mixture(components, mixture.weights_, whole)
        if not self._surrogate.suits(chain):
            self._surrogate = Surrogate(whole, random)
        self._fit_filter(points, values, random)

    def _set_mixture(self, components: list[Gaussian], shares: np.ndarray, whole: Gaussian) -> None:
        self._parts = [multivariate_t(part.mean, part.covariance, df=8) for part in components]
        self._parts.append(multivariate_t(whole.mean, 2.5 * whole.covariance, df=5))
        self._parts += self._tails
        shares = np.concatenate([0.8 * shares / shares.sum(), [0.2], [0.1] * len(self._tails)])
        self._shares = shares / shares.sum()
        self._stock = np.empty((0, len(whole.mean)))
        self._ceiling: float | None = None

    def _fit_filter(self, points: np.ndarray, values: np.ndarray, random: Random) -> None:
        log_mixture, log_prior = self._log_densities(points)[0], _log_prior(points)
        log_weights = _TEMPERING * values - log_mixture
        self._ceiling = np.quantile(log_weights, 1 - _UNTHINNED, method="lower")
        floors = (self._ceiling - 1.5 * _FILTER_DEPTH + log_mixture) / _TEMPERING
        self._surrogate.learn(points, values - log_prior, floors - log_prior, random)
        candidates, thinned = self._candidates(random.numpy)
        some = candidates[:thinned]
        log_weights = self._log_aim(some) - self._log_densities(some)[0]
        self._ceiling = min(self._ceiling, np.quantile(log_weights, 1 - _UNTHINNED))
        self._passing = float(np.exp(_log_chances(log_weights, self._ceiling)).mean())

    def _candidates(self, generator: Any) -> tuple[np.ndarray, int]:
        """Those of the mixture, and then those of the patches; and how many the first are."""
        shares = np.append(self._shares, self._patch_shares)
        counts = generator.multinomial(_CANDIDATES, shares / shares.sum())
        parts = zip([*self._parts, *self._patches], counts, strict=True)
        points = [part.rvs(n, generator).reshape(n, -1) for part, n in parts if n]
        return np.concatenate(points), counts[: len(self._parts)].sum()

    def _log_aim(self, points: np.ndarray) -> np.ndarray:
        return _TEMPERING * (self._surrogate(points) + _log_prior(points))

    def _log_densities(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The log of the mixture's density, and of the chance to pass the filter."""
        densities = np.stack([part.logpdf(points) for part in self._parts], -1)
        log_mixture = logsumexp(densities, axis=-1, b=self._shares)
        if self._ceiling is None:
            return log_mixture, np.zeros_like(log_mixture)
        return log_mixture, _log_chances(self._log_aim(points) - log_mixture, self._ceiling)


def _log_chances(log_weights: np.ndarray, ceiling: float) -> np.ndarray:
    return (log_weights - ceiling).clip(-_FILTER_DEPTH, 0)


def _log_prior(points: np.ndarray) -> np.ndarray:
    return -0.5 * (points**2).sum(1)


def _scale(points: np.ndarray) -> np.ndarray:
    """The Cholesky factor of the points' covariance."""
    return np.linalg.cholesky(np.atleast_2d(np.cov(points.T)) + 1e-14 * np.eye(points.shape[1]))
