"""A catalogue of cutouts, or an image store, in our names and units, with every row checked."""

import zlib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from sbi_lens.errors import some_of
from sbi_lens.imaging.data.cutout import LABELS
from sbi_lens.imaging.mocks.instrument import MAX_SUPERSAMPLING, PIXEL_SCALES
from sbi_lens.io import dispersions, perturbers
from sbi_lens.io.delay_errors import COVARIANCE, DELAYS, fold_covariances, fold_limits
from sbi_lens.io.schema import (
    MAX_LENSES,
    REDSHIFTS,
    Parsed,
    Problem,
    Schema,
    check_no_renames,
    given,
    names_a_store,
    repeats,
)
from sbi_lens.io.tables import TableLike, check_rows
from sbi_lens.io.units import MAGNITUDE

FILES = ("image", "noise", "psf", "mask", "psf_noise")
SOURCES = {"quasar": True, "galaxy": False, "": None}
_CHOICES = {
    "source_type": ("quasar", "galaxy"),
    "noise_kind": ("sigma", "variance", "weight"),
    "mask_marks": ("good", "bad"),
}
MAX_BANDS = 12
_POSITIONS = [f"{axis}_{label}" for label in LABELS for axis in "xy"]
_DELAY_ERRORS = {name + end: name for name in DELAYS for end in ("_err", "_plus", "_minus")}
_LIMITS = {
    **REDSHIFTS,
    "pixel_scale": (*PIXEL_SCALES, "the side of a pixel, in arcsec"),
    "zero_point": (5, 50, "the AB magnitude of one count a second"),
    "psf_supersampling": (1, MAX_SUPERSAMPLING, "the PSF's samples along one side of a pixel"),
    "theta_e_guess": (0.1, 4.5, "a rough Einstein radius, in arcsec"),
    **dict.fromkeys(_POSITIONS, (-60, 60, "arcsec from the cutout's centre")),
    **dict.fromkeys(DELAYS, (-5000, 5000, "its arrival time minus that of image A, in days")),
    **dict.fromkeys(_DELAY_ERRORS, (1e-4, 1000, "a positive 1-sigma error, in days")),
    "kappa_ext": (-0.5, 0.5, "the external convergence"),
    "kappa_ext_err": (0, 0.2, "its 1-sigma error, or 0 to fix it"),
    **dispersions.LIMITS,
}
_UNITS = dict.fromkeys(("pixel_scale", "theta_e_guess", *_POSITIONS), "arcsec") | dispersions.UNITS
_UNITS |= dict.fromkeys((*DELAYS, *_DELAY_ERRORS), "d") | {"zero_point": MAGNITUDE}
# Of the lens and not of one band, so that any of its rows may give them.
_SHARED = [*REDSHIFTS, *dispersions.LIMITS, *dispersions.FILES, "kappa_ext", "kappa_ext_err"]
_SHARED += ["theta_e_guess", "source_type"]
_REFERENCE = "delays_from"  # the number of an image's label, where a table has any but A
_CONTENTS = ("apertures", "delay_correlation", "perturbers")  # of the files that a row names
_DEFAULTS = {"kappa_ext": 0.0, "kappa_ext_err": 0.025, _REFERENCE: 0}


def _needed(found: Collection[str]) -> dict[str, str]:
    timed = [k for k in DELAYS if any(_DELAY_ERRORS.get(name, name) == k for name in found)]
    skewed = [k for k in timed if f"{k}_plus" in found or f"{k}_minus" in found]
    errors = [f"{name}_err" for name in timed if name not in skewed and COVARIANCE not in found]
    # The image that delays are counted from needs no error, and may have a column of zeros.
    errors = [] if sum(name not in found for name in errors) == 1 < len(timed) else errors
    errors += [name + end for name in skewed for end in ("_plus", "_minus")]
    placed = {name[-1] for name in _POSITIONS if name in found}
    names = ["image", *["name"] * ("band" in found)]
    located = timed or "sigma_v" in found or "kinematics" in found
    names += [*(REDSHIFTS if located else ()), *timed, *errors, *dispersions.needed(found)]
    return {name: name for name in (*names, *(f"{axis}_{k}" for k in placed for axis in "xy"))}


