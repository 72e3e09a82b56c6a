"""Figures of a mock survey."""

from matplotlib.figure import Figure

from sbi_lens.population.surveys.image_errors import Misses
from sbi_lens.report.style import COLOURS
from sbi_lens.runtime.columns import Columns


def profiles_figure(profiles: Columns) -> Figure:
    styles = {
        "stars": ("stars", "black", "-"),
        "nfw": ("NFW halo", COLOURS[5], "-"),
        "contracted": ("contracted halo", COLOURS[3], "-"),
        "gnfw": ("gNFW fit", COLOURS[0], ":"),
    }
    figure = Figure(figsize=(6, 4), layout="constrained")
    axis = figure.subplots()
    for name, (label, colour, line) in styles.items():
        axis.loglog(
            profiles["radius"], profiles[name], line, color=colour, label=label, linewidth=2
        )
    axis.set(xlabel="$R$ (kpc)", ylabel=r"$\Sigma$ ($M_\odot\,{\rm kpc}^{-2}$)", ylim=(1e7, 4e10))
    axis.legend(frameon=False)
    return figure


def histogram_figure(values: Columns) -> Figure:
    """One panel for each label."""
    figure = Figure(figsize=(5 * len(values), 3.2), layout="constrained")
    for axis, (label, column) in zip(
        figure.subplots(1, len(values), squeeze=False)[0], values.items(), strict=True
    ):
        axis.hist(column[column.isfinite()].numpy(), 30, color=COLOURS[0])
        axis.set(xlabel=label, ylabel="lenses")
    return figure


def slopes_figure(galaxies: Columns, concentration: float) -> Figure:
    panels = {
        r"$\log M_*/M_{200}$": galaxies["log_mstar"] - galaxies["log_m200"],
        r"$\log R_{\rm e}$ minus the mean at that mass": galaxies["size_excess"],
        r"$c_{200}^{\rm gNFW}$": galaxies["r200"] / galaxies["rs_gnfw"],
    }
    figure = Figure(figsize=(10.8, 3.4), layout="constrained")
    axes = figure.subplots(1, 3, sharey=True)
    for axis, (label, values) in zip(axes, panels.items(), strict=True):
        axis.plot(values, galaxies["gamma_gnfw"], ".", color=COLOURS[0], markersize=3, alpha=0.6)
        axis.set_xlabel(label)
    axes[0].set_ylabel(r"$\gamma_{\rm DM}$")
    axes[2].axvline(concentration, color="black", linestyle="--")
    return figure


def misses_figure(found: dict[str, Misses]) -> Figure:
    figure = Figure(figsize=(4.6 * len(found), 3.2), layout="constrained")
    labels = {"theta_e": r"$\theta_{\rm E}$ (arcsec)", "gamma": "slope"}
    for axis, (name, misses) in zip(figure.subplots(1, len(found)), found.items(), strict=True):
        miss, size = misses.measured - misses.true, (misses.error.min() / misses.error) ** 0.7
        axis.scatter(misses.true, miss, 12 * size / size.mean(), COLOURS[0], alpha=0.4, lw=0)
        axis.axhline(0, color="black", lw=0.8)
        axis.set(xlabel=f"true {labels[name]}", ylabel="measured minus true")
    return figure
