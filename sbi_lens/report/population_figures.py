"""Figures of a population fit."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from sbi_lens.population.model import LIGHT
from sbi_lens.population.priors import DISPERSIONS, FITTING, MODELLING
from sbi_lens.population.result import PopulationResult
from sbi_lens.report.corner_plot import corner_figure
from sbi_lens.report.style import COLOURS

_CHECK_LABELS = {
    "mean": r"mean $\theta_{\rm E}$ (arcsec)",
    "scatter": r"scatter of $\theta_{\rm E}$ (arcsec)",
    "mass_correlation": r"correlation of $\theta_{\rm E}$ with $\log M_*$",
    "size_correlation": r"correlation of $\theta_{\rm E}$ with $\log R_{\rm e}$",
    "dispersion": r"mean $\sigma_v$ (km/s)",
    "slope": "mean lensing slope",
}
_LABELS = {
    "log_msps": r"$\log M_*^{\rm sps}/M_\odot$",
    "z_lens": r"$z_{\rm lens}$",
    "size_excess": r"excess $\log R_{\rm e}$",
    "log_mstar_true": r"true $\log M_*/M_\odot$",
    "log_mdm5": r"$\log M_{\rm DM,5}/M_\odot$",
    "gamma_dm": r"$\gamma_{\rm DM}$",
    "log_m5": r"$\log M_5/M_\odot$",
    "slope": "total density slope",
    "log_m200": r"$\log M_{200}/M_\odot$",
}
_NUISANCES = (
    *LIGHT,
    *DISPERSIONS,
    *FITTING,
    *MODELLING,
    "sigma_z_source",
    "log_a",
    "source_radius",
)


def population_corner(
    fits: dict[str, PopulationResult], truth: dict[str, float] | None = None
) -> Figure:
    """Without the lesser parameters, unless nothing else was inferred."""
    shared = set.intersection(*(set(fit.parameters) for fit in fits.values()))
    free = [name for name in next(iter(fits.values())).parameters if name in shared]
    draws = {label: fit.posterior.draws for label, fit in fits.items()}
    return corner_figure(draws, [name for name in free if name not in _NUISANCES] or free, truth)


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
        axis.locator_params("x", nbins=3)  # a large survey gives them many digits
    figure.axes[0].set_ylabel("predicted surveys")
    figure.legend(
        *figure.axes[0].get_legend_handles_labels(),
        loc="outside upper center",
        ncols=4,
        frameon=False,
    )
    return figure


def parent_figure(
    histograms: dict[str, dict[str, list[float]]], catalogue: pd.DataFrame | None
) -> Figure:
    figure = Figure(figsize=(2.5 * len(histograms), 2.9), layout="constrained")
    columns = (
        {}
        if catalogue is None
        else {"log_msps": catalogue["log_mstar"], "z_lens": catalogue["z_lens"]}
    )
    for axis, (name, found) in zip(
        figure.subplots(1, len(histograms)), histograms.items(), strict=True
    ):
        for colour, group in zip(COLOURS, ("parent", "lenses"), strict=False):
            axis.stairs(
                found[group], found["edges"], fill=True, alpha=0.5, color=colour, label=group
            )
        if name in columns:
            bins = found["edges"][:: 2 if len(columns[name]) < 300 else 1]
            axis.hist(
                columns[name], bins, density=True, histtype="step", color="black", label="catalogue"
            )
        axis.set(xlabel=_LABELS[name], yticks=[])
    handles = figure.axes[0].get_legend_handles_labels()
    figure.legend(*handles, loc="outside upper center", ncols=3, frameon=False)
    return figure


def structure_figure(lenses: pd.DataFrame, measured_mass: pd.Series) -> Figure:
    names = [name for name in _LABELS if name in lenses and name != "z_lens"]
    figure = Figure(figsize=(3.6 * len(names), 3.4), layout="constrained")
    alpha = min(1.0, 15 / len(lenses) ** 0.5)
    for axis, name in zip(figure.subplots(1, len(names)), names, strict=True):
        x, x_label, y_label = measured_mass, f"measured {_LABELS['log_msps']}", _LABELS[name]
        if name != "log_mstar_true" and "log_mstar_true" in lenses:
            x, x_label = lenses["log_mstar_true"], _LABELS["log_mstar_true"]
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
