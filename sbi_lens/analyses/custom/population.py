"""A catalogue of a user's objects to their population, through a network's likelihood."""

from dataclasses import dataclass

import numpy as np
import torch

from sbi_lens.analyses.custom.config import CustomConfig
from sbi_lens.errors import InputError
from sbi_lens.inference.bias import debiased, moved, replicas_for
from sbi_lens.inference.coreset import fisher_scoring, sample_through_coreset
from sbi_lens.inference.hierarchy import Hierarchy
from sbi_lens.inference.laplace import Gaussian, log_posterior
from sbi_lens.inference.posterior import Posterior
from sbi_lens.inference.priors import Prior, bounds
from sbi_lens.neural.likelihood_estimator import LikelihoodEstimator
from sbi_lens.runtime.columns import Columns, n_rows, take
from sbi_lens.runtime.progress import log
from sbi_lens.runtime.random import Random

_STARTS, _SEARCHED, _MANY = 256, 64, 2000


@dataclass(frozen=True)
class ObjectsFit:
    posterior: Posterior
    likelihood: Hierarchy  # of the objects that are like the mocks
    novelty: torch.Tensor  # of every object
    mocks: Columns  # drawn at the best fit


def check_network(network: object, settings: CustomConfig) -> LikelihoodEstimator:
    """The config's prior may be narrower than the one trained on, but not wider."""
    if not isinstance(network, LikelihoodEstimator):
        raise InputError(
            'A population needs a network that was trained with target = "likelihood" under '
            "[training]. This one gives the posterior of one observation."
        )
    for name in (*network.prior.variables, *settings.prior):
        if name not in network.prior.variables or name not in settings.prior:
            raise InputError(f"Only one of the estimator and the config's [prior] has {name}.")
        (low, high), (least, most) = (
            bounds(v[name]) for v in (settings.prior, network.prior.variables)
        )
        if low < least or high > most:
            raise InputError(
                f"The estimator was trained with {name} = {network.prior.variables[name]}, and the "
                f"config has {settings.prior[name]}. Narrow that, or train again."
            )
    return network


def fit_objects(
    network: LikelihoodEstimator, settings: CustomConfig, objects: Columns, random: Random
) -> ObjectsFit:
    """Objects unlike the mocks are left out, and so are the mocks that would be."""
    prior, novelty = Prior(settings.prior), network.remoteness(objects)
    if (novelty > 1).float().mean() > 0.1:
        raise InputError(
            f"{int((novelty > 1).sum()):,} of {len(novelty):,} objects are unlike the mocks. "
            "Check their units, or widen the simulator's prior and train again."
        )
    whole = network.likelihood(take(objects, novelty <= 1))
    n = len(whole)
    mode, copies = (
        fisher_scoring(whole, prior, _start(whole, prior, random)),
        replicas_for(n, network.provenance["n_lenses"]),
    )
    log("Measuring the network's bias")
    # The bias grows as N, so with many objects it is first removed roughly.
    for count in [n] * (n > _MANY) + [copies * n]:
        best = {k: v.item() for k, v in prior.from_normal(torch.from_numpy(mode.mean)).items()}
        mocks = settings.simulator("survey").population(best, count, random)
        mocks = take(mocks, network.remoteness(mocks) <= 1)
        gradient = network.likelihood(mocks).scores(prior, mode.mean)[:, 1:].mean(0)
        likelihood = debiased(whole, prior, mode, torch.from_numpy(gradient))
        mode = fisher_scoring(likelihood, prior, mode)
    posterior = sample_through_coreset(likelihood, prior, mode, (), settings.sampling, random)
    return ObjectsFit(moved(posterior, prior, n_rows(mocks) // n + 1), whole, novelty.cpu(), mocks)


def _start(likelihood: Hierarchy, prior: Prior, random: Random) -> Gaussian:
    """The best of some draws from the prior, for a few of the objects."""
    rows = np.unique(np.linspace(0, len(likelihood) - 1, _SEARCHED).astype(int))
    tried = random.numpy.normal(size=(_STARTS, len(prior.free)))
    values = log_posterior(likelihood.subset(rows, np.ones(len(rows))), prior, tried)
    return Gaussian(tried[values.argmax()], np.eye(len(prior.free)))
