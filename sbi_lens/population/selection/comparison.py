"""The parent galaxies and the lenses found among them, side by side."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from sbi_lens.inference.posterior import PERCENTILES
from sbi_lens.population.galaxies import Population
from sbi_lens.population.selection.draws import Draws, PairProposal, Typical
from sbi_lens.runtime.columns import Columns, take
from sbi_lens.runtime.random import Random

ROWS, _DRAWS, _BINS = 64, 2**12, 24


def parent_and_lenses(
    population: Population, typical: Typical, hyper: Columns, random: Random
) -> dict[str, Any]:
    """`means` has each quantity's posterior in both groups, and `histograms` its distribution.

    A mean that is named after a hyper-parameter is taken at the pivot and the average size.
    """
    proposal = PairProposal.towards(population, typical, take(hyper, slice(0, None, 16)), random)
    normals = typical.sobol_normals(_DRAWS, random)
    parent, lenses = (
        Draws(population, typical, normals, 1 + 0 * normals[:, 0]),
        proposal.draws(normals),
    )
    rows = {name: values.to(normals)[:, None] for name, values in hyper.items()}
    groups = {
        "parent": parent.light | parent.galaxies(rows) | {"chance": parent.weights},
        "lenses": lenses.light | lenses.evaluated(hyper),
    }
    means: dict[str, Any] = {}
    for group, galaxies in groups.items():
        shares = galaxies["chance"] / galaxies["chance"].sum(-1, keepdim=True)
        for name, values in _quantities(population, rows, galaxies).items():
            found = np.percentile((values * shares).sum(-1).cpu(), PERCENTILES).tolist()
            means.setdefault(name, {})[group] = dict(
                zip(("lower", "median", "upper"), found, strict=True)
            )
    names = ("log_msps", "z_lens", "size_excess", *population.mass.relations)
    return {"means": means, "histograms": {name: _histograms(groups, name) for name in names}}


def _quantities(population: Population, hyper: Columns, galaxies: Columns) -> Columns:
    found = {name: galaxies[name] for name in ("log_msps", "z_lens", "size_excess")}
    if population.mass.has_stars:
        found["log_alpha_sps"] = galaxies["log_mstar_true"] - galaxies["log_msps"]
    for name, end in population.mass.relations.items():
        excess = galaxies[name] - population.mean(hyper, end, galaxies)
        found[f"mu_{end}"] = hyper[f"mu_{end}"] + excess
    return found


def _histograms(groups: dict[str, Columns], name: str) -> dict[str, list[float]]:
    def flat(galaxies: Columns) -> list[np.ndarray]:
        both: tuple[Tensor, ...] = torch.broadcast_tensors(galaxies[name], galaxies["chance"])
        return [values.flatten().cpu().numpy() for values in both]

    each = {group: flat(galaxies) for group, galaxies in groups.items()}
    ends = [
        np.quantile(x, (0.003, 0.997), weights=w, method="inverted_cdf") for x, w in each.values()
    ]
    edges = np.linspace(np.min(ends), np.max(ends), _BINS + 1)
    found = {k: np.histogram(x, edges, weights=w, density=True)[0] for k, (x, w) in each.items()}
    return {key: values.round(4).tolist() for key, values in (found | {"edges": edges}).items()}
