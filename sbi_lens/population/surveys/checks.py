"""Posterior predictive checks of any lenses."""

import math

import torch
from torch import Tensor

from sbi_lens.population.checks import MIN_LENSES, STATISTICS, Check
from sbi_lens.population.galaxies import Population
from sbi_lens.population.selection.draws import PairProposal, Typical
from sbi_lens.population.selection.finding import fitting_logit
from sbi_lens.population.surveys.observing import replicas
from sbi_lens.runtime.columns import Columns, concatenate, n_rows, split, take
from sbi_lens.runtime.random import Random

SURVEYS = 201
_MOST_LENSES, _AT_ONCE = 500, 2000


def predictive_checks(
    population: Population, lenses: Columns, draws: Columns, random: Random
) -> dict[str, Check]:
    """A survey for each draw. Those for a large catalogue are smaller, and their scatter is scaled.

    The scaled scatter includes the error of their mean.
    """
    n, surveys = n_rows(lenses), []
    if n < MIN_LENSES:
        return {}
    proposal = None
    if population.selection:
        proposal = PairProposal.towards(
            population, Typical.of(lenses), take(draws, slice(0, None, 64)), random
        )
    size = min(n, _MOST_LENSES)
    for hyper in split(draws, _AT_ONCE // size):
        like = take(lenses, torch.cat([random.permutation(n)[:size] for _ in range(n_rows(hyper))]))
        mocks = replicas(population, hyper, like, proposal, random, same_light=True)
        if "mu_ok" in hyper:
            placed = {k: v.to(like["r_eff"]).repeat_interleave(size) for k, v in hyper.items()}
            chance = fitting_logit(placed, mocks["radius"], mocks["r_eff"]).sigmoid()
            mocks["radius"] = mocks["radius"].where(random.uniform(len(chance)) < chance, torch.nan)
        surveys += [_statistics(population, survey) for survey in split(mocks, size)]
    predicted, observed, found = concatenate(surveys), _statistics(population, lenses), {}
    scale = math.sqrt(min(_MOST_LENSES / n + 1 / len(surveys), 1))
    for name in (name for name in STATISTICS if observed[name].isfinite()):
        if len(values := predicted[name][predicted[name].isfinite()]) > len(surveys) // 2:
            found[name] = Check(
                float(observed[name]), values.lerp(values.mean(), 1 - scale).tolist()
            )
    return found


def _statistics(population: Population, lenses: Columns) -> Columns:
    """Of the lenses that have an Einstein radius."""
    names = ("radius", "log_mstar", "r_eff", "z_lens", "sigma_v", "gamma")
    kept = take({name: lenses[name].double() for name in names}, lenses["radius"].isfinite())
    size = torch.log10(kept["r_eff"] * population.model.cosmology.angular_distance(kept["z_lens"]))
    radius = kept["radius"] - kept["radius"].mean()

    def correlation(values: Tensor) -> Tensor:
        values = values - values.mean()
        return radius @ values / (radius.norm() * values.norm())

    found = {
        "mean": kept["radius"].mean(),
        "scatter": radius.square().mean().sqrt(),
        "mass_correlation": correlation(kept["log_mstar"]),
        "size_correlation": correlation(size),
        "dispersion": kept["sigma_v"].nanmean(),
        "slope": kept["gamma"].nanmean(),
    }
    return {name: value[None] for name, value in found.items()}
