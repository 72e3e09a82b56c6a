"""A catalogue of cutouts, or an image store, in our names and units, with every row checked."""

import zlib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from sbi_lens.errors import some_of
from sbi_lens.imaging.data.cutout import LABELS
from sbi_lens.imaging.mocks.instrument import MAX_SUPERSAMPLING, PIXEL_SCALES
from sbi_lens.io.schema import MAX_LENSES, REDSHIFTS, Problem, Schema, names_a_store
from sbi_lens.io.tables import TableLike, check_rows

FILES = ("image", "noise", "psf", "mask")
KINEMATICS = (
    "sigma_v",
    "sigma_v_err",
    "sigma_v_seeing",
    "aperture_radius",
    "aperture_width",
    "aperture_length",
)
SOURCES = {"quasar": True, "galaxy": False, "": None}
_POSITIONS = [f"{axis}_{label}" for label in LABELS for axis in "xy"]
_DELAYS = [f"dt_{label}" for label in LABELS[1:]]
_LIMITS = {
    **REDSHIFTS,
    "pixel_scale": (*PIXEL_SCALES, "the side of a pixel, in arcsec"),
    "zero_point": (5, 50, "the AB magnitude of one count a second"),
    "psf_supersampling": (1, MAX_SUPERSAMPLING, "the PSF's samples along one side of a pixel"),
    **dict.fromkeys(_POSITIONS, (-60, 60, "arcsec from the cutout's centre")),
    **dict.fromkeys(_DELAYS, (-5000, 5000, "the arrival time minus that of image A, in days")),
    **{f"{name}_err": (1e-4, 1000, "a positive 1-sigma error, in days") for name in _DELAYS},
    "kappa_ext": (-0.5, 0.5, "the external convergence"),
    "kappa_ext_err": (0, 0.2, "its 1-sigma error, or 0 to fix it"),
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
}
_UNITS = dict.fromkeys(("pixel_scale", *_POSITIONS, *KINEMATICS[2:]), "arcsec")
_UNITS |= dict.fromkeys(KINEMATICS[:2], "km/s")
_UNITS |= {name + end: "d" for name in _DELAYS for end in ("", "_err")}
_DEFAULTS = {"kappa_ext": 0.0, "kappa_ext_err": 0.025}


def _needed(found: Collection[str]) -> dict[str, str]:
    timed = [name for name in _DELAYS if name in found or f"{name}_err" in found]
    placed = {name[-1] for name in _POSITIONS if name in found}
    names = [*FILES[:3], *(REDSHIFTS if timed else ()), *timed, *(f"{name}_err" for name in timed)]
    if "sigma_v" in found:
        slit = "aperture_width" in found or "aperture_length" in found
        names += [*REDSHIFTS, *KINEMATICS[1:3], *(KINEMATICS[4:] if slit else KINEMATICS[3:4])]
    return {name: name for name in (*names, *(f"{axis}_{k}" for k in placed for axis in "xy"))}


SCHEMA = Schema(
    _LIMITS,
    (*FILES, "source_type"),
    _needed,
    ("mask", "kappa_ext", "sigma_v", *_DELAYS, *_POSITIONS),
)


@dataclass(frozen=True)
class ImageCatalogue:
    origin: str
    table: pd.DataFrame  # `name`, and those other columns that were given
    warnings: list[str]
    folder: Path = Path()  # that file names are relative to
    store: str | None = None
    stamp: int = 0  # of what decides the store's rows
    true_h0: float | None = None

    def rows(self) -> list[dict]:
        """With every column, defaults filled in, and each file as a full path or empty."""
        table = self.table.reindex(columns=["name", *_LIMITS]).fillna(_DEFAULTS)
        for name in FILES:
            given = self.table.get(name, [""] * len(table))
            table[name] = [file and str((self.folder / file).absolute()) for file in given]
        table["source_type"] = [
            kind.casefold() for kind in self.table.get("source_type", [""] * len(table))
        ]
        return table.assign(row=range(len(table)), store=self.store, stamp=self.stamp).to_dict(
            "records"
        )


def read_image_catalogue(
    source: TableLike, columns: Mapping[str, str] | None = None
) -> ImageCatalogue:
    renames = SCHEMA.renames(columns)
    if names_a_store(source):
        return _read_store(source)
    read = SCHEMA.parse(SCHEMA.read(source, renames), renames)
    read.convert(_UNITS)
    read.check(_find_problems(read.values))
    table, warnings = read.table, read.warnings
    cells = table.reindex(columns=[*_POSITIONS, *_DELAYS]).notna()
    loose = sum(cells[name] & ~(cells["x_a"] & cells[f"x_{name[-1]}"]) for name in _DELAYS) > 0
    if np.any(loose):
        warnings.append(
            "A delay needs the positions of its image and of image A, so some were not used for "
            f"{some_of(table['name'][loose].tolist())}."
        )
    return ImageCatalogue(read.raw.origin, table, warnings, read.raw.folder)


def _read_store(path: TableLike) -> ImageCatalogue:
    from sbi_lens.imaging.mocks.cutouts import mock_values
    from sbi_lens.imaging.mocks.simulator import Universe
    from sbi_lens.runtime.store import Store

    store = Store.open(path).expect("images")
    check_rows(store.n_rows, MAX_LENSES, path)
    universe = store.attributes["simulator"]["universe"]
    parts = [pd.DataFrame(mock_values(Universe(**universe), block)) for block in store.blocks()]
    table = pd.concat(parts, ignore_index=True)
    table.insert(0, "name", [str(row + 1) for row in table.index])
    stamp = zlib.crc32(
        repr([store.attributes.get(k) for k in ("simulator", "seed", "device")]).encode()
    )
    place = str(store.path.absolute())
    return ImageCatalogue(str(path), table, [], store=place, stamp=stamp, true_h0=universe["h0"])


def _find_problems(values: dict[str, np.ndarray]) -> Iterator[Problem]:
    for name in FILES[:3]:
        yield values[name] == "", name, "the value is missing. Give a FITS file"
    given = {name: ~np.isnan(values[name]) for name in _LIMITS if name in values}
    required = {f"{name}_err": given[name] for name in _DELAYS if name in given}
    timed, absent = np.any(list(required.values()), axis=0), np.zeros(len(values["image"]), bool)
    measured, circle, width, length = (given.get(k, absent) for k in ("sigma_v", *KINEMATICS[3:]))
    required |= dict.fromkeys(REDSHIFTS, timed | measured) | dict.fromkeys(
        KINEMATICS[1:3], measured
    )
    slit = (width | length | (measured & ("aperture_radius" not in values))) & ~circle
    required |= {"aperture_radius": measured & ~slit} | dict.fromkeys(
        KINEMATICS[4:], measured & slit
    )
    yield (
        circle & (width | length),
        "aperture_radius",
        "this row also has a slit. Give one aperture",
    )
    if "source_type" in values:
        kinds = np.array([kind.casefold() for kind in values["source_type"]], object)
        unknown = np.array([kind not in SOURCES for kind in kinds])
        yield unknown, "source_type", "{!r} is neither quasar nor galaxy"
        yield (
            (kinds == "galaxy") & timed,
            "source_type",
            "a galaxy has no time delays. Write quasar",
        )
    for x, y in zip(_POSITIONS[::2], _POSITIONS[1::2], strict=True):
        required |= {x: given[y], y: given[x]} if x in given else {}
    yield from SCHEMA.problems(values, required)
