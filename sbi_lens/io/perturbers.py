"""Tables of galaxies whose mass a lens's model is to hold, with a prior on each."""

from collections.abc import Collection, Mapping

import numpy as np
import pandas as pd

from sbi_lens.errors import InputError
from sbi_lens.imaging.data.registration import Origin
from sbi_lens.io.schema import Parsed, Schema

COLUMN, MAX_PERTURBERS = "perturber_table", 20
_PLACES = (("x", "y"), ("ra", "dec"))
_LIMITS = {
    **dict.fromkeys(_PLACES[0], (-300, 300, "arcsec from the cutout's centre")),
    "ra": (0, 360, "the right ascension, in degrees"),
    "dec": (-90, 90, "the declination, in degrees"),
    "theta_e": (0, 30, "the Einstein radius for the lens's source, in arcsec"),
    "theta_e_err": (0, 30, "its 1-sigma error in arcsec, or 0 to fix it"),
}
_UNITS = dict.fromkeys(_LIMITS, "arcsec") | dict.fromkeys(_PLACES[1], "deg")
_FARTHEST = 300.0  # arcsec


def _needed(found: Collection[str]) -> dict[str, str]:
    on_sky = "x" not in found and "y" not in found and ("ra" in found or "dec" in found)
    return {name: name for name in (*_PLACES[on_sky], "theta_e", "theta_e_err")}


def perturbers_in(read: Parsed, lens_of: np.ndarray) -> list[list[dict[str, float]]]:
    """For each row of a catalogue, its file's rows. One that several bands name counts once."""
    files = read.values.get(COLUMN, np.full(len(lens_of), ""))
    again = pd.DataFrame({"lens": lens_of, "file": files}).duplicated().to_numpy()
    return [
        _read(str(read.raw.folder / file)) if file else [] for file in np.where(again, "", files)
    ]


def _read(path: str) -> list[dict[str, float]]:
    schema = Schema(_LIMITS, (), _needed)
    read = schema.parse(schema.read(path, {}), {})
    read.convert(_UNITS)
    names = list(_needed(read.values))
    read.check(schema.problems(read.values, dict.fromkeys(names, True)))
    if len(read.names) > MAX_PERTURBERS:
        raise InputError(f"{path} has over {MAX_PERTURBERS} rows. Put the farthest in kappa_ext.")
    return [dict(zip(names, row, strict=True)) for row in read.table[names].to_numpy().tolist()]


def placed(perturber: Mapping[str, float], origin: Origin, scale: float) -> complex:
    """In arcsec along a cutout's pixels."""
    if "x" in perturber:
        return complex(perturber["x"], perturber["y"])
    if origin.middle is None:
        raise InputError("its perturbers have ra and dec, but its image has no WCS. Give x and y.")
    offset = origin.offset_of(perturber["ra"], perturber["dec"])
    if abs(offset) > _FARTHEST:
        raise InputError(f"a perturber lies {abs(offset):.0f} arcsec away. Check its ra and dec.")
    return scale * complex(*np.linalg.solve(origin.to_sky, [offset.real, offset.imag]))
