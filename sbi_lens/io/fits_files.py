"""Reads cutouts, noise maps, masks and PSFs from FITS files."""

import math
import warnings
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from astropy.io import fits
from astropy.utils.exceptions import AstropyWarning

from sbi_lens.errors import InputError
from sbi_lens.imaging.mocks.instrument import MAX_PIXELS, MAX_PSF_SAMPLES
from sbi_lens.physics.distances import ARCSEC

_SCALE_KEYS = ("PIXSCALE", "PIXSCAL1", "PIXELSCL")
_ZERO_POINT_KEYS = ("ZP", "ZPT", "ZEROPT", "MAGZP", "MAGZPT", "MAGZERO", "PHOTZP", "ABZP")
_JANSKYS = {"mjy/sr": 1e6, "njy": 1e-9, "ujy": 1e-6, "nanomaggy": 3.631e-6, "nanomaggies": 3.631e-6}
_COUNTS = ("electrons", "electron", "counts", "count", "adu", "dn")
_MOST_SKEW = 0.005


@dataclass(frozen=True)
class Frame:
    path: Path
    pixels: np.ndarray
    header: fits.Header  # the extension's cards, and then the primary's

    @cached_property
    def to_sky(self) -> np.ndarray | None:
        """From a step in columns and rows to arcsec east and north, at the middle of the frame."""
        if "CTYPE1" not in self.header:
            return None
        from astropy.wcs import WCS  # half a second, which most mocks need not wait

        with warnings.catch_warnings(action="ignore", category=AstropyWarning):
            # Distortion tables are in other extensions, and nothing beside the scale of a cutout.
            cards = [
                card
                for card in self.header.cards
                if not card.keyword.startswith(("CPDIS", "D2IM", "DP"))
            ]
            wcs = WCS(fits.Header(cards))
        if not wcs.has_celestial:
            return None
        middle = (np.array(self.pixels.shape[::-1]) - 1) / 2
        sky = wcs.celestial.pixel_to_world(*(middle + np.array([[0, 0], [1, 0], [0, 1]])).T).icrs
        matrix = np.array([offset.arcsec for offset in sky[0].spherical_offsets_to(sky[1:])])
        longest, shortest = np.linalg.svd(matrix, compute_uv=False)
        if not longest < (1 + _MOST_SKEW) * shortest:
            raise InputError(f"{self.path}: its pixels are not square on the sky. Resample it.")
        return matrix

    @property
    def pixel_scale(self) -> float | None:
        matrix = self.to_sky
        return (
            self._number(_SCALE_KEYS) if matrix is None else math.sqrt(abs(np.linalg.det(matrix)))
        )

    def zero_point(self, pixel_scale: float) -> float | None:
        """The AB magnitude of a pixel value of 1, from whichever cards give it."""
        unit = str(self.header.get("BUNIT", "")).strip()
        if unit.casefold() in _JANSKYS:
            area = (pixel_scale * ARCSEC) ** 2 if unit.endswith("sr") else 1.0
            return 8.9 - 2.5 * math.log10(_JANSKYS[unit.casefold()] * area)
        flam, wavelength = self._number(("PHOTFLAM",)), self._number(("PHOTPLAM",))
        if flam and wavelength:  # HST's cards, which are for one second whatever the unit
            flam /= self.seconds_summed or 1.0
            return -2.5 * math.log10(flam) - 5 * math.log10(wavelength) - 2.408
        return self._number(_ZERO_POINT_KEYS)

    @property
    def seconds_summed(self) -> float | None:
        """The exposure, if the header says that the pixels are counts and not a rate."""
        counted = str(self.header.get("BUNIT", "")).strip().casefold() in _COUNTS
        return self._number(("EXPTIME",)) if counted else None

    def _number(self, keys: tuple[str, ...]) -> float | None:
        values: list[Any] = [self.header.get(key) for key in keys]
        return next((float(v) for v in values if isinstance(v, int | float) and v > 0), None)


def split_extension(text: str) -> tuple[str, str | None]:
    """From FILE or FILE[EXTENSION]."""
    name, bracket, extension = text.rpartition("[")
    return (name, extension[:-1]) if bracket and text.endswith("]") else (text, None)


def read_frame(path: Path, limit: int = MAX_PIXELS, usual: tuple[str, ...] = ("SCI",)) -> Frame:
    """The extension that the path names, or the file's only image, or one with a usual name."""
    name, extension = split_extension(str(path))
    try:
        with (
            warnings.catch_warnings(action="ignore", category=AstropyWarning),
            fits.open(name) as hdus,
        ):
            images = [hdu for hdu in hdus if hdu.is_image and len(hdu.shape) >= 2]
            if extension:
                images = [hdus[int(extension) if extension.isdigit() else extension]]
            elif len(images) > 1:
                images = [hdu for hdu in images if hdu.name in usual]
            if len(images) != 1:
                raise InputError(
                    f"{path} does not hold one image alone. Name the extension, as in FILE.fits[1]."
                )
            shape = [n for n in images[0].shape if n > 1]
            if len(shape) != 2 or max(shape) > limit:
                raise InputError(
                    f"{path} has the shape {images[0].shape}. It must be a flat image, of at most "
                    f"{limit} pixels a side."
                )
            header = images[0].header.copy()
            header.extend(hdus[0].header, unique=True)
            return Frame(path, np.array(images[0].data, float).reshape(shape), header)
    except InputError:
        raise
    except (OSError, ValueError, TypeError, LookupError, AttributeError) as error:
        raise InputError(f"{path} cannot be read as a FITS image: {error}") from None


def read_psf(path: Path) -> Frame:
    frame = read_frame(path, MAX_PSF_SAMPLES, ("PSF",))
    pixels = np.nan_to_num(frame.pixels, posinf=0.0, neginf=0.0)
    if pixels.sum() <= 0 or pixels.max() <= max(-pixels.min(), 2 * np.median(pixels)):
        raise InputError(f"{path} holds no star. Give a sky-subtracted image of the PSF.")
    return Frame(path, pixels, frame.header)
