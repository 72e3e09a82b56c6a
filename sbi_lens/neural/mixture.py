"""sbi's mixture density network, without the checks that make a GPU wait at every step."""

import math
from typing import Any, NamedTuple

import torch
from sbi.neural_nets.estimators.mixture_density_estimator import (
    MixtureDensityEstimator,
    MultivariateGaussianMDN,
)
from sbi.neural_nets.estimators.mog import MoG
from torch import Tensor
from torch.nn.functional import softplus

_SHARPEST = 7.0  # ln of the precision factor's largest entry


class Mixture(NamedTuple):
    """Gaussians with the precisions A^T A, for upper triangular factors A."""

    log_shares: Tensor  # (row, component)
    means: Tensor  # (row, component, value)
    factors: Tensor  # (row, component, value, value)

    def log_prob(self, values: Tensor) -> Tensor:
        pulls = (self.factors * (values[:, None] - self.means)[:, :, None]).sum(-1)
        each = self.factors.diagonal(0, -2, -1).log() - (pulls.square() + math.log(2 * math.pi)) / 2
        return (self.log_shares + each.sum(-1)).logsumexp(-1)

    @property
    def roots(self) -> Tensor:
        """Matrices R with the covariances R R^T."""
        eye = torch.eye(self.means.shape[-1], device=self.means.device)
        return torch.linalg.solve_triangular(self.factors, eye, upper=True)

    def marginal(self, index: int) -> "Mixture":
        """Of one value alone."""
        sigmas = self.roots[:, :, index].norm(dim=-1)
        return Mixture(self.log_shares, self.means[..., index, None], 1 / sigmas[..., None, None])

    def moments(self) -> tuple[Tensor, Tensor]:
        """Each row's mean and covariance."""
        shares, means, roots = (x.double() for x in (self.log_shares.exp(), self.means, self.roots))
        mean = (shares[..., None] * means).sum(1)
        apart = (means - mean[:, None])[..., None]
        return mean, (shares[..., None, None] * (roots @ roots.mT + apart @ apart.mT)).sum(1)

    def widened(self, scales: Tensor) -> "Mixture":
        """Each value's spread about its mean, by its own factor."""
        mean = (self.log_shares.exp()[..., None] * self.means).sum(1, keepdim=True)
        return Mixture(self.log_shares, mean + scales * (self.means - mean), self.factors / scales)

    def draws(self, shares: Tensor, normal: Tensor) -> Tensor:
        """(row, draw, value). Each draw has a number from 0 to 1, and a row of unit normals."""
        each = self.means[:, :, None] + normal @ self.roots.mT
        chosen = (shares > self.log_shares.exp().cumsum(1)[:, :-1, None]).sum(1)
        return each.gather(1, chosen[:, None, :, None].expand_as(each[:, :1]))[:, 0]


class MixtureNetwork(MultivariateGaussianMDN):
    def mixture(self, context: Tensor) -> Mixture:
        hidden, shape = self._hidden_net(context), (self._num_components, self._features)
        diagonal = self._unconstrained_diagonal_layer(hidden).unflatten(1, shape)
        upper = diagonal.new_zeros(*diagonal.shape, self._features)
        if self._upper_layer is not None:
            entries = self._upper_layer(hidden).unflatten(1, (shape[0], -1))
            places = self._row_ix * self._features + self._column_ix
            upper = upper.flatten(2).index_copy(2, places, entries).view_as(upper)
        return Mixture(
            self._logits_layer(hidden).log_softmax(-1),
            self._means_layer(hidden).unflatten(1, shape),
            self._factors(diagonal, upper),
        )

    def get_mixture_components(self, context: Tensor) -> MoG:
        log_shares, means, factors = self.mixture(context)
        least = self._epsilon * torch.eye(self._features, device=context.device)
        return MoG(log_shares, means, factors.mT @ factors + least, factors)

    def _factors(self, diagonal: Tensor, upper: Tensor) -> Tensor:
        return upper + softplus(diagonal).diag_embed()


class SharpMixtureNetwork(MixtureNetwork):
    """Learns its widths in the logarithm, as posteriors a hundredth of their prior need."""

    def _factors(self, diagonal: Tensor, upper: Tensor) -> Tensor:
        rows = upper + torch.eye(self._features, device=upper.device)
        return rows * torch.exp(_SHARPEST * torch.tanh(diagonal / _SHARPEST))[..., None]


class MixtureDensity(MixtureDensityEstimator):
    def loss(self, input: Tensor, condition: Tensor, **_: Any) -> Tensor:
        network: Any = self.net
        return -network.mixture(self.embedding_net(condition)).log_prob(input)
