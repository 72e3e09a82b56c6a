"""A network and its prior as sbi's own objects, in the parameters' and the outputs' own units."""

import math
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from sbi.inference.posteriors import DirectPosterior, MCMCPosterior
from sbi.inference.potentials import likelihood_estimator_based_potential
from sbi.neural_nets.estimators.base import ConditionalDensityEstimator
from torch import Tensor
from torch.distributions import Distribution, constraints

from sbi_lens.inference.priors import Prior, normal_log_prob
from sbi_lens.neural.simulator_estimator import LATENT, SimulatorEstimator

if TYPE_CHECKING:
    from sbi_lens.neural.likelihood_estimator import LikelihoodEstimator
    from sbi_lens.neural.posterior_estimator import PosteriorEstimator

_FARTHEST = 7.0  # sigma: where a normal prior is taken to end


class TorchPrior(Distribution):
    """Over the free parameters, in their order."""

    arg_constraints: ClassVar[dict[str, Any]] = {}

    def __init__(self, prior: Prior, device: torch.device) -> None:
        super().__init__(event_shape=torch.Size([len(prior.free)]), validate_args=False)
        self._prior, self._device = prior, device
        ends = torch.tensor([[-_FARTHEST], [_FARTHEST]], device=device).expand(2, len(prior.free))
        stated = torch.tensor([free.bounds for free in prior.free.values()], device=device).T
        self._limits = stated.where(stated.isfinite(), self.from_normal(ends))

    @property
    def support(self) -> Any:
        return constraints.independent(constraints.interval(*self._limits), 1)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return self.from_normal(torch.randn(*sample_shape, *self.event_shape, device=self._device))

    def log_prob(self, value: Tensor) -> Tensor:
        return self._prior.log_prob(self._named(value)).float()

    def from_normal(self, latent: Tensor) -> Tensor:
        values = self._prior.from_normal(latent.double())
        return torch.stack([values[name] for name in self._prior.free], -1).float()

    def to_normal(self, value: Tensor) -> Tensor:
        return self._prior.to_normal(self._named(value)).float()

    def _named(self, value: Tensor) -> dict[str, Tensor]:
        return dict(zip(self._prior.free, value.double().unbind(-1), strict=True))


class _Density(ConditionalDensityEstimator):
    """sbi's shapes: an input is (sample, batch, value), and a condition (batch, value)."""

    def __init__(self, network: SimulatorEstimator) -> None:
        outputs = torch.Size([sum(map(math.prod, network.shapes.values()))])
        parameters = torch.Size([len(network.prior.free)])
        shapes = (parameters, outputs) if network.target == "posterior" else (outputs, parameters)
        super().__init__(network, *shapes)
        self.prior = TorchPrior(network.prior, next(network.parameters()).device)

    def loss(self, input: Tensor, condition: Tensor, **_: Any) -> Tensor:
        return -self.log_prob(input[None], condition)[0]


class _Posterior(_Density):
    net: "PosteriorEstimator"

    def log_prob(self, input: Tensor, condition: Tensor, **_: Any) -> Tensor:
        """p(theta) = q(z) prior(theta) / N(z), for the unit normals z that theta stands for."""
        latent, summary = self.prior.to_normal(input), self._summary(condition)
        jacobian = self.prior.log_prob(input) - normal_log_prob(
            latent, 0.0, latent.new_ones(())
        ).sum(-1)
        return self.net.density.log_prob(latent, summary) + jacobian

    def sample(self, sample_shape: torch.Size, condition: Tensor, **_: Any) -> Tensor:
        return self.prior.from_normal(
            self.net.density.sample(sample_shape, self._summary(condition))
        )

    def _summary(self, condition: Tensor) -> Tensor:
        return self.net.summary(self.net.of_vectors(condition))


class _Likelihood(_Density):
    net: "LikelihoodEstimator"

    def log_prob(self, input: Tensor, condition: Tensor, **_: Any) -> Tensor:
        outputs, parameters, _size = self._broadcast_and_align(input, condition)
        latent = self.prior.to_normal(parameters).expand(*outputs.shape[:2], -1)
        columns = self.net.of_vectors(outputs.flatten(0, 1)) | {LATENT: latent.flatten(0, 1)}
        return -self.net.loss(columns).view(outputs.shape[:2])

    def sample(self, sample_shape: torch.Size, condition: Tensor, **_: Any) -> Tensor:
        raise NotImplementedError("Draw new objects from the simulator itself.")


def direct_posterior(network: "PosteriorEstimator") -> DirectPosterior:
    density = _Posterior(network).eval()
    return DirectPosterior(density, density.prior)


def mcmc_posterior(network: "LikelihoodEstimator") -> MCMCPosterior:
    """The rows of its x are objects of one population."""
    density = _Likelihood(network).eval()
    potential, transform = likelihood_estimator_based_potential(density, density.prior)
    return MCMCPosterior(potential, density.prior, theta_transform=transform)
