"""The parameters that lenses share, and their priors."""

from typing import Literal, Self, cast

from pydantic import ValidationInfo, field_validator, model_validator

from sbi_lens.inference.priors import (
    Distribution,
    Normal,
    TruncatedNormal,
    Variable,
    bounds,
    uniform,
)
from sbi_lens.physics.jeans import Anisotropy
from sbi_lens.runtime.settings import Settings, off_by_default

Quantity = Literal["slope", "theta_e", "ellipticity", "shear"]
SHEET = ("mu_lambda", "sigma_lambda")
EXPANSION = ("omega_m", "w")
ORBITS: dict[Anisotropy, tuple[str, str]] = {
    "osipkov-merritt": ("mu_anisotropy", "sigma_anisotropy"),
    "constant": ("mu_beta_ani", "sigma_beta_ani"),
}
MEANINGS = {
    "h0": "Hubble constant (km/s/Mpc)",
    "h0_power_law": "The same for pure power laws, without the dispersions",
    "h0_offset": "H0 over its median, less 1",
    "h0_power_law_offset": "The same for pure power laws, over their own median",
    "omega_m": "Matter density",
    "w": "Dark energy's pressure over its density",
    "mu_slope": "Mean slope of the total density",
    "mu_theta_e": "Mean Einstein radius (arcsec)",
    "mu_ellipticity": "Mean of (1 - q) / (1 + q), before the cut at 0",
    "mu_shear": "Mean external shear, before the cut at 0",
    "mu_lambda": "Mean internal mass sheet; 1 is a pure power law",
    "mu_anisotropy": "Mean log10 of the anisotropy radius over the half-light radius",
    "mu_beta_ani": "Mean anisotropy, 1 - (tangential over radial dispersion) squared",
}
MEANINGS |= {f"sigma{name[2:]}": "Its scatter" for name in MEANINGS if name.startswith("mu_")}
_LIMITS = {
    "omega_m": (0.01, 1),
    "w": (-3, 0.5),
    "mu_beta_ani": (-0.5, 0.5),
    "sigma_beta_ani": (0, 0.2),
    "mu_lambda": (0.3, 2),
    "sigma_lambda": (0, 0.5),
    "mu_anisotropy": (-1.3, 1.5),
    "sigma_anisotropy": (0, 0.6),
    **dict.fromkeys(("sigma_theta_e", "sigma_ellipticity", "sigma_shear"), (0.002, 10)),
    "sigma_slope": (0, 1),
}


class JointPrior(Settings):
    h0: Variable = uniform(20, 150)
    omega_m: Variable = 0.3
    w: Variable = off_by_default(-1.0)
    population: tuple[Quantity, ...] = ("slope",)  # whose mean and scatter are inferred
    mu_slope: Variable = uniform(1.5, 2.5)
    sigma_slope: Variable = uniform(0, 0.3)
    mu_theta_e: Variable = uniform(0, 4)
    sigma_theta_e: Variable = uniform(0.02, 2)
    mu_ellipticity: Variable = uniform(0, 0.5)
    sigma_ellipticity: Variable = uniform(0.01, 0.3)
    mu_shear: Variable = uniform(0, 0.2)
    sigma_shear: Variable = uniform(0.005, 0.15)
    mu_lambda: Variable = uniform(
        0.5, 1.5
    )  # these and all below count only where there are dispersions
    sigma_lambda: Variable = uniform(0, 0.3)
    anisotropy: Anisotropy = off_by_default("osipkov-merritt")
    mu_anisotropy: Variable = uniform(-1, 0.7)
    sigma_anisotropy: Variable = uniform(0, 0.4)
    mu_beta_ani: Variable = off_by_default(uniform(-0.25, 0.24))  # dispersion ratios of 0.87-1.12
    sigma_beta_ani: Variable = off_by_default(uniform(0, 0.15))

    @field_validator("h0", *_LIMITS)
    @classmethod
    def _cut_at_limits(cls, value: Variable, field: ValidationInfo) -> Variable:
        low, high = (_LIMITS | {"h0": (0, 1000)})[str(field.field_name)]
        if isinstance(value, Normal) and low < value.normal[0] < high:
            return TruncatedNormal(truncated_normal=(*value.normal, low, high))
        return value

    @model_validator(mode="after")
    def _check_limits(self) -> Self:
        low, high = bounds(self.h0)
        if not isinstance(self.h0, Distribution) or low < 0 or high > 1000:
            raise ValueError("h0 needs a bounded distribution, within 0 to 1000 km/s/Mpc")
        for name, (least, most) in _LIMITS.items():
            low, high = bounds(getattr(self, name))
            if low < least or high > most:
                raise ValueError(f"{name} must lie within {least:g} to {most:g}")
        return self

    @property
    def h0_prior(self) -> Distribution:
        return cast(Distribution, self.h0)

    @property
    def knows_the_lenses(self) -> bool:
        """Whether it states the slopes' distribution, and that there is no substructure."""
        return False

    @property
    def of_dispersions(self) -> tuple[str, ...]:
        """The parameters that only dispersions constrain."""
        return (*SHEET, *ORBITS[self.anisotropy])

    def of_population(self) -> dict[str, Variable]:
        names = [f"{part}_{name}" for name in self.population for part in ("mu", "sigma")]
        return {name: getattr(self, name) for name in names}
