"""Finds the posterior with weighted nodes, and measures the error that they leave in it."""

import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from sbi_lens.inference.coreset import MAX_ERROR, climb, sample_through_coreset
from sbi_lens.inference.hierarchy import Hierarchy
from sbi_lens.inference.laplace import Gaussian, laplace
from sbi_lens.inference.posterior import Posterior
from sbi_lens.inference.priors import Prior
from sbi_lens.inference.sampling_settings import Sampling
from sbi_lens.population.selection.normaliser import Normaliser
from sbi_lens.population.weighted.density import log_terms
from sbi_lens.population.weighted.nodes import LensNodes, laid
from sbi_lens.runtime.columns import Columns, take
from sbi_lens.runtime.progress import log
from sbi_lens.runtime.random import Random

FUNNELS = ("sigma_dm", "sigma_gamma")
_FEWEST, _MOST, _MOST_IN_ALL = 64, 4096, 2**24  # nodes a lens, and for a catalogue
_FOCUS_DRAWS, _ADAPTED_ROWS, _CHECKED_ROWS, _INFLATION = 256, 16, 24, 1.5
_SEARCHED_LENSES, _CHECKED_LENSES = 500, 250
_MAX_MOVES, _MAX_ADAPTATIONS, _ATTEMPTS = 12, 6, 3
_NORMALISER_DRAWS = 2**12


@dataclass(frozen=True)
class WeightedFit:
    posterior: Posterior
    likelihood: Hierarchy
    normaliser: Normaliser | None


def hierarchy(nodes: LensNodes, count: int, focus: Columns, random: Random) -> Hierarchy:
    """Without any normaliser."""
    return Hierarchy(laid(nodes, count, focus, random), partial(log_terms, nodes.population))


def adapt(nodes: LensNodes, focus: Columns, random: Random, count: int = 2 * _FEWEST) -> None:
    """Moves each lens's proposal to its posterior over the focus, until its nodes share the work."""
    hyper = take(focus, slice(_ADAPTED_ROWS))
    rows = torch.arange(len(nodes), device=random.device)
    for _ in range(_MAX_ADAPTATIONS):
        starved, done = [], 0
        for points, part in nodes[rows].lay(count, hyper, random):
            terms = Hierarchy(part, partial(log_terms, nodes.population)).node_terms(hyper)
            shares = torch.cat([values.softmax(-1).mean(0) for _, values in terms])
            some, done = rows[done : done + len(shares)], done + len(shares)
            nodes.proposals.adapt(some, points, shares)
            starved.append(some[shares.square().sum(1) > 8 / count])
        if not len(rows := torch.cat(starved)):
            return


def find_mode(nodes: LensNodes, prior: Prior, random: Random) -> Gaussian:
    """By turns, the nodes follow the mode and the mode is found on them.

    It starts with some of the lenses, and without the selection, whose expansion has a short reach.
    """
    population = nodes.population
    some = nodes[torch.arange(0, len(nodes), math.ceil(len(nodes) / _SEARCHED_LENSES))]
    size = len(prior.free)
    mode = Gaussian(np.zeros(size), 0.3**2 * np.eye(size))
    mode = _settled(replace(some, population=replace(population, selection=None)), prior, mode, random)
    return _settled(some, prior, mode, random) if population.selection else mode


def _settled(nodes: LensNodes, prior: Prior, mode: Gaussian, random: Random) -> Gaussian:
    for move in range(_MAX_MOVES):
        focus, before = prior.from_normal(mode.draw(random, _FOCUS_DRAWS, _INFLATION)), mode
        adapt(nodes, focus, random)
        likelihood = hierarchy(nodes, _count_for(len(nodes)), focus, random)
        if nodes.population.selection:
            shared = Normaliser.around(nodes.population, nodes.lenses, focus, 2**10, random)
            likelihood = replace(likelihood, shared=shared)
        mode = laplace(likelihood, prior, before)
        if move and np.all((mode.mean - before.mean) ** 2 < 2**2 * mode.covariance.diagonal()):
            break
    return mode


def _count_for(n_lenses: int) -> int:
    """Few lenses have a broad posterior, which takes more nodes to span."""
    return 2 ** int(np.clip(math.log2(2**15 / n_lenses), 7, 10))


def fit_weighted(
    nodes: LensNodes, prior: Prior, mode: Gaussian, sampling: Sampling, random: Random
) -> WeightedFit:
    """`mode` is a first guess, from `find_mode`."""
    count, draws = _count_for(len(nodes)), _NORMALISER_DRAWS
    if len(nodes) > _SEARCHED_LENSES:
        focus = prior.from_normal(mode.draw(random, _FOCUS_DRAWS, _INFLATION))
        adapt(nodes, focus, random)
        mode = climb(_likelihood(nodes, count, draws, focus, random, False)[0], prior, mode)
    latent = mode.draw(random, _FOCUS_DRAWS)
    for attempt in range(1, _ATTEMPTS + 1):
        focus = prior.from_normal(torch.lerp(latent.mean(0), latent, _INFLATION))
        adapt(nodes, focus, random, max(count // 2, 2 * _FEWEST))
        count = _enough(nodes, count, prior.from_normal(latent), focus, random)
        likelihood, normaliser = _likelihood(nodes, count, draws, focus, random)
        start = climb(likelihood, prior, mode) if len(nodes) > _SEARCHED_LENSES else mode
        posterior = sample_through_coreset(likelihood, prior, start, FUNNELS, sampling, random)
        found = prior.complete(posterior.thinned(_FOCUS_DRAWS))
        found = take(found, torch.from_numpy(random.numpy.permutation(_FOCUS_DRAWS)))
        checked = take(found, slice(_CHECKED_ROWS))
        errors = {"grid_error": _node_error(nodes, likelihood, checked, focus, random)}
        if normaliser:
            errors["selection_error"] = normaliser.error(checked, fine_draws(len(nodes)), random)
        if max(errors.values()) <= 1.5 * MAX_ERROR or attempt == _ATTEMPTS:
            break
        log(f"The log-likelihood is off by {max(errors.values()):.2f}: laying finer nodes")
        latent = prior.to_normal(found)
        mode = Gaussian(latent.mean(0).numpy(), np.atleast_2d(latent.T.cov().numpy()))
        draws *= 2 if errors.get("selection_error", 0) > MAX_ERROR else 1
    diagnostics = posterior.diagnostics | errors | {"nodes": count}
    return WeightedFit(Posterior(posterior.draws, diagnostics), likelihood, normaliser)


def fine_draws(n_lenses: int) -> int:
    return 2 ** int(np.clip(math.log2(64 * n_lenses) + 0.5, 13, 19))


def _likelihood(
    nodes: LensNodes, count: int, draws: int, focus: Columns, random: Random, fine: bool = True
) -> tuple[Hierarchy, Normaliser | None]:
    likelihood = hierarchy(nodes, count, focus, random)
    if not nodes.population.selection:
        return likelihood, None
    shared = Normaliser.around(nodes.population, nodes.lenses, focus, draws, random)
    shared = shared.corrected(focus, fine_draws(len(nodes)), random) if fine else shared
    return replace(likelihood, shared=shared), shared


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
