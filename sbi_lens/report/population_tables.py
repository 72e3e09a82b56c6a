"""Tables of population fits."""

from sbi_lens.population.checks import LEAST_TAIL, STATISTICS
from sbi_lens.population.result import PopulationResult
from sbi_lens.report.page import Table
from sbi_lens.report.style import interval_cell

_MEANINGS = {
    "mu_dm": "Mean log dark mass within 5 kpc (M☉), at the pivot",
    "beta_dm": "Its trend with log stellar mass",
    "xi_dm": "Its trend with log size",
    "sigma_dm": "Its intrinsic scatter (dex)",
    "mu_gamma": "Mean inner slope of the halo, at the pivot",
    "beta_gamma": "Its trend with log stellar mass",
    "xi_gamma": "Its trend with log size",
    "sigma_gamma": "Its intrinsic scatter",
    "log_alpha_sps": "Log of true over measured stellar mass",
    "sigma_alpha": "Its scatter from lens to lens (dex)",
    "log_rs_ratio": "Log of the haloes' scale radius over the model's",
    "mu_mstar": "Mean log stellar mass (M☉), before that correction",
    "sigma_mstar": "Its intrinsic scatter (dex)",
    "mu_reff": "Mean log half-light radius (kpc), at the pivot",
    "beta_reff": "Its trend with log stellar mass",
    "sigma_reff": "Its intrinsic scatter (dex)",
}


def parameter_table(
    fits: dict[str, PopulationResult], truth: dict[str, float] | None, note: str = ""
) -> Table:
    """Fits of one model side by side, under their labels."""
    first = next(iter(fits.values()))
    rows = [
        [
            name,
            *([f"{truth[name]:.3f}"] if truth else []),
            *(interval_cell(fit.parameters[name]) for fit in fits.values()),
            str(getattr(first.prior, name)).replace(" ", "\N{NO-BREAK SPACE}"),
            _MEANINGS[name],
        ]
        for name in first.parameters
    ]
    pivot = first.summary["settings"]["model"]["pivot"]
    caption = (
        f"Medians and 68% intervals. The pivot is log M* = {pivot:g} and the average size there. "
        f"{note}"
    )
    return Table(
        caption, ["Parameter", *(["Truth"] if truth else []), *fits, "Prior", "Meaning"], rows
    )


def check_table(fits: dict[str, PopulationResult]) -> Table:
    checks = [fit.checks for fit in fits.values()]
    rows = [
        [
            description[0].upper() + description[1:],
            f"{checks[0][name].observed:.3f}",
            *(
                f"{'passed' if c[name].passed else 'FAILED'} ({c[name].share_above:.1%})"
                for c in checks
            ),
        ]
        for name, description in STATISTICS.items()
        if all(name in c for c in checks)
    ]
    caption = (
        "In brackets, the share of predicted surveys above the observed value. "
        f"A check fails within {LEAST_TAIL:.0%} of either end. Radii are in arcsec."
    )
    return Table(caption, ["Statistic", "Observed", *fits], rows)
