"""The networks' likelihood of any lenses, as a hierarchy with one node a lens."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid
from torch.special import ndtr, ndtri

from sbi_lens.inference.hierarchy import Hierarchy
from sbi_lens.inference.priors import normal_log_prob
from sbi_lens.neural.column_estimator import ColumnEstimator
from sbi_lens.population.amortised.features import (
    DESCRIPTIONS,
    features,
    log_jacobians,
    measured_targets,
    own_quantities,
    prepared,
    source_given_data,
)
from sbi_lens.population.galaxies import Population, share_behind
from sbi_lens.population.measurements import as_they_are
from sbi_lens.population.neural_fit import describe_mixture
from sbi_lens.population.observables import cross_section
from sbi_lens.population.selection.finding import finding_logit, isothermal_radius
from sbi_lens.runtime.columns import Columns, batch_rows, concatenate, n_rows, split, take

_COST = 32  # nodes of the exact fit that take as much cache as one lens here


@dataclass(frozen=True)
class Networks:
    estimator: ColumnEstimator
    population: Population

    def likelihood(self, lenses: Columns) -> Hierarchy:
        """`lenses` are from `measurements`."""
        nodes = prepared(self.population, lenses) | {"log_weight": 0 * lenses["z_lens"]}
        return Hierarchy({k: v[:, None] for k, v in nodes.items()}, self._log_terms, cost=_COST)

    def describe(self, likelihood: Hierarchy, draws: Columns) -> tuple[Columns, Columns]:
        """Each lens's posterior and `tension`; and how often it is outside each trained range."""
        found, outside, rows = [], [], n_rows(draws)
        for lenses, light, columns in self._pairs(likelihood, draws):
            chi2, own = light["light_chi2"], Columns()
            for target, has in ({"radius": chi2 >= 0} | measured_targets(lenses)).items():
                chi2 = chi2 + self._pull(target, columns).square().where(has, 0.0)
            for name in own_quantities(self.population):
                log_shares, means, variances = self.estimator.mixture(f"own_{name}", columns)
                centre, unit = columns[f"{name}_centre"][:, None], columns[f"{name}_unit"][:, None]
                truth = lenses[k].view(rows, -1)[0] if (k := f"true_{name}") in lenses else None
                mixture = log_shares.exp(), centre + unit * means, unit * variances.sqrt()
                own |= describe_mixture(name, rows, *mixture, truth)
            found.append({"tension": chi2.view(rows, -1).median(0)[0].sqrt()} | own)
            known = {v: self.estimator.knows(k, columns[k]) for k, v in self._ranged().items()}
            outside.append({k: 1 - v.view(rows, -1).float().mean(0) for k, v in known.items()})
        return concatenate(found), concatenate(outside)

    def _ranged(self) -> dict[str, str]:
        mass = self.population.mass
        names = DESCRIPTIONS | {f"sigma_{end}": f"sigma_{end}" for end in mass.relations.values()}
        names |= {"sigma_alpha": "sigma_alpha"} if mass.has_stars else {}
        return names | ({"shape": mass.shape} if mass.shape else {})

    def _pairs(
        self, likelihood: Hierarchy, draws: Columns
    ) -> Iterator[tuple[Columns, Columns, Columns]]:
        like = likelihood.nodes["z_lens"]
        hyper = {name: values.to(like)[:, None, None] for name, values in draws.items()}
        for nodes in split(likelihood.nodes, max(batch_rows(like.device) // n_rows(draws), 1)):
            each, lenses = _flat(hyper, nodes)
            light = self.population.light(each, lenses)
            yield lenses, light, features(self.population, each, light, lenses)

    def _pull(self, target: str, columns: Columns) -> Tensor:
        log_shares, means, variances = self.estimator.mixture(target, columns)
        widths = torch.sqrt(variances + columns[f"{target}_err"][:, None] ** 2)
        pulls = (columns[target][:, None] - means) / widths
        tail = torch.minimum(*((log_shares.exp() * ndtr(k * pulls)).sum(1) for k in (-1, 1)))
        return ndtri(tail.clamp(min=1e-30))

    def _log_terms(self, hyper: Columns, nodes: Columns) -> Tensor:
        population, rows = self.population, n_rows(hyper)
        hyper, lenses = _flat(hyper, nodes)
        light = population.light(hyper, lenses)
        columns = features(population, hyper, light, lenses)
        jacobians = log_jacobians(columns, lenses)
        total = (
            light["log_light"] + self.estimator.log_prob("radius", columns) + jacobians["radius"]
        )
        for target, has in measured_targets(lenses).items():
            if len(some := has.nonzero()[:, 0]):
                names = (target, f"{target}_err", *self.estimator.contexts[target])
                part = take({name: columns[name] for name in names}, some)
                values = self.estimator.log_prob(target, part) + jacobians[target][some]
                total = total.index_add(0, some, values)
        if "mu_z_source" in hyper:
            total = total + self._log_source(hyper, lenses)
        if population.selection:
            total = total + self._log_chance(hyper, lenses, columns)
        return total.view(rows, -1, 1)

    def _log_source(self, hyper: Columns, lenses: Columns) -> Tensor:
        """The density of a measured redshift, times the share of such sources behind the lens."""
        width = torch.hypot(hyper["sigma_z_source"], lenses["z_source_err"])
        found = normal_log_prob(lenses["z_source"], hyper["mu_z_source"], width)
        behind = share_behind(source_given_data(hyper, lenses), lenses["z_lens"])
        found = found.where(lenses["has_z_source"], 0.0) + behind.clamp(min=1e-6).log()
        if self.population.selection:
            return found
        return found - share_behind(hyper, lenses["z_lens"]).clamp(min=1e-6).log()

    def _log_chance(self, hyper: Columns, lenses: Columns, columns: Columns) -> Tensor:
        """The mean cross-section given the data, times the finding probability."""
        log_shares, means, variances = self.estimator.mixture("reach", columns)
        first, second = (
            torch.logsumexp(log_shares + k * means + k**2 / 2 * variances.clamp(max=1), 1).exp()
            for k in (1, 2)
        )
        radius = lenses["radius"]
        area = cross_section(first * radius, hyper["source_radius"])
        found = torch.log(area + torch.pi * (second - first**2) * radius**2)
        if self.population.finding == "dispersion":
            radius = isothermal_radius(lenses["sigma_v"], columns["distance_ratio"])
        if self.population.finding == "all":
            return found
        return found + logsigmoid(finding_logit(hyper, radius))


def _flat(hyper: Columns, nodes: Columns) -> tuple[Columns, Columns]:
    """A row for each pair of a row of hyper-parameters and a lens."""
    shape = n_rows(hyper), n_rows(nodes)
    lenses = {k: v[:, 0] for k, v in nodes.items() if k != "weight"}
    each = {name: values[..., 0].expand(shape).flatten() for name, values in hyper.items()}
    lenses = {k: v.expand(shape[0], *v.shape).flatten(0, 1) for k, v in lenses.items()}
    return each, as_they_are(each, lenses)
