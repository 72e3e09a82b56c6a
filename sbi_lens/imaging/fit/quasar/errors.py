"""The posterior of a lensed quasar's mass, with the error that modelling adds.

The pixels enter as a Gaussian, widened as for galaxies. The images' rays and the ratios of their
delays enter exactly, since they confine the mass to a thin and curved sheet.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sbi_lens.imaging.fit.delays import Delays
from sbi_lens.imaging.fit.mass_prior import MassPrior
from sbi_lens.imaging.fit.modelling_error import log_weights, widened
from sbi_lens.imaging.fit.quasar.ties import QUASAR, Ties
from sbi_lens.imaging.fit.sharpening import Joint
from sbi_lens.imaging.model.parameters import Space
from sbi_lens.inference.least_squares import Mode, minimise
from sbi_lens.runtime.random import Random

_SLOPE, _FAINT = 0.06, 20.0  # for a rough lens galaxy; the host's signal to noise for an error of 1
_OTHERS = {"e1": 0.15, "e2": 0.15, "gamma1": 0.08, "gamma2": 0.08}  # over the slope's error
_OTHERS |= {"center_x": 0.05, "center_y": 0.05, "theta_e": 0.06}


def host_clarity(joint: Joint) -> float:
    """Its signal to noise, beyond what errors of the PSF and of the lens's light could mimic."""
    squares = (band.likelihood.noise.whiten(band.arcs).square().sum() for band in joint.bands)
    return max(math.sqrt(sum(squares)), 1.0)


def slope_error(joint: Joint) -> float:
    """A faint host soaks up the PSF's errors, and then says next to nothing."""
    roughness = max(0.5, *(band.foreground.roughness for band in joint.bands))
    return math.hypot(_SLOPE * roughness, min((_FAINT / host_clarity(joint)) ** 2, 2.0))


@dataclass(frozen=True)
class MassPosterior:
    """Over the mass and the quasar's place. The pixels' residuals are `root` @ point - `target`."""

    prior: MassPrior
    space: Space
    root: Tensor
    target: Tensor
    ties: Ties
    delays: Delays | None = None

    @classmethod
    def of(cls, joint: Joint) -> "MassPosterior":
        assert joint.ties and joint.quadratic
        whole, prior = joint.space, replace(joint.prior, slope_trust=1.0)
        space, at = prior.space(joint.mass, *QUASAR), whole.points(joint.scene)
        kept = torch.tensor([name in space.names for name in whole.names], device=at.device)
        # The host's shape and the bands' offsets keep their priors, and are marginalised.
        _, slopes, bends = joint.quadratic.minus(joint.ties.expand(whole, at))
        _, prior_slopes, prior_bends = whole.prior(at)
        gradient, curvature = (slopes - prior_slopes * kept)[0], (bends - prior_bends * kept)[0]
        absorbed = torch.linalg.solve(curvature[~kept][:, ~kept], curvature[~kept][:, kept])
        curvature = curvature[kept][:, kept] - curvature[kept][:, ~kept] @ absorbed
        mode = at[0, kept]
        rest = space.prior(mode[None]).plus(joint.ties.expand(space, mode[None])).curvature[0]
        errors = _covariance(space.names, torch.linalg.inv(curvature + rest), slope_error(joint))
        gradient, curvature = widened(gradient[kept], curvature, errors)
        tightness, axes = torch.linalg.eigh(curvature * space.scales.outer(space.scales))
        seen = tightness > 1e-6
        lengths, axes = tightness[seen, None].sqrt(), axes.T[seen]
        root = lengths * axes / space.scales
        return cls(
            prior, space, root, root @ mode - axes * space.scales / lengths @ gradient, joint.ties
        )

    def mode_from(self, start: Tensor) -> Mode:
        return minimise(self.residuals, start, self.space.scales)

    def residuals(self, points: Tensor) -> Tensor:
        space, scenes = self.space, self.space.scenes(points)
        parts = [points @ self.root.T - self.target, (points - space.mean) / space.sigma]
        parts.append(self.ties.residuals(scenes))
        if self.delays:
            parts.append(self.delays.residuals(self.ties.fermat_potentials(scenes)))
        return torch.cat(parts, 1)

    def marginal(self, points: Tensor, random: Random) -> tuple[Tensor, Tensor]:
        """With Jeffreys's factor, the root of the curvature's determinant.

        A steeper lens magnifies less, and so leaves more room for the quasar's place and for its
        own shape. Priors that are wider than real lenses would turn that room into a bias.
        """
        nudges = self.space.nudges / 100
        rows = points[:, None] + torch.cat([0 * nudges[None], nudges.diag()])
        found = self.residuals(rows.flatten(0, 1)).unflatten(0, rows.shape[:2])
        slopes = found[:, 1:] - found[:, :1]
        return (torch.logdet(slopes @ slopes.mT) - found[:, 0].square().sum(1)) / 2, points

    def correction(self, points: Tensor) -> Tensor:
        return log_weights(self.space.scenes(points), self.prior)


def _covariance(names: list[str], formal: Tensor, slope: float) -> Tensor:
    """An error of the slope drags all that is degenerate with it along."""
    total = torch.diag(formal.new_tensor([slope * _OTHERS.get(name, 0.0) for name in names]) ** 2)
    if "gamma" in names:
        along = formal[axis := names.index("gamma")]
        total += (slope / along[axis]) ** 2 * along.outer(along)
    return total
