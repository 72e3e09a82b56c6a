"""Puts each lens's nodes where its posterior is, for the populations of a `focus`."""

from functools import partial

import torch
from torch import Tensor

from sbi_lens.inference.hierarchy import Hierarchy
from sbi_lens.population.weighted.density import log_terms
from sbi_lens.population.weighted.nodes import LensNodes, laid
from sbi_lens.runtime.columns import Columns, take
from sbi_lens.runtime.random import Random

_ROWS, _MAX_ADAPTATIONS = 16, 6


def adapt(nodes: LensNodes, focus: Columns, random: Random, count: int = 128) -> None:
    """Moves each lens's proposal to its posterior over the focus, until many nodes count."""
    hyper, rows = take(focus, slice(_ROWS)), torch.arange(len(nodes), device=random.device)
    for _ in range(_MAX_ADAPTATIONS):
        starved, done = [], 0
        for points, part in nodes[rows].lay(count, hyper, random):
            shares = _shares(nodes, part, hyper)
            some, done = rows[done : done + len(shares)], done + len(shares)
            nodes.proposals.adapt(some, points, shares)
            starved.append(some[shares.square().sum(1) > 14 / count])
        if not len(rows := torch.cat(starved)):
            return


def hierarchy(nodes: LensNodes, count: int, focus: Columns, random: Random) -> Hierarchy:
    """Without any normaliser."""
    return Hierarchy(laid(nodes, count, focus, random), partial(log_terms, nodes.population))


def mock_likelihood(nodes: LensNodes, focus: Columns, random: Random) -> Hierarchy:
    """From few nodes, since only a mean over many mocks is wanted."""
    adapt(nodes, focus, random, 64)
    return hierarchy(nodes, 128, focus, random)


def _shares(nodes: LensNodes, columns: Columns, hyper: Columns) -> Tensor:
    """(lens, node): of each lens's posterior, averaged over the rows."""
    terms = Hierarchy(columns, partial(log_terms, nodes.population)).node_terms(hyper)
    return torch.cat([values.softmax(-1).mean(0) for _, values in terms])
