"""Figures of a population fit."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from sbi_lens.population.model import LIGHT
from sbi_lens.population.result import PopulationResult
from sbi_lens.report.corner_plot import corner_figure
from sbi_lens.report.style import COLOURS

_CHECK_LABELS = {
    "mean": r"mean $\theta_{\rm E}$ (arcsec)",
    "scatter": r"scatter of $\theta_{\rm E}$ (arcsec)",
    "mass_correlation": r"correlation of $\theta_{\rm E}$ with $\log M_*$",
    "size_correlation": r"correlation of $\theta_{\rm E}$ with $\log R_{\rm e}$",
}


def population_corner(
    fits: dict[str, PopulationResult], truth: dict[str, float] | None = None
) -> Figure:
    """Without the distribution of mass and size, unless nothing else was inferred."""
    free = list(next(iter(fits.values())).parameters)
    draws = {label: fit.posterior.draws for label, fit in fits.items()}
    return corner_figure(draws, [name for name in free if name not in LIGHT] or free, truth)


def checks_figure(fits: dict[str, PopulationResult]) -> Figure:
    names = [name for name in _CHECK_LABELS if all(name in fit.checks for fit in fits.values())]
    figure = Figure(figsize=(2.7 * len(names), 3), layout="constrained")
    for axis, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
        checks = [fit.checks[name] for fit in fits.values()]
        bins = np.histogram_bin_edges(
            np.concatenate([check.predicted for check in checks]), 30
        ).tolist()
        for index, (label, check) in enumerate(zip(fits, checks, strict=True)):
            colour = COLOURS[index % len(COLOURS)]
            axis.hist(
                check.predicted, bins, histtype="stepfilled", alpha=0.5, color=colour, label=label
            )
        axis.axvline(checks[0].observed, color="black", linestyle="--", label="observed")
        axis.set(xlabel=_CHECK_LABELS[name], yticks=[])
    figure.axes[0].set_ylabel("predicted surveys")
    figure.legend(
        *figure.axes[0].get_legend_handles_labels(),
        loc="outside upper center",
        ncols=4,
        frameon=False,
    )
    return figure


def structure_figure(lenses: pd.DataFrame, measured_mass: pd.Series) -> Figure:
    panels = [
        (
            measured_mass,
            "log_mstar_true",
            r"measured $\log M_*^{\rm sps}/M_\odot$",
            r"true $\log M_*/M_\odot$",
        ),
        (
            lenses["log_mstar_true"],
            "log_mdm5",
            r"true $\log M_*/M_\odot$",
            r"$\log M_{\rm DM,5}/M_\odot$",
        ),
        (lenses["log_mstar_true"], "gamma_dm", r"true $\log M_*/M_\odot$", r"$\gamma_{\rm DM}$"),
    ]
    figure = Figure(figsize=(10.8, 3.4), layout="constrained")
    alpha = min(1.0, 15 / len(lenses) ** 0.5)
    for axis, (x, name, x_label, y_label) in zip(figure.subplots(1, 3), panels, strict=True):
        if len(lenses) <= 2000:
            axis.errorbar(
                x,
                lenses[name],
                lenses[f"{name}_err"],
                fmt="none",
                color=COLOURS[0],
                alpha=alpha / 3,
                lw=0.8,
            )
        axis.plot(x, lenses[name], ".", color=COLOURS[0], alpha=alpha, markersize=4)
        axis.set(xlabel=x_label, ylabel=y_label)
    return figure