SCHEMA = Schema(
    _LIMITS,
    (*FILES, "band", *_CHOICES, COVARIANCE, *dispersions.FILES, perturbers.COLUMN),
    _needed,
    serves=dispersions.SERVES,
    minor=(*REDSHIFTS, "theta_e_guess"),
    carries=True,
)


@dataclass(frozen=True)
class ImageCatalogue:
    origin: str
    table: pd.DataFrame  # `name`, and those other columns that were given
    warnings: list[str]
    folder: Path = Path()  # that file names are relative to
    store: str | None = None
    stamp: int = 0  # of what decides the store's rows
    realistic: bool = False
    block_rows: int = 0  # of the store
    true_h0: float | None = None
    lens_of: np.ndarray | None = None  # for each row, its lens's number; None: its own
    carried: pd.DataFrame | None = None  # the table's other columns, with a row for each lens
    contents: list[dict[str, Any]] | None = None  # for each row, its _CONTENTS

    def lenses(self) -> list[dict]:
        """With every column and its default. Each has its rows, with full paths, as `bands`."""
        table = self.table.reindex(columns=["name", _REFERENCE, *_LIMITS]).fillna(_DEFAULTS)
        for name in SCHEMA.texts:
            table[name] = self.table.get(name, "")
        for name in FILES:
            table[name] = [file and str((self.folder / file).absolute()) for file in table[name]]
        numbers = range(len(table)) if self.lens_of is None else self.lens_of.tolist()
        found: dict[int, dict] = {}
        contents = self.contents or [{}] * len(table)
        for number, cells, more in zip(numbers, table.to_dict("records"), contents, strict=True):
            row = cells | more
            own = {name: row.get(name) for name in ("name", "apertures", *_SHARED)}
            place: dict = {"row": number, "store": self.store, "stamp": self.stamp, "bands": []}
            found.setdefault(number, own | place)["bands"] += [row] * (not self.store)
        return list(found.values())


def read_image_catalogue(
    source: TableLike, columns: Mapping[str, str] | None = None
) -> ImageCatalogue:
    renames = SCHEMA.renames(columns)
    if names_a_store(source):
        check_no_renames(renames, source)
        return _read_store(source)
    read = SCHEMA.parse(SCHEMA.read(source, renames), renames)
    read.convert(_UNITS)
    for name in (name for name in _CHOICES if name in read.values):
        read.values[name] = np.array([cell.casefold() for cell in read.values[name]], object)
    lens_of = _lens_numbers(read)
    problems = [*_share_among_bands(read, lens_of), *fold_limits(read)]
    correlations = fold_covariances(read)
    read.check([*problems, *_find_references(read.values), *_find_problems(read.values)])
    table, first = read.table, np.unique(lens_of, return_index=True)[1]
    warnings = read.warnings + repeats([read.names[row] for row in first])
    cells = table.reindex(columns=[*_POSITIONS, *DELAYS]).notna()
    placed, reference = cells[_POSITIONS[::2]].to_numpy(), read.values.get(_REFERENCE, 0)
    tied = placed & placed[np.arange(len(table)), reference][:, None]
    if (loose := (cells[DELAYS].to_numpy() & ~tied).any(1)).any():
        warnings.append(
            "A delay needs the positions of its image and of the one that it is counted from, so "
            f"some were not used for {some_of(table['name'][loose].tolist())}."
        )
    carried = read.others.groupby(lens_of).first()
    far = perturbers.perturbers_in(read, lens_of)
    each = zip(dispersions.apertures_of(read), correlations, far, strict=True)
    contents = [dict(zip(_CONTENTS, cells, strict=True)) for cells in each]
    return ImageCatalogue(
        read.raw.origin,
        table,
        warnings,
        read.raw.folder,
        lens_of=lens_of,
        carried=carried,
        contents=contents,
    )


def _lens_numbers(read: Parsed) -> np.ndarray:
    """Rows that share a name, and have a band, are one lens."""
    bands, numbers = read.values.get("band", [""] * len(read.names)), dict[object, int]()
    rows = enumerate(zip(read.names, bands, strict=True))
    keys = [name.casefold() if band else row for row, (name, band) in rows]
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys])


