"""emcee with proposals shaped like the posterior, run until it has converged."""

from collections.abc import Callable, Sequence
from typing import Any

import emcee
import numpy as np
import torch
from threadpoolctl import threadpool_limits

from sbi_lens.inference.laplace import Gaussian, LogLikelihood, curvature, log_posterior
from sbi_lens.inference.posterior import Posterior, chain_statistics
from sbi_lens.inference.priors import Prior
from sbi_lens.inference.proposal import Proposal
from sbi_lens.inference.sampling_settings import Sampling
from sbi_lens.runtime.progress import progress_bar
from sbi_lens.runtime.random import Random

MAX_R_HAT = 1.05
# A percentile on a long plateau is noisy, so it must also be known to this / sqrt(draws) sigma.
_PERCENTILE_ERROR = 2.0
_WALKERS, _AHEAD = 32, 256
_FIRST_STEPS = 25
_STUCK_STEPS, _MOST_STUCK = 15, 3
_WARM_UP_SHARES = (0.2, 0.4, 0.65)  # of the chain; whichever leaves most effective draws is dropped


# The proposal's matrices are small, and idle BLAS threads would spin on the likelihood's cores.
@threadpool_limits.wrap(limits=1, user_api="blas")
def sample(
    likelihood: LogLikelihood,
    prior: Prior,
    start: Gaussian,
    settings: Sampling,
    random: Random,
    tails: Sequence[Gaussian] = (),
) -> Posterior:
    """Sample in rounds of growing length, fitting the proposal to the chain after each.

    Most steps are independent proposals, which need a few calls for each effective draw. The rest
    are differential-evolution steps, which free walkers from places that the proposal misses.
    `tails` are far parts of the posterior that proposals must keep visiting.
    """
    size = len(start.mean)
    proposal = Proposal(start, tails, random)

    known: dict[bytes, float] = {}

    def density(points: np.ndarray) -> np.ndarray:
        """Each call has a fixed cost, so the proposals of several steps share one."""
        if any(point.tobytes() not in known for point in points):
            ahead = [p for p in proposal.upcoming[:_AHEAD] if p.tobytes() not in known]
            batch = np.vstack([points, *ahead])
            values = log_posterior(likelihood, prior, batch)
            proposal.remember(batch, values)
            known.update(zip(map(np.ndarray.tobytes, batch), values, strict=True))
        return np.array([known.pop(point.tobytes()) for point in points])

    moves = [
        (emcee.moves.MHMove(proposal), 0.9),
        (emcee.moves.DEMove(live_dangerously=True), 0.1),
    ]
    sampler = ensemble(_WALKERS, size, density, moves)

    generator = np.random.RandomState(random.integer())
    candidates = proposal.draw(4 * _WALKERS, generator)
    values = density(candidates)
    weights = values - proposal.log_density(candidates)
    chosen = np.argsort(weights + generator.gumbel(size=len(weights)))[-_WALKERS:]
    state = emcee.State(candidates[chosen], values[chosen], random_state=generator.get_state())

    max_steps, steps = settings.max_calls // _WALKERS, _FIRST_STEPS
    with progress_bar("Sampling", settings.effective_draws) as show:
        while True:
            for some in np.array_split(range(steps), max(steps // _STUCK_STEPS, 1)):
                before = state.coords.copy()
                state = sampler.run_mcmc(state, len(some), skip_initial_state_check=True)
                if sampler.iteration > _FIRST_STEPS and len(some) >= _STUCK_STEPS:
                    for point in before[(before == state.coords).all(1)][:_MOST_STUCK]:
                        proposal.patch(_around(point, likelihood, prior, start))
            chains = [
                sampler.get_chain(discard=int(s * sampler.iteration)) for s in _WARM_UP_SHARES
            ]
            posterior = _named(max(chains, key=_rough_ess), prior)
            ess = min(values["ess"] for values in posterior.summary.values())
            r_hat = max(values["r_hat"] for values in posterior.summary.values())
            error = max(map(posterior.percentile_error, posterior.draws))
            worth = min(ess, (_PERCENTILE_ERROR / error) ** 2) if error else ess
            show(worth)
            converged = worth >= settings.effective_draws and r_hat <= MAX_R_HAT
            if converged or sampler.iteration >= max_steps:
                break
            proposal.fit(chains[0].reshape(-1, size), random)
            # R-hat's excess over 1 falls as the inverse of the chain's length.
            needed = max(settings.effective_draws / worth, (r_hat - 1) / (MAX_R_HAT - 1))
            growth = np.clip(needed - 0.95, 0.1, 0.6)
            steps = min(int(growth * sampler.iteration), max_steps - sampler.iteration)
    diagnostics = {
        "converged": converged,
        "min_ess": ess,
        "max_r_hat": r_hat,
        "percentile_error": error,
        "likelihood_calls": (sampler.iteration + 4) * _WALKERS,
        "acceptance": float(sampler.acceptance_fraction.mean()),
    }
    return Posterior(posterior.draws, diagnostics)


def _around(
    point: np.ndarray, likelihood: LogLikelihood, prior: Prior, start: Gaussian
) -> Gaussian:
    """The posterior's shape where a walker is stuck, as in the neck of a funnel."""
    spans = 0.3 * np.linalg.cholesky(start.covariance).T
    for _ in range(2):
        spans = curvature(likelihood, prior, point, spans)[2]
    return Gaussian(point, spans.T @ spans)


def ensemble(walkers: int, size: int, density: Callable, moves: Any) -> emcee.EnsembleSampler:
    sampler = emcee.EnsembleSampler(walkers, size, density, moves=moves, vectorize=True)
    sampler.log_prob_fn = density  # emcee's wrapper prints a traceback when a fit is stopped
    return sampler


def _named(chain: np.ndarray, prior: Prior) -> Posterior:
    columns = prior.from_normal(torch.from_numpy(chain).transpose(0, 1))
    return Posterior({name: columns[name].numpy() for name in prior.free})


def _rough_ess(chain: np.ndarray) -> float:
    """The least of any parameter. In the unit-normal space it needs no ranks, which are slow."""
    return chain_statistics().ess(chain.T, method="mean").min()
