"""Puts a column into our unit, from the one that its file or its name states."""

import re
import warnings
from typing import Any

import numpy as np

from sbi_lens.errors import InputError

LOG_MASS, DEX, MAGNITUDE = "log Msun", "dex", "AB mag"  # ours that are no plain unit of astropy's
_SPELLINGS = {
    '"': "arcsec",
    "''": "arcsec",
    "'": "arcmin",
    "arcsecs?|arcseconds?|arcsec ?/ ?pix(el)?": "arcsec",
    "days?": "d",
    "hours": "h",
    "kms|km_s": "km/s",
    "mpc": "Mpc",
    "gpc": "Gpc",
    "kpc": "kpc",
    "m_?(sun|sol|solar|\N{SUN})|solar masses": "solMass",
    "-+|none|unitless|dimensionless": "",
}
_MASS = r"(m_?(sun|sol|solar|\N{SUN})|solmass|solar masses)"
_LOGARITHM = re.compile(rf"dex|log(10)?|(dex|log(10)?)? ?[\[(]?(m\*? ?/ ?)?{_MASS}[\])]?")
_SAME = {LOG_MASS: _LOGARITHM, DEX: _LOGARITHM, MAGNITUDE: re.compile(r"mag|ab ?(mag)?|mag\(ab\)")}
# Any other words in brackets are a remark, such as (Chabrier) or (spec).
_WORDS, _UNIT_WORD = re.compile(r"[a-z][a-z ]+"), re.compile(r"\b(h|vega|st|pct|ln|linear)\b")


def parsed(stated: Any) -> Any:
    from astropy import units

    text = str(stated).strip()
    spelt = (v for k, v in _SPELLINGS.items() if re.fullmatch(k, text, re.IGNORECASE))
    with warnings.catch_warnings(action="ignore"):
        return units.Unit(next(spelt, text), parse_strict="silent")


def is_remark(stated: Any, wanted: str) -> bool:
    """Whether it says nothing of the unit. For a column that has a dimension, it must."""
    from astropy import units

    text = str(stated).strip().casefold()
    if wanted not in ("", *_SAME) or (wanted and _SAME[wanted].fullmatch(text)):
        return False
    unknown = isinstance(parsed(stated), units.UnrecognizedUnit)
    return unknown and bool(_WORDS.fullmatch(text)) and not _UNIT_WORD.search(text)


def converted(values: np.ndarray, stated: Any, wanted: str, place: str) -> np.ndarray:
    """A number with no dimension is never scaled: an error in % could be of it, or of 1."""
    from astropy import units

    unit = parsed(stated)
    if wanted == LOG_MASS and unit.is_equivalent(units.Msun):
        # Logarithms are often labelled with the unit of the mass itself.
        if isinstance(unit, units.UnitBase) and unit == units.Msun and not (values > 1000).any():
            return values
        with np.errstate(all="ignore"):
            return np.log10(unit.to(units.Msun, values))
    if wanted in _SAME and _SAME[wanted].fullmatch(str(stated).strip().casefold()):
        return values
    if unit == units.dimensionless_unscaled:
        return values
    if wanted not in ("", *_SAME) and unit.is_equivalent(wanted):
        return unit.to(wanted, values)
    ours = f"in {wanted}" if wanted else "as a plain number"
    raise InputError(
        f"{place}: the unit {stated} cannot be converted. Give this column {ours}, and say so."
    )
