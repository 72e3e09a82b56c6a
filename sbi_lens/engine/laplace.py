"""The mode of a posterior and the curvature there, in the prior's unit-normal space."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

from sbi_lens.engine.columns import Columns
from sbi_lens.engine.priors import Prior
from sbi_lens.engine.random import Random

# Takes rows of parameters, and yields terms that add up to each row's log-likelihood. Terms are
# differentiated one at a time, so memory does not grow with the size of the data.
LogLikelihood = Callable[[Columns], Iterable[Tensor]]


@dataclass(frozen=True)
class Gaussian:
    mean: np.ndarray
    covariance: np.ndarray

    def draw(self, random: Random, n: int, inflation: float = 1.0) -> Tensor:
        covariance = inflation**2 * self.covariance
        return torch.from_numpy(random.numpy.multivariate_normal(self.mean, covariance, n))


def log_posterior(likelihood: LogLikelihood, prior: Prior, latent: np.ndarray) -> np.ndarray:
    """The log density, up to a constant, of rows in the unit-normal space."""
    with torch.no_grad():
        terms = likelihood(prior.from_normal(torch.from_numpy(latent)))
        total = torch.stack(list(terms)).sum(0).nan_to_num(-torch.inf, neginf=-torch.inf)
    return total.cpu().numpy() - 0.5 * (latent**2).sum(-1)


def with_gradient(
    likelihood: LogLikelihood, prior: Prior, latent: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """`log_posterior`, and its gradient for each row."""
    point = torch.tensor(latent, requires_grad=True)
    value, gradient = -0.5 * (latent**2).sum(-1), -latent
    for term in likelihood(prior.from_normal(point)):
        value = value + term.detach().cpu().numpy()
        gradient = gradient + torch.autograd.grad(term.sum(), point, retain_graph=True)[0].numpy()
    return value, gradient


def laplace(likelihood: LogLikelihood, prior: Prior, start: Gaussian | None = None) -> Gaussian:
    """The Gaussian at the mode, starting from an earlier approximation if there is one."""
    size = len(prior.free)
    start = start or Gaussian(np.zeros(size), 0.01 * np.eye(size))
    origin, scale = start.mean, np.linalg.cholesky(start.covariance)

    def objective(step: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = with_gradient(likelihood, prior, (origin + scale @ step)[None])
        return -value[0], -gradient[0] @ scale

    found = minimize(objective, np.zeros(size), jac=True, method="BFGS", options={"gtol": 0.03})
    mode = origin + scale @ found.x

    # Differences over about one sigma see the shape that a sampler meets, not local wrinkles.
    steps = 0.7 * _square_root(scale @ found.hess_inv @ scale.T)
    gradients = with_gradient(likelihood, prior, mode + np.concatenate([steps, -steps]))[1]
    hessian = np.linalg.solve(steps, gradients[size:] - gradients[:size]) / 2
    curvatures, axes = np.linalg.eigh((hessian + hessian.T) / 2)
    return Gaussian(mode, (axes / np.maximum(curvatures, 1.0)) @ axes.T)  # no wider than the prior


def _square_root(covariance: np.ndarray) -> np.ndarray:
    variances, axes = np.linalg.eigh(covariance)
    return (axes * np.sqrt(variances.clip(1e-10, 1.0))).T
