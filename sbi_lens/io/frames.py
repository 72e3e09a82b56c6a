"""One FITS image, and what its header says of its scale, its place and its unit."""

import math
import re
import warnings
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from astropy import units
from astropy.io import fits
from astropy.utils.exceptions import AstropyWarning

from sbi_lens.errors import InputError

_SCALE_KEYS = ("PIXSCALE", "PIXSCAL1", "PIXELSCL")
_ZERO_POINT_KEYS = ("ZP", "ZPT", "ZEROPT", "MAGZP", "MAGZPT", "MAGZERO", "PHOTZP", "ABZP")
# Headers spell these in any letter case. No surface brightness is given in mJy/sr.
_SPELLINGS = {
    r"mjy\s*(/\s*(sr|steradian)|[ .]sr-1)": "MJy/sr",
    **{rf"(?<![a-z]){prefix}jy": f"{prefix}Jy" for prefix in ("n", "u", "")},
    r"nanomagg(ies|y)|nmgy": "nanomaggy",
    r"/\s*pix(el)?\b": "",
}
_COUNTS = ("electrons", "electron", "counts", "count", "adu", "dn")
_SIP = re.compile(r"(A|B|AP|BP)_")
_MOST_SKEW = 0.005


@dataclass(frozen=True)
class Frame:
    path: Path
    pixels: np.ndarray
    header: fits.Header  # the extension's cards, and then the primary's
    kind: str = ""  # what its name says that it holds

    @cached_property
    def _on_sky(self) -> Any:
        """Right ascensions and declinations: of the middle, and a column and a row from it."""
        if "CTYPE1" not in self.header:
            return None
        from astropy.wcs import WCS  # half a second, which most mocks need not wait

        # Distortion tables are in other extensions, and nothing beside the scale of a cutout.
        sip = str(self.header["CTYPE1"]).endswith("-SIP")
        cards = [
            card
            for card in self.header.cards
            if not card.keyword.startswith(("CPDIS", "D2IM", "DP"))
            and (sip or not _SIP.match(card.keyword))
        ]
        with warnings.catch_warnings(action="ignore", category=AstropyWarning):
            wcs = WCS(fits.Header(cards), naxis=2)
        if not wcs.has_celestial:
            return None
        middle = (np.array(self.pixels.shape[::-1]) - 1) / 2
        places = middle + np.array([[0, 0], [1, 0], [0, 1]])
        if wcs.wcs.lngtyp == "RA" and wcs.wcs.radesys == "ICRS":  # SkyCoord takes milliseconds
            return np.radians(wcs.all_pix2world(places, 0).T[[wcs.wcs.lng, wcs.wcs.lat]])
        sky = wcs.pixel_to_world(*places.T).icrs
        return np.array([sky.ra.rad, sky.dec.rad])

    @property
    def middle(self) -> tuple[float, float] | None:
        """Right ascension and declination, in degrees."""
        sky = self._on_sky
        return None if sky is None else (math.degrees(sky[0, 0]), math.degrees(sky[1, 0]))

    @cached_property
    def to_sky(self) -> np.ndarray | None:
        """From a step in columns and rows to arcsec east and north, at the middle of the frame."""
        if (sky := self._on_sky) is None:
            return None
        turn, dec, first = sky[0, 1:] - sky[0, 0], sky[1, 1:], sky[1, 0]
        north = np.sin(dec - first) + np.cos(dec) * np.sin(first) * (1 - np.cos(turn))
        matrix = 3600 * np.degrees([np.cos(dec) * np.sin(turn), north])
        longest, shortest = np.linalg.svd(matrix, compute_uv=False)
        if not longest < (1 + _MOST_SKEW) * shortest:
            raise InputError(f"{self.path}: its pixels are not square on the sky. Resample it.")
        return matrix

    @property
    def pixel_scale(self) -> float | None:
        matrix = self.to_sky
        return (
            self.number(*_SCALE_KEYS) if matrix is None else math.sqrt(abs(np.linalg.det(matrix)))
        )

    @property
    def unit_text(self) -> str:
        return str(self.header.get("BUNIT", "")).strip()

    @property
    def unit(self) -> Any:
        return _unit_of(self.unit_text)

    def zero_point(self, pixel_scale: float) -> float | None:
        """The AB magnitude of a pixel value of 1, from whichever cards give it."""
        if jansky := _in_jansky(self.unit, pixel_scale):
            return 8.9 - 2.5 * math.log10(jansky)
        flam, wavelength = self.number("PHOTFLAM"), self.number("PHOTPLAM")
        if flam and wavelength:  # HST's cards, which are for one second whatever the unit
            flam /= self.seconds_summed or 1.0
            return -2.5 * math.log10(flam) - 5 * math.log10(wavelength) - 2.408
        if flux := self.number("FLUXMAG0"):
            return 2.5 * math.log10(flux)
        # The Legacy Survey's cubes are in nanomaggies, and do not always say so.
        legacy = str(self.header.get("SURVEY", "")).casefold() in ("ls", "decals", "legacysurvey")
        return self.number(*_ZERO_POINT_KEYS) or (22.5 if legacy else None)

    @property
    def seconds_summed(self) -> float | None:
        """The exposure, if the header says that the pixels are counts and not a rate."""
        return self.number("EXPTIME") if self.unit_text.casefold() in _COUNTS else None

    def number(self, *keys: str) -> float | None:
        """The first of these cards that is positive."""
        values: list[Any] = [self.header.get(key) for key in keys]
        return next((float(v) for v in values if isinstance(v, int | float) and v > 0), None)


@lru_cache(maxsize=64)
def _unit_of(text: str) -> Any:
    """None where astropy knows none."""
    for spelling, standard in _SPELLINGS.items():
        text = re.sub(spelling, standard, text, flags=re.IGNORECASE)
    with warnings.catch_warnings(action="ignore", category=AstropyWarning):
        unit = units.Unit(text, parse_strict="silent")
    return unit if text and not isinstance(unit, units.UnrecognizedUnit) else None


@lru_cache(maxsize=64)
def _in_jansky(unit: Any, pixel_scale: float) -> float | None:
    """A pixel value of 1, if the unit is one of flux or of surface brightness."""
    for area in (1, (pixel_scale * units.arcsec) ** 2) if unit else ():
        flux, maggies = unit * (1.0 * area), units.zero_point_flux(3631 * units.Jy)
        if flux.unit.is_equivalent(units.Jy, maggies):
            return flux.to_value(units.Jy, maggies)
    return None
