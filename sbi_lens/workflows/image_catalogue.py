"""A catalogue of cutouts, or an image store, in our names and units, with every row checked."""

import zlib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from sbi_lens.errors import some_of
from sbi_lens.imaging.cutout import LABELS
from sbi_lens.imaging.instrument import MAX_SUPERSAMPLING, PIXEL_SCALES
from sbi_lens.workflows.schema import MAX_LENSES, REDSHIFTS, Problem, Schema, names_a_store
from sbi_lens.workflows.tables import TableLike, check_rows

FILES = ("image", "noise", "psf", "mask")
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
}
_UNITS = dict.fromkeys(("pixel_scale", *_POSITIONS), "arcsec")
_UNITS |= {name + end: "d" for name in _DELAYS for end in ("", "_err")}
_DEFAULTS = {"kappa_ext": 0.0, "kappa_ext_err": 0.025}


def _needed(found: Collection[str]) -> dict[str, str]:
    timed = [name for name in _DELAYS if name in found or f"{name}_err" in found]
    placed = {name[-1] for name in _POSITIONS if name in found}
    names = [*FILES[:3], *(REDSHIFTS if timed else ()), *timed, *(f"{name}_err" for name in timed)]
    return {name: name for name in (*names, *(f"{axis}_{k}" for k in placed for axis in "xy"))}


SCHEMA = Schema(_LIMITS, FILES, _needed, ("mask", "kappa_ext", *_DELAYS, *_POSITIONS))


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
    folder = Path(source).parent if isinstance(source, str | Path) else Path()
    return ImageCatalogue(read.raw.origin, table, warnings, folder)


def _read_store(path: TableLike) -> ImageCatalogue:
    from sbi_lens.engine.store import Store

    store = Store.open(path).expect("images")
    check_rows(store.n_rows, MAX_LENSES, path)
    universe = store.attributes["simulator"]["universe"]
    parts = [pd.DataFrame({k: block[k].numpy() for k in REDSHIFTS}) for block in store.blocks()]
    table = pd.concat(parts, ignore_index=True).assign(kappa_ext_err=universe["kappa_ext_err"])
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
    required |= dict.fromkeys(REDSHIFTS, np.any(list(required.values()), axis=0))
    for x, y in zip(_POSITIONS[::2], _POSITIONS[1::2], strict=True):
        required |= {x: given[y], y: given[x]} if x in given else {}
    yield from SCHEMA.problems(values, required)
