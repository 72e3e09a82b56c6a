"""Sersic light's sky and magnitudes, as the amplitudes that the likelihood solves for.

A scene's own magnitudes m0 only set the scale of its basis images: a factor u on one gives
m = m0 - 2.5 log10 u. The config's priors are not Gaussian in u, so they are linearised about u = 1
for the solution. Amplitudes drawn from that solution then carry the weight that makes this exact.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from sbi_lens.imaging.fit.likelihood import AmplitudePrior, Solution
from sbi_lens.imaging.model.scene_prior import ScenePrior
from sbi_lens.inference.priors import Distribution, bounds, normal_log_prob
from sbi_lens.inference.truncated import draw_within
from sbi_lens.runtime.columns import Columns
from sbi_lens.runtime.random import Random

SHARED = ("background", "light_mag", "host_mag")  # in the order of the basis; images come next
SOLVED = (*SHARED, "image_mag")
_PER_MAGNITUDE = 0.4 * math.log(10)
_FAINTEST = 1e-4  # of the flux that a scene had


def rescaled(scene: Columns, factors: Tensor) -> Columns:
    """The scene with these factors on its basis images."""
    change = -factors[:, 1:].clamp(min=_FAINTEST).log() / _PER_MAGNITUDE
    found = {name: scene[name] + change[:, n] for n, name in enumerate(SHARED[1:])}
    images = {"image_mag": scene["image_mag"] + change[:, 2:]} if "image_mag" in scene else {}
    return scene | {"background": factors[:, 0]} | found | images


def detected(solution: Solution, prior: AmplitudePrior) -> Tensor:
    """The solution's factors. A flux below its own error has no magnitude, and so is that error."""
    errors = prior.width * solution.covariance.diagonal(dim1=1, dim2=2).sqrt()
    return torch.cat([solution.factors[:, :1], solution.factors.maximum(errors)[:, 1:]], 1)


def flux_anomalies(scene: Columns, magnification: Tensor, parities: Tensor | None = None) -> Tensor:
    """The log of each image's flux over what the lens gives it.

    That is a wall at the critical curve. With `parities`, an image of the other is led across.
    """
    gain = _PER_MAGNITUDE * (scene["quasar_mag"][:, None] - scene["image_mag"])
    if parities is None:
        return gain - magnification.abs().log()
    return parities * gain.exp() / magnification - 1


@dataclass(frozen=True)
class MagnitudePrior:
    stated: ScenePrior
    moments: dict[str, tuple[float, float]]  # the mean and the spread of each of SHARED

    def linearised(self, scene: Columns, anomalies: Tensor) -> AmplitudePrior:
        """With no flux below zero. `anomalies` are (scenes, images)."""
        mean, width = anomalies.new_tensor([self.moments[name] for name in SHARED]).T
        own = torch.stack([scene[name] for name in SHARED], 1)
        mean = torch.cat([1 + _PER_MAGNITUDE * (own - mean), 1 - anomalies], 1)
        mean[:, 0] = self.moments["background"][0]
        widths = torch.full_like(mean, self.stated.flux_scatter)
        widths[:, 0], widths[:, 1:3] = width[0], _PER_MAGNITUDE * width[1:]
        least = torch.zeros_like(mean)
        least[:, 0] = -math.inf
        return AmplitudePrior(mean, widths, least)

    def weighted_draw(
        self, solution: Solution, prior: AmplitudePrior, anomalies: Tensor, random: Random
    ) -> tuple[Tensor, Tensor]:
        """For each scene, factors within the config's limits; and the log of an unbiased estimate
        of what its true prior, in place of the linearised one, does to the marginal likelihood."""
        scene, varied = solution.sight.scene, prior.width > 0
        low, high = torch.zeros_like(prior.mean), torch.full_like(prior.mean, math.inf)
        low[:, 0], high[:, 0] = bounds(self.stated.background)
        for n, name in enumerate(SHARED[1:], 1):
            brightest, faintest = bounds(getattr(self.stated, name))
            low[:, n] = (_PER_MAGNITUDE * (scene[name] - faintest)).exp()
            high[:, n] = (_PER_MAGNITUDE * (scene[name] - brightest)).exp()
        low, high = prior.units(low).where(varied, -math.inf), prior.units(high)
        amplitudes, log_weight = draw_within(
            solution.amplitudes.double(),
            solution.covariance,
            low,
            high.where(varied, math.inf),
            random,
        )
        factors = prior.values(amplitudes)
        drawn, log_fluxes = rescaled(scene, factors), factors[:, 1:].log()
        for name in SHARED:
            if isinstance(stated := getattr(self.stated, name), Distribution):
                log_weight += stated.log_prob(drawn[name])
        scatter = anomalies.new_tensor(self.stated.flux_scatter)
        log_weight += normal_log_prob(anomalies + log_fluxes[:, 2:], 0.0, scatter).sum(1)
        return factors, log_weight - log_fluxes.sum(1) + (amplitudes * varied).square().sum(1) / 2
