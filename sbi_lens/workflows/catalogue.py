"""A population catalogue, in our names and units, with every row checked."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from sbi_lens.engine.columns import Columns
from sbi_lens.errors import InputError, some_of
from sbi_lens.physics.distances import lensing_scales
from sbi_lens.population.model import Model
from sbi_lens.workflows.column_names import column_key, match_columns, suggest
from sbi_lens.workflows.tables import (
    RawTable,
    TableLike,
    check_rows,
    read_table,
    to_numbers,
)

MAX_LENSES = 200_000

# The values that a column may take, and what it means.
_LIMITS = {
    "z_lens": (0.001, 10, "the lens's redshift"),
    "z_source": (0.001, 20, "the source's redshift"),
    "theta_1": (0.01, 100, "the outer image's distance from the centre, in arcsec"),
    "theta_2": (-100, 100, "the inner image's distance from the centre, in arcsec"),
    "theta_e": (0.01, 100, "the Einstein radius, in arcsec"),
    "radial_mag_ratio": (-2, 10, "the ratio of radial magnifications, or empty if unknown"),
    "radial_mag_ratio_err": (0.001, 10, "a positive 1-sigma error"),
    "log_mstar": (7, 14, "log10 of the stellar mass in solar masses"),
    "log_mstar_err": (0.001, 2, "a positive 1-sigma error, in dex"),
    "r_eff": (0.005, 300, "the half-light radius, in arcsec"),
}
COLUMNS = ("name", *_LIMITS)
_REQUIRED = ("z_lens", "z_source", "log_mstar", "log_mstar_err", "r_eff")
_ANGLES = ("theta_1", "theta_2", "theta_e", "r_eff")

Problem = tuple[np.ndarray, str, str]  # which rows, our column, and a message for the cell's value


@dataclass(frozen=True)
class Catalogue:
    origin: str
    table: pd.DataFrame  # `name`, and those other columns that were given
    warnings: list[str]

    @property
    def names(self) -> list[str]:
        return self.table["name"].tolist()

    def columns(self, device: torch.device) -> Columns:
        numeric = self.table.drop(columns="name")
        return {
            name: torch.tensor(values.to_numpy(), device=device) for name, values in numeric.items()
        }


def read_catalogue(
    source: TableLike, columns: Mapping[str, str] | None = None, model: Model | None = None
) -> Catalogue:
    """A table or a store. `columns` maps our names to the file's; `model` converts from kpc."""
    renames = {column_key(ours): theirs for ours, theirs in (columns or {}).items()}
    if unknown := sorted(set(renames) - set(COLUMNS)):
        raise InputError(
            f"--column {unknown[0]}=...: there is no such column. Write --column OURS=THEIRS, "
            f"with OURS one of {', '.join(COLUMNS)}."
        )
    from_store = isinstance(source, str | Path) and (Path(source) / "zarr.json").exists()
    raw = (
        _read_store(Path(source))
        if from_store
        else read_table(source, [*COLUMNS, *renames.values()], MAX_LENSES)
    )
    theirs, warnings = _find_columns(raw, renames)

    given = raw.cells[theirs["name"]].fillna("") if "name" in theirs else [""] * len(raw.cells)
    names = [str(name).strip() or str(row) for row, name in enumerate(given, 1)]
    values, problems = {}, list[Problem]()
    for name in (name for name in _LIMITS if name in theirs):
        values[name], unreadable = to_numbers(raw.cells[theirs[name]])
        problems.append((unreadable, name, "{!r} is not a number"))
    for name in values:
        if (unit := raw.units.get(theirs[name])) is not None:
            values[name] = _convert(
                values, name, unit, model or Model(), f"{raw.origin}, column {theirs[name]}"
            )
    # A store's values are the simulator's own, and its failed rows get a status in the fit.
    _raise_for([] if from_store else [*problems, *_find_problems(values)], raw, theirs, names)

    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        warnings.append(
            f"Every row counts as a lens of its own, but names repeat: {some_of(repeated)}."
        )
    return Catalogue(raw.origin, pd.DataFrame({"name": names} | values), raw.warnings + warnings)


def _read_store(path: Path) -> RawTable:
    from sbi_lens.engine.store import Store

    store = Store.open(path)
    check_rows(store.n_rows, MAX_LENSES, path)
    cells = pd.DataFrame(
        {name: values.numpy() for name, values in store.read().items() if name in COLUMNS}
    )
    mixed = "This is a training store: every lens in it comes from another population."
    return RawTable(
        str(path),
        cells,
        warnings=[mixed] * (store.attributes["simulator"]["purpose"] == "training"),
    )


