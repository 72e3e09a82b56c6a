"""Figures of posteriors and predictive checks."""

from typing import Any

import corner
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from sbi_lens.population.result import PopulationResult

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
SYMBOLS = {
    "mu_dm": r"$\mu_{\rm DM}$",
    "beta_dm": r"$\beta_{\rm DM}$",
    "xi_dm": r"$\xi_{\rm DM}$",
    "sigma_dm": r"$\sigma_{\rm DM}$",
    "mu_gamma": r"$\mu_\gamma$",
    "beta_gamma": r"$\beta_\gamma$",
    "xi_gamma": r"$\xi_\gamma$",
    "sigma_gamma": r"$\sigma_\gamma$",
    "log_alpha_sps": r"$\log\,\alpha_{\rm sps}$",
    "sigma_alpha": r"$\sigma_\alpha$",
    "h0": r"$H_0$ (km/s/Mpc)",
    "h0_offset": r"$H_0$ offset",
    "omega_m": r"$\Omega_{\rm m}$",
    "mu_slope": r"$\mu_{\rm slope}$",
    "sigma_slope": r"$\sigma_{\rm slope}$",
    "mu_lambda": r"$\mu_\lambda$",
    "sigma_lambda": r"$\sigma_\lambda$",
    "mu_anisotropy": r"$\mu_{\rm ani}$ (dex)",
    "sigma_anisotropy": r"$\sigma_{\rm ani}$ (dex)",
    "log_rs_ratio": r"$\Delta\log r_s$",
}
_CHECK_LABELS = {
    "mean": r"mean $\theta_{\rm E}$ (arcsec)",
    "scatter": r"scatter of $\theta_{\rm E}$ (arcsec)",
    "mass_correlation": r"correlation of $\theta_{\rm E}$ with $\log M_*$",
    "size_correlation": r"correlation of $\theta_{\rm E}$ with $\log R_{\rm e}$",
}


def corner_figure(
    fits: dict[str, PopulationResult], names: list[str], truth: dict[str, float] | None = None
) -> Figure:
    return draws_figure({label: fit.posterior.draws for label, fit in fits.items()}, names, truth)


def draws_figure(
    fits: dict[str, dict[str, np.ndarray]], names: list[str], truth: dict[str, float] | None = None
) -> Figure:
    """68% and 95% contours: the first fit filled, and the others drawn over it."""
    samples = [np.column_stack([fit[name].ravel() for name in names]) for fit in fits.values()]
    limits = [np.percentile(draws, [0.1, 99.9], axis=0) for draws in samples]
    truths = [truth[name] for name in names] if truth else None
    extremes = np.vstack([*limits, *([truths] if truths else [])])
    margin = 0.06 * np.ptp(extremes, axis=0)
    side = max(1.15 * len(names) + 1, 6)
    figure = Figure(figsize=(side, side))
    for index, draws in enumerate(samples):
        colour = COLOURS[index % len(COLOURS)]
        corner.core.corner_impl(
            draws,
            fig=figure,
            labels=[SYMBOLS.get(name, name) for name in names],
            range=list(zip(extremes.min(0) - margin, extremes.max(0) + margin, strict=True)),
            bins=28,
            smooth=1.1,
            levels=(0.68, 0.95),
            color=colour,
            plot_datapoints=False,
            plot_density=False,
            fill_contours=index == 0,
            no_fill_contours=True,
            contour_kwargs={"linewidths": 1.2},
            hist_kwargs={"density": True, "linewidth": 1.3},
            max_n_ticks=3,
            labelpad=0.17 if len(names) > 4 else 0.0,
            quiet=True,
        )
    handles = [
        Line2D([], [], color=COLOURS[i % len(COLOURS)], label=label) for i, label in enumerate(fits)
    ]
    if truths:
        style: dict[str, Any] = {"color": "black", "linestyle": "--", "linewidth": 0.8}
        corner.overplot_lines(figure, truths, **style)
        handles.append(Line2D([], [], label="truth", **style))
    for axis in figure.axes[:: len(names) + 1]:
        axis.set_ylim(0, 1.1 * max(patch.get_path().get_extents().y1 for patch in axis.patches))
    figure.subplots_adjust(left=0.95 / side, bottom=0.95 / side, right=0.98, top=0.98)
    figure.legend(handles=handles, loc="upper right", frameon=False, fontsize=12)
    return figure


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


def lenses_figure(lenses: pd.DataFrame, measured_mass: pd.Series) -> Figure:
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
    flagged, alpha = lenses["status"] != "ok", min(1.0, 15 / len(lenses) ** 0.5)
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
        axis.plot(x[flagged], lenses[name][flagged], "x", color=COLOURS[1])
        axis.set(xlabel=x_label, ylabel=y_label)
    return figure
