"""The report of a population fit with a user's simulator."""

import math

import numpy as np
from matplotlib.figure import Figure

from sbi_lens.inference.results import ObjectsResult
from sbi_lens.report.corner_plot import corner_figure
from sbi_lens.report.page import Picture, Section, Table, render
from sbi_lens.report.style import COLOURS, interval_cell

_MOST_PLOTTED, _COLUMNS = 12, 4


def objects_page(result: ObjectsResult, values: dict[str, tuple[np.ndarray, np.ndarray]]) -> str:
    """`values` has each column of the catalogue, and of mocks at the best fit."""
    settings = result.summary["settings"]
    rows = [[k, interval_cell(v), settings["priors"][k]] for k, v in result.parameters.items()]
    names = list(result.parameters)[:_MOST_PLOTTED]
    corner = corner_figure({"posterior": result.posterior.draws}, names)
    table = Table("Medians and 68% intervals.", ["Parameter", "Posterior", "Prior"], rows)
    caption = "The catalogue, and mocks of the best population."
    sections = [
        Section(
            "The population", [table, Picture("68% and 95% regions of the posterior.", corner)]
        ),
        Section("The objects", [Picture(caption, _histograms(values))]),
    ]
    return render(settings["title"], [result.headline], [], result.warnings, sections, "")


def _histograms(values: dict[str, tuple[np.ndarray, np.ndarray]]) -> Figure:
    shown = list(values.items())[:_MOST_PLOTTED]
    columns, rows = min(len(shown), _COLUMNS), math.ceil(len(shown) / _COLUMNS)
    figure = Figure(figsize=(2.8 * columns, 2.5 * rows), layout="constrained")
    for place, (name, (seen, mocks)) in enumerate(shown, 1):
        axis = figure.add_subplot(rows, columns, place)
        ends = np.percentile(np.concatenate([seen, mocks[: len(seen)]]), (0.5, 99.5))
        options = {"bins": 25, "range": tuple(ends), "density": True}
        axis.hist(mocks, color=COLOURS[0], alpha=0.5, label="mocks", **options)  # type: ignore[arg-type]
        axis.hist(seen, color="black", histtype="step", label="catalogue", **options)  # type: ignore[arg-type]
        axis.set(xlabel=name, yticks=[])
    figure.axes[0].legend(frameon=False)
    return figure
