"""Figures of H0 and of many lenses."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy.stats import gaussian_kde

from sbi_lens.report.style import COLOURS

_H0_LABELS = {
    "h0": r"$H_0$ (km s$^{-1}$ Mpc$^{-1}$)",
    "h0_offset": r"$H_0$ / median $-$ 1 (blinded)",
}
_NAMED_LENSES = 30
_KINDS = {2: "doubles", 4: "quads"}


def joint_figure(draws: dict[str, np.ndarray], truth: float | None, name: str = "h0") -> Figure:
    figure = Figure(figsize=(7, 3.2), layout="constrained")
    axis = figure.subplots()
    for index, (label, values) in enumerate(draws.items()):
        values = values.ravel()
        grid = np.linspace(values.min(), values.max(), 200)
        density, colour = gaussian_kde(values)(grid), COLOURS[index % len(COLOURS)]
        axis.plot(grid, density, color=colour, label=label)
        axis.fill_between(grid, density, color=colour, alpha=0.15)
    if truth:
        axis.axvline(truth, color="black", linestyle="--", linewidth=0.8, label="truth")
    axis.set(xlabel=_H0_LABELS[name], ylabel="posterior density", ylim=(0, None))
    axis.legend(frameon=False)
    return figure


def lenses_figure(
    lenses: pd.DataFrame, joint: dict[str, float], truth: float | None, name: str = "h0"
) -> Figure:
    """Each lens's own H0: by name if they are few, and otherwise by rank of precision."""
    lenses = lenses.dropna(subset=name)
    named = len(lenses) <= _NAMED_LENSES
    lenses = lenses if named else lenses.sort_values(f"{name}_err")
    figure = Figure(figsize=(10.5, 4.2 if named else 3.6), layout="constrained")
    axis, places = figure.subplots(), np.arange(1, len(lenses) + 1)
    kinds = lenses["n_images"].map(_KINDS).fillna("lenses").to_numpy()
    for index, kind in enumerate(sorted(set(kinds))):
        rows = kinds == kind
        axis.errorbar(
            places[rows],
            lenses[name][rows],
            lenses[f"{name}_err"][rows],
            fmt="o",
            color=COLOURS[index],
            markersize=4 if named else 2,
            linewidth=1.2 if named else min(0.8, 200 / len(lenses)),
            label=kind,
        )
    axis.axhspan(
        joint["lower"], joint["upper"], color="0.5", alpha=0.4, label="joint 68%", zorder=3
    )
    if truth:
        axis.axhline(truth, color="black", linestyle="--", linewidth=0.8, label="truth", zorder=4)
    if named:
        names = [text[:24] for text in lenses["name"]]
        axis.set_xticks(places, names, rotation=45, ha="right", parse_math=False)
    axis.set(xlabel=None if named else "lenses, from the most precise", ylabel=_H0_LABELS[name])
    figure.legend(loc="outside upper center", ncols=5, frameon=False)
    return figure


def quality_figure(lenses: pd.DataFrame) -> Figure:
    panels = {
        "theta_e": r"$\theta_{\rm E}$ (arcsec)",
        "gamma": r"slope $\gamma$",
        "chi2": r"$\chi^2$ per pixel",
        "arc_snr": "signal to noise of the arcs",
    }
    shown = {"theta_e", "gamma", *lenses.dropna(axis=1, how="all")}  # a network gives no chi2
    panels = {name: label for name, label in panels.items() if name in lenses and name in shown}
    figure = Figure(figsize=(10.5, 2.6), layout="constrained")
    for axis, (name, label) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        axis.hist(lenses[name].dropna(), 20, color=COLOURS[0])
        axis.set_xlabel(label)
        axis.yaxis.get_major_locator().set_params(integer=True)
    figure.axes[0].set_ylabel("lenses that are ok")
    return figure
