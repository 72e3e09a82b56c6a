"""Finds the image, the noise, the mask and the PSF of each band in a FITS file."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from astropy.io import fits
from astropy.utils.exceptions import AstropyWarning

from sbi_lens.errors import InputError
from sbi_lens.imaging.mocks.instrument import MAX_PIXELS, MAX_PSF_SAMPLES
from sbi_lens.io.frames import Frame

Role = Literal["image", "noise", "mask", "psf"]

SIGMAS = ("ERR", "ERROR", "RMS", "NOISE", "SIGMA")
VARIANCES, WEIGHTS = ("VARIANCE", "VAR"), ("INVVAR", "IVAR", "IVM", "WHT", "WEIGHT")
FLAGS = ("DQ", "FLAG", "FLAGS", "BPM")  # in these, only 0 is good
# What archives call each, from the most preferred. STPSF's come after a plain PSF.
_NAMES: dict[Role, tuple[str, ...]] = {
    "image": ("SCI", "IMAGE", "BGSUB", "FLUX", "DATA"),
    "noise": (*SIGMAS, *VARIANCES, *WEIGHTS),
    "mask": ("MASK", *FLAGS),
    "psf": ("PSF", "OVERDIST", "OVERSAMP", "DET_DIST", "DET_SAMP"),
}
_KINDS = [name for names in _NAMES.values() for name in names]
_MOST_LAYERS = 64
_FILES = ContextVar[dict[str, fits.HDUList] | None]("files", default=None)


@dataclass(frozen=True)
class Plane:
    """One flat image in a file: an extension, or a layer of a cube."""

    path: Path
    extension: int
    layer: int | None
    kind: str  # one of the names above, or empty
    band: str  # empty where the file does not say

    def read(self, limit: int = MAX_PIXELS) -> Frame:
        with _opened(self.path) as hdus:
            hdu = hdus[self.extension]
            shape = [n for n in hdu.shape[self.layer is not None :] if n > 1]
            if len(shape) != 2 or max(shape) > limit:
                raise InputError(
                    f"{self.path} has the shape {hdu.shape}. It must be a flat image, of at most "
                    f"{limit} pixels a side."
                )
            header = hdu.header
            if self.extension:
                header = header.copy()
                header.extend(hdus[0].header, unique=True)
            pixels = hdu.data if self.layer is None else hdu.data[self.layer]
            return Frame(self.path, np.array(pixels, float).reshape(shape), header, self.kind)


def split_extension(text: str) -> tuple[str, str | None]:
    """From FILE or FILE[EXTENSION]."""
    name, bracket, extension = text.rpartition("[")
    return (name, extension[:-1]) if bracket and text.endswith("]") else (text, None)


@contextmanager
def kept_open() -> Iterator[dict[str, fits.HDUList]]:
    """Within this, each file is opened once."""
    if (files := _FILES.get()) is not None:
        yield files
        return
    token = _FILES.set(files := {})
    try:
        yield files
    finally:
        _FILES.reset(token)
        for hdus in files.values():
            hdus.close()


@contextmanager
def _opened(path: Path) -> Iterator[fits.HDUList]:
    name = split_extension(str(path))[0]
    try:
        with (
            warnings.catch_warnings(action="ignore", category=AstropyWarning),
            kept_open() as files,
        ):
            if name not in files:
                files[name] = fits.open(name)
            yield files[name]
    except InputError:
        raise
    except (OSError, ValueError, TypeError, LookupError, AttributeError) as error:
        raise InputError(f"{path} cannot be read as a FITS image: {error}") from None


def planes_of(path: Path) -> list[Plane]:
    """Those of the extension that the path names, or else all."""
    extension = split_extension(str(path))[1]
    with _opened(path) as hdus:
        numbers = [n for n, hdu in enumerate(hdus) if hdu.is_image and len(hdu.shape) >= 2]
        if extension:
            numbers = [int(extension) if extension.isdigit() else hdus.index_of(extension)]
        return [plane for n in numbers for plane in _planes(path, n, hdus[n], hdus[0].header)]


def _planes(path: Path, number: int, hdu: Any, primary: fits.Header) -> list[Plane]:
    header = hdu.header
    names = [hdu.name, *(str(header.get(key, "")).upper() for key in ("IMAGETYP", "IMTYPE"))]
    ends = [(name, kind) for name in names for kind in _KINDS if f"_{name}".endswith(f"_{kind}")]
    name, kind = ends[0] if ends else ("", "")
    band = name.removesuffix(kind).rstrip("_") or str(header.get("BAND", ""))
    if len(hdu.shape) != 3 or not 1 < hdu.shape[0] <= _MOST_LAYERS:
        return [Plane(path, number, None, kind, band)]
    listed = str(header.get("BANDS", primary.get("BANDS", "")))
    letters = listed.split(",") if "," in listed else list(listed)
    letters = letters if len(letters) == hdu.shape[0] else list(map(str, range(hdu.shape[0])))
    labels = [header.get(f"BAND{n}", primary.get(f"BAND{n}", own)) for n, own in enumerate(letters)]
    return [Plane(path, number, n, kind, str(label).strip()) for n, label in enumerate(labels)]


def playing(planes: list[Plane], role: Role, given_for_it: bool) -> list[Plane]:
    """Those of the most preferred name for each band. In a file that was given for this role, an
    extension that is alone or unnamed will do."""
    named = sorted(
        (p for p in planes if p.kind in _NAMES[role]), key=lambda p: _KINDS.index(p.kind)
    )
    best = {p.band: p.kind for p in reversed(named)}
    if named or not given_for_it:
        return [p for p in planes if best.get(p.band) == p.kind]
    alone = len({p.extension for p in planes}) == 1
    unnamed = [p for p in planes if alone or not p.kind]
    # Beside a named noise map, the primary array is the image.
    return unnamed if role == "image" or alone or all(p.band for p in unnamed) else []


def in_band(planes: list[Plane], band: str, path: Path, role: Role) -> Plane:
    """Y stands for NIR_Y, and a plane that names no band serves any."""
    wanted = band.casefold()
    same = [p for p in planes if p.band.casefold() == wanted]
    same = same or [p for p in planes if p.band.casefold().endswith(f"_{wanted}")]
    same = same or [p for p in planes if len(planes) == 1 or not p.band]
    if len(same) == 1:
        return same[0]
    bands = ", ".join(dict.fromkeys(p.band for p in planes if p.band))
    if bands and not same:
        raise InputError(f"{path} has no {role} for band {band or 'unnamed'}. It has {bands}.")
    raise InputError(
        f"{path} does not hold one {role} alone. Name the extension, as in FILE.fits[1]."
    )


def star_in(plane: Plane) -> Frame:
    frame = plane.read(MAX_PSF_SAMPLES)
    pixels = np.nan_to_num(frame.pixels, posinf=0.0, neginf=0.0)
    if pixels.sum() <= 0 or pixels.max() <= max(-pixels.min(), 2 * np.median(pixels)):
        raise InputError(f"{plane.path} holds no star. Give a sky-subtracted image of the PSF.")
    return Frame(plane.path, pixels, frame.header, frame.kind)


def read_psf(path: Path) -> Frame:
    return star_in(in_band(playing(planes_of(path), "psf", True), "", path, "psf"))
