"""What one lens says to the joint fit: its draws, as Gaussian kernels with its prior divided out.

Plain reweighting of a few hundred draws is ragged wherever the population is narrower than the
lens's own posterior. So the draws are pulled towards their mean, by as much as a kernel around each
spreads them again, and every kernel is then integrated in closed form.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from sbi_lens.cosmography.distances import Distance
from sbi_lens.cosmography.kinematics import Kinematics
from sbi_lens.cosmography.published import Published
from sbi_lens.imaging.model.scene import SHAPES
from sbi_lens.imaging.model.scene_prior import ScenePrior
from sbi_lens.inference.priors import Distribution
from sbi_lens.physics.jeans import Anisotropy
from sbi_lens.runtime.columns import Columns

_KERNEL = 0.5  # a share of the posterior's width
_SHAPES = {"ellipticity": "mass_shape", "shear": "shear"}


@dataclass(frozen=True)
class Evidence:
    """`values` are those of the lens's row. A published lens has no draws."""

    USES = (
        "theta_e",
        "gamma",
        "e1",
        "e2",
        "gamma1",
        "gamma2",
        "light_radius",
        "ddt_model",
        "ddt_model_err",
    )

    values: dict[str, Any]
    distance: Distance | None
    draws: Columns | None = None
    prior: ScenePrior | None = None
    published: Published | None = None
    apertures: list[dict[str, Any]] | None = None  # if they are not in `values`

    @cached_property
    def kinematics(self) -> Kinematics | None:
        modelled = self.draws or self.published
        return Kinematics.of_rows(self.apertures or [self.values]) if modelled else None

    @property
    def has_dispersion(self) -> bool:
        return self.kinematics is not None

    def kernels(self, anisotropy: Anisotropy) -> Columns:
        """The first axis is that of the kernels, and has one entry where they all agree."""
        # A lens with no distance and no dispersion may have no redshifts either.
        located = self.values if self.distance or self.kinematics else {}
        own = {"z_lens": located.get("z_lens", 0.5), "z_source": located.get("z_source", 2.0)}
        if self.published:
            each = self.published.kernels(self.values, self.kinematics, anisotropy)
        else:
            each = _modelled(self, own, anisotropy)
        return {name: torch.tensor([float(value)]) for name, value in own.items()} | each


def _modelled(lens: Evidence, own: dict[str, float], anisotropy: Anisotropy) -> Columns:
    assert lens.draws and lens.prior
    draws = {name: values.double() for name, values in lens.draws.items() if name in Evidence.USES}
    prior, slopes = lens.prior, draws["gamma"]
    offsets, variance = slopes - slopes.mean(), max(float(slopes.var()), 1e-12)
    pull = 1 - math.sqrt(1 - _KERNEL**2)
    centres, kernel = slopes - pull * offsets, _KERNEL**2 * variance
    shift, freed, log_weight = without_prior(prior.gamma, centres, kernel)
    each = {
        "log_weight": 0 * slopes,
        "slope": centres,
        "slope_shift": shift,
        "slope_weight": log_weight,
    }
    own |= {"kernel_variance": kernel, "freed_variance": freed}
    # The mean and the relative variance of 1 - kappa_ext, whose inverse is Gaussian.
    outside = 1 - lens.values.get("kappa_ext", 0.0)
    own["outside_variance"] = (lens.values.get("kappa_ext_err", 0.0) / outside) ** 2
    own["outside"] = outside * (1 + own["outside_variance"])
    own["has_slope"] = float(isinstance(prior.gamma, Distribution))

    def trend(values: Tensor) -> Tensor:
        return offsets @ values / ((len(values) - 1) * variance)

    if lens.distance:
        # In units of their error, the delays are the distance times `lag`, which is near linear.
        lags = 1 / draws["ddt_model_err"]
        rest = float((lags - trend(lags) * offsets).var())
        each |= {"delay": draws["ddt_model"] * lags, "lag": torch.lerp(lags, lags.mean(), pull)}
        own |= {"lag_trend": float(trend(lags)), "lag_variance": _KERNEL**2 * rest}
    if lens.kinematics:
        logs = lens.kinematics.predicted(draws, torch.zeros(()), anisotropy).log()
        each |= lens.kinematics.columns({k: v.median() for k, v in draws.items()}, anisotropy)
        each["dispersion"] = torch.exp(logs - pull * trend(logs) * offsets[:, None])
        each["dispersion_trend"] = trend(logs)[None]

    if isinstance(prior.theta_e, Distribution):
        each |= {
            "theta_e": draws["theta_e"],
            "theta_e_prior": prior.theta_e.log_prob(draws["theta_e"]),
        }
        own["has_theta_e"] = 1.0
    for name, key in _SHAPES.items():
        shape, size = prior.shapes[key], torch.hypot(*(draws[part] for part in SHAPES[key]))
        assert isinstance(shape.given, Distribution)
        density = shape.given.log_prob(shape.convert(size)) + shape.log_slope(size)
        each |= {name: size, f"{name}_prior": density}
        own[f"has_{name}"] = 1.0
    # Rounding can put a draw just past a prior's limit.
    return {k: v.where(v.isfinite(), v[v.isfinite()].median()) for k, v in each.items()}


def without_prior(prior: Any, centres: Tensor, variance: float) -> tuple[Tensor, float, Tensor]:
    """A kernel over the prior is a Gaussian again: its shift, its variance and its log mass.

    That is exact for a flat or a normal prior, and right to second order for any other.
    """
    if not isinstance(prior, Distribution):
        return 0 * centres, variance, 0 * centres
    (low, high), step = prior.bounds, 1e-3
    inside = centres.clamp(low + 2 * step, high - 2 * step)
    below, at, above = (prior.log_prob(inside + k * step) for k in (-1, 0, 1))
    slope, bend = (above - below) / (2 * step), float((above + below - 2 * at).mean()) / step**2
    freed = variance / max(1 + variance * bend, 0.2)
    return -freed * slope, freed, freed * slope**2 / 2 - at
