"""The columns of a velocity dispersion, and files with one for each of several apertures."""

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from sbi_lens.errors import InputError
from sbi_lens.io.arrays import read_covariance
from sbi_lens.io.schema import Parsed, Problem, Schema, given

MAX_APERTURES = 50
LIMITS = {
    "sigma_v": (30, 800, "the velocity dispersion, in km/s"),
    "sigma_v_err": (0.5, 300, "a positive 1-sigma error, in km/s"),
    "sigma_v_seeing": (0, 5, "the seeing's FWHM for the dispersion, in arcsec"),
    "aperture_radius": (
        0.02,
        30,
        "the radius of a round aperture, or else aperture_width and aperture_length, in arcsec",
    ),
    "aperture_width": (0.02, 60, "a slit's width, in arcsec"),
    "aperture_length": (0.02, 60, "the length of the slit that was summed, in arcsec"),
    "aperture_inner_radius": (0, 30, "the inner radius of a radial bin, in arcsec"),
}
FILES = ("kinematics", "sigma_v_covariance")
UNITS = dict.fromkeys(LIMITS, "arcsec") | {"sigma_v": "km/s", "sigma_v_err": "km/s"}
SERVES = dict.fromkeys([*LIMITS][1:], "sigma_v")
_ALWAYS, _SLIT = ("sigma_v_err", "sigma_v_seeing"), ("aperture_width", "aperture_length")


def needed(found: Collection[str]) -> list[str]:
    if "sigma_v" not in found:
        return []
    return [*_ALWAYS, *(_SLIT if any(name in found for name in _SLIT) else ["aperture_radius"])]


def measured(values: dict[str, np.ndarray]) -> np.ndarray:
    """Which rows have dispersions, in their cells or in a file."""
    return given(values, "sigma_v") | given(values, "kinematics")


def required(values: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """For which rows each column is."""
    own, circle, width, length = (given(values, k) for k in ("sigma_v", "aperture_radius", *_SLIT))
    slit = (width | length | ("aperture_radius" not in values)) & ~circle
    found = dict.fromkeys(_ALWAYS, own) | {"aperture_radius": own & ~slit}
    return found | dict.fromkeys(_SLIT, own & slit)


def problems(values: dict[str, np.ndarray]) -> Iterator[Problem]:
    slit, file = given(values, _SLIT[0]) | given(values, _SLIT[1]), given(values, "kinematics")
    both = given(values, "aperture_radius") & slit
    yield both, "aperture_radius", "this row also has a slit. Give one aperture"
    yield file & given(values, "sigma_v"), "sigma_v", "this row also has a file. Move it into that"
    loose = given(values, "sigma_v_covariance") & ~file
    yield loose, "sigma_v_covariance", "it is for the apertures of a file in column kinematics"
    if "aperture_inner_radius" in values:
        inner = values["aperture_inner_radius"]
        inside = (inner > 0) & ~(inner < values.get("aperture_radius", np.nan))
        yield inside, "aperture_inner_radius", "{} must be less than an aperture_radius"


def apertures_of(read: Parsed) -> list[list[dict[str, Any]] | None]:
    """For each row with a file, that file's rows, each with its row of any `covariance`."""
    folder, found = read.raw.folder, []
    for name, file, matrix in read.table.reindex(columns=["name", *FILES], fill_value="").values:
        rows = _read_apertures(str(folder / file), with_errors=not matrix) if file else None
        if len(rows or ()) > MAX_APERTURES:
            raise InputError(f"{file} has over {MAX_APERTURES} apertures. Bin them radially.")
        if rows and matrix:
            errors = np.array([row.get("sigma_v_err", np.nan) for row in rows])
            covariance = read_covariance(folder / matrix, f"the covariance of {name}", errors)
            for n, line in enumerate(covariance.tolist()):
                rows[n] |= {"covariance": line, "sigma_v_err": line[n] ** 0.5}
        found.append(rows)
    return found


def _read_apertures(path: str, with_errors: bool) -> list[dict[str, Any]]:
    def columns(found: Collection[str]) -> dict[str, str]:
        names = ["sigma_v", *needed([*found, "sigma_v"])]
        return {name: name for name in names if with_errors or name != "sigma_v_err"}

    schema = Schema(LIMITS, (), columns)
    read = schema.parse(schema.read(path, {}), {})
    read.convert(UNITS)
    wanted = required(read.values) | {"sigma_v": True, "sigma_v_err": with_errors}
    read.check([*problems(read.values), *schema.problems(read.values, wanted)])
    if len(unused := read.others.select_dtypes("number").columns):
        raise InputError(f"{path} has a column {unused[0]}, which would not be used. Remove it.")
    rows = read.table.drop(columns="name").to_dict("records")
    return [{str(k): v for k, v in row.items() if np.isfinite(v)} for row in rows]
