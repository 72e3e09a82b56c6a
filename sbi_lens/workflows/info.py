"""Reads and checks any input or artefact, and says what it holds."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from sbi_lens.analyses.catalogues.config import Config
from sbi_lens.analyses.estimators import load_estimator
from sbi_lens.analyses.loading import ConfigLike, load_as, load_config
from sbi_lens.errors import InputError, some_of
from sbi_lens.imaging.data.cutout import Cutout
from sbi_lens.io import catalogue, distance_tables, image_catalogue
from sbi_lens.io.column_names import column_key
from sbi_lens.io.results import load_result, whole
from sbi_lens.io.run_layout import RUN_RECORD
from sbi_lens.io.schema import MAX_LENSES, Schema, names_a_store
from sbi_lens.io.tables import RawTable, TableLike, read_table
from sbi_lens.runtime.devices import CPU
from sbi_lens.runtime.files import read_json
from sbi_lens.runtime.formats import check_header
from sbi_lens.runtime.output import SUMMARY

_LISTED_CUTOUTS = 200  # --json has all


@dataclass(frozen=True)
class Info:
    text: str
    content: dict[str, Any]  # plain values, ready for JSON

    def __repr__(self) -> str:
        return self.text

    def without(self, options: dict[str, Any]) -> "Info":
        """With a line for each of these options that was given, though it has no use here."""
        unused = (f"Warning: {name} was not used." for name, value in options.items() if value)
        return Info("\n".join([self.text, *unused]), self.content)


def info(
    source: TableLike, *, columns: Mapping[str, str] | None = None, config: ConfigLike = None
) -> Info:
    """Describe a catalogue, config, store, estimator, result or run."""
    if described := _describe_other(source):
        return described.without({"--column": columns, "--config": config})
    kind, source = _kind_of_table(source, columns or {})
    if kind is image_catalogue.SCHEMA:
        described = _describe_cutouts(image_catalogue.read_image_catalogue(source, columns))
    elif kind is distance_tables.SCHEMA:
        read = distance_tables.read_distances(source, columns)[0]
        described = _describe_table(read.raw.origin, "distance table", read.table, read.warnings)
    else:
        found = catalogue.read_catalogue(source, columns, load_as(Config, config).model)
        return _describe_table(found.origin, "catalogue", found.table, found.warnings)
    return described.without({"--config": config})


def _describe_other(source: TableLike) -> Info | None:
    """Anything but a table."""
    if names_a_store(source):
        return _describe_store(source)
    if not isinstance(source, str | Path):
        return None
    if (path := Path(source)).is_dir():
        return _describe_folder(path)
    if path.suffix.lower() == ".toml":
        return _as_json(f"{path}: a config", load_config(path).model_dump(mode="json"))
    return _describe_estimator(path) if _is_safetensors(path) else None


def _kind_of_table(source: TableLike, columns: Mapping[str, str]) -> tuple[Schema, RawTable]:
    """The kind with the most of the table's columns, and the table as read."""
    kinds = (catalogue.SCHEMA, image_catalogue.SCHEMA, distance_tables.SCHEMA)
    expected = [*filter(None, columns.values()), *(name for kind in kinds for name in kind.columns)]
    table = read_table(source, expected, MAX_LENSES)
    present = {column_key(name) for name in (*columns, *table.cells)}
    return max(kinds, key=lambda kind: len(present & set(kind.columns))), table


def _describe_cutouts(found: image_catalogue.ImageCatalogue) -> Info:
    from sbi_lens.io.cutouts import open_lens

    problems, cutouts, lenses = [], [], found.lenses()
    for lens in lenses:
        try:
            cutouts += [{"name": lens["name"]} | _facts(b) for b in open_lens(lens, CPU).bands]
        except InputError as error:
            problems.append(f"{found.origin}, row {lens['row'] + 1} ({lens['name']}): {error}")
    if problems:
        raise InputError("\n".join([some_of(problems, separator="\n"), *found.warnings]))
    read = _describe_table(found.origin, "cutout catalogue", found.table, [], len(lenses))
    table = pd.DataFrame(cutouts).replace("", None).dropna(axis=1, how="all").fillna("")
    lines = [
        read.text,
        table.to_string(index=False, max_rows=_LISTED_CUTOUTS, float_format="{:.4g}".format),
    ]
    lines += [f"Warning: {warning}" for warning in found.warnings]
    return Info("\n".join(lines), read.content | {"cutouts": cutouts})


def _facts(band: Cutout) -> dict[str, Any]:
    origin = band.origin
    return {
        "band": origin.band,
        "pixels": "{} x {}".format(*origin.shape),
        "pixel_scale": band.pixel_scale,
        "zero_point": band.file_zero_point,
        "noise": origin.noise_kind,
        "used": float(band.good.float().mean()),
        "other_bands": " ".join(origin.other_bands),
    }


def _describe_estimator(path: Path) -> Info:
    estimator = load_estimator(path)
    content = estimator.design | estimator.provenance
    return _as_json(f"{path}: an estimator for {estimator.reads}", content)


def _describe_table(
    origin: str, kind: str, table: pd.DataFrame, warnings: list[str], lenses: int = 0
) -> Info:
    lines, numbers = (
        [f"{origin}: a {kind} of {lenses or len(table):,} lenses"],
        table.select_dtypes("number"),
    )
    if not numbers.empty:
        ranges = numbers.agg(["count", "min", "median", "max"]).T.astype({"count": int})
        lines.append(ranges.to_string(float_format="{:.4g}".format))
    lines += [f"Warning: {warning}" for warning in warnings]
    return Info("\n".join(lines), table.astype(object).where(table.notna(), None).to_dict("list"))


def _describe_store(source: TableLike) -> Info:
    from sbi_lens.runtime.store import Store

    store = Store.open(source)
    store.verify()
    return Info(f"{store}\nColumns: {', '.join(store.attributes['columns'])}", store.attributes)


def _describe_folder(path: Path) -> Info:
    summary = read_json(path / SUMMARY) if (path / SUMMARY).exists() else {}
    if (path / RUN_RECORD).exists():
        record = read_json(path / RUN_RECORD)
        check_header(record, "run", path)
        state = "a finished" if summary else "an unfinished"
        return _as_json(f"{path}: {state} run", record)
    if summary.get("kind") == "calibration":
        from sbi_lens.workflows.calibrate import CalibrationResult

        check_header(summary, "calibration", path)
        with whole(path, "calibration"):
            return Info(str(CalibrationResult(path, summary)), summary)
    if (path / SUMMARY).exists():
        result = load_result(path)
        return Info(str(result), result.summary)
    raise InputError(f"{path} is a folder that holds no store, result or run.")


def _is_safetensors(path: Path) -> bool:
    """The format opens with the 8-byte length of a JSON header, whatever the file is called."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(9)[4:] == b"\0\0\0\0{"


def _as_json(title: str, content: dict[str, Any]) -> Info:
    return Info(f"{title}\n{json.dumps(content, indent=2)}", content)
