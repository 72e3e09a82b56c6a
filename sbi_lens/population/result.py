"""A finished population fit, as users and reports see it."""

from dataclasses import dataclass
from typing import Any

from sbi_lens.inference.posterior import interval
from sbi_lens.inference.results import FitResult
from sbi_lens.population.checks import STATISTICS, Check
from sbi_lens.population.model import HyperPrior

SCOPE = (
    "These results describe the lenses, not their parent galaxies: lensing favours massive, "
    "compact ones."
)

MEANINGS = {
    "mu_dm": "Mean log dark mass within 5 kpc (M☉)",
    "beta_dm": "Its trend with log stellar mass",
    "xi_dm": "Its trend with log size",
    "sigma_dm": "Its intrinsic scatter (dex)",
    "mu_gamma": "Mean inner slope of the halo",
    "beta_gamma": "Its trend with log stellar mass",
    "xi_gamma": "Its trend with log size",
    "sigma_gamma": "Its intrinsic scatter",
    "log_alpha_sps": "Log of true over measured stellar mass",
    "sigma_alpha": "Its scatter from lens to lens (dex)",
    "log_rs_ratio": "Log of the haloes' scale radius over the model's",
    "mu_mstar": "Mean log stellar mass (M☉), before that correction",
    "sigma_mstar": "Its intrinsic scatter (dex)",
    "mu_reff": "Mean log half-light radius (kpc)",
    "beta_reff": "Its trend with log stellar mass",
    "sigma_reff": "Its intrinsic scatter (dex)",
}
_ANSWERS = ("log_alpha_sps", "mu_dm", "mu_gamma")


@dataclass(frozen=True, repr=False)
class PopulationResult(FitResult):
    checks: dict[str, Check]

    @property
    def answers(self) -> list[str]:
        found = self.parameters
        return [f"{MEANINGS[k]}: {interval(found[k])}" for k in _ANSWERS if k in found]

    @property
    def options(self) -> dict[str, Any]:
        return self.summary["settings"]["options"]

    @property
    def prior(self) -> HyperPrior:
        return HyperPrior(**self.summary["settings"]["prior"])

    @property
    def label(self) -> str:
        options = self.options
        parts = [options["method"], f"{options['model']} model", options["lensing"]]
        return ", ".join(parts + ["no magnifications"] * options["ignore_magnification"])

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
            f"fitted ({self.label})"
        ]
        lines.append(f"  {'parameter':<15}{'median':>9}{'16%':>9}{'84%':>9}{'ess':>7}")
        lines += [
            f"  {name:<15}{p['median']:9.3f}{p['lower']:9.3f}{p['upper']:9.3f}{p['ess']:7.0f}"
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
