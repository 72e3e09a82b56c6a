"""What one lens says to the joint fit: its draws, as Gaussian kernels with its prior divided out.

Plain reweighting of a few hundred draws is ragged wherever the population is narrower than the
lens's own posterior. So the draws are pulled towards their mean, by as much as a kernel around each
spreads them again, and every kernel is then integrated in closed form.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sbi_lens.cosmography.distances import Distance
from sbi_lens.imaging.model.scene import SHAPES
from sbi_lens.imaging.model.scene_prior import ScenePrior
from sbi_lens.inference.priors import Distribution
from sbi_lens.physics.jeans import Aperture, dispersion
from sbi_lens.runtime.columns import Columns

LOG_ANISOTROPIES = torch.linspace(-2.5, 2.5, 41)
_KERNEL, _PUBLISHED_KERNEL, _PUBLISHED_DRAWS = 0.5, 0.7, 200  # shares of the posterior's width
_PLAIN = ("z_lens", "z_source", "kappa_ext", "kappa_ext_err", "sigma_v", "sigma_v_err")
_SHAPES = {"ellipticity": "mass_shape", "shear": "shear"}


@dataclass(frozen=True)
class Evidence:
    """`values` are those of the lens's row. A published distance has no draws."""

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

    @property
    def has_dispersion(self) -> bool:
        return bool(self.draws) and math.isfinite(self.values.get("sigma_v", math.nan))

    def kernels(self) -> tuple[Columns, Columns]:
        """Columns with a value for the lens, and those with one for each kernel."""
        own = {name: float(np.nan_to_num(self.values.get(name, 0.0))) for name in _PLAIN}
        own["timed"] = float(bool(self.distance))
        each = _modelled(self, own) if self.draws else _published(self, own)
        if not (self.distance or self.has_dispersion):  # and so perhaps no redshifts
            own |= {"z_lens": 0.5, "z_source": 2.0}
        curve = each.pop("anisotropy_curve", 0 * LOG_ANISOTROPIES)
        return {k: torch.tensor(v) for k, v in own.items()} | {"anisotropy_curve": curve}, each


def _published(lens: Evidence, own: dict[str, float]) -> Columns:
    assert lens.distance
    shares = (np.arange(_PUBLISHED_DRAWS) + 0.5) / _PUBLISHED_DRAWS
    # Interleaved, so that either half describes the whole.
    distances = torch.from_numpy(lens.distance.percentiles(shares)).view(-1, 2).T.flatten()
    error = _PUBLISHED_KERNEL * distances.std()
    pulled = torch.lerp(distances.mean(), distances, math.sqrt(1 - _PUBLISHED_KERNEL**2))
    return {"delay": pulled / error, "lag": (1 / error).expand_as(pulled), "log_weight": 0 * pulled}


def _modelled(lens: Evidence, own: dict[str, float]) -> Columns:
    assert lens.draws and lens.prior
    draws = {name: values.double() for name, values in lens.draws.items() if name in Evidence.USES}
    prior, slopes = lens.prior, draws["gamma"]
    offsets, variance = slopes - slopes.mean(), max(float(slopes.var()), 1e-12)
    pull = 1 - math.sqrt(1 - _KERNEL**2)
    centres, kernel = slopes - pull * offsets, _KERNEL**2 * variance
    shift, freed, log_weight = _without_prior(prior.gamma, centres, kernel)
    each = {
        "log_weight": 0 * slopes,
        "slope": centres,
        "slope_shift": shift,
        "slope_weight": log_weight,
    }
    own |= {"kernel_variance": kernel, "freed_variance": freed}
    own["has_slope"] = float(isinstance(prior.gamma, Distribution))

    def trend(values: Tensor) -> float:
        return float(offsets @ values) / ((len(values) - 1) * variance)

    if lens.distance:
        # In units of their error, the delays are the distance times `lag`, which is near linear.
        lags = 1 / draws["ddt_model_err"]
        rest = float((lags - trend(lags) * offsets).var())
        each |= {"delay": draws["ddt_model"] * lags, "lag": torch.lerp(lags, lags.mean(), pull)}
        own |= {"lag_trend": trend(lags), "lag_variance": _KERNEL**2 * rest}
    if lens.has_dispersion:
        weights = aperture_of(lens.values).weights()
        model = [draws[name].float() for name in ("theta_e", "gamma", "light_radius")]
        logs = dispersion(model[0], model[1], model[2], torch.ones(()), weights).log().double()
        usual = [values.median().expand(len(LOG_ANISOTROPIES)) for values in model]
        curve = dispersion(usual[0], usual[1], usual[2], 10**LOG_ANISOTROPIES, weights)
        each["dispersion"] = torch.exp(logs - pull * trend(logs) * offsets)
        each["anisotropy_curve"] = curve / curve[len(curve) // 2]
        own |= {"dispersion_trend": trend(logs), "has_dispersion": 1.0}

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


def _without_prior(prior: Any, centres: Tensor, variance: float) -> tuple[Tensor, float, Tensor]:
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


def aperture_of(values: Mapping[str, Any]) -> Aperture:
    if math.isfinite(radius := values.get("aperture_radius", math.nan)):
        return Aperture(2 * radius, values["sigma_v_seeing"])
    return Aperture(values["aperture_width"], values["sigma_v_seeing"], values["aperture_length"])
