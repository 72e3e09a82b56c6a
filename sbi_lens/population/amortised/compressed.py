"""The posterior of many lenses, from the networks' score as a summary (Alsing & Wandelt 2018).

A network's errors add up over a catalogue, and in a weakly measured direction they can outweigh
what the data say. So its likelihood is not used as one. Let s be a lens's gradient of it at a
point. Its mean over n lenses, less that over m mocks drawn at the point, is Gaussian:

    g ~ N(J (eta - point), V (1 / n + 1 / m)),    V = cov(s),    J = cov(s, exact score).

That holds for any network. A poor one only widens the posterior.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from sbi_lens.inference.bias import stretch
from sbi_lens.inference.laplace import Gaussian, laplace
from sbi_lens.inference.mcmc import sample
from sbi_lens.inference.posterior import Posterior
from sbi_lens.inference.priors import Prior
from sbi_lens.inference.sampling_settings import Sampling
from sbi_lens.population.amortised.likelihood import Networks
from sbi_lens.population.model import Lensing
from sbi_lens.population.selection.draws import PairProposal, Typical
from sbi_lens.population.surveys.bias import mock_catalogues
from sbi_lens.population.weighted.nodes import LensNodes
from sbi_lens.population.weighted.placing import mock_likelihood
from sbi_lens.runtime.columns import Columns, n_rows, take
from sbi_lens.runtime.random import Random

_SEARCHED, _ROUGH_EXACT, _EXACT = 20_000, 1000, 4000  # lenses; mocks that also get nodes
_MAX_MOVES, _SETTLED, _LONGEST = 8, 4.0, 0.4  # a count; sigma; in the prior's unit-normal space
_CLIP = 6.0  # sigma of a score, so that no rare lens rules a mean


@dataclass(frozen=True)
class _Summary:
    """The likelihood of g. Its rows are scaled to independent errors of 1."""

    point: Columns
    miss: Tensor
    slopes: Tensor  # by the parameters themselves, in which g is nearer to linear

    def __call__(self, values: Columns) -> Iterator[Tensor]:
        offsets = torch.stack([values[name] - at for name, at in self.point.items()], -1)
        yield -0.5 * (self.miss - offsets @ self.slopes.T).square().sum(-1)


@dataclass(frozen=True)
class CompressedFit:
    networks: Networks
    lensing: Lensing
    prior: Prior
    random: Random

    def posterior(
        self, lenses: Columns, start: Gaussian, copies: int, sampling: Sampling
    ) -> Posterior:
        """The point moves to the mode, at first for some lenses, and with few mocks."""
        n, mode = n_rows(lenses), start
        some = take(lenses, slice(None, None, -(-n // _SEARCHED)))
        for part, mocks in ((some, _SEARCHED), (lenses, n))[: 1 + (n > 2 * _SEARCHED)]:
            for _ in range(_MAX_MOVES):
                before = mode.mean
                mode = laplace(self._summary(part, before, mocks, _ROUGH_EXACT), self.prior, mode)
                step = mode.mean - before
                mode = Gaussian(before + step / max(abs(step).max() / _LONGEST, 1), mode.covariance)
                if (step**2 < _SETTLED**2 * mode.covariance.diagonal()).all():
                    break
        summary = self._summary(lenses, mode.mean, copies * n, _EXACT)
        return sample(
            summary, self.prior, laplace(summary, self.prior, mode), sampling, self.random
        )

    def _summary(self, lenses: Columns, latent: np.ndarray, count: int, exact: int) -> _Summary:
        prior, population, random = self.prior, self.networks.population, self.random
        hyper = prior.from_normal(torch.tensor(latent[None]))
        proposal, parts = None, list[np.ndarray]()
        if population.selection:
            proposal = PairProposal.towards(population, Typical.of(lenses), hyper, random)
        for mocks in mock_catalogues(population, lenses, hyper, proposal, count, random):
            if not parts:
                true = self._exact_scores(take(mocks, slice(exact)), latent)
            parts.append(self._scores(mocks, latent))
        simulated = np.concatenate(parts)
        middle, whitening = np.median(simulated, 0), _whitening(simulated)

        def clipped(scores: np.ndarray) -> np.ndarray:
            return ((scores - middle) @ whitening.T).clip(-_CLIP, _CLIP)

        seen, simulated = clipped(self._scores(lenses, latent)), clipped(simulated)
        size = len(latent)
        response = np.cov(simulated[: len(true)].T, true.T)[:size, size:]
        scale = _whitening(simulated) / np.sqrt(1 / len(seen) + 1 / len(simulated))
        miss, slopes = scale @ (seen.mean(0) - simulated.mean(0)), scale @ response
        at = {name: hyper[name][0] for name in prior.free}
        return _Summary(
            at, torch.from_numpy(miss), torch.from_numpy(slopes) / stretch(prior, latent)
        )

    def _scores(self, lenses: Columns, latent: np.ndarray) -> np.ndarray:
        return self.networks.likelihood(lenses).scores(self.prior, latent)[:, 1:]

    def _exact_scores(self, mocks: Columns, latent: np.ndarray) -> np.ndarray:
        focus = self.prior.from_normal(torch.from_numpy(latent + np.array([[-0.02], [0.02]])))
        nodes = LensNodes.of(self.networks.population, mocks, self.lensing)
        return mock_likelihood(nodes, focus, self.random).scores(self.prior, latent)[:, 1:]


def _whitening(rows: np.ndarray) -> np.ndarray:
    variances, axes = np.linalg.eigh(np.atleast_2d(np.cov(rows.T)))
    return (axes / np.sqrt(variances.clip(min=1e-12 * variances.max()))).T
