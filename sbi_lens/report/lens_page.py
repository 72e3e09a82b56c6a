"""The report of a fit of images, or of distances."""

import math
from pathlib import Path

import pandas as pd

from sbi_lens.cosmography.hyper import MEANINGS
from sbi_lens.cosmography.result import LensResult
from sbi_lens.inference.results import OK
from sbi_lens.report.corner_plot import corner_figure
from sbi_lens.report.lens_figures import (
    joint_figure,
    lenses_figure,
    quality_figure,
)
from sbi_lens.report.lens_picture import PULL_LIMIT, lens_picture
from sbi_lens.report.page import Card, Gallery, Picture, Section, Table, render
from sbi_lens.report.style import interval_cell

CREDIT = "The model of quasars is that of Park et al. 2021, ApJ 910, 39."
_SHOWN_LENSES, _LEAST_FOR_HISTOGRAMS = 400, 10
_FEW_LENSES, _PANELS = 80, (200, 136)  # a count; pixels a side, for few lenses and for many
_LISTED = {
    "Slope": ("gamma", 3),
    "Dispersion (km/s)": ("sigma_v", 0),
    "Distance (Mpc)": ("ddt", 0),
    "H0 (km/s/Mpc)": ("h0", 1),
    "H0 offset": ("h0_offset", 3),
}
_PICTURES = (
    "Grey pixels were not used. With a compass, north is up and east to the left; without one, the "
    "image had no WCS, and its first row is at the bottom."
)
_MODELS = (
    f"Residuals run from \N{MINUS SIGN}{PULL_LIMIT:g} sigma (blue) to +{PULL_LIMIT:g} (red). "
    "In a right model, the arcs are those of the second panel, and the source is one compact "
    "object."
)
_NETWORK = "Where a network's model is right, its critical curve runs between the arcs' two sides."
_METHODS = {
    "refined": "The models were fitted to the pixels.",
    "neural": "The models are the network's, and were not checked against the pixels.",
}


def lens_page(result: LensResult) -> str:
    settings, lead = result.summary["settings"], result.notes
    if result.from_images:
        lead.append(f"{Path(settings['input']).name}: {_METHODS[settings['method']]}")
    if refined := int(result.lenses.reindex(columns=["method"]).eq("refined").sum().item()):
        lead.append(f"{refined:,} of them were then fitted to their pixels instead.")
    sections = [_joint_section(result), _lenses_section(result), _settings_section(result)]
    title = "Lens models" if result.from_images else "Lenses together"
    title += " and H0" * (result.summary["n_lenses_in_h0"] > 0)
    return render(title, result.answers, lead, result.warnings, sections, CREDIT)


def _joint_section(result: LensResult) -> Section:
    section = Section("All lenses together")
    draws = result.posterior.draws
    truth = result.summary["true_h0"]
    if not draws:
        return section
    rows = [
        [name, interval_cell(values), MEANINGS[name]] for name, values in result.parameters.items()
    ]
    header = ["Parameter", "Posterior", "Meaning"]
    section.parts.append(Table("Medians and 68% intervals, in a flat universe.", header, rows))
    end = "_offset" * bool(result.summary.get("blinded"))
    power_law = next((k + end for k in ("h0_power_law", "h0") if k + end in draws), None)
    if power_law:
        curves = {"power law": draws[power_law]}
        curves |= {"mass sheet free": draws["h0" + end]} if power_law != "h0" + end else {}
        joint = joint_figure(curves, truth, "h0" + end)
        section.parts.append(Picture("The joint posterior.", joint))
    if power_law and result.lenses["h0" + end].notna().any():
        own = lenses_figure(result.lenses, result.parameters[power_law], truth, "h0" + end)
        section.parts.append(
            Picture("Each lens's own median and 68% interval, as a power law.", own)
        )
    if len(names := [name for name in draws if "power_law" not in name]) > 1:
        figure = corner_figure({"joint": draws}, names)
        section.parts.append(Picture("68% and 95% contours.", figure))
    return section


def _lenses_section(result: LensResult) -> Section:
    lenses, section = result.lenses, Section("The lenses")
    ok = lenses["status"] == OK
    shown = pd.concat([lenses[~ok], lenses[ok]])
    if result.from_images and len(shown) > _SHOWN_LENSES:
        shown = shown[shown.index.isin(result.pictured)]
    shown = shown.head(_SHOWN_LENSES)
    caption = (
        f"{len(shown):,} of {len(lenses):,} lenses, with any that are not ok first; all are in "
        "lenses.csv."
    )
    if not result.from_images:
        listed = {k: v for k, v in _LISTED.items() if v[0] in lenses and lenses[v[0]].notna().any()}
        rows = [
            [lens["name"], lens["status"], *(_value(lens, *column) for column in listed.values())]
            for _, lens in shown.iterrows()
        ]
        section.parts.append(Table(caption, ["Lens", "Status", *listed], rows))
        return section
    if ok.sum() >= _LEAST_FOR_HISTOGRAMS:
        section.parts.append(Picture("The lenses that are ok.", quality_figure(lenses[ok])))
    by_network = lenses.reindex(columns=["method"])["method"].eq("neural")
    section.parts.append(
        " ".join(
            [_PICTURES, *[_MODELS] * (not by_network.all()), *[_NETWORK] * bool(by_network.any())]
        )
    )
    side = _PANELS[len(shown) > _FEW_LENSES]
    cards = [_card(lens, result, side) for _, lens in shown.iterrows()]
    section.parts.append(Gallery(caption, cards))
    return section


def _card(lens: pd.Series, result: LensResult, side: int) -> Card:
    pictures = result.pictures(int(lens.name))
    facts = [
        ("θE", _value(lens, "theta_e", 4)),
        ("slope", _value(lens, "gamma", 3)),
        ("H0", _value(lens, "h0", 1)),
        ("H0 offset", _value(lens, "h0_offset", 3)),
        ("χ²", _value(lens, "chi2", 2)),
        ("q", _value(lens, "q", 2)),
        ("arcs' S/N", _value(lens, "arc_snr", 0)),
        ("satellites", _value(lens, "n_satellites", 0)),
    ]
    return Card(
        f"{lens['name']}: {lens['status']}",
        ", ".join(f"{label}\N{NO-BREAK SPACE}{text}" for label, text in facts if text),
        lens_picture(pictures, side) if pictures else None,
        flagged=lens["status"] != OK,
    )


def _value(lens: pd.Series, name: str, digits: int) -> str:
    numbers = (lens.get(name, math.nan), lens.get(f"{name}_err", math.nan))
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
