"""Mock surveys with exact scores, from which the networks of the paper's model learn last.

Each miss is weighted by how far it would move a fit. If n lenses have the scores s in the prior's
unit-normal space, the posterior's covariance is C = (n cov(s) + 1)^-1. Misses d then move
parameter k by the rms of sqrt(n) (C d)_k / sqrt(C_kk), in sigma. So the scatters and trends, of
which a lens says little, count as much as the means.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from sbi_lens.inference.priors import Prior
from sbi_lens.neural.column_estimator import ColumnEstimator
from sbi_lens.population.features import CONTEXTS
from sbi_lens.population.galaxies import Population
from sbi_lens.population.lenses import physical
from sbi_lens.population.measurements import measurements
from sbi_lens.population.mocks import PopulationSimulator
from sbi_lens.population.model import LIGHT, Lensing, Model
from sbi_lens.population.neural import NeuralLikelihood, used_targets
from sbi_lens.population.surveys.observing import replicas
from sbi_lens.population.weighted.nodes import LensNodes
from sbi_lens.population.weighted.placing import adapt, hierarchy
from sbi_lens.runtime.columns import Columns, concatenate, n_rows, take
from sbi_lens.runtime.random import Random
from sbi_lens.runtime.simulator import failed

INPUTS = sorted({"ratio_err", *CONTEXTS, *(k for names in CONTEXTS.values() for k in names)})
_LENSES, _SCORED, _NODES = 1000, 200, 64  # in a survey; of those; for each
_STEP, _MOST_NOISE = 0.01, 0.4  # in unit-normal space; sigma
# What the surveys measure, by turns: how they are lensed, and whether they have ratios.
_KINDS: list[tuple[Lensing, bool]] = [("einstein-radius", False)]
_KINDS += [("positions", turn > 1) for turn in range(7)]


def scored_surveys(
    simulator: PopulationSimulator, network: ColumnEstimator, count: int, random: Random
) -> Columns:
    """Examples for `ScoreRegression`. One mock for training gives a survey its population and its
    errors, and others give it redshifts."""
    model = simulator.model.model_copy(update={"min_magnification": simulator.min_magnification})
    whole, mocks = Prior(dict(simulator.hyper)), simulator(random)
    mocks, parts = whole.complete(take(mocks, ~failed(mocks))), []
    for turn in range(count):
        like = take(mocks, random.permutation(n_rows(mocks))[:_LENSES])
        hyper = {name: like[name][:1].cpu().double() for name in whole.variables}
        prior = Prior(whole.variables | {name: hyper[name].item() for name in LIGHT})
        survey = _Survey(model, prior, hyper, *_KINDS[turn % len(_KINDS)], random)
        parts.append(survey.examples(survey.lenses(like), network))
    return concatenate(parts)


@dataclass(frozen=True)
class _Survey:
    model: Model
    prior: Prior
    hyper: Columns
    lensing: Lensing
    has_ratios: bool
    random: Random

    @property
    def latent(self) -> Tensor:
        return self.prior.to_normal(self.hyper)[0]

    def lenses(self, like: Columns) -> Columns:
        """As a catalogue's columns."""
        errors = ("log_mstar_err", "radial_mag_ratio_err")
        like = like | {name: like[name][:1].expand(n_rows(like)) for name in errors}
        like = measurements(like, self.model, self.lensing)
        found = replicas(Population(self.model), self.hyper, like, None, self.random)
        names = ("z_lens", "z_source", "r_eff", "log_mstar", "log_mstar_err")
        lenses = {name: found[name] for name in names} | {"theta_e": found["radius"]}
        if self.lensing == "positions":
            lenses |= {"theta_1": found["outer"], "theta_2": found["inner"]}
        if self.has_ratios:
            lenses |= {f"radial_mag_{name}": found[name] for name in ("ratio", "ratio_err")}
        return take(lenses, ~failed(lenses))

    def examples(self, lenses: Columns, network: ColumnEstimator) -> Columns:
        """A network errs most where the score is large, so those lenses are chosen more often,
        and given less `weight`."""

        def neural(some: Columns) -> NeuralLikelihood:
            return NeuralLikelihood(network, physical(some, self.model), self.model, self.lensing)

        rough = neural(lenses).scores(self.prior, self.latent.numpy())[:, 1:]
        covariance = np.linalg.inv(_LENSES * np.cov(rough.T) + np.eye(rough.shape[1]))
        to_sigma = covariance * np.sqrt(_LENSES / covariance.diagonal())
        merit = (np.sqrt(np.square(rough @ to_sigma).mean(1)).clip(max=5) + 0.2) ** 1.5
        chance = (_SCORED * merit / merit.sum()).clip(max=1)
        chosen = self.random.numpy.random(len(chance)) < chance
        like = lenses["z_lens"]
        lenses = take(lenses, torch.from_numpy(chosen).to(like.device))

        found = self._inputs(neural(lenses), like.new_tensor(to_sigma))
        first, second = (like.new_tensor(s @ to_sigma) for s in self._exact_scores(lenses))
        # The likelihood is the targets' density over the spread, whose own score is known.
        found["score"] = (first + second) / 2 + found["J_log_spread"]
        found["weight"] = like.new_tensor(_SCORED / _LENSES / chance[chosen])
        settled = (first - second).square().mean(1) < (2 * _MOST_NOISE) ** 2
        return take(found, settled & torch.column_stack([*found.values()]).isfinite().all(1))

    def _exact_scores(self, lenses: Columns) -> list[np.ndarray]:
        """From two independent sets of nodes."""
        lenses = measurements(lenses, self.model, self.lensing)
        nodes = LensNodes.of(Population(self.model), lenses, self.lensing)
        adapt(nodes, self.hyper, self.random, _NODES)
        laid = (hierarchy(nodes, _NODES, self.hyper, self.random) for _ in range(2))
        return [each.scores(self.prior, self.latent.numpy())[:, 1:] for each in laid]

    def _inputs(self, likelihood: NeuralLikelihood, to_sigma: Tensor) -> Columns:
        """What the networks see, and its derivatives by finite differences."""
        steps, parts = _STEP * torch.eye(len(self.latent)), []
        rows = self.prior.from_normal(self.latent + torch.cat([0 * steps[:1], steps, -steps]))
        for pair in likelihood.pairs(rows):
            columns, *has = likelihood.measured(*pair)
            columns |= {f"uses_{k}": v for k, v in used_targets(self.lensing, *has).items()}
            found = {name: values.view(n_rows(rows), -1) for name, values in columns.items()}
            part = {name: found[name][0] for name in (*INPUTS, *(f"uses_{k}" for k in CONTEXTS))}
            for name in INPUTS:
                ahead, behind = found[name][1:].chunk(2)
                part[f"J_{name}"] = (ahead - behind).T / (2 * _STEP) @ to_sigma
            parts.append(part)
        return concatenate(parts)
