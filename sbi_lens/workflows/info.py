"""Reads and checks any input or artefact, and says what it holds."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sbi_lens.engine.files import read_json
from sbi_lens.engine.formats import check_header
from sbi_lens.errors import InputError
from sbi_lens.workflows.catalogue import read_catalogue
from sbi_lens.workflows.config import ConfigLike, load_config
from sbi_lens.workflows.results import RUN_RECORD, SUMMARY, load_result
from sbi_lens.workflows.tables import TableLike


@dataclass(frozen=True)
class Info:
    text: str
    content: dict[str, Any]  # plain values, ready for JSON

    def __str__(self) -> str:
        return self.text


def info(
    source: TableLike, *, columns: Mapping[str, str] | None = None, config: ConfigLike = None
) -> Info:
    """Describe a catalogue, config, store, estimator, result or run."""
    path = Path(source) if isinstance(source, str | Path) else None
    if path and path.is_dir():
        return _describe_folder(path)
    if path and path.suffix.lower() == ".toml":
        return _as_json(f"{path}: a config", load_config(path).model_dump(mode="json"))
    if path and _is_safetensors(path):
        from sbi_lens.engine.estimator import Estimator

        estimator = Estimator.load(path)
        content = {"architecture": estimator.architecture.model_dump(), **estimator.provenance}
        return _as_json(f"{path}: an estimator", content | {"ranges": estimator.ranges})

    catalogue = read_catalogue(source, columns, load_config(config).model)
    table = catalogue.table
    ranges = (
        table.drop(columns="name").agg(["count", "min", "median", "max"]).T.astype({"count": int})
    )
    lines = [
        f"{catalogue.origin}: a catalogue of {len(table):,} lenses",
        ranges.to_string(float_format="{:.4g}".format),
    ]
    lines += [f"Warning: {warning}" for warning in catalogue.warnings]
    return Info("\n".join(lines), table.astype(object).where(table.notna(), None).to_dict("list"))


def _describe_folder(path: Path) -> Info:
    if (path / "zarr.json").exists():
        from sbi_lens.engine.store import Store

        store = Store.open(path)
        for _ in store.blocks():  # reading a block checks it
            pass
        return Info(f"{store}\nColumns: {', '.join(store.attributes['columns'])}", store.attributes)
    if (path / RUN_RECORD).exists():
        record = read_json(path / RUN_RECORD)
        check_header(record, "run", path)
        state = "a finished" if (path / SUMMARY).exists() else "an unfinished"
        return _as_json(f"{path}: {state} run", record)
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
