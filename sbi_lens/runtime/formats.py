"""Every stored artefact starts with its kind and the version of its format."""

from typing import Any, Literal

from sbi_lens.errors import InputError
from sbi_lens.version import VERSION

Kind = Literal["store", "estimator", "result", "run", "checkpoint", "calibration"]
_VERSIONS: dict[Kind, int] = {
    "store": 1,
    "estimator": 1,
    "result": 1,
    "run": 1,
    "checkpoint": 1,
    "calibration": 1,
}


def header(kind: Kind) -> dict[str, Any]:
    return {"kind": kind, "format_version": _VERSIONS[kind], "sbi_lens_version": VERSION}


def check_header(record: dict[str, Any], kind: Kind, path: object) -> None:
    if record.get("kind") != kind:
        raise InputError(f"{path} is not an sbi_lens {kind}.")
    if record["format_version"] > _VERSIONS[kind]:
        raise InputError(
            f"{path} was written by sbi_lens {record['sbi_lens_version']}, in a newer format. "
            "Upgrade sbi_lens to open it."
        )
