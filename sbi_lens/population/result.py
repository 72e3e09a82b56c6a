"""A finished population fit, as users and reports see it."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from sbi_lens.inference.posterior import interval
from sbi_lens.inference.priors import Prior
from sbi_lens.inference.results import FitResult
from sbi_lens.population.checks import STATISTICS, Check
from sbi_lens.population.prior_limits import prior_limits
from sbi_lens.population.priors import CataloguePrior

PARENT = "parent galaxies"
_SCOPES = {
    "lenses": "These results describe the lenses, not their parent galaxies: lensing favours "
    "massive, compact ones.",
    PARENT: "These results describe the parent galaxies: the lenses' selection is allowed for.",
}


def _relation(end: str, mean: str, unit: str = "") -> dict[str, str]:
    return {
        f"mu_{end}": mean,
        f"beta_{end}": "Its trend with log stellar mass",
        f"xi_{end}": "Its trend with log size",
        f"sigma_{end}": f"Its intrinsic scatter{unit}",
    }


MEANINGS = {
    **_relation("dm", "Mean log dark mass within 5 kpc (M☉)", " (dex)"),
    **_relation("gamma", "Mean inner slope of the halo"),
    **_relation("m5", "Mean log total mass within 5 kpc (M☉)", " (dex)"),
    **_relation("slope", "Mean slope of the total density"),
    **_relation("m200", "Mean log halo mass M200 (M☉)", " (dex)"),
    **_relation("sigma_v", "Mean log velocity dispersion (km/s)", " (dex)"),
    "nu_sigma_v": "Its trend with excess log halo mass",
    "contraction_efficiency": "Efficiency of the halo's contraction",
    "mu_z_source": "Mean redshift of the sources",
    "sigma_z_source": "Its scatter",
    "source_radius": "What a source's size adds to the cross-section's radius (arcsec)",
    "theta_0": "Einstein radius at which half of the lenses are found (arcsec)",
    "log_a": "Log of that turn's steepness (per arcsec)",
    "gamma_offset": "Mean slope of the image fits, less the true one",
    "error_scale": "True errors of the image fits, over those stated",
    "mu_ok": "Log odds that an image fit is ok, for radii of 1 arcsec",
    "beta_ok": "Their trend with ln Einstein radius",
    "xi_ok": "Their trend with ln half-light radius",
    "log_alpha_sps": "Log of true over measured stellar mass",
    "sigma_alpha": "Its scatter from lens to lens (dex)",
    "log_rs_ratio": "Log of the haloes' scale radius over the model's",
    "mu_mstar": "Mean log stellar mass (M☉), before that correction",
    "sigma_mstar": "Its intrinsic scatter (dex)",
    "mu_reff": "Mean log half-light radius (kpc)",
    "beta_reff": "Its trend with log stellar mass",
    "sigma_reff": "Its intrinsic scatter (dex)",
}
ANSWERS: tuple[str, ...] = ("log_alpha_sps", "mu_dm", "mu_gamma", "mu_m5", "mu_slope", "mu_m200")
ANSWERS += ("contraction_efficiency",)
_TIED = 0.7  # the correlation with a parameter that the prior set, above which it sets this one too


@dataclass(frozen=True, repr=False)
class PopulationResult(FitResult):
    checks: dict[str, Check]

    @property
    def describes(self) -> str:
        return self.summary.get("describes", "lenses")

    @property
    def scope(self) -> str:
        return _SCOPES[self.describes]

    @property
    def answers(self) -> list[str]:
        """The headlines. None gives a value that the prior set."""
        draws = {name: values.ravel() for name, values in self.posterior.draws.items()}
        prior = Prior({name: getattr(self.prior, name) for name in draws})
        limits, lines = prior_limits(self.posterior, prior), []
        unknown = [*limits.unconstrained, *limits.against_edge]
        for name in (name for name in ANSWERS if name in draws and name not in unknown):
            ties = {other: abs(np.corrcoef(draws[name], draws[other])[0, 1]) for other in unknown}
            text = interval(self.parameters[name])
            if ties and ties[other := max(ties, key=lambda k: ties[k])] > _TIED:
                ends = np.percentile(draws[other], (2.5, 97.5))
                low, high = np.polyval(np.polyfit(draws[other], draws[name], 2), ends)
                text = (
                    f"{low:z.2f} to {high:z.2f}, as {other} goes from {ends[0]:z.2f} to "
                    f"{ends[1]:z.2f}, which the data leave open"
                )
            lines.append(f"{MEANINGS[name]}, of the {self.describes}: {text}")
        return lines or ["The data leave the main parameters to their priors."]

    @property
    def options(self) -> dict[str, Any]:
        return self.summary["settings"]["options"]

    @property
    def prior(self) -> CataloguePrior:
        return CataloguePrior(**self.summary["settings"]["prior"])

    @property
    def label(self) -> str:
        options = self.options
        parts = [options["method"], f"{options['model']} model", options["lensing"]]
        parts += ["no magnifications"] * options["ignore_magnification"]
        return ", ".join(parts + ["no selection"] * options.get("ignore_selection", False))

    @property
    def convergence(self) -> str:
        found = self.summary["diagnostics"]
        return (
            f"{'Converged' if found['converged'] else 'NOT converged'}: at least "
            f"{found['min_ess']:.0f} effective draws of every parameter, R-hat at most "
            f"{found['max_r_hat']:.3f}."
        )

    def __str__(self) -> str:
        lines = [
            f"{self.summary['n_lenses_fitted']:,} of {self.summary['n_lenses']:,} lenses "
            f"fitted ({self.label})",
            self.scope,
        ]
        width = max(15, 1 + max(map(len, self.parameters)))
        lines.append(f"  {'parameter':<{width}}{'median':>9}{'16%':>9}{'84%':>9}{'ess':>7}")
        lines += [
            f"  {name:<{width}}{p['median']:9.3f}{p['lower']:9.3f}{p['upper']:9.3f}{p['ess']:7.0f}"
            for name, p in self.parameters.items()
        ]
        lines.append(self.convergence)
        lines += [
            f"Predictive check on the {STATISTICS[name]}: {'passed' if check.passed else 'FAILED'}"
            for name, check in self.checks.items()
        ]
        return "\n".join([*lines, *self._closing_lines()])


def neural_shifts(results: list[PopulationResult]) -> dict[str, dict[str, dict[str, float]]]:
    """For each neural fit with an exact twin: shifts in exact sigma, and ratios of widths."""
    found = {}
    for neural in (result for result in results if result.options["method"] == "neural"):
        twin = neural.options | {"method": "exact"}
        for exact in (result.posterior for result in results if result.options == twin):
            found[neural.label] = {
                name: {
                    "shift": (values["median"] - exact.summary[name]["median"]) / exact.sigma(name),
                    "width_ratio": neural.posterior.sigma(name) / exact.sigma(name),
                }
                for name, values in neural.parameters.items()
            }
    return found
