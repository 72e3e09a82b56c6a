"""The mode of a likelihood that only holds near the place for which it was built."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from sbi_lens.inference.hierarchy import Hierarchy
from sbi_lens.inference.laplace import Gaussian, laplace
from sbi_lens.inference.priors import Prior
from sbi_lens.population.galaxies import Population
from sbi_lens.population.selection.normaliser import normalised
from sbi_lens.runtime.columns import Columns
from sbi_lens.runtime.random import Random

FOCUS_DRAWS, INFLATION = 256, 1.5  # the rows of hyper-parameters that mark that place
_MAX_MOVES, _NORMALISER_DRAWS = 12, 2**10


def find_mode(
    build: Callable[[Population, Columns], Hierarchy],
    population: Population,
    lenses: Columns,
    prior: Prior,
    random: Random,
) -> Gaussian:
    """By turns, the likelihood is built around the mode, and the mode is found on it.

    The search starts without any selection, whose normaliser has the shortest reach.
    """
    size = len(prior.free)
    mode = Gaussian(np.zeros(size), 0.3**2 * np.eye(size))
    for stage in (replace(population, selection=None), *[population] * bool(population.selection)):
        for move in range(_MAX_MOVES):
            focus, before = prior.from_normal(mode.draw(random, FOCUS_DRAWS, INFLATION)), mode
            whole = normalised(build(stage, focus), stage, lenses, focus, _NORMALISER_DRAWS, random)
            mode = laplace(whole, prior, before)
            if move and np.all((mode.mean - before.mean) ** 2 < 2**2 * mode.covariance.diagonal()):
                break
    return mode
