"""The mode of a posterior and the curvature there, in the prior's unit-normal space."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from sbi_lens.inference.priors import Prior
from sbi_lens.runtime.columns import Columns
from sbi_lens.runtime.random import Random

# Takes rows of parameters, and yields terms that add up to each row's log-likelihood. Terms are
# differentiated one at a time, so memory does not grow with the size of the data.
LogLikelihood = Callable[[Columns], Iterable[Tensor]]

_MAX_ITERATIONS, _MAX_STEP = 50, 0.8
_LIGHT_TAIL = 3.5  # a fall in log density, beyond which a tail is not followed
_STEP_SHARES = np.array([[1.5], [1.0], [0.5], [0.2], [0.05]])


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
        total = torch.stack([term.cpu() for term in terms]).sum(0)
    return total.nan_to_num(-torch.inf, neginf=-torch.inf).numpy() - 0.5 * (latent**2).sum(-1)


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
    """The Gaussian at the mode, by Newton's method from an earlier approximation if there is one.

    Steps are kept short: far out in the prior's tails there is no gradient to return by.
    """
    size = len(prior.free)
    mode = start.mean if start else np.zeros(size)
    spans = np.linalg.cholesky(start.covariance).T if start else 0.05 * np.eye(size)
    for iteration in range(_MAX_ITERATIONS):
        value, gradient, spans = curvature(likelihood, prior, mode, spans)
        step = spans.T @ spans @ gradient
        trials = mode + _STEP_SHARES * step / max(1.0, np.abs(step).max() / _MAX_STEP)
        gains = log_posterior(likelihood, prior, trials) - value
        if gains.max() > 0:
            mode = trials[gains.argmax()]
        if gains.max() < 0.1 and iteration > 0:
            break
    return Gaussian(mode, spans.T @ spans)


def curvature(
    likelihood: LogLikelihood, prior: Prior, point: np.ndarray, spans: np.ndarray
) -> tuple[float, np.ndarray, np.ndarray]:
    """The log posterior at a point, its gradient, and rows that each span one sigma there.

    `spans` is a guess at those. Differences over about one sigma see the shape that a sampler
    meets, and not local wrinkles.
    """
    size = len(point)
    offsets = 0.7 * np.concatenate([np.zeros((1, size)), spans, -spans])
    values, gradients = with_gradient(likelihood, prior, point + offsets)
    gradients = np.nan_to_num(gradients, posinf=0.0, neginf=0.0)  # where the model gives nothing
    hessian = np.linalg.solve(1.4 * spans, gradients[size + 1 :] - gradients[1 : size + 1])
    curvatures, axes = np.linalg.eigh((hessian + hessian.T) / 2)
    widths = np.abs(curvatures).clip(1.0, 1e9) ** -0.5  # no wider than the prior
    return values[0], gradients[0], (axes * widths).T


def upper_tails(
    likelihood: LogLikelihood, prior: Prior, mode: Gaussian, names: Collection[str]
) -> list[Gaussian]:
    """Gaussians along the posterior's ridge above each named parameter, while it is heavy.

    As a population's scatter grows, other parameters loosen. The funnel that opens can hold much
    of the posterior, far from the mode, where a chain would miss it and still look converged.
    """

    def log_mass(gaussian: Gaussian, index: int) -> float:
        """The marginal density of one parameter, at the Gaussian's mean."""
        others = np.linalg.slogdet(gaussian.covariance)[1] - np.log(
            gaussian.covariance[index, index]
        )
        return log_posterior(likelihood, prior, gaussian.mean[None])[0] + others / 2

    found = []
    for index in (index for index, name in enumerate(prior.free) if name in names):
        sigma, last = np.sqrt(mode.covariance[index, index]), mode
        least = log_mass(mode, index) - _LIGHT_TAIL
        for target in np.arange(mode.mean[index] + 3 * sigma, 2.0, 1.5 * sigma)[:8]:
            last = laplace(_held(likelihood, prior, index, target, 0.5 * sigma), prior, last)
            if log_mass(last, index) < least:
                break
            found.append(last)
    return found


def _held(
    likelihood: LogLikelihood, prior: Prior, index: int, target: float, width: float
) -> LogLikelihood:
    """The likelihood, with one coordinate of the unit-normal space tied to a target."""

    def held(values: Columns) -> Iterator[Tensor]:
        yield from likelihood(values)
        yield -0.5 * ((prior.to_normal(values)[:, index] - target) / width) ** 2

    return held
