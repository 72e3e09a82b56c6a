"""The report of a fit of images, or of distances."""

import math
from pathlib import Path

import pandas as pd

from sbi_lens.cosmography.lens_files import LensFiles
from sbi_lens.cosmography.result import POWER_LAW, LensResult
from sbi_lens.imaging.verdict import OK
from sbi_lens.report.lens_figures import (
    PULL_LIMIT,
    joint_figure,
    lens_strip,
    lenses_figure,
    quality_figure,
)
from sbi_lens.report.page import Card, Gallery, Picture, Section, Table, render
from sbi_lens.report.tables import interval

CREDIT = "The model is that of Park et al. 2021, ApJ 910, 39."
_SHOWN_LENSES, _LEAST_FOR_HISTOGRAMS = 600, 10
_MEANINGS = {"h0": "Hubble constant (km/s/Mpc)", "omega_m": "Matter density"}
_METHODS = {
    "refined": "The network's models were refined with the exact likelihood of the pixels.",
    "neural": "The models are the network's alone, and were not checked against the pixels.",
}


def lens_page(result: LensResult) -> str:
    settings, lead = result.summary["settings"], result.headline
    if result.from_images:
        lead.append(f"{Path(settings['input']).name}: {_METHODS[settings['method']]} {POWER_LAW}")
    sections = [_h0_section(result), _lenses_section(result), _settings_section(result)]
    title = "Lens models and H0" if result.from_images else "H0 from time-delay distances"
    return render(title, lead, result.warnings, sections, CREDIT)


def _h0_section(result: LensResult) -> Section:
    if "h0" not in result.parameters:
        return Section("H0")
    truth = result.summary["true_h0"]
    rows = [[name, interval(values), _MEANINGS[name]] for name, values in result.parameters.items()]
    return Section(
        "H0",
        [
            Table(
                "Medians and 68% intervals, in flat LCDM.",
                ["Parameter", "Posterior", "Meaning"],
                rows,
            ),
            Picture(
                "All lenses together.", joint_figure({"joint": result.posterior.draws["h0"]}, truth)
            ),
            Picture(
                "Each lens's own median and 68% interval.",
                lenses_figure(result.lenses, result.parameters["h0"], truth),
            ),
        ],
    )


def _lenses_section(result: LensResult) -> Section:
    lenses, section = result.lenses, Section("The lenses")
    ok = lenses["status"] == OK
    shown = pd.concat([lenses[~ok], lenses[ok]]).head(_SHOWN_LENSES)
    caption = (
        f"{len(shown):,} of {len(lenses):,} lenses, with any that are not ok first; all are in "
        "lenses.csv."
    )
    if not result.from_images:
        rows = [
            [lens["name"], lens["status"], _value(lens, "ddt", 0), _value(lens, "h0", 1)]
            for _, lens in shown.iterrows()
        ]
        section.parts.append(Table(caption, ["Lens", "Status", "Distance (Mpc)", "H0"], rows))
        return section
    if ok.sum() >= _LEAST_FOR_HISTOGRAMS:
        section.parts.append(Picture("The lenses that are ok.", quality_figure(lenses[ok])))
    section.parts.append(
        f"Data, model, and data minus model from \N{MINUS SIGN}{PULL_LIMIT:g} sigma (blue) to "
        f"+{PULL_LIMIT:g} (red), as the pixels are stored, with the first row at the bottom."
    )
    cards = [_card(lens, LensFiles(result.path)) for _, lens in shown.iterrows()]
    section.parts.append(Gallery(caption, cards))
    return section


def _card(lens: pd.Series, files: LensFiles) -> Card:
    pictures = files.read(lens.name, "picture")
    facts = [
        ("θE", _value(lens, "theta_e", 4)),
        ("slope", _value(lens, "gamma", 3)),
        ("H0", _value(lens, "h0", 1)),
        ("χ²", _value(lens, "chi2", 2)),
        ("efficiency", _value(lens, "efficiency", 2)),
    ]
    return Card(
        f"{lens['name']}: {lens['status']}",
        ", ".join(f"{label}\N{NO-BREAK SPACE}{text}" for label, text in facts if text),
        lens_strip(pictures) if pictures else None,
        flagged=lens["status"] != OK,
    )


def _value(lens: pd.Series, name: str, digits: int) -> str:
    numbers = (lens[name], lens.get(f"{name}_err", math.nan))
    joint = "\N{NO-BREAK SPACE}±\N{NO-BREAK SPACE}"
    return joint.join(f"{number:.{digits}f}" for number in numbers if not pd.isna(number))


def _settings_section(result: LensResult) -> Section:
    settings = result.summary["settings"]
    values = settings["model"] | settings.get("prior", {}) | {"seed": settings["seed"]}
    rows = [[name, _plain(value)] for name, value in values.items()]
    return Section("Settings", [Table("summary.json has every setting.", ["Name", "Value"], rows)])


def _plain(value: object) -> str:
    if isinstance(value, dict):
        return " ".join(f"{key.replace('_', ' ')} {_plain(inner)}" for key, inner in value.items())
    return str(value)
