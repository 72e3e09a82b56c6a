"""Removes the bias that the exact `half-separation` fit has in a large catalogue.

That fit takes a lens's asymmetry to say nothing of its structure. It does say a little, through the
faintest second image that the survey finds, and the error adds up over the lenses. To first order
it moves the posterior by

    C sum_i E[g_i],

with C the posterior's covariance, and g_i the gradient of the log-likelihood of lens i's images,
given its light. A right likelihood has E[g_i] = 0. The mean is taken over mocks of each lens,
selected as the catalogue's asymmetries suggest.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from sbi_lens.inference.posterior import Posterior
from sbi_lens.inference.priors import Prior
from sbi_lens.population.exact import CoarseLikelihood
from sbi_lens.population.exact_fit import focused
from sbi_lens.population.mocks import replicate
from sbi_lens.population.model import Model
from sbi_lens.population.nodes import Nodes
from sbi_lens.runtime.columns import Columns, n_rows, split, take
from sbi_lens.runtime.progress import progress_bar
from sbi_lens.runtime.random import Random

FEW_LENSES = 1500  # below which the bias is less than the noise of removing it
_COPIES, _AT_ONCE = 10, 4000
_LIMITS, _MATCHED, _BISECTIONS = (0.05, 20.0), 8000, 9


def likely_limit(lenses: Columns, model: Model, hyper: Columns, random: Random) -> float:
    """The `min_magnification` at which one row of hyper gives the lenses' mean asymmetry."""
    paired = _with_images(lenses)
    some = _spread(paired, _MATCHED)
    return matching_limit(
        lambda limit, same: _mocks(some, model, hyper, limit, same)["asymmetry"],
        paired["asymmetry"],
        random,
    )


def matching_limit(
    simulate: Callable[[float, Random], Tensor], asymmetries: Tensor, random: Random
) -> float:
    """By bisection, with the same random numbers at every limit."""
    (low, high), seed = map(math.log, _LIMITS), random.integer()
    for _ in range(_BISECTIONS):
        middle, same = (low + high) / 2, Random(seed, "limit", device=random.device)
        too_faint = simulate(math.exp(middle), same).nanmean() > asymmetries.mean()
        low, high = (middle, high) if too_faint else (low, middle)
    return math.exp((low + high) / 2)


def unbiased(
    posterior: Posterior, lenses: Columns, model: Model, prior: Prior, random: Random
) -> Posterior:
    """With every draw moved by the bias, and scattered by the error of that."""
    paired = _with_images(lenses)
    if n_rows(paired) <= FEW_LENSES:
        return posterior
    latent = prior.to_normal({name: torch.from_numpy(v) for name, v in posterior.draws.items()})
    centre, covariance = latent.mean((0, 1)), torch.atleast_2d(latent.flatten(0, 1).T.cov())
    axes = torch.linalg.cholesky(covariance).T  # a row is one sigma
    best = prior.from_normal(centre[None])
    limit = model.min_magnification or likely_limit(lenses, model, best, random)
    steps = prior.from_normal(torch.cat([centre + axes, centre - axes]))
    bias, parts = torch.zeros_like(centre), list(split(paired, _AT_ONCE // _COPIES))
    with progress_bar("Measuring the selection's bias", len(parts)) as show:
        for done, part in enumerate(parts, 1):
            copies = {name: values.repeat(_COPIES) for name, values in part.items()}
            bias += _gradient(_mocks(copies, model, best, limit, random), model, prior, steps)
            show(done)
    # The gradients' covariance is the Fisher matrix, which in these units is at most 1.
    bias, noise = bias / _COPIES, random.normal(*latent.shape).double().cpu() / math.sqrt(_COPIES)
    moved = prior.from_normal(latent + (noise - bias) @ axes)
    shift = bias @ axes / covariance.diagonal().sqrt()
    found = {"selection_limit": limit, "selection_shift": float(shift.abs().max())}
    return Posterior({k: moved[k].numpy() for k in prior.free}, posterior.diagnostics | found)


def _gradient(mocks: Columns, model: Model, prior: Prior, steps: Columns) -> Tensor:
    """The sum of g. `steps` has a row that is one ahead in each direction, and then one back."""
    whole = focused(
        CoarseLikelihood(Nodes(mocks, model, "half-separation")), prior, steps
    ).per_lens(steps)
    hyper = {name: values.to(whole)[:, None] for name, values in steps.items()}
    ahead, behind = (whole - model.given_light(hyper, mocks)["log_light"]).chunk(2)
    return ((ahead - behind) / 2).nan_to_num(0.0, 0.0, 0.0).sum(1).cpu()


def _with_images(lenses: Columns) -> Columns:
    return take(lenses, lenses["asymmetry"].isfinite())


def _spread(lenses: Columns, n: int) -> Columns:
    """n of them, from all over the catalogue, which may be sorted."""
    return take(lenses, torch.arange(n, device=lenses["ring"].device) * n_rows(lenses) // n)


def _mocks(lenses: Columns, model: Model, hyper: Columns, limit: float, random: Random) -> Columns:
    each = {name: value.to(lenses["ring"]).repeat(n_rows(lenses)) for name, value in hyper.items()}
    return _with_images(replicate(model, each, lenses, random, limit))
