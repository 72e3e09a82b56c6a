"""All lenses together: H0, the population and the mass sheet, as far as the data reach."""

import numpy as np
import torch

from sbi_lens.cosmography.constraints import LensConstraints
from sbi_lens.cosmography.hierarchy import hierarchy_of
from sbi_lens.cosmography.hyper import EXPANSION, JointPrior
from sbi_lens.errors import InputError, some_of
from sbi_lens.inference.coreset import fisher_scoring, sample_through_coreset
from sbi_lens.inference.hierarchy import Hierarchy
from sbi_lens.inference.laplace import Gaussian, log_posterior
from sbi_lens.inference.posterior import Posterior
from sbi_lens.inference.priors import Normal, Prior, TruncatedNormal, Variable
from sbi_lens.inference.sampling_settings import Sampling
from sbi_lens.runtime.devices import torch_threads
from sbi_lens.runtime.random import Random

# An error in the log-likelihood that scatters by x over the posterior moves no mean by more than
# about x sigma, and a typical one by far less.
MAX_REWEIGHTING_ERROR = 0.5
_CHECKED_DRAWS, _FEWEST_KERNELS, _MOST_STARVED = 48, 3.0, 0.1
_MORE_DRAWS = 4  # where they cost little


class TooFewDraws(InputError):
    """The population lies where these lenses, by their place in the list, have hardly any draws."""

    def __init__(self, lenses: list[int], names: list[str]) -> None:
        super().__init__(
            f"Too few draws carry the weight of the joint fit for {some_of(names)}: the population "
            "lies far in the tail of their posteriors. Fit the images again with a [prior] that "
            "covers the population, or with more effective_draws under [sampling]."
        )
        self.lenses = lenses


def fit_jointly(
    lenses: list[LensConstraints],
    settings: JointPrior,
    slope: Variable,
    random: Random,
    draws: int = 1000,
) -> Posterior:
    """`slope` is the config's prior for one lens. With dispersions, H0 is found both ways."""
    variables = _population(lenses, settings, slope)
    distances = any(lens.distance for lens in lenses)
    dispersions = any(lens.has_dispersion for lens in lenses)
    if not (variables or distances or dispersions):
        return Posterior({})
    expansion = settings if distances or dispersions else JointPrior()
    variables |= {name: getattr(expansion, name) for name in EXPANSION}
    variables = ({"h0": settings.h0} if distances else {}) | variables
    # A network's lens needs draws for all but its slope and its distance.
    reweighted = bool(set(settings.population) - {"slope"})
    lenses = [x.with_draws() if reweighted or x.has_dispersion else x for x in lenses]
    hierarchy = hierarchy_of(lenses, settings.anisotropy, settings.knows_the_lenses)

    def sampled(
        variables: dict[str, Variable], checked: list[LensConstraints] = lenses
    ) -> Posterior:
        prior = Prior(variables)
        return _sample(hierarchy, checked, prior, draws, random) if prior.free else Posterior({})

    if not dispersions:
        return sampled(variables)
    # Where sheets scatter, power laws fit no lens well. That must not stop the fit that frees them.
    power_law = sampled(variables, []) if distances else Posterior({})
    free = sampled(variables | {name: getattr(settings, name) for name in settings.of_dispersions})
    if not distances:
        return free
    shape, values = free.draws["h0"].shape, power_law.draws["h0"].ravel()
    alike = values[np.linspace(0, len(values) - 1, shape[0] * shape[1]).astype(int)].reshape(shape)
    converged = free.diagnostics["converged"] and power_law.diagnostics["converged"]
    return Posterior(
        {"h0": free.draws["h0"], "h0_power_law": alike} | free.draws,
        free.diagnostics | {"converged": converged},
    )


def _population(
    lenses: list[LensConstraints], settings: JointPrior, slope: Variable
) -> dict[str, Variable]:
    priors = list({id(lens.prior): lens.prior for lens in lenses if lens.prior}.values())
    variables = settings.of_population() if priors else {}
    for name, key in (("slope", "gamma"), ("theta_e", "theta_e")):
        if all(isinstance(getattr(prior, key), float) for prior in priors):
            variables = {k: v for k, v in variables.items() if not k.endswith(name)}
    # A normal prior that is held fixed also applies to lenses that were fitted under another.
    held = "slope" not in settings.population and any(prior.gamma != slope for prior in priors)
    if held and isinstance(slope, Normal | TruncatedNormal):
        mean, sigma = slope.normal if isinstance(slope, Normal) else slope.truncated_normal[:2]
        variables |= {"mu_slope": mean, "sigma_slope": sigma}
    return variables


def _sample(
    hierarchy: Hierarchy, lenses: list[LensConstraints], prior: Prior, draws: int, random: Random
) -> Posterior:
    with torch_threads(1):
        mode = fisher_scoring(hierarchy, prior, _start(hierarchy, prior))
        draws *= _MORE_DRAWS if len(prior.free) <= 2 else 1
        sampling = Sampling(effective_draws=draws, max_calls=max(100_000, 100 * draws))
        posterior = sample_through_coreset(hierarchy, prior, mode, (), sampling, random)
        error = _reweighting_error(hierarchy, lenses, prior, posterior)
    return Posterior(posterior.draws, posterior.diagnostics | {"reweighting_error": error})


def _start(hierarchy: Hierarchy, prior: Prior) -> Gaussian:
    """The best of a scan along each parameter in turn: H0's prior is a thousand errors wide."""
    size = len(prior.free)
    few = np.linspace(0, len(hierarchy) - 1, min(len(hierarchy), 60)).astype(int)
    point, some = np.zeros(size), hierarchy.subset(few, np.ones(len(few)))
    for axis in [*range(size), 0]:
        tried = np.tile(point, (41, 1))
        tried[:, axis] = np.linspace(-2.5, 2.5, len(tried))
        point = tried[log_posterior(some, prior, tried).argmax()]
    return Gaussian(point, np.eye(size))


def _reweighting_error(
    hierarchy: Hierarchy, lenses: list[LensConstraints], prior: Prior, posterior: Posterior
) -> float:
    """From how the two halves of each lens's draws disagree, over the posterior."""
    rows = np.flatnonzero([bool(lens.draws) and not lens.gaussian for lens in lenses])
    if not len(rows) or hierarchy.nodes["log_weight"].shape[1] == 1:
        return 0.0
    errors, carriers, hierarchy = [], [], hierarchy.subset(rows, np.ones(len(rows)))
    for part, terms in hierarchy.node_terms(prior.complete(posterior.thinned(_CHECKED_DRAWS))):
        place = (part["log_weight"] == 0).cumsum(1)
        first = place <= place[:, -1:] // 2
        halves = [terms.where(half, -torch.inf).logsumexp(-1) for half in (first, ~first)]
        errors.append(torch.tanh((halves[0] - halves[1]) / 2).var(0))
        carriers.append((1 / terms.softmax(-1).square().sum(-1)).median(0).values)
    variances, starved = torch.cat(errors), torch.cat(carriers) < _FEWEST_KERNELS
    error = float(variances.sum().sqrt())
    if error > MAX_REWEIGHTING_ERROR or starved.sum() > max(_MOST_STARVED * len(rows), 1):
        order = variances.argsort(descending=True)
        excess = variances[order].flip(0).cumsum(0).flip(0) > (0.7 * MAX_REWEIGHTING_ERROR) ** 2
        worst = rows[sorted({*order[excess].tolist(), *starved.nonzero()[:, 0].tolist()})].tolist()
        raise TooFewDraws(worst, [lenses[index].values["name"] for index in worst])
    return error
