"""Which files are certainly ours, in a folder that has no list of them.

Releases up to 0.3.0 kept none, and a copy of a folder may leave out hidden files.
"""

from contextlib import suppress
from pathlib import Path
from typing import Any

from sbi_lens.cosmography.blinding import MARK, NOTICE, SEALED
from sbi_lens.cosmography.lens_files import ARRAYS, RECEIPTS, SETTINGS
from sbi_lens.errors import InputError
from sbi_lens.io import run_layout
from sbi_lens.io.results import CHECKS, LENSES, POSTERIOR
from sbi_lens.io.run_layout import RUN_RECORD
from sbi_lens.runtime.files import json_or_empty
from sbi_lens.runtime.formats import is_kind
from sbi_lens.runtime.output import REPORT, SUMMARY, Names
from sbi_lens.runtime.tensor_files import holds_tensors


def recognise(folder: Path) -> Names:
    summary, own = json_or_empty(folder / SUMMARY), dict[str, int]()
    if any(is_kind(summary, kind) for kind in ("result", "calibration", "run")):
        own |= {SUMMARY: 1, REPORT: 1}
    elif b"<footer>" in (page := _content(folder / REPORT)):
        own[REPORT] = b"sbi_lens" in page.rpartition(b"<footer>")[2]
    if is_kind(summary, "result") or b"sbi_lens_version" in _content(folder / POSTERIOR):
        own |= {POSTERIOR: 1, LENSES: _content(folder / LENSES).startswith(b"name,status,")}
        own[CHECKS] = "analysis" not in summary and _holds_checks(folder / CHECKS)
        own[SUMMARY] = not summary or SUMMARY in own  # one that is damaged is the result's too
    own[MARK] = _content(folder / MARK) == NOTICE.encode()
    own[SEALED] = own[MARK] or bool(own.get(POSTERIOR))
    if "estimator_crc32" in json_or_empty(folder / SETTINGS):
        own[SETTINGS] = 1
        own[RECEIPTS] = _length(folder, RECEIPTS, lambda path: "input" in json_or_empty(path))
        own[ARRAYS] = _length(folder, ARRAYS, lambda path: holds_tensors(path, "result"))
    if "estimator_crc32" in json_or_empty(folder / run_layout.SURVEY_SETTINGS):
        own[run_layout.SURVEY_SETTINGS] = 1
        own[run_layout.SURVEYS] = _length(
            folder, run_layout.SURVEYS, lambda path: {"truth", "refused"} & set(json_or_empty(path))
        )
    if is_kind(run := json_or_empty(folder / RUN_RECORD), "run"):
        own |= _of_run(folder, run.get("settings", {}))
    there = (name for name in own if "{}" in name or (folder / name).exists())
    return {name: int(own[name]) for name in there if own[name]}


def _of_run(folder: Path, settings: dict[str, Any]) -> dict[str, int]:
    from sbi_lens.io.catalogue import store_as_csv

    own = dict(run_layout.names_for(settings))
    for name, kind in run_layout.NETWORKS.items():
        own[name] = name in own and holds_tensors(folder / name, kind)
    if own.pop(run_layout.CATALOGUE, None):
        with suppress(InputError):
            written = store_as_csv(folder / run_layout.SURVEY).encode()
            own[run_layout.CATALOGUE] = _content(folder / run_layout.CATALOGUE) == written
    return {name: count for name, count in own.items() if name not in (SUMMARY, REPORT)}


def _length(folder: Path, series: str, is_ours: Any) -> int:
    """Up to the last file of ours, but not past one of another's."""
    found = (path for path in folder.glob(series.format("*")) if path.stem.isdecimal())
    length = 0
    for number, path in sorted((int(path.stem), path) for path in found):
        if path.stat().st_size and not is_ours(path):  # a crash of the machine leaves empty ones
            break
        length = number + 1
    return length


def _holds_checks(path: Path) -> bool:
    checks = json_or_empty(path)
    listed = all(isinstance(check, dict) and "predicted" in check for check in checks.values())
    return listed and (bool(checks) or _content(path).strip() == b"{}")


def _content(path: Path) -> bytes:
    return path.read_bytes() if path.is_file() else b""