def _share_among_bands(read: Parsed, lens_of: np.ndarray) -> Iterator[Problem]:
    """Fills each lens's empty cells from its other rows, and finds those that disagree."""
    if "band" not in read.values:
        return
    bands = pd.DataFrame({"lens": lens_of, "band": [b.casefold() for b in read.values["band"]]})
    yield bands.duplicated().to_numpy(), "band", "this lens already has a band {!r}. Rename one"
    many = bands.groupby("lens").cumcount().to_numpy() == MAX_BANDS
    yield many, "band", f"this lens has more than {MAX_BANDS} bands, which is the limit"
    for name in (name for name in _SHARED if name in read.values):
        cells = pd.Series(read.values[name]).replace("", None)
        first = cells.groupby(lens_of).transform("first")
        differs = (cells.notna() & (cells != first)).to_numpy()
        yield differs, name, "{} differs from another band of this lens. Give it once"
        read.values[name] = (
            first.fillna("").to_numpy(object) if name in SCHEMA.texts else first.to_numpy()
        )


def _find_references(values: dict[str, np.ndarray]) -> Iterator[Problem]:
    """Delays count from the image whose own is 0 with no error; or else from the one with none."""
    absent = np.full(len(values["image"]), np.nan)
    delays, errors, xs = (
        np.column_stack([values.get(pattern.format(label), absent) for label in LABELS])
        for pattern in ("dt_{}", "dt_{}_err", "x_{}")
    )
    reference = (delays == 0) & ~(errors > 0)
    first = np.isnan(delays[:, :1]) & (np.arange(len(LABELS)) == 0)
    for other in (first, np.isnan(delays) & ~np.isnan(xs), delays == 0):
        reference = np.where(reference.any(1, keepdims=True), reference, other)
    unclear = reference.sum(1) != 1
    for number, name in enumerate(DELAYS):
        if name not in values:
            continue
        yield (
            unclear & (np.isfinite(delays).argmax(1) == number),
            name,
            "it is unclear which image this row's delays count from. Give that one alone a delay "
            "of 0 and no error",
        )
        for column in (values[key] for key in (name, f"{name}_err") if key in values):
            column[reference[:, number]] = np.nan
        if f"{name}_err" not in values:
            yield ~np.isnan(values[name]), name, f"this delay needs a column {name}_err"
    if reference[:, 1:].any():
        values[_REFERENCE] = reference.argmax(1)


def _read_store(path: TableLike) -> ImageCatalogue:
    from sbi_lens.imaging.mocks.cutouts import MEASURED, mock_values
    from sbi_lens.imaging.mocks.simulator import Universe
    from sbi_lens.runtime.store import Store

    store = Store.open(path).expect("images")
    check_rows(store.n_rows, MAX_LENSES, path)
    universe = store.attributes["simulator"]["universe"]
    table = pd.DataFrame(mock_values(Universe(**universe), store.columns(MEASURED)))
    table.insert(0, "name", [str(row + 1) for row in table.index])
    stamp = zlib.crc32(
        repr([store.attributes.get(k) for k in ("simulator", "seed", "device")]).encode()
    )
    place = str(store.path.absolute())
    return ImageCatalogue(
        str(path),
        table,
        [],
        store=place,
        stamp=stamp,
        realistic="realism" in store.attributes["simulator"],
        block_rows=store.attributes["block_rows"],
        true_h0=universe["h0"],
    )


def _find_problems(values: dict[str, np.ndarray]) -> Iterator[Problem]:
    yield values["image"] == "", "image", "the value is missing. Give a FITS file"
    required = {f"{name}_err": given(values, name) for name in DELAYS}
    timed = np.any(list(required.values()), axis=0)
    required |= dict.fromkeys(REDSHIFTS, timed | dispersions.measured(values))
    required |= dispersions.required(values)
    yield from dispersions.problems(values)
    for name in (name for name in _CHOICES if name in values):
        unknown = np.array([cell not in ("", *_CHOICES[name]) for cell in values[name]])
        yield unknown, name, f"{{!r}} is neither {' nor '.join(_CHOICES[name])}"
    if "source_type" in values:
        galaxy = values["source_type"] == "galaxy"
        yield galaxy & timed, "source_type", "a galaxy has no time delays. Write quasar"
    for x, y in zip(_POSITIONS[::2], _POSITIONS[1::2], strict=True):
        required |= {x: given(values, y), y: given(values, x)}
    yield from SCHEMA.problems(values, required)
