"""The report of one population fit."""

from pathlib import Path

import pandas as pd

from sbi_lens.inference.results import OK
from sbi_lens.population.checks import MIN_LENSES
from sbi_lens.population.result import PopulationResult
from sbi_lens.report.page import Part, Picture, Section, Table, render
from sbi_lens.report.population_figures import (
    checks_figure,
    parent_figure,
    population_corner,
    structure_figure,
)
from sbi_lens.report.population_tables import check_table, parameter_table, parent_table

_CREDITS = {
    "gnfw": "Sonnenfeld & Cautun 2021, A&A 651, A18",
    "power-law": "Sonnenfeld 2024, A&A 690, A325",
    "contracted": "Sonnenfeld 2025, A&A 697, A95",
}
_LISTED_LENSES = 100


def population_page(result: PopulationResult, catalogue: pd.DataFrame) -> str:
    summary, source = result.summary, Path(result.summary["settings"]["input"]).name
    lead = [
        f"{summary['n_lenses_fitted']:,} of the {summary['n_lenses']:,} lenses in {source}: "
        f"{result.label}.",
        result.convergence,
        result.scope,
    ]
    population: list[Part] = [
        parameter_table({"Posterior": result}, None),
        Picture("68% and 95% regions of the posterior.", population_corner({result.label: result})),
    ]
    sections = [
        Section(
            f"The {result.describes}" if result.describes != "lenses" else "The population",
            population,
        ),
        selection_section(result, catalogue),
        checks_section({"Verdict": result}, {"predicted": result}),
        _lenses_section(result.lenses, catalogue),
        Section("Settings", [_settings_table(result)]),
    ]
    return render(
        "Lens population fit", result.answers, lead, result.warnings, sections, credit(result)
    )


def credit(result: PopulationResult) -> str:
    mass = result.summary["settings"]["model"].get("mass", "gnfw")
    return f"The mass model is that of {_CREDITS[mass]}."


def selection_section(result: PopulationResult, catalogue: pd.DataFrame | None) -> Section:
    title = "The parent galaxies and the lenses"
    if not (both := result.summary.get("parent_and_lenses")):
        return Section(title)
    caption = (
        "The parent galaxies, and the lenses that the model finds among them. The catalogue's "
        "masses also hold their measurement errors."
    )
    fitted = None if catalogue is None else catalogue[result.lenses["status"] == OK]
    figure = parent_figure(both["histograms"], fitted)
    return Section(title, [parent_table(both["means"]), Picture(caption, figure)])


def checks_section(
    in_table: dict[str, PopulationResult], in_figure: dict[str, PopulationResult], note: str = ""
) -> Section:
    title = "Posterior predictive checks"
    if not all(fit.checks for fit in in_table.values()):
        return Section(title, [f"These need at least {MIN_LENSES} lenses."])
    caption = (
        "Surveys drawn from the posterior, against the observed one. For a lens with two images, "
        f"half their separation stands for the Einstein radius. {note}"
    )
    return Section(title, [Picture(caption, checks_figure(in_figure)), check_table(in_table)])


def _lenses_section(lenses: pd.DataFrame, catalogue: pd.DataFrame) -> Section:
    caption = (
        "Each lens's median and 68% interval under the inferred population; all are in lenses.csv."
    )
    section = Section(
        "The lenses", [Picture(caption, structure_figure(lenses, catalogue["log_mstar"]))]
    )
    flagged = lenses.loc[lenses["status"] != OK, ["name", "status"]]
    if len(flagged):
        shown = flagged.head(_LISTED_LENSES)
        caption = f"{len(shown)} of the {len(flagged)} lenses that are not ok."
        section.parts.append(Table(caption, ["Lens", "Status"], shown.to_numpy().tolist()))
    return section


def _settings_table(result: PopulationResult) -> Table:
    settings = result.summary["settings"]
    selection = {
        f"{k}.{key}": v for k in ("parent", "selection") for key, v in settings.get(k, {}).items()
    }
    if selection.get("parent.table"):
        selection = {k: v for k, v in selection.items() if k == "parent.table" or "parent" not in k}
    selection = selection if result.describes != "lenses" else {}
    values = (
        settings["model"]
        | selection
        | result.summary["fixed"]
        | {"seed": settings["seed"]}
        | result.summary["diagnostics"]
    )
    rows = [
        [name, f"{value:.5g}" if isinstance(value, float) else str(value)]
        for name, value in values.items()
        if value is not None
    ]
    return Table(
        "What was held fixed, and how sampling went. summary.json has every setting.",
        ["Name", "Value"],
        rows,
    )
