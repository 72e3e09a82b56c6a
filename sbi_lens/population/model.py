"""The distribution of lenses given the hyper-parameters (Sonnenfeld & Cautun 2021, section 4.2).

Logarithms of masses (Msun) and sizes (kpc) are to base 10. Functions broadcast, so the simulator
calls them with one set of hyper-parameters for each lens, and the likelihoods with a grid.
"""

import math
from collections.abc import Mapping
from typing import Annotated, Literal, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor

from sbi_lens.inference.priors import Prior, Variable, bounds, uniform
from sbi_lens.physics.distances import Cosmology
from sbi_lens.physics.mass import haloes
from sbi_lens.physics.mass.contraction import Recipe
from sbi_lens.runtime.columns import Columns
from sbi_lens.runtime.settings import Settings, off_by_default

Method = Literal["exact", "neural"]
ModelName = Literal["extended", "base"]
Lensing = Literal["positions", "positions-unbounded", "einstein-radius", "half-separation"]
MassName = Literal["gnfw", "power-law", "contracted"]
MagnificationLimit = Annotated[float, Field(ge=0.01, le=20)]  # of the second image

TRENDS = ("beta_dm", "xi_dm", "beta_gamma", "xi_gamma")  # zero in the base model
HALO_SCATTERS = ("sigma_dm", "sigma_gamma")
SCATTERS = (*HALO_SCATTERS, "sigma_mstar", "sigma_reff")
LIGHT = ("mu_mstar", "sigma_mstar", "mu_reff", "beta_reff", "sigma_reff")  # S in Eq. 22
MIN_SCATTER = 0.005
_HALO = ("dm", "gamma")

# A mean slope further than this many sigma outside its range acts as if it were that far. Slopes
# then lie within an eighth of a sigma of the bound, and the normaliser stays in single precision.
MAX_OVERSHOOT = 8.0


class HyperPrior(Settings):
    """The defaults are wide enough for real galaxies, and infer their masses and sizes too."""

    mu_dm: Variable = uniform(9.0, 12.5)
    beta_dm: Variable = uniform(-1.0, 3.0)
    xi_dm: Variable = uniform(-2.0, 2.0)
    sigma_dm: Variable = uniform(0.02, 0.6)
    mu_gamma: Variable = uniform(0.8, 1.8)
    beta_gamma: Variable = uniform(-1.0, 1.0)
    xi_gamma: Variable = uniform(-1.0, 1.0)
    sigma_gamma: Variable = uniform(0.02, 0.5)
    log_alpha_sps: Variable = uniform(-0.5, 0.6)
    mu_mstar: Variable = uniform(10.0, 12.3)
    sigma_mstar: Variable = uniform(0.05, 0.8)
    mu_reff: Variable = uniform(0.0, 1.7)
    beta_reff: Variable = uniform(-0.5, 2.0)
    sigma_reff: Variable = uniform(0.03, 0.5)
    sigma_alpha: Variable = off_by_default()  # of log alpha_sps from lens to lens
    log_rs_ratio: Variable = off_by_default()  # the haloes' scale radius over the model's

    @model_validator(mode="after")
    def _check_scatters(self) -> Self:
        for name in SCATTERS:
            if bounds(getattr(self, name))[0] < MIN_SCATTER:
                raise ValueError(f"{name} must stay at or above {MIN_SCATTER}")
        low, high = bounds(self.log_rs_ratio)
        if bounds(self.sigma_alpha)[0] < 0 or low < -1 or high > 1:
            raise ValueError("sigma_alpha cannot be negative, nor log_rs_ratio outside -1 to 1")
        return self

    def for_model(self, model: ModelName) -> Prior:
        variables = {name: getattr(self, name) for name in HyperPrior.model_fields}
        return Prior(variables | (dict.fromkeys(TRENDS, 0.0) if model == "base" else {}))


