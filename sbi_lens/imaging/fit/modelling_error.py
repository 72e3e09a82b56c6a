"""Draws of a lens with flexible light, with the error that modelling adds.

The likelihood's curvature takes the model to be complete. Bands of one real lens scatter by more
than that says, and so do mocks with sources and PSFs that the model lacks. So the likelihood is
convolved with a Gaussian S before the prior is applied. For its precision L and its mode m,

    L' = (1 + L S)^-1 L,    L' m' = (1 + L S)^-1 L m.
"""

import math

import torch
from torch import Tensor

from sbi_lens.imaging.fit.mass_prior import MassPrior
from sbi_lens.imaging.fit.sharpening import Joint
from sbi_lens.inference.importance import resample
from sbi_lens.runtime.columns import Columns, take
from sbi_lens.runtime.random import Random

_SLOPE, _RADIUS, _DRIFT = 0.06, 0.006, 0.3  # the second is relative
_UNWEIGHED = 0.25  # of a satellite's Einstein radius, which the lens's own would take up
_OTHERS = {"e1": 0.015, "e2": 0.015, "gamma1": 0.008, "gamma2": 0.008}
_OTHERS |= {"center_x": 0.005, "center_y": 0.005}
_CANDIDATES = 20  # for each draw


def unconfined_draws(fit: Joint, drift: float, n: int, random: Random) -> Columns:
    """From the Gaussian posterior, which may reach beyond the limits of the config's prior.

    `drift` is how far the Einstein radius moved from that with a smooth source.
    """
    space, precision = fit.space, fit.precision
    mode, prior = space.points(fit.scene)[0], torch.diag(space.sigma**-2)
    own = precision - prior
    # At the posterior's mode, the likelihood's slope balances the prior's.
    gradient, own = widened(-prior @ (mode - space.mean), own, _covariance(fit, drift))
    pull = own @ (mode - space.mean) - gradient
    covariance = torch.linalg.inv(own + prior)
    root = torch.linalg.cholesky((covariance + covariance.T) / 2)
    normal = random.normal(_CANDIDATES * n, len(mode)).double()
    return space.scenes(space.mean + covariance @ pull + normal @ root.T)


def widened(gradient: Tensor, curvature: Tensor, errors: Tensor) -> tuple[Tensor, Tensor]:
    """A likelihood's half slope and curvature at a point, once convolved with a covariance."""
    factor = torch.eye(len(gradient)).to(curvature) + curvature @ errors
    return torch.linalg.solve(factor, gradient), torch.linalg.solve(factor, curvature)


def unweighed_error(fit: Joint) -> float:
    """Of the Einstein radius, from a neighbour that was given no mass."""
    return _UNWEIGHED * min(fit.unweighed, 0.12 * fit.scene["theta_e"].item())


def _covariance(fit: Joint, drift: float) -> Tensor:
    """An error of the slope or the radius drags all that is degenerate with it along."""
    names, formal = fit.space.names, torch.linalg.inv(fit.precision)
    theta_e, slopes = fit.scene["theta_e"].item(), formal.new_tensor(fit.slopes)
    trouble = max(1.0, fit.missing / 3, fit.strain / 15)
    # How far the answer moved as the source gained freedom shows how much it rests on that.
    dragging = {
        "gamma": math.hypot(_SLOPE * trouble, float(slopes.std(correction=0))),
        "theta_e": math.hypot(
            _RADIUS * trouble * theta_e,
            _DRIFT * drift,
            unweighed_error(fit),
        ),
    }
    total = torch.diag(
        formal.new_tensor([(trouble * _OTHERS.get(name, 0.0)) ** 2 for name in names])
    )
    for name, sigma in dragging.items():
        if name in names:
            column = formal[axis := names.index(name)]
            # The others move with it, but by no more than a few of their own errors.
            along = column * min(sigma / column[axis], 2 / column[axis].sqrt())
            along[axis] = sigma
            total += along * along[:, None]
    # Bands of one lens differ by these errors, so at most half of their variance is shared.
    seen = formal.new_tensor([min(band.sides) for band in fit.bands]).clamp(min=1e-3)
    return total * (1 + seen.square().sum() / seen.sum() ** 2) / 2


def log_weights(draws: Columns, prior: MassPrior) -> Tensor:
    """That put the config's prior in place of its Gaussian, and keep spheres' masses above 0."""
    found = prior.correction(draws)
    for radii in (values for name, values in draws.items() if name.endswith("_theta_e")):
        found[radii < 0] = -math.inf
    return found


def under_prior(draws: Columns, prior: MassPrior, n: int, random: Random) -> tuple[Columns, float]:
    """n of them under the config's prior, and what they are worth."""
    weights = log_weights(draws, prior)
    if not weights.isfinite().any():
        return take(draws, slice(n)), 0.0
    effective = 1 / float(weights.softmax(0).square().sum())
    return take(draws, resample(weights, n, random)), min(effective, n)
