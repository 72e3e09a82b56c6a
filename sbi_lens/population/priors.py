"""The priors of every parameter that a catalogue's fit may have."""

from typing import Self

from pydantic import model_validator

from sbi_lens.inference.priors import LogUniform, Normal, Variable, bounds, uniform
from sbi_lens.population.model import MIN_SCATTER, HyperPrior
from sbi_lens.runtime.settings import off_by_default

SOURCES = ("mu_z_source", "sigma_z_source")
FINDING = ("theta_0", "log_a")
MODELLING = ("gamma_offset", "error_scale")
FITTING = ("mu_ok", "beta_ok", "xi_ok")
DISPERSIONS = ("mu_sigma_v", "beta_sigma_v", "xi_sigma_v", "nu_sigma_v", "sigma_sigma_v")
_SCATTERS: tuple[str, ...] = (
    "sigma_m5",
    "sigma_slope",
    "sigma_m200",
    "sigma_z_source",
    "sigma_sigma_v",
)
_SCATTERS += ("error_scale",)


class CataloguePrior(HyperPrior):
    """The [prior] section. A fit takes the entries that its model and its lenses call for."""

    mu_m5: Variable = off_by_default(uniform(10.0, 12.5))
    beta_m5: Variable = off_by_default(uniform(-1.0, 3.0))
    xi_m5: Variable = off_by_default(uniform(-2.0, 2.0))
    sigma_m5: Variable = off_by_default(uniform(0.02, 0.5))
    mu_slope: Variable = off_by_default(uniform(1.2, 2.8))
    beta_slope: Variable = off_by_default(uniform(-2.0, 2.0))
    xi_slope: Variable = off_by_default(uniform(-3.0, 3.0))
    sigma_slope: Variable = off_by_default(uniform(0.02, 0.5))

    mu_m200: Variable = off_by_default(uniform(11.0, 15.0))
    beta_m200: Variable = off_by_default(uniform(0.0, 3.0))
    xi_m200: Variable = off_by_default(0.0)
    sigma_m200: Variable = off_by_default(uniform(0.05, 0.7))
    contraction_efficiency: Variable = off_by_default(uniform(0.0, 1.0))

    mu_sigma_v: Variable = off_by_default(uniform(2.0, 2.7))
    beta_sigma_v: Variable = off_by_default(uniform(-0.5, 1.0))
    xi_sigma_v: Variable = off_by_default(uniform(-1.0, 1.0))
    nu_sigma_v: Variable = off_by_default(uniform(-0.5, 0.5))
    sigma_sigma_v: Variable = off_by_default(uniform(0.01, 0.2))

    mu_z_source: Variable = off_by_default(uniform(0.1, 4.0))
    sigma_z_source: Variable = off_by_default(uniform(0.05, 2.0))
    source_radius: Variable = off_by_default(uniform(0.0, 0.5))
    theta_0: Variable = off_by_default(uniform(0.0, 3.0))
    log_a: Variable = off_by_default(uniform(-1.0, 2.0))

    gamma_offset: Variable = off_by_default(Normal(normal=(0.0, 0.01)))
    error_scale: Variable = off_by_default(LogUniform(log_uniform=(0.25, 3.0)))
    mu_ok: Variable = off_by_default(Normal(normal=(1.5, 2.0)))
    beta_ok: Variable = off_by_default(Normal(normal=(0.0, 2.0)))
    xi_ok: Variable = off_by_default(Normal(normal=(0.0, 2.0)))

    @model_validator(mode="after")
    def _check_ranges(self) -> Self:
        for name in _SCATTERS:
            if bounds(getattr(self, name))[0] < MIN_SCATTER:
                raise ValueError(f"{name} must stay at or above {MIN_SCATTER}")
        low, high = bounds(self.contraction_efficiency)
        if low < 0 or high > 1:
            raise ValueError("contraction_efficiency must stay between 0 and 1")
        if min(bounds(self.source_radius)[0], bounds(self.theta_0)[0]) < 0:
            raise ValueError("source_radius and theta_0 cannot be negative")
        return self
