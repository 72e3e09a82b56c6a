"""A result folder on disk."""

import re
from collections.abc import Callable
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import TypeVar

import pandas as pd

from sbi_lens.cosmography.result import LensResult
from sbi_lens.errors import InputError
from sbi_lens.inference.posterior import Posterior
from sbi_lens.inference.results import REPORT, SUMMARY
from sbi_lens.population.checks import Check
from sbi_lens.population.result import PopulationResult
from sbi_lens.runtime.files import check_writable, read_json, replacing, write_json, write_text
from sbi_lens.runtime.formats import check_header, header

RUN_RECORD = "run.json"
_POSTERIOR, _LENSES, _CHECKS = "posterior.nc", "lenses.csv", "checks.json"
FILES = (SUMMARY, REPORT, _POSTERIOR, _LENSES, _CHECKS)
Result = TypeVar("Result", PopulationResult, LensResult)

# A spreadsheet runs a cell that starts with one of these, unless an apostrophe comes first.
_FORMULA = re.compile(r"^(?='*[=+\-@])")
_ESCAPED = re.compile(r"^'(?='*[=+\-@])")


def versions() -> dict[str, str]:
    return {name: version(name) for name in ("sbi-lens", "torch", "sbi", "emcee", "numpy", "zarr")}


def check_destination(folder: Path, overwrite: bool, source: object) -> None:
    for path in (folder / name for name in FILES):
        if isinstance(source, str | Path) and path.resolve() == Path(source).resolve():
            raise InputError(
                f"The results would replace the input, {source}. Choose another --out."
            )
        check_writable(path, overwrite)


def save_result(result: PopulationResult | LensResult, report: str) -> None:
    """The summary goes last: a folder that has one is whole. Other files there are left alone."""
    folder = result.path
    (folder / SUMMARY).unlink(missing_ok=True)
    with replacing(folder / _POSTERIOR) as partial:
        result.posterior.save(partial, header("result"))
    # What the user's catalogue held keeps every digit.
    exact = {
        name: object
        for name, kind in result.summary.get("carried", {}).items()
        if kind == "float64"
    }
    escaped = _with_text(result.lenses, lambda text: _FORMULA.sub("'", text))
    escaped = escaped.astype({_FORMULA.sub("'", name): kind for name, kind in exact.items()})
    table = escaped.to_csv(index=False, float_format="%.6g", lineterminator="\n")
    write_text(folder / _LENSES, table)
    if isinstance(result, PopulationResult):
        write_json(folder / _CHECKS, {name: asdict(check) for name, check in result.checks.items()})
    write_text(folder / REPORT, report)
    write_json(folder / SUMMARY, result.summary)


def _with_text(table: pd.DataFrame, change: Callable[[str], str]) -> pd.DataFrame:
    """With the header and every cell of text changed."""
    table = table.copy()
    for name in table.select_dtypes(exclude=["number", "bool"]):
        table[name] = table[name].map(lambda cell: change(cell) if isinstance(cell, str) else cell)
    return table.rename(columns=change)


def load_result(path: str | Path) -> PopulationResult | LensResult:
    """Opens a folder written by any fit."""
    folder = Path(path)
    try:
        summary = read_json(folder / SUMMARY)
        check_header(summary, "result", folder)
        posterior = Posterior.load(folder / _POSTERIOR, summary["diagnostics"])
        texts = [
            name for name, kind in summary.get("carried", {}).items() if kind in ("object", "str")
        ]
        kinds = {_FORMULA.sub("'", name): str for name in ("name", "bands", *texts)}
        lenses = pd.read_csv(folder / _LENSES, dtype=kinds, keep_default_na=False, na_values=[""])
        lenses = _with_text(lenses, lambda text: _ESCAPED.sub("", text))
        if "analysis" in summary:
            return LensResult(folder, summary, posterior, lenses.astype({"n_images": "Int64"}))
        checks = {name: Check(**check) for name, check in read_json(folder / _CHECKS).items()}
    except InputError:
        raise
    except (OSError, ValueError) as error:
        raise InputError(
            f"{folder} is not a whole result: {error}. Run the fit again with --overwrite."
        ) from None
    return PopulationResult(folder, summary, posterior, lenses, checks)


def load_as_result(kind: type[Result], folder: Path) -> Result:
    result = load_result(folder)
    if not isinstance(result, kind):
        raise InputError(f"{folder} holds the result of another kind of fit.")
    return result
