"""The report of a whole experiment on images."""

import pandas as pd

from sbi_lens.cosmography.hubble import challenge_metrics
from sbi_lens.cosmography.hyper import MEANINGS
from sbi_lens.cosmography.result import LensResult
from sbi_lens.report.lens_figures import joint_figure, lenses_figure
from sbi_lens.report.lens_page import CREDIT
from sbi_lens.report.page import Picture, Section, Table, render
from sbi_lens.report.style import interval_cell

_GROUPS = {"doubles": 2, "quads": 4}
_METRICS = ["Lenses", "Mean bias", "Mean error", "Median error", "χ²"]


def image_run_page(
    title: str,
    fits: dict[str, LensResult],
    truth: float,
    warnings: list[str],
    calibration: list[str],
) -> str:
    """`fits` are under their labels."""
    first = next(iter(fits.values()))
    n_lenses = first.summary["n_lenses"]
    lead = [
        f"{n_lenses:,} mock lenses in a universe with H0 = {truth:g} km/s/Mpc. Each fit has its "
        "own report, with every lens, under fits/.",
        *first.notes,
    ]
    timed = {label: fit for label, fit in fits.items() if "h0" in fit.parameters}
    joint = [
        [
            label,
            interval_cell(fit.parameters["h0"]),
            f"{fit.posterior.sigma('h0') / truth:.2%}",
            f"{(fit.parameters['h0']['median'] - truth) / fit.posterior.sigma('h0'):+.1f}",
            *_metrics(fit.lenses, truth),
        ]
        for label, fit in timed.items()
    ]
    groups = [
        [label, group, *_metrics(lenses, truth)]
        for label, fit in timed.items()
        for group, n_images in _GROUPS.items()
        if (lenses := fit.lenses[fit.lenses["n_images"].isin([n_images])])["h0"].notna().any()
    ]
    caption = (
        "Bias, error and χ² are of single lenses, as in the Time Delay Lens Modeling Challenge. "
        "Park et al. reached 9.3% a lens, and 0.7% from 200."
    )
    draws = {label: fit.posterior.draws["h0"] for label, fit in timed.items()}
    sections = [
        Section(
            "Methods and depths",
            [
                Table(caption, ["Fit", "H0", "Joint error", "Shift (sigma)", *_METRICS], joint),
                Picture("The joint posterior of each fit.", joint_figure(draws, truth)),
            ],
        ),
        Section(
            "Doubles and quads", [Table("By number of images.", ["Fit", "Kind", *_METRICS], groups)]
        ),
        Section("Calibration", [*calibration]),
        Section(
            "Single lenses",
            [
                Picture(
                    f"{label}: medians and 68% intervals.",
                    lenses_figure(
                        fit.lenses, fit.parameters.get("h0_power_law", fit.parameters["h0"]), truth
                    ),
                )
                for label, fit in timed.items()
            ],
        ),
    ]
    shared = [
        [label, name, interval_cell(values), MEANINGS[name]]
        for label, fit in fits.items()
        for name, values in fit.parameters.items()
        if name != "h0"
    ]
    table = Table(
        "Medians and 68% intervals.", ["Fit", "Parameter", "Posterior", "Meaning"], shared
    )
    population = Section("The population", [table] * bool(shared))
    sections = [sections[0], population, *sections[1:]] if timed else [population, sections[2]]
    return render(title, first.answers, lead, warnings, sections, CREDIT)


def _metrics(lenses: pd.DataFrame, truth: float) -> list[str]:
    found = challenge_metrics(lenses, truth)
    return [
        str(lenses["h0"].count()),
        f"{found['accuracy']:+.1%}",
        f"{found['precision']:.1%}",
        f"{found['median_precision']:.1%}",
        f"{found['goodness']:.2f}",
    ]
