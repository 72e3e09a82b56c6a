"""Every stored artefact starts with its kind and the version of its format."""

from typing import Any, Literal

from sbi_lens.errors import InputError
from sbi_lens.version import VERSION

Kind = Literal["store", "estimator", "result", "run", "checkpoint", "calibration", "output"]
_VERSIONS: dict[Kind, int] = {
    "store": 1,
    "estimator": 1,
    "result": 1,
    "run": 1,
    "checkpoint": 1,
    "calibration": 1,
    "output": 1,
}


def header(kind: Kind) -> dict[str, Any]:
    return {"kind": kind, "format_version": _VERSIONS[kind], "sbi_lens_version": VERSION}


def is_kind(record: dict[str, Any], kind: Kind) -> bool:
    stamped = isinstance(record.get("format_version"), int) and "sbi_lens_version" in record
    return stamped and record.get("kind") == kind


def check_header(record: dict[str, Any], kind: Kind, path: object) -> None:
    if not is_kind(record, kind):
        raise InputError(f"{path} is not an sbi_lens {kind}.")
    if record["format_version"] > _VERSIONS[kind]:
        raise InputError(
            f"{path} was written by sbi_lens {record['sbi_lens_version']}, in a newer format. "
            "Upgrade sbi_lens to open it."
        )
