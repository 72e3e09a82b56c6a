"""From spherical shells to enclosed and projected mass: how the profile tables are made."""

from functools import cache

import torch
from torch import Tensor

from sbi_lens.physics.mass.profile import LOG_RADII, Profile
from sbi_lens.physics.tables import Axis

_SHELLS_PER_CELL = 12
_CELLS_INSIDE, _CELLS_OUTSIDE = 4, 14

# ln(r / scale radius) of the shells: finer and wider than the radii of a profile.
LOG_SHELLS = Axis(
    LOG_RADII.low - _CELLS_INSIDE * LOG_RADII.step,
    LOG_RADII.high + _CELLS_OUTSIDE * LOG_RADII.step,
    (_CELLS_INSIDE + LOG_RADII.size - 1 + _CELLS_OUTSIDE) * _SHELLS_PER_CELL + 1,
)


def sight_line() -> tuple[Tensor, Tensor]:
    """cosh t, and weights for integrals over t > 0: with r = R cosh t they have no singularity."""
    step = 0.15
    t = (torch.arange(160, dtype=torch.float64) + 0.5) * step
    return t.cosh(), torch.full_like(t, step)


def accumulate(shells: Tensor, step: float = LOG_SHELLS.step) -> Tensor:
    """M(<r) from dM / d ln r along the last axis, with a power law inside the first shell."""
    inner, outer = shells[..., :-1], shells[..., 1:]
    # Simpson's rule with the geometric mean at the midpoint follows steep power laws closely.
    between = step / 6 * (inner + outer + 4 * (inner * outer).sqrt())
    core = step * inner[..., :1] / torch.log(outer[..., :1] / inner[..., :1])
    return torch.cat([core, between], -1).cumsum(-1)


def in_spheres(shells: Tensor) -> Tensor:
    """Profile samples (..., 2, radii) of the mass in spheres, from dM / d ln r on LOG_SHELLS."""
    samples = torch.stack([accumulate(shells), shells], -2)[..., ::_SHELLS_PER_CELL]
    return samples[..., _CELLS_INSIDE:-_CELLS_OUTSIDE]


def in_cylinders(shells: Tensor) -> Tensor:
    """Profile samples (..., 2, radii) of the projected mass, from dM / d ln r on LOG_SHELLS.

    M_2D(R) is the integral of M_3D(R cosh t) / cosh^2 t over t, and likewise its derivative.
    """
    cosh, weights = sight_line()
    log_r = (LOG_RADII.values()[:, None] + cosh.log()).clamp(max=LOG_SHELLS.high)
    cell, t = LOG_SHELLS.locate(log_r)
    lagrange = {
        -1: -t * (t - 1) * (t - 2) / 6,
        0: (t + 1) * (t - 1) * (t - 2) / 2,
        1: -(t + 1) * t * (t - 2) / 2,
        2: (t + 1) * t * (t - 1) / 6,
    }
    kernel = torch.zeros(LOG_RADII.size, LOG_SHELLS.size, dtype=torch.float64)
    for offset, share in lagrange.items():
        shell = (cell + offset).clamp(max=LOG_SHELLS.size - 1)
        kernel.scatter_add_(1, shell, share * weights / cosh**2)
    return torch.stack([accumulate(shells) @ kernel.T, shells @ kernel.T], -2)


def project(spherical: Profile) -> Profile:
    """The same integral from a profile's own samples. Beyond them, M is linear in ln r."""
    samples = spherical.samples
    projected = samples.flatten(1) @ _projection(samples.device)
    return Profile(projected.view_as(samples), spherical.scale_radius)


@cache
def _projection(device: torch.device) -> Tensor:
    """Between samples, M / r^1.3 is a cubic in ln r: it varies least in the inner halo."""
    from scipy.interpolate import CubicHermiteSpline

    power, x = 1.3, LOG_RADII.values()
    mass, shells = torch.eye(2 * len(x), dtype=x.dtype).chunk(2)
    flatten = torch.exp(-power * x)[:, None]
    spline = CubicHermiteSpline(x, mass * flatten, (shells - power * mass) * flatten)
    cosh, weights = sight_line()
    log_r = x[:, None] + cosh.log()
    at = log_r.clamp(max=x[-1])
    value, slope = (torch.from_numpy(spline(at, order)) for order in (0, 1))
    slope, weights = slope + power * value, (torch.exp(power * at) * weights / cosh**2)[..., None]
    matrix = torch.cat([(value + slope * (log_r - at)[..., None]) * weights, slope * weights])
    matrix = matrix.sum(1).T
    return matrix.where(matrix.abs() > 1e-20, 0.0).to(device, torch.float32)
