"""A result folder on disk."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pandas as pd

from sbi_lens.cosmography.result import LensResult
from sbi_lens.errors import InputError
from sbi_lens.inference.posterior import Pointwise, Posterior
from sbi_lens.inference.results import ObjectsResult
from sbi_lens.population.checks import Check
from sbi_lens.population.result import PopulationResult
from sbi_lens.runtime.files import json_text, read_json
from sbi_lens.runtime.formats import check_header, header
from sbi_lens.runtime.output import REPORT, SUMMARY

POSTERIOR, LENSES, CHECKS = "posterior.nc", "lenses.csv", "checks.json"
FILES = (SUMMARY, REPORT, POSTERIOR, LENSES)  # of every result
AnyResult = PopulationResult | LensResult | ObjectsResult

# A spreadsheet runs a cell that starts with one of these, unless an apostrophe comes first.
_FORMULA = re.compile(r"^(?='*[=+\-@])")
_ESCAPED = re.compile(r"^'(?='*[=+\-@])")


def versions() -> dict[str, str]:
    return {name: version(name) for name in ("sbi-lens", "torch", "sbi", "emcee", "numpy", "zarr")}


def save_result(
    result: AnyResult,
    report: str,
    staged: Callable[[str], Path],
    pointwise: Pointwise | None = None,
) -> None:
    """To the paths that `staged` gives. The summary goes last: a folder that has one is whole."""
    described = {key: result.summary[key] for key in ("describes",) if key in result.summary}
    result.posterior.save(staged(POSTERIOR), header("result") | described, pointwise)
    # What the user's catalogue held keeps every digit.
    exact = {
        name: object
        for name, kind in result.summary.get("carried", {}).items()
        if kind == "float64"
    }
    escaped = _with_text(result.lenses, lambda text: _FORMULA.sub("'", text))
    escaped = escaped.astype({_FORMULA.sub("'", name): kind for name, kind in exact.items()})
    table = escaped.to_csv(index=False, float_format="%.6g", lineterminator="\n")
    texts = {LENSES: table, REPORT: report}
    if isinstance(result, PopulationResult):
        texts[CHECKS] = json_text({name: asdict(check) for name, check in result.checks.items()})
    for name, text in (texts | {SUMMARY: json_text(result.summary)}).items():
        staged(name).write_text(text, encoding="utf-8")


def _with_text(table: pd.DataFrame, change: Callable[[str], str]) -> pd.DataFrame:
    """With the header and every cell of text changed."""
    table = table.copy()
    for name in table.select_dtypes(exclude=["number", "bool"]):
        table[name] = table[name].map(lambda cell: change(cell) if isinstance(cell, str) else cell)
    return table.rename(columns=change)


def load_result(path: str | Path) -> AnyResult:
    """Opens a folder written by any fit."""
    folder = Path(path)
    if not (folder / SUMMARY).is_file():
        raise InputError(f"{folder} is not a whole result: it has no {SUMMARY}.")
    summary = read_json(folder / SUMMARY)
    check_header(summary, "result", folder)
    with whole(folder, "result"):
        result = _opened(folder, summary)
        str(result)  # which reads every part of the summary
    return result


@contextmanager
def whole(folder: Path, kind: str) -> Iterator[None]:
    """For reading a folder whose files may have lost parts."""
    try:
        yield
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(
            f"{folder} is not a whole {kind}: {cause}. Run its command again with --overwrite."
        ) from None


def _opened(folder: Path, summary: dict[str, Any]) -> AnyResult:
    posterior = Posterior.load(folder / POSTERIOR, summary["diagnostics"])
    texts = [name for name, kind in summary.get("carried", {}).items() if kind in ("object", "str")]
    kinds = {_FORMULA.sub("'", name): str for name in ("name", "bands", *texts)}
    lenses = pd.read_csv(folder / LENSES, dtype=kinds, keep_default_na=False, na_values=[""])
    lenses = _with_text(lenses, lambda text: _ESCAPED.sub("", text))
    if summary.get("analysis") == "custom":
        return ObjectsResult(folder, summary, posterior, lenses)
    if "analysis" in summary:
        return LensResult(folder, summary, posterior, lenses.astype({"n_images": "Int64"}))
    checks = {name: Check(**check) for name, check in read_json(folder / CHECKS).items()}
    return PopulationResult(folder, summary, posterior, lenses, checks)


def load_as_result[Result: (PopulationResult, LensResult)](
    kind: type[Result], folder: Path
) -> Result:
    result = load_result(folder)
    if not isinstance(result, kind):
        raise InputError(f"{folder} holds the result of another kind of fit.")
    return result
