"""Samples the neural likelihood, and reads each lens's posterior off the network."""

from torch import Tensor
from torch.special import ndtr

from sbi_lens.errors import InputError, some_of
from sbi_lens.inference.coreset import fisher_scoring, sample_through_coreset
from sbi_lens.inference.laplace import Gaussian
from sbi_lens.inference.posterior import Posterior
from sbi_lens.inference.priors import Prior
from sbi_lens.inference.sampling_settings import Sampling
from sbi_lens.population import anchor
from sbi_lens.population.features import OWN, as_measured, own_scales
from sbi_lens.population.individual import describe
from sbi_lens.population.model import HALO_SCATTERS
from sbi_lens.population.neural import NeuralLikelihood
from sbi_lens.runtime.columns import Columns, concatenate, n_rows
from sbi_lens.runtime.random import Random

RANGE_DRAWS = 16
_MANY_LENSES, _ROUGH_REPLICAS = 5000, 5
_MOST_OUTSIDE = 0.1  # of the pairs of a lens and a posterior draw


def fit_neural(
    likelihood: NeuralLikelihood,
    mode: Gaussian,
    names: list[str],
    prior: Prior,
    sampling: Sampling,
    random: Random,
) -> Posterior:
    """The posterior; or a refusal, where it would rest on extrapolation."""
    near = prior.from_normal(mode.draw(random, RANGE_DRAWS, 0.3))
    check_range(likelihood.outside_training(near), names)
    # With many lenses the bias is several sigma, and is not the same at the corrected mode.
    if len(likelihood) > _MANY_LENSES:
        mode = fisher_scoring(
            likelihood.corrected(prior, mode, random, _ROUGH_REPLICAS), prior, mode
        )
    likelihood = likelihood.corrected(prior, mode, random)
    mode = fisher_scoring(likelihood, prior, mode)
    posterior = sample_through_coreset(likelihood, prior, mode, HALO_SCATTERS, sampling, random)
    check_range(likelihood.outside_training(prior.complete(posterior.thinned(RANGE_DRAWS))), names)
    return posterior


def check_range(shares: Columns, names: list[str]) -> None:
    """`shares` has, for each quantity, how often each lens lies outside the range trained on."""
    remedy = "train an estimator that covers them"
    outside = {
        row: what
        for what in reversed(shares)
        for row in (shares[what] > 0.5).nonzero()[:, 0].tolist()
    }
    if outside:
        lenses = some_of([f"{names[row]} ({what})" for row, what in sorted(outside.items())])
        raise InputError(
            f"At the best fit, {len(outside):,} of {len(names):,} lenses lie outside the range "
            f"that the estimator was trained on: {lenses}. Use --method exact, or {remedy}."
        )
    if wide := [f"{k} ({v.mean():.0%})" for k, v in shares.items() if v.mean() > _MOST_OUTSIDE]:
        raise InputError(
            f"Parts of the posterior lie outside the range that the estimator was trained on: "
            f"{', '.join(wide)}. Use --method exact, narrow the prior, or {remedy}."
        )


def neural_lens_posteriors(likelihood: NeuralLikelihood, draws: Columns) -> Columns:
    """Each lens's amortised posterior given the hyper-parameters, averaged over their draws."""
    parts = []
    for seen, lenses in likelihood.pairs(draws):
        columns, has_images, has_ratio = likelihood.measured(seen, lenses)
        columns |= as_measured(columns, has_images, has_ratio)
        if set(anchor.CONTEXT) <= set(likelihood.estimator.contexts[OWN["log_mdm5"]]):
            columns |= anchor.anchor(likelihood.model, seen, lenses, has_images, has_ratio)
        found = Columns()
        for name, (centre, unit) in own_scales(seen, columns).items():
            log_shares, means, variances = likelihood.estimator.mixture(OWN[name], columns)
            mixture = (
                log_shares.exp(),
                centre[:, None] + unit[:, None] * means,
                unit[:, None] * variances.sqrt(),
            )
            truth = (
                lenses[k].view(n_rows(draws), -1)[0] if (k := f"true_{name}") in lenses else None
            )
            found |= describe_mixture(name, n_rows(draws), *mixture, truth)
        parts.append(found)
    found = concatenate(parts)
    return found | {"gamma_dm": found["gamma_dm"].clamp(*likelihood.model.slope_range)}


def describe_mixture(
    name: str, n_draws: int, shares: Tensor, means: Tensor, sigmas: Tensor, truth: Tensor | None
) -> Columns:
    shares, means, sigmas = (
        part.unflatten(0, (n_draws, -1)).transpose(0, 1).flatten(1)
        for part in (shares / n_draws, means, sigmas)
    )
    mean = (shares * means).sum(1)
    spread = (shares * ((means - mean[:, None]) ** 2 + sigmas**2)).sum(1).sqrt()
    return describe(
        name,
        lambda x: (shares * ndtr((x[..., None] - means) / sigmas)).sum(-1),
        mean,
        spread,
        truth,
    )
