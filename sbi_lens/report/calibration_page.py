"""The report of a calibration."""

import math
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from scipy.stats import binom

from sbi_lens.inference.calibration import FALSE_ALARM, MAX_STANDARD_ERRORS, Trials
from sbi_lens.report.page import Part, Picture, Section, Table, render
from sbi_lens.report.style import COLOURS, SYMBOLS

_GROUPS = {"survey": "Each survey's parameters", "lenses": "Each lens's parameters"}
_COLUMNS, _BINS = 5, 10


def _groups(summary: dict[str, Any]) -> dict[str, str]:
    return _GROUPS if "lenses" in summary else {"survey": "The parameters"}


def findings(summary: dict[str, Any]) -> list[str]:
    settings = summary["settings"]
    truth = "the survey of another config" if settings["mocks"] else "the prior"
    lines = [
        f"{summary['n_surveys_fitted']:,} of {summary['n_surveys']:,} mock surveys of "
        f"{summary['n_lenses']:,} lenses, drawn from {truth}, were fitted with the "
        f"{settings['options']['method']} method."
    ]
    if settings["config"].get("kind") == "custom" and summary["n_lenses"] == 1:
        lines = [f"The network was tested on {summary['n_surveys_fitted']:,} new mocks."]
    for group, title in _groups(summary).items():
        found = summary[group]
        covered = " and ".join(
            f"{level} intervals cover {c['share']:.1%} ± {c['error']:.1%}"
            for level, c in found["coverage"].items()
        )
        verdict = f"FAILED: {'; '.join(found['faults'])}" if found["faults"] else "Passed"
        lines.append(f"{title}: {covered}. {verdict}.")
    if found := summary.get("sbi"):
        lines.append(
            f"By sbi's own tests, SBC's least p is {min(found['sbc_p'].values()):.3f}, TARP's p is "
            f"{found['tarp_p']:.3f}, and C2ST tells draws from true values {found['c2st']:.0%} of "
            "the time, where 50% is right."
        )
    if settings["mocks"]:
        lines.append("With one truth for all, read the biases: ranks need not be quite uniform.")
    return lines


def calibration_page(summary: dict[str, Any], trials: dict[str, Trials]) -> str:
    sections = []
    for group, title in _groups(summary).items():
        found, tarp = summary[group], summary[group].get("tarp_p")
        rows = [
            [
                name,
                *(f"{c['share']:.1%}" for c in p["coverage"].values()),
                f"{p['bias']:+.3g} ± {p['bias_err']:.2g}",
                f"{p['median_sigma']:.3g}",
                f"{p['mean_pull']:+.2f} ± {p['mean_pull_err']:.2f}",
                f"{p['rank_p']:.3f}",
            ]
            for name, p in found["parameters"].items()
        ]
        header = ["Parameter", *found["coverage"], "Bias", "Usual error", "Bias (sigma)", "Rank p"]
        rules = (
            f"Coverage, pooled over these parameters, fails beyond {MAX_STANDARD_ERRORS:g} "
            "standard "
            "errors. A parameter fails if its p, corrected for their number, is below "
            f"{FALSE_ALARM:g}."
        )
        ranks = (
            "Where the truth falls in its posterior. A slope is a bias, a U is too narrow a "
            "posterior, and a hump too wide a one. Grey holds 95% of independent, uniform ranks."
        )
        curves = "Below the diagonal, intervals are too narrow."
        curves += "" if tarp is None else f" TARP tests all parameters jointly: p = {tarp:.3f}."
        parts: list[Part] = [
            Table(rules, header, rows),
            Picture(ranks, _ranks_figure(trials[group])),
            Picture(curves, _coverage_figure(trials[group])),
        ]
        sections.append(Section(title, parts))
    credit = "TARP is from Lemos et al. 2023."
    verdict = "The posteriors passed." if summary["passed"] else "The posteriors FAILED."
    return render(
        "Calibration", [verdict], findings(summary), summary["warnings"], sections, credit
    )


def _ranks_figure(trials: Trials) -> Figure:
    columns, rows = min(len(trials.ranks), _COLUMNS), math.ceil(len(trials.ranks) / _COLUMNS)
    figure = Figure(figsize=(2.1 * columns + 0.4, 1.9 * rows), layout="constrained")
    for index, (name, ranks) in enumerate(trials.ranks.items()):
        axis, ranks = figure.add_subplot(rows, columns, index + 1), ranks[np.isfinite(ranks)]
        low, high = binom.interval(0.95, len(ranks), 1 / _BINS)
        axis.axhspan(low, high, color="0.88")
        axis.hist(ranks, _BINS, range=(0, 1), histtype="step", color=COLOURS[0], linewidth=1.6)
        axis.set(xlabel=f"rank of {SYMBOLS.get(name, name)}", xlim=(0, 1))
        axis.set_ylabel("" if index % columns else "count")
    return figure


def _coverage_figure(trials: Trials) -> Figure:
    figure = Figure(figsize=(4.4, 4), layout="constrained")
    axis, levels = figure.subplots(), np.linspace(0, 1, 101)
    pooled = np.hstack(list(trials.ranks.values()))
    curves = {"central intervals, pooled": abs(2 * pooled[np.isfinite(pooled)] - 1)}
    curves |= {} if trials.joint_ranks is None else {"TARP": trials.joint_ranks}
    for colour, (label, needed) in zip(COLOURS, curves.items(), strict=False):
        covered = np.searchsorted(np.sort(needed), levels) / len(needed)
        axis.plot(levels, covered, color=colour, label=label)
    band = 2 * np.sqrt(levels * (1 - levels) / len(pooled))
    axis.fill_between(
        levels, levels - band, levels + band, color="0.88", label="2 sigma for one value a survey"
    )
    axis.set(xlabel="credibility", ylabel="share of true values covered", xlim=(0, 1), ylim=(0, 1))
    axis.legend(frameon=False, loc="upper left", fontsize=9)
    return figure
