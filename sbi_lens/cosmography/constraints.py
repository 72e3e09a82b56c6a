"""What one lens says to the joint fit: its draws, as Gaussian kernels with its prior divided out.

Plain reweighting of a few hundred draws is ragged wherever the population is narrower than the
lens's own posterior. So the draws are pulled towards their mean, by as much as a kernel around each
spreads them again, and every kernel is then integrated in closed form.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from sbi_lens.cosmography.distances import Distance
from sbi_lens.cosmography.gaussian_lenses import GaussianDistance, GaussianLens, GaussianLenses
from sbi_lens.cosmography.kinematics import Kinematics
from sbi_lens.cosmography.published import Published
from sbi_lens.imaging.model.scene import SHAPES
from sbi_lens.imaging.model.scene_prior import ScenePrior
from sbi_lens.inference.priors import Distribution
from sbi_lens.physics.jeans import Anisotropy
from sbi_lens.runtime.columns import Columns

_KERNEL = 0.5  # a share of the posterior's width
_LEAST_LEFT = 0.01  # of a kernel's precision, without the prior's
_SHAPES = {"ellipticity": "mass_shape", "shear": "shear"}


@dataclass(frozen=True)
class LensConstraints:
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
    distance: Distance | GaussianDistance | None
    draws: Columns | None = None
    prior: ScenePrior | None = None
    published: Published | None = None
    apertures: list[dict[str, Any]] | None = None  # if they are not in `values`
    gaussian: GaussianLens | None = None  # from a network

    @classmethod
    def of_network(
        cls, values: dict[str, Any], lens: GaussianLens, apertures: Any = None
    ) -> "LensConstraints":
        distance, prior = lens.among.distances[lens.row], lens.among.prior
        return cls(values, distance, prior=prior, apertures=apertures, gaussian=lens)

    def with_draws(self) -> "LensConstraints":
        if not self.gaussian or self.draws:
            return self
        draws = self.gaussian.among.draws(self.gaussian.row)
        distance = Distance.of_lens(self.values, draws) if self.distance else None
        return replace(self, draws=draws, distance=distance)

    @cached_property
    def kinematics(self) -> Kinematics | None:
        modelled = self.draws or self.published or self.gaussian
        measured = self.apertures or "sigma_v" in self.values
        return (
            Kinematics.of_rows(self.apertures or [self.values]) if modelled and measured else None
        )

    @property
    def has_dispersion(self) -> bool:
        return self.kinematics is not None

    def kernels(self, anisotropy: Anisotropy, single: bool = False) -> Columns:
        """The first axis is that of the kernels, and has one entry where they all agree."""
        # A lens with no distance and no dispersion may have no redshifts either.
        located = self.values if self.distance or self.kinematics else {}
        own = {"z_lens": located.get("z_lens", 0.5), "z_source": located.get("z_source", 2.0)}
        if self.published:
            each = self.published.kernels(self.values, self.kinematics, anisotropy)
        else:
            each = _modelled(self, own, anisotropy, 1.0 if single else _KERNEL)
            each = {name: values[:1] for name, values in each.items()} if single else each
        return {name: torch.tensor([float(value)]) for name, value in own.items()} | each


def _modelled(
    lens: LensConstraints, own: dict[str, float], anisotropy: Anisotropy, share: float
) -> Columns:
    """Each kernel has this `share` of the posterior's width."""
    assert lens.draws and lens.prior
    draws = {
        name: values.double() for name, values in lens.draws.items() if name in LensConstraints.USES
    }
    prior, slopes = lens.prior, draws["gamma"]
    offsets, variance = slopes - slopes.mean(), max(float(slopes.var()), 1e-12)
    pull = 1 - math.sqrt(1 - share**2)
    centres, kernel = slopes - pull * offsets, share**2 * variance
    shift, freed, log_weight = without_prior(prior.gamma, centres, kernel)
    each = {
        "log_weight": 0 * slopes,
        "slope": centres,
        "slope_shift": shift,
        "slope_weight": log_weight,
    }
    own |= {"kernel_variance": kernel, "freed_variance": freed}
    own |= _outside(lens.values.get("kappa_ext", 0.0), lens.values.get("kappa_ext_err", 0.0))
    own["has_slope"] = float(isinstance(prior.gamma, Distribution))

    def trend(values: Tensor) -> Tensor:
        return offsets @ values / ((len(values) - 1) * variance)

    if lens.distance:
        # In units of their error, the delays are the distance times `lag`, which is near linear.
        lags = 1 / draws["ddt_model_err"]
        rest = float((lags - trend(lags) * offsets).var())
        each |= {"delay": draws["ddt_model"] * lags, "lag": torch.lerp(lags, lags.mean(), pull)}
        own |= {"lag_trend": float(trend(lags)), "lag_variance": share**2 * rest}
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


def gaussian_kernels(among: GaussianLenses, lenses: list[LensConstraints]) -> Columns:
    """The one kernel of each of these, as (lens, 1)."""

    def column(name: str, usual: float) -> Tensor:
        return torch.tensor([x.values.get(name, usual) if x.distance else usual for x in lenses])

    found = among.moments(torch.tensor([lens.gaussian.row for lens in lenses if lens.gaussian]))
    slope, variance = (found[name].double() for name in ("slope", "kernel_variance"))
    shift, freed, log_weight = without_prior(among.prior.gamma, slope, variance)
    found |= {"slope_shift": shift, "freed_variance": freed, "slope_weight": log_weight}
    found |= {"z_lens": column("z_lens", 0.5), "z_source": column("z_source", 2.0)}
    found |= _outside(column("kappa_ext", 0.0), column("kappa_ext_err", 0.0))
    found |= {
        "log_weight": 0 * slope,
        "has_slope": 0 * slope + isinstance(among.prior.gamma, Distribution),
    }
    return {name: values.float()[:, None] for name, values in found.items()}


def _outside(kappa_ext: Any, error: Any) -> dict[str, Any]:
    """The mean and the relative variance of 1 - kappa_ext, whose inverse is Gaussian."""
    variance = (error / (1 - kappa_ext)) ** 2
    return {"outside": (1 - kappa_ext) * (1 + variance), "outside_variance": variance}


def without_prior(prior: Any, centres: Tensor, variance: Any) -> tuple[Tensor, Any, Tensor]:
    """A kernel over the prior is a Gaussian again: its shift, its variance and its log mass.

    That is exact for a flat or a normal prior, and right to second order for any other. A kernel
    that is no narrower than the prior leaves only a tilt, which a very wide Gaussian stands for.
    """
    if not isinstance(prior, Distribution):
        return 0 * centres, variance, 0 * centres
    (low, high), step = prior.bounds, 1e-3
    inside = centres.clamp(low + 2 * step, high - 2 * step)
    below, at, above = (prior.log_prob(inside + k * step) for k in (-1, 0, 1))
    slope, bend = (above - below) / (2 * step), (above + below - 2 * at).mean() / step**2
    freed = variance / (1 + variance * bend).clamp(min=_LEAST_LEFT)
    return -freed * slope, freed, freed * slope**2 / 2 - at