def _find_columns(raw: RawTable, renames: dict[str, str]) -> tuple[dict[str, str], list[str]]:
    """The file's name for each of our columns that it has, and warnings about near misses."""
    present = list(raw.cells.columns)
    theirs = match_columns(present, COLUMNS, renames, raw.origin)
    spare = [name for name in present if name not in theirs.values()]
    has_images = "theta_1" in theirs or "theta_2" in theirs
    needed = {*renames, *_REQUIRED, *(("theta_1", "theta_2") if has_images else ("theta_e",))}
    if "radial_mag_ratio" in theirs:
        needed.add("radial_mag_ratio_err")
    errors, warnings = [], []
    for ours in (name for name in COLUMNS if name not in theirs):
        close = suggest(ours, spare)
        if ours in needed:
            absent = renames.get(
                ours, "theta_e, nor theta_1 and theta_2" if ours == "theta_e" else ours
            )
            errors.append(
                f"{raw.origin} has no column {absent}. "
                f"If it has another name, add --column {ours}={close or 'NAME'}"
            )
        elif close and ours in ("theta_1", "theta_2", "radial_mag_ratio"):
            warnings.append(
                f"Column {close} was not used. If it is {ours}, add --column {ours}={close}."
            )
    if errors:
        raise InputError("\n".join([*errors, f"Its columns are: {some_of(present, 40)}"]))
    return theirs, warnings


def _convert(
    values: dict[str, np.ndarray], name: str, stated: Any, model: Model, place: str
) -> np.ndarray:
    """A column in our units."""
    from astropy import units

    column = values[name]
    unit = units.Unit(str(stated).strip().replace('"', "arcsec"), parse_strict="silent")
    if name == "log_mstar" and unit.is_equivalent(units.Msun):
        # Logarithms are often labelled with the unit of the mass itself.
        if unit == units.Msun and np.nanmedian(column) < 1000:
            return column
        with np.errstate(all="ignore"):
            return np.log10(unit.to(units.Msun, column))
    if name not in _ANGLES:
        return column
    if unit.is_equivalent(units.arcsec):
        return unit.to(units.arcsec, column)
    if not unit.is_equivalent(units.kpc):
        raise InputError(f"{place}: the unit {stated} is neither an angle nor a length.")
    redshifts = torch.from_numpy(values["z_lens"]), torch.from_numpy(values["z_source"])
    return (
        unit.to(units.kpc, column) / lensing_scales(*redshifts, model.h0, model.omega_m)[0].numpy()
    )


def _find_problems(values: dict[str, np.ndarray]) -> Iterator[Problem]:
    absent = np.full_like(values["z_lens"], np.nan)
    outer, inner, ring, ratio = (
        values.get(k, absent) for k in ("theta_1", "theta_2", "theta_e", "radial_mag_ratio")
    )
    no_lensing = np.isnan(outer) & np.isnan(inner) & np.isnan(ring)
    required = dict.fromkeys(_REQUIRED, np.True_) | {
        "theta_1": ~np.isnan(inner) | no_lensing,
        "theta_2": ~np.isnan(outer),
        "theta_e": no_lensing & ("theta_1" not in values),
        "radial_mag_ratio_err": ~np.isnan(ratio),
    }
    for name, column in values.items():
        low, high, meaning = _LIMITS[name]
        yield (
            np.isnan(column) & required.get(name, False),
            name,
            f"the value is missing. Give {meaning}",
        )
        yield (
            (column < low) | (column > high),
            name,
            f"{{}} is outside {low} to {high}. Give {meaning}",
        )
    yield (
        values["z_source"] <= values["z_lens"],
        "z_source",
        "at {} the source is not behind the lens. Check both redshifts",
    )
    yield (
        np.abs(inner) > np.abs(outer),
        "theta_2",
        "at {} the inner image is outside the outer one. Are they swapped?",
    )
    yield (
        inner == 0,
        "theta_2",
        "an image cannot lie at the centre. Leave both empty and give theta_e",
    )


def _raise_for(
    problems: list[Problem], raw: RawTable, theirs: dict[str, str], names: list[str]
) -> None:
    first: dict[tuple[int, str], str] = {}
    for rows, name, message in problems:
        for row in np.flatnonzero(rows).tolist():
            first.setdefault((row, name), message)
    messages = []
    for (row, name), message in sorted(first.items())[:10]:
        notes = [names[row]] * ("name" in theirs) + (
            [f"line {raw.lines[row]}"] if raw.lines else []
        )
        where = f"row {row + 1}" + (f" ({', '.join(notes)})" if notes else "")
        column = name if column_key(theirs[name]) == name else f"{theirs[name]} ({name})"
        problem = message.format(raw.cells[theirs[name]].iloc[row])
        messages.append(
            f"{raw.origin}, {where}, column {column}: {problem}{'.' * (problem[-1] != '?')}"
        )
    if messages:
        raise InputError(
            "\n".join(messages + [f"There are {len(first) - 10:,} more."] * (len(first) > 10))
        )
