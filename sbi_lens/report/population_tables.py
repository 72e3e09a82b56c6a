"""Tables of population fits."""

from sbi_lens.population.checks import LEAST_TAIL, STATISTICS
from sbi_lens.population.result import MEANINGS, PopulationResult
from sbi_lens.report.page import Table
from sbi_lens.report.style import interval_cell


def parameter_table(
    fits: dict[str, PopulationResult], truth: dict[str, float] | None, note: str = ""
) -> Table:
    """Fits of one model side by side, under their labels."""
    first = next(iter(fits.values()))
    rows = [
        [
            name,
            *([f"{truth[name]:.3f}" if name in truth else ""] if truth else []),
            *(
                interval_cell(p[name]) if name in p else ""
                for p in (f.parameters for f in fits.values())
            ),
            str(getattr(first.prior, name)).replace(" ", "\N{NO-BREAK SPACE}"),
            MEANINGS[name],
        ]
        for name in first.parameters
    ]
    pivot = first.summary["settings"]["model"]["pivot"]
    caption = (
        f"Medians and 68% intervals. Means of masses, slopes and sizes are at "
        f"log M* = {pivot:g} and the average size there. "
        f"{note}"
    )
    return Table(
        caption, ["Parameter", *(["Truth"] if truth else []), *fits, "Prior", "Meaning"], rows
    )


def parent_table(means: dict[str, dict[str, dict[str, float]]]) -> Table:
    labels = MEANINGS | {
        "log_msps": "Mean log stellar mass (M☉), before any correction",
        "z_lens": "Mean redshift",
        "size_excess": "Mean log size, less that usual for the mass",
    }

    def cell(values: dict[str, float]) -> str:
        known = values["upper"] - values["lower"] < 1e-4
        return f"{values['median']:z.3f}" if known else interval_cell(values)

    rows = [[labels[k], cell(v["parent"]), cell(v["lenses"])] for k, v in means.items()]
    caption = "Means of masses within a radius, of haloes and of slopes are at the pivot, as above."
    return Table(caption, ["", "Parent galaxies", "Lenses"], rows)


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
        f"A check fails within {LEAST_TAIL:.0%} of either end. Radii are in arcsec, "
        "and dispersions in km/s."
    )
    return Table(caption, ["Statistic", "Observed", *fits], rows)
