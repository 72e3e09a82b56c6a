"""A likelihood's mean gradient over mocks of a catalogue. A right likelihood's is zero.

To first order, one that is not moves the posterior by its covariance times that gradient.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from sbi_lens.inference.hierarchy import Hierarchy
from sbi_lens.inference.priors import Prior
from sbi_lens.population.galaxies import Population
from sbi_lens.population.selection.draws import PairProposal
from sbi_lens.population.selection.normaliser import Normaliser
from sbi_lens.population.surveys.observing import replicas
from sbi_lens.population.unknown_selection import FEW_LENSES, matching_limit
from sbi_lens.runtime.columns import Columns, n_rows, take
from sbi_lens.runtime.random import Random

_AT_ONCE, _MATCHED = 2**15, 8000


def mean_gradient(
    likelihood_of: Callable[[Columns], Hierarchy],
    shared: object,
    population: Population,
    lenses: Columns,
    prior: Prior,
    latent: np.ndarray,
    count: int,
    random: Random,
) -> Tensor:
    """For one lens, at a point of the prior's unit-normal space, over `count` mocks drawn there.

    `shared` is the catalogue's own shared term.
    """
    point = torch.tensor(latent[None], requires_grad=True)
    hyper = prior.from_normal(point)
    best = {name: values.detach() for name, values in hyper.items()}
    proposal = shared.proposal if isinstance(shared, Normaliser) else None
    total, kept = np.zeros(len(latent)), 0
    for mocks in mock_catalogues(population, lenses, best, proposal, count, random):
        total += likelihood_of(mocks).scores(prior, latent)[:, 1:].sum(0)
        kept += n_rows(mocks)
    found = torch.from_numpy(total / kept)
    if isinstance(shared, Normaliser):
        found -= torch.autograd.grad(shared.log_z(hyper).sum(), point)[0][0]
    return found


def mock_catalogues(
    population: Population,
    lenses: Columns,
    hyper: Columns,
    proposal: PairProposal | None,
    count: int,
    random: Random,
) -> Iterator[Columns]:
    """In parts: `count` mocks of the lenses, less any that are no lens, for one row of hyper."""
    population, n = _with_likely_limit(population, lenses, hyper, random), n_rows(lenses)
    order = random.permutation(n)  # so that the first part is like the whole
    for start in range(0, count, _AT_ONCE):
        rows = order[torch.arange(start, min(start + _AT_ONCE, count), device=random.device) % n]
        mocks = replicas(population, hyper, take(lenses, rows), proposal, random)
        yield take(mocks, mocks["radius"].isfinite())


def many_pairs(lenses: Columns) -> bool:
    """Whether what their asymmetries say of their structure adds up to a bias."""
    return int((lenses["asymmetry"] > 0).sum()) > FEW_LENSES


def _with_likely_limit(
    population: Population, lenses: Columns, hyper: Columns, random: Random
) -> Population:
    if population.selection or population.model.min_magnification or not many_pairs(lenses):
        return population
    paired = take(lenses, lenses["asymmetry"] > 0)
    some = take(paired, torch.arange(_MATCHED) * n_rows(paired) // _MATCHED)

    def at(limit: float) -> Population:
        model = population.model.model_copy(update={"min_magnification": limit})
        return replace(population, model=model)

    def asymmetries(limit: float, same: Random) -> Tensor:
        return replicas(at(limit), hyper, some, None, same, same_light=True)["asymmetry"]

    return at(matching_limit(asymmetries, paired["asymmetry"], random))
