"""Posteriors of several parameters, pair by pair."""

from typing import Any

import corner
import numpy as np
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from sbi_lens.report.style import COLOURS, SYMBOLS


def corner_figure(
    fits: dict[str, dict[str, np.ndarray]], names: list[str], truth: dict[str, float] | None = None
) -> Figure:
    """68% and 95% contours: the first fit filled, and the others drawn over it."""
    samples = [np.column_stack([fit[name].ravel() for name in names]) for fit in fits.values()]
    limits = [np.percentile(draws, [0.1, 99.9], axis=0) for draws in samples]
    truths = [truth[name] for name in names] if truth and set(names) <= set(truth) else None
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
        if len(names) > 1:
            corner.overplot_lines(figure, truths, **style)
        else:  # which corner cannot draw
            figure.axes[0].axvline(truths[0], **style)
        handles.append(Line2D([], [], label="truth", **style))
    for axis in figure.axes[:: len(names) + 1]:
        axis.set_ylim(0, 1.1 * max(patch.get_path().get_extents().y1 for patch in axis.patches))
    for axis in figure.axes[-len(names) :]:
        _clear_ends(axis.xaxis)
    for axis in figure.axes[len(names) :: len(names)]:
        _clear_ends(axis.yaxis)
    figure.subplots_adjust(left=0.95 / side, bottom=0.95 / side, right=0.98, top=0.98)
    if len(handles) > 1:
        figure.legend(handles=handles, loc="upper right", frameon=False, fontsize=12)
    return figure


def _clear_ends(axis: Axis) -> None:
    """A label at the end of one panel would run into its neighbour's."""
    ticks, (low, high) = axis.get_majorticklocs(), axis.get_view_interval()
    axis.set_ticks(ticks[abs(ticks - (low + high) / 2) < 0.44 * (high - low)])
