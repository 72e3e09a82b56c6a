"""An independence proposal that learns the posterior's shape as the chain runs."""

import math
from collections.abc import Sequence

import numpy as np
from scipy.special import logsumexp, ndtr
from scipy.stats import multivariate_t
from sklearn.linear_model import Ridge
from sklearn.mixture import GaussianMixture
from sklearn.preprocessing import PolynomialFeatures

from sbi_lens.inference.laplace import Gaussian
from sbi_lens.runtime.random import Random

_REMEMBERED, _MAX_TERMS = 6000, 800
_CANDIDATES = 4096
# The proposal aims at the posterior to this power: wider, so that it runs ahead into curved tails.
_TEMPERING = 0.8
_FILTER_DEPTH = 6.0  # the filter passes at least exp(-this) of any region, so none is shut off


class Proposal:
    """A mixture of Student's t distributions, thinned by a polynomial fit to the log posterior.

    The mixture follows the chain's draws. The polynomial is fitted to the density's values at the
    points tried, which say far more than the draws do. A poor fit costs time but not accuracy: the
    Metropolis-Hastings test uses the true posterior.
    """

    def __init__(self, start: Gaussian, tails: Sequence[Gaussian]) -> None:
        """The Gaussians in `tails` stay in the mixture, wherever the chain goes."""
        self._tails = [multivariate_t(tail.mean, 1.3 * tail.covariance, df=8) for tail in tails]
        self._tried: list[tuple[np.ndarray, np.ndarray]] = []
        self._stock: np.ndarray  # points drawn in advance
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
            counts = generator.multinomial(_CANDIDATES, self._shares)
            parts = zip(self._parts, counts, strict=True)
            draws = [
                part.rvs(count, generator).reshape(count, -1) for part, count in parts if count
            ]
            points = generator.permutation(np.concatenate(draws))
            passed = generator.exponential(size=len(points)) > -self._log_densities(points)[1]
            self._stock = np.concatenate([self._stock, points[passed]])
        drawn, self._stock = np.split(self._stock, [n])
        return drawn

    def log_density(self, points: np.ndarray) -> np.ndarray:
        """Up to a constant."""
        return np.add(*self._log_densities(points))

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
        self._centre = ndtr(chain).mean(0)
        self._whiten = np.linalg.inv(_scale(ndtr(chain))).T
        self._fit_filter(points, values)

    def _set_mixture(self, components: list[Gaussian], shares: np.ndarray, whole: Gaussian) -> None:
        self._parts = [multivariate_t(part.mean, part.covariance, df=8) for part in components]
        self._parts.append(multivariate_t(whole.mean, 2.5 * whole.covariance, df=5))
        self._parts += self._tails
        shares = np.concatenate([0.8 * shares / shares.sum(), [0.2], [0.1] * len(self._tails)])
        self._shares = shares / shares.sum()
        self._stock = np.empty((0, len(whole.mean)))
        self._filter: np.ndarray | None = None

    def _fit_filter(self, points: np.ndarray, values: np.ndarray) -> None:
        log_mixture = self._log_densities(points)[0]
        log_weights = _TEMPERING * values - log_mixture
        ceiling = np.quantile(log_weights, 0.995, method="lower")
        # Where the weight is tiny, it is enough to know that much.
        target = np.maximum(log_weights - ceiling, -2.5 * _FILTER_DEPTH)
        size, most_terms = points.shape[1], min(len(points) / 3, _MAX_TERMS)
        degree = max(d for d in range(2, 7) if d == 2 or math.comb(size + d, d) <= most_terms)
        self._polynomial = PolynomialFeatures(degree, include_bias=False).fit(points)
        spread = (self._whitened(points) ** 2).mean(1)
        importance = np.exp(0.5 * target.clip(max=0)) / (1 + (spread / 2) ** 2)
        ridge = Ridge(alpha=1.0).fit(self._features(points, log_mixture), target, importance)
        self._filter = np.append(ridge.coef_, ridge.intercept_)

    def _whitened(self, points: np.ndarray) -> np.ndarray:
        # A likelihood is smoother in the prior's quantiles, which do not stretch near its edges.
        return (ndtr(points) - self._centre) @ self._whiten

    def _features(self, points: np.ndarray, log_mixture: np.ndarray) -> np.ndarray:
        terms = self._polynomial.transform(self._whitened(points))
        # These two are scaled up to escape the ridge's penalty.
        return np.column_stack([terms, 5 * (points**2).sum(1), 10 * log_mixture])

    def _log_densities(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The log of the mixture's density, and of the chance to pass the filter."""
        densities = np.stack([part.logpdf(points) for part in self._parts], -1)
        log_mixture = logsumexp(densities, axis=-1, b=self._shares)
        if self._filter is None:
            return log_mixture, np.zeros_like(log_mixture)
        predicted = self._features(points, log_mixture) @ self._filter[:-1] + self._filter[-1]
        return log_mixture, predicted.clip(-_FILTER_DEPTH, 0)


def _scale(points: np.ndarray) -> np.ndarray:
    """The Cholesky factor of the points' covariance."""
    return np.linalg.cholesky(np.atleast_2d(np.cov(points.T)) + 1e-14 * np.eye(points.shape[1]))
