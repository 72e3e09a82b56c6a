"""Samples the exact likelihood, and measures the error of its grids on the result."""

import math

import numpy as np
import torch

from sbi_lens.inference.laplace import Gaussian, laplace, upper_tails
from sbi_lens.inference.mcmc import sample
from sbi_lens.inference.posterior import Posterior
from sbi_lens.inference.priors import Prior, bounds
from sbi_lens.inference.sampling_settings import Sampling
from sbi_lens.population.exact import CoarseLikelihood, ExactLikelihood
from sbi_lens.population.model import HALO_SCATTERS, SCATTERS, widen
from sbi_lens.population.nodes import Nodes
from sbi_lens.runtime.columns import Columns, n_rows, take
from sbi_lens.runtime.progress import log
from sbi_lens.runtime.random import Random

# An error in the log-likelihood that scatters by x over the posterior moves no mean by more than
# about x sigma, and a typical one by far less.
MAX_GRID_ERROR = 0.15
_FOCUS_DRAWS, _INFLATION = 512, 1.5
_BLUR, _FIRST_LENSES, _MOST_SKIPPED = 0.04, 200, 5
_MAX_MOVES, _ATTEMPTS = 20, 3
_CHECKED_DRAWS, _CHECKED_LENSES = 32, 250


def fit_exact(
    coarse: CoarseLikelihood,
    mode: tuple[ExactLikelihood, Gaussian],
    prior: Prior,
    sampling: Sampling,
    random: Random,
) -> tuple[Posterior, ExactLikelihood]:
    """`mode` is from `find_mode`."""
    likelihood, approximation = mode
    tails = upper_tails(likelihood, prior, approximation, HALO_SCATTERS)
    if tails or likelihood.refinement < 0:
        parts = [approximation, *tails]
        each = _FOCUS_DRAWS // min(len(parts), 2)
        latent = torch.cat([part.draw(random, each, _INFLATION) for part in parts])
        likelihood = focused(coarse, prior, prior.from_normal(latent))

    for attempt in range(1, _ATTEMPTS + 1):
        posterior = sample(likelihood, prior, approximation, sampling, random, tails)
        draws = prior.complete(posterior.thinned(_FOCUS_DRAWS))
        error = _grid_error(coarse, prior, likelihood, draws)
        if error <= MAX_GRID_ERROR or attempt == _ATTEMPTS:
            break
        log(f"The grids are off by {error:.2f} in log-likelihood: rebuilding them around the draws")
        latent = prior.to_normal(draws)
        approximation = Gaussian(latent.mean(0).numpy(), np.atleast_2d(latent.T.cov().numpy()))
        focus = prior.from_normal(torch.lerp(latent.mean(0), latent, _INFLATION))
        likelihood = focused(coarse, prior, focus, likelihood.refinement)
        if _grid_error(coarse, prior, likelihood, draws) > MAX_GRID_ERROR / 2:
            likelihood = focused(coarse, prior, focus, likelihood.refinement + 1)
    return Posterior(posterior.draws, posterior.diagnostics | {"grid_error": error}), likelihood


def find_mode(
    coarse: CoarseLikelihood, prior: Prior, random: Random
) -> tuple[ExactLikelihood, Gaussian]:
    """The Gaussian at the mode, and a likelihood whose focus holds it.

    For many lenses the search starts from a part of them, and ends on rough grids.
    """
    step = min(n_rows(coarse.nodes.lenses) // _FIRST_LENSES, _MOST_SKIPPED)
    some = _every(coarse, step)
    approximation = laplace(some, prior)

    def focus() -> Columns:
        return prior.from_normal(approximation.draw(random, _FOCUS_DRAWS, _INFLATION))

    # That grid cannot see small scatters, so look again, less blurred, before building in earnest.
    rows = focus()
    for name in HALO_SCATTERS:
        rows[name] = rows[name] * random.uniform(_FOCUS_DRAWS).cpu()
    sharper = ExactLikelihood(some, widen(rows, _BLUR), least_scale=1.3 * _BLUR)
    approximation = laplace(lambda hyper: sharper(widen(hyper, _BLUR)), prior, approximation)

    for _ in range(_MAX_MOVES):
        likelihood, before = focused(coarse, prior, focus(), -(step > 1)), approximation
        approximation = laplace(likelihood, prior, before)
        if np.all((approximation.mean - before.mean) ** 2 < 2.5**2 * before.covariance.diagonal()):
            break
    return likelihood, approximation


def focused(
    coarse: CoarseLikelihood, prior: Prior, focus: Columns, refinement: int = 0
) -> ExactLikelihood:
    least_scatter = min(bounds(prior.variables[name])[0] for name in SCATTERS)
    # A steep trend with stellar mass narrows a scatter, as the grid sees it.
    return ExactLikelihood(coarse, focus, least_scatter / 2, refinement)


def _grid_error(
    coarse: CoarseLikelihood, prior: Prior, likelihood: ExactLikelihood, draws: Columns
) -> float:
    """How much the log-likelihood scatters, over the draws, about its value on finer grids.

    It is measured on a part of the catalogue, at least a quarter, and scaled to the whole.
    """
    total = n_rows(coarse.nodes.lenses)
    step = min(4, math.ceil(total / _CHECKED_LENSES))
    draws = take(draws, slice(None, None, n_rows(draws) // _CHECKED_DRAWS))
    finer = focused(_every(coarse, step), prior, draws, likelihood.refinement + 1).per_lens(draws)
    errors = (likelihood.per_lens(draws)[:, ::step] - finer).sum(1)
    return float(errors.std()) * math.sqrt(total / finer.shape[1])


def _every(coarse: CoarseLikelihood, step: int) -> CoarseLikelihood:
    """Of one lens in `step`."""
    if step <= 1:
        return coarse
    nodes = coarse.nodes
    some = take(nodes.lenses, slice(None, None, step))
    return CoarseLikelihood(Nodes(some, nodes.model, nodes.lensing))