class Model(Settings):
    """What a fit takes as known."""

    pivot: float = Field(11.5, ge=9, le=13)  # log M* at which the scaling relations are quoted
    scale_radius: float = Field(100.0, ge=10, le=1000)  # kpc
    slope_range: tuple[float, float] = (0.8, 1.8)
    min_magnification: MagnificationLimit | None = None  # if the selection is known
    h0: float = Field(70.0, ge=20, le=150)
    omega_m: float = Field(0.3, ge=0.05, le=1)
    theta_err: float = off_by_default(ge=0, le=1)  # of each image's position, arcsec
    log_r_eff_err: float = off_by_default(ge=0, le=0.3)  # dex
    mass: MassName = off_by_default("gnfw")
    contraction: Recipe = off_by_default("adiabatic")
    concentration: float | None = off_by_default(None, ge=1, le=30)  # None: by the halo's mass
    halo_follows: Literal["measured", "true"] = off_by_default("measured")  # which stellar mass
    dispersions: Literal["jeans", "relation", "unused"] = off_by_default("jeans")
    beta_ani: float = off_by_default(ge=-0.8, le=0.6)  # 1 - (tangential / radial dispersion)^2
    relative_theta_e_err: float = off_by_default(ge=0, le=0.3)  # for lenses that state none

    @model_validator(mode="after")
    def _check_slopes(self) -> Self:
        if not haloes.SLOPES.low <= self.slope_range[0] < self.slope_range[1] <= 1.95:
            raise ValueError("slope_range must be [low, high], between 0 and 1.95")
        return self

    @property
    def cosmology(self) -> Cosmology:
        return Cosmology(self.h0, self.omega_m)

    def mean_log_size(self, hyper: Columns, log_msps: Tensor) -> Tensor:
        """Eq. 15."""
        return hyper["mu_reff"] + hyper["beta_reff"] * (log_msps - self.pivot)

    def halo_means(
        self, hyper: Columns, log_msps: Tensor, log_reff: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The mean log M_DM,5, and the mean slope before truncation (Eqs. 33 and 34)."""
        mass, size = log_msps - self.pivot, log_reff - self.mean_log_size(hyper, log_msps)
        return (
            hyper["mu_dm"] + hyper["beta_dm"] * mass + hyper["xi_dm"] * size,
            hyper["mu_gamma"] + hyper["beta_gamma"] * mass + hyper["xi_gamma"] * size,
        )

    def given_light(self, hyper: Columns, lenses: Columns) -> Columns:
        """The population as each lens sees it, once its mass and size have been measured.

        `mu_mstar` and `sigma_mstar` describe its true log M*. `mu_dm` and `mu_gamma` are the halo's
        means there, and `trend_dm` and `trend_gamma` their derivatives in log M*. `log_light` is
        the log density of the two measurements. All of it is Gaussian, and so exact.
        """
        light = self.stellar_mass(hyper, lenses)
        mu_dm, mu_gamma = self.halo_means(hyper, light["log_msps"], lenses["log_reff"])
        return {
            "mu_mstar": light["log_msps"] + hyper["log_alpha_sps"],
            "sigma_mstar": light["sigma_msps"],
            "mu_dm": mu_dm,
            "sigma_dm": hyper["sigma_dm"],
            "mu_gamma": mu_gamma,
            "sigma_gamma": hyper["sigma_gamma"],
            "trend_dm": mass_trend(hyper, "dm"),
            "trend_gamma": mass_trend(hyper, "gamma"),
            "light_chi2": light["light_chi2"],
            "log_light": light["log_light"],
        }

    def stellar_mass(self, hyper: Columns, lenses: Columns) -> Columns:
        """The Gaussian of log M*(sps) given a size and a measured mass, and their density."""
        mean, variance = hyper["mu_mstar"], hyper["sigma_mstar"] ** 2
        size_excess = lenses["log_reff"] - self.mean_log_size(hyper, mean)
        size_variance = hyper["sigma_reff"] ** 2 + hyper["beta_reff"] ** 2 * variance
        mean = mean + hyper["beta_reff"] * variance / size_variance * size_excess
        variance = variance * hyper["sigma_reff"] ** 2 / size_variance
        mass_excess = lenses["log_mstar"] - mean
        mass_variance = variance + lenses["log_mstar_err"] ** 2
        gain = variance / mass_variance
        chi2 = size_excess**2 / size_variance + mass_excess**2 / mass_variance
        return {
            "log_msps": mean + gain * mass_excess,
            "sigma_msps": gain.sqrt() * lenses["log_mstar_err"],
            "light_chi2": chi2,
            "log_light": -0.5 * (chi2 + torch.log(4 * math.pi**2 * size_variance * mass_variance)),
        }

    def given_noisy_light(self, hyper: Columns, lenses: Columns) -> Columns:
        """`given_light`, where the measured size has an error and alpha_sps has a scatter.

        The true size is its mean given the mass, drawn a share `size_trust` of the way to the
        measured one, with a scatter `size_scatter`. What the two add to the halo's scatters at a
        given true mass is folded into those, and `halo_covariance` is what they then share.
        """
        size_variance = hyper["sigma_reff"] ** 2 + self.log_r_eff_err**2
        trust = hyper["sigma_reff"] ** 2 / size_variance
        diluted = {name: trust * hyper[name] for name in ("xi_dm", "xi_gamma")}
        seen = self.given_light(hyper | diluted | {"sigma_reff": size_variance.sqrt()}, lenses)
        log_msps = seen["mu_mstar"] - hyper["log_alpha_sps"]
        size_scatter = trust.sqrt() * self.log_r_eff_err
        variance = seen["sigma_mstar"] ** 2 + hyper["sigma_alpha"] ** 2
        known = seen["sigma_mstar"] ** 2 / variance
        from_alpha = {k: seen[f"trend_{k}"] * known.sqrt() * hyper["sigma_alpha"] for k in _HALO}
        from_size = {k: hyper[f"xi_{k}"] * size_scatter for k in _HALO}
        for k in _HALO:
            seen[f"sigma_{k}"] = (
                seen[f"sigma_{k}"] ** 2 + from_alpha[k] ** 2 + from_size[k] ** 2
            ).sqrt()
            seen[f"trend_{k}"] = known * seen[f"trend_{k}"]
        return seen | {
            "sigma_mstar": variance.sqrt(),
            "sigma_msps": seen["sigma_mstar"],
            "log_reff": torch.lerp(self.mean_log_size(hyper, log_msps), lenses["log_reff"], trust),
            "size_trust": trust,
            "size_scatter": size_scatter,
            "halo_covariance": from_alpha["dm"] * from_alpha["gamma"]
            + from_size["dm"] * from_size["gamma"],
            "log_rs_ratio": hyper["log_rs_ratio"],
        }


def beyond_the_grid(model: Model, hyper: HyperPrior | Mapping[str, Variable]) -> list[str]:
    """The settings in use that the exact likelihood has no room for."""
    values = dict(model) | dict(hyper)
    return [
        k for k in ("theta_err", "log_r_eff_err", "sigma_alpha", "log_rs_ratio") if values[k] != 0
    ]


class Slopes:
    """The truncated Gaussian of halo slopes (Eq. 25)."""

    def __init__(self, mean: Tensor, sigma: Tensor, limits: tuple[float, float]) -> None:
        self._limits, reach = limits, MAX_OVERSHOOT * sigma
        self._centre, self._half_range = sum(limits) / 2, (limits[1] - limits[0]) / 2
        self.mean, self.sigma = mean.clamp(limits[0] - reach, limits[1] + reach), sigma

    def share_inside(self) -> Tensor:
        """1 / A in Eq. 25."""
        near, far = self._tails()
        return (near if far is None else near - far) / 2

    def quantile(self, share: Tensor) -> Tensor:
        """Counts from the limit that is far from the mean. Give it double precision."""
        near, far = self._tails()
        share = torch.lerp(torch.zeros_like(near) if far is None else far, near, share) / 2
        steps = torch.special.ndtri(share.clamp(1e-300, 1 - 1e-15))
        steps = steps.where(self.mean > self._centre, -steps)
        return (self.mean + self.sigma * steps).clamp(*self._limits)

    def at(self, pull: Tensor) -> Tensor:
        """The slope with the rank of a unit normal's value. It moves smoothly with the mean."""
        return self.quantile(torch.special.ndtr(pull.where(self.mean > self._centre, -pull)))

    def _tails(self) -> tuple[Tensor, Tensor | None]:
        """Twice the shares inside the nearer limit and beyond the other, unless that is negligible.

        Written as tails, they do not cancel when the mean is outside the limits.
        """
        off_centre, scale = (self.mean - self._centre).abs(), 1 / (math.sqrt(2) * self.sigma)
        edge = self._half_range * scale
        near = torch.addcmul(-edge, off_centre, scale).erfc_()
        if edge.min() > 3.3:
            return near, None
        return near, torch.addcmul(edge, off_centre, scale).clamp_(max=7).erfc_()


def mass_trend(hyper: Columns, quantity: Literal["dm", "gamma"]) -> Tensor:
    """The derivative of a halo mean in log M*, at a fixed size."""
    return hyper[f"beta_{quantity}"] - hyper[f"xi_{quantity}"] * hyper["beta_reff"]


def widen(hyper: Columns, floor: float) -> Columns:
    """The hyper-parameters with every scatter raised smoothly to at least the floor."""
    return hyper | {name: (hyper[name] ** 4 + floor**4) ** 0.25 for name in SCATTERS}
