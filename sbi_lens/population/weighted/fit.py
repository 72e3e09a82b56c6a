"""Finds the posterior with weighted nodes, and measures the error that they leave in it."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch

from sbi_lens.inference.coreset import MAX_ERROR, fisher_scoring, sample_through_coreset
from sbi_lens.inference.hierarchy import Hierarchy
from sbi_lens.inference.laplace import Gaussian
from sbi_lens.inference.posterior import Posterior
from sbi_lens.inference.priors import Prior
from sbi_lens.inference.sampling_settings import Sampling
from sbi_lens.population.galaxies import Population
from sbi_lens.population.mode import FOCUS_DRAWS, INFLATION, find_mode
from sbi_lens.population.selection.normaliser import Normaliser, normalised
from sbi_lens.population.weighted.nodes import LensNodes
from sbi_lens.population.weighted.placing import adapt, hierarchy
from sbi_lens.runtime.columns import Columns, take
from sbi_lens.runtime.progress import log
from sbi_lens.runtime.random import Random

MAX_NODE_ERROR = 0.3  # in the log-likelihood, as `coreset.MAX_ERROR`
MAX_SELECTION_ERROR = 0.45
FUNNELS = ("sigma_dm", "sigma_gamma")
_FEWEST, _MOST, _MOST_IN_ALL = 64, 4096, 2**24  # nodes a lens, and for a catalogue
_CHECKED_ROWS = 24
_SEARCHED_LENSES, _CHECKED_LENSES = 500, 250
_ATTEMPTS = 3
_NORMALISER_DRAWS = 2**12
_PILOT = Sampling(effective_draws=100, max_calls=2000)


@dataclass(frozen=True)
class WeightedFit:
    posterior: Posterior
    likelihood: Hierarchy


def mode_of(nodes: LensNodes, prior: Prior, random: Random) -> Gaussian:
    """A first guess, from some of the lenses. Their nodes follow it."""
    some = nodes[torch.arange(0, len(nodes), math.ceil(len(nodes) / _SEARCHED_LENSES))]

    def likelihood(population: Population, focus: Columns) -> Hierarchy:
        adapt(replace(some, population=population), focus, random)
        return hierarchy(replace(some, population=population), _count_for(len(some)), focus, random)

    return find_mode(likelihood, nodes.population, some.lenses, prior, random)


def _count_for(n_lenses: int) -> int:
    """Few lenses have a broad posterior, which takes more nodes to span."""
    return 2 ** int(np.clip(math.log2(2**15 / n_lenses), 7, 10))


def fit_weighted(
    nodes: LensNodes, prior: Prior, mode: Gaussian, sampling: Sampling, random: Random
) -> WeightedFit:
    """`mode` is a first guess, from `mode_of`."""
    count, many = _count_for(len(nodes)), len(nodes) > _SEARCHED_LENSES
    draws = _NORMALISER_DRAWS * (2 if many else 1)
    if many:
        focus = prior.from_normal(mode.draw(random, FOCUS_DRAWS, INFLATION))
        adapt(nodes, focus, random)
        mode = fisher_scoring(rough := _likelihood(nodes, count, draws, focus, random), prior, mode)
    latent = mode.draw(random, FOCUS_DRAWS)
    if many and set(FUNNELS) & set(prior.free):  # nodes laid for the mode alone would miss those
        latent = _rows_of(
            sample_through_coreset(rough, prior, mode, FUNNELS, _PILOT, random), prior, random
        )
    for attempt in range(1, _ATTEMPTS + 1):
        likely = prior.from_normal(latent)
        focus = prior.from_normal(torch.lerp(latent.mean(0), latent, INFLATION))
        adapt(nodes, focus, random, max(count // 2, 2 * _FEWEST))
        count = _enough(nodes, count, likely, focus, random)
        likelihood = _likelihood(nodes, count, draws, focus, random)
        if isinstance(likelihood.shared, Normaliser):
            likelihood = replace(likelihood, shared=likelihood.shared.corrected(likely, random))
        start = fisher_scoring(likelihood, prior, mode) if many else mode
        posterior = sample_through_coreset(likelihood, prior, start, FUNNELS, sampling, random)
        latent = _rows_of(posterior, prior, random)
        checked, expansion = prior.from_normal(latent[:_CHECKED_ROWS]), 0.0
        errors = {"grid_error": _node_error(nodes, likelihood, checked, focus, random)}
        if isinstance(likelihood.shared, Normaliser):
            expansion, own = likelihood.shared.errors(take(checked, slice(_CHECKED_ROWS // 2)))
            errors["selection_error"] = math.hypot(expansion, own)
        enough = errors["grid_error"] <= MAX_NODE_ERROR and expansion <= MAX_SELECTION_ERROR
        if enough or attempt == _ATTEMPTS:
            break
        log(f"The log-likelihood is off by {max(errors.values()):.2f}: laying finer nodes")
        mode = Gaussian(latent.mean(0).numpy(), np.atleast_2d(latent.T.cov().numpy()))
        draws *= 2 if expansion > MAX_ERROR else 1
    diagnostics = posterior.diagnostics | errors | {"nodes": count}
    return WeightedFit(Posterior(posterior.draws, diagnostics), likelihood)


def _rows_of(posterior: Posterior, prior: Prior, random: Random) -> torch.Tensor:
    return prior.to_normal(posterior.thinned(FOCUS_DRAWS))[random.numpy.permutation(FOCUS_DRAWS)]


def _likelihood(
    nodes: LensNodes, count: int, draws: int, focus: Columns, random: Random
) -> Hierarchy:
    likelihood = hierarchy(nodes, count, focus, random)
    return normalised(likelihood, nodes.population, nodes.lenses, focus, draws, random)


def _enough(nodes: LensNodes, count: int, hyper: Columns, focus: Columns, random: Random) -> int:
    """The nodes that a lens needs, if the error falls as 1 / count."""
    rows, most = _checked(nodes), min(_MOST, max(_MOST_IN_ALL // len(nodes), 2 * _FEWEST))
    hyper, some = take(hyper, slice(_CHECKED_ROWS)), nodes[rows]
    while 2 * count <= most:
        error = _node_error(some, hierarchy(some, count, focus, random), hyper, focus, random)
        if (excess := error * math.sqrt(len(nodes) / len(rows)) / MAX_ERROR) <= 1:
            break
        count *= 4 if excess > 2 and 4 * count <= most else 2
    return count


def _checked(nodes: LensNodes) -> torch.Tensor:
    return torch.arange(0, len(nodes), math.ceil(len(nodes) / _CHECKED_LENSES))


def _node_error(
    nodes: LensNodes, likelihood: Hierarchy, hyper: Columns, focus: Columns, random: Random
) -> float:
    """How much the log-likelihood scatters over these rows, from two independent sets of nodes."""
    rows, count = _checked(nodes), likelihood.nodes["log_weight"].shape[1]
    used = likelihood.subset(rows.numpy(), np.ones(len(rows))).per_item(hyper)
    misses = used - hierarchy(nodes[rows], count, focus, random).per_item(hyper)
    return math.sqrt(float(misses.var(0).sum()) / 2 * len(nodes) / len(rows))
