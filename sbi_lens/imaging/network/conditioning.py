"""What a network was not shown, as misses for `assimilated`: priors, positions and delays."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from sbi_lens.imaging.model.scene import point
from sbi_lens.imaging.model.scene_prior import ScenePrior
from sbi_lens.imaging.network import latents
from sbi_lens.physics.distances import DAYS
from sbi_lens.physics.mass.power_law import MASS, Rays
from sbi_lens.runtime.columns import Columns

_NARROWEST, _NARROWER = 1e-4, 0.9  # shares of the training's variance


@dataclass(frozen=True)
class Narrowing:
    """A fit's prior over the training's, for each trait that the fit's sets more narrowly.

    For Gaussians of the precisions p and q, that is a measurement with the precision p - q.
    """

    prior: ScenePrior
    mean: Tensor  # of the training, as (lens, trait)
    variance: Tensor

    @cached_property
    def moments(self) -> tuple[Tensor, Tensor]:
        """Those that the draws are then under."""
        mean, variance = (x.to(self.mean) for x in latents.moments(self.prior))
        stated = [key in self.prior.model_fields_set for key in latents.TRAITS.values()]
        used = (variance < _NARROWER * self.variance) & torch.tensor(stated, device=mean.device)
        variance = variance.maximum(_NARROWEST * self.variance)
        return mean.where(used, self.mean), variance.where(used, self.variance)

    @cached_property
    def used(self) -> Tensor:
        return (self.moments[1] < self.variance).any(0).nonzero()[:, 0]

    def misses(self, scene: Columns) -> Tensor:
        mean, variance = self.moments
        precision = (1 / variance - 1 / self.variance).nan_to_num(0.0)[:, None, self.used]
        pull = (mean / variance - self.mean / self.variance).nan_to_num(0.0)[:, None, self.used]
        traits = latents.traits(scene)[..., self.used]
        return (precision * traits - pull) * precision.clamp(min=1e-12).rsqrt()


def image_misses(scene: Columns, marks: Columns, astrometry: float) -> tuple[Tensor, Tensor]:
    """Of each image's ray from the source, and of the delays' ratios; and each draw's `lag`.

    The delays, in units of their errors, are the distance in Mpc times `lag`. Misses are scaled to
    the mean slope, which leaves them nearly linear in the latent values.
    """
    shape, placed = scene["gamma"].shape, marks["position"].isfinite()[:, None]
    source, offsets = (
        point(scene, "source")[..., None],
        marks["position"][:, None] - point(scene, "center")[..., None],
    )
    rays = Rays(
        {name: scene[name].flatten() for name in MASS}, offsets.where(placed, 1.0).flatten(0, 1)
    )
    sheet = scene["gamma"][..., None] - 1
    sheet = sheet / sheet.mean(1, keepdim=True)
    miss = (rays.source.unflatten(0, shape) - source) * placed / sheet
    # An error of position is stretched by the lens along the two axes of its shear.
    convergence, shear = (
        x.unflatten(0, shape).mean(1, keepdim=True) for x in (rays.convergence, rays.shear)
    )
    stretch = torch.stack([1 - convergence - shear.abs(), 1 - convergence + shear.abs()], -1)
    errors = torch.sqrt((stretch * marks["position_err"][:, None, :, None]) ** 2 + astrometry**2)
    pulls = torch.view_as_real(miss * shear.sgn().sqrt().conj()) / errors

    fermat = rays.fermat_potential(source.flatten(0, 1)).unflatten(0, shape)
    per_mpc, size = DAYS * fermat @ marks["timing"].mT, marks["delays"].norm(dim=1)[:, None, None]
    along = marks["delays"][:, None] / size.clamp(min=1e-12)
    lag = (per_mpc * along).sum(2, keepdim=True)
    distance = size / lag.square().mean(1, keepdim=True).sqrt().clamp(min=1e-12)
    return torch.cat([pulls.flatten(2), distance * (per_mpc - lag * along) / sheet], 2), lag[..., 0]
