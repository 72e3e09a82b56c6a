"""Ties a table's column names to ours."""

import difflib
import re
from collections.abc import Iterable, Mapping

from sbi_lens.errors import InputError

_UNIT_IN_BRACKETS = re.compile(r"(.+?)\s*[\[(](.+)[\])]")
_UNIT_AT_END = re.compile(r".+_(kpc|pc|arcsec|arcmin|mas|deg)")

# Only ever suggested: a guess that is wrong would give a wrong result.
_OTHER_NAMES = {
    "z_lens": ("zd", "zl"),
    "z_source": ("zs", "zsrc"),
    "theta_1": ("theta_a",),
    "theta_2": ("theta_b",),
    "theta_e": ("theta_ein", "einstein_radius"),
    "radial_mag_ratio": ("mag_ratio", "rmur"),
    "log_mstar": ("lmstar", "logm"),
    "log_mstar_err": ("lmstar_err",),
    "r_eff": ("reff", "re"),
    "image": ("image_file", "cutout", "sci"),
    "noise": ("noise_file", "sigma", "rms"),
    "psf": ("psf_file",),
    "sigma_v": ("veldisp", "vel_disp", "vdisp"),
    "sigma_v_seeing": ("seeing", "fwhm"),
    "ddt": ("d_dt",),
}


def column_key(name: str) -> str:
    """What is left of a column's name without its letter case, spacing and bracketed unit."""
    with_unit = _UNIT_IN_BRACKETS.fullmatch(name.strip())
    return re.sub(r"[\s_-]+", "_", (with_unit[1] if with_unit else name).strip().casefold())


def unit_in(name: str) -> str | None:
    """The unit of a name such as `r_eff [kpc]` or `Reff_kpc`."""
    if with_unit := _UNIT_IN_BRACKETS.fullmatch(name.strip()):
        return with_unit[2]
    return with_unit[1] if (with_unit := _UNIT_AT_END.fullmatch(column_key(name))) else None


def match_columns(
    present: list[str], ours: Iterable[str], renames: Mapping[str, str], origin: str
) -> dict[str, str]:
    """The table's name for each of our columns that it has."""
    claimed, theirs = {column_key(name) for name in renames.values()}, {}
    for name in ours:
        wanted = renames.get(name, name)
        matches = [other for other in present if column_key(other) == column_key(wanted)]
        if name in renames and wanted in matches:
            matches = [other for other in matches if other == wanted]
        if len(matches) > 1:
            raise InputError(
                f"{origin}: columns {' and '.join(matches)} could each be {name}. Rename one."
            )
        if matches and (name in renames or name not in claimed):
            theirs[name] = matches[0]
    return theirs


def suggest(ours: str, spare: Iterable[str]) -> str | None:
    """The unused column whose name is most like ours, if any is close."""

    def likeness(other: str) -> float:
        key = column_key(other)
        if ("err" in key) != ("err" in ours):
            return 0
        return max(
            difflib.SequenceMatcher(None, name, form).ratio()
            for name in (ours, *_OTHER_NAMES.get(ours, ()))
            for form in (key, key.rpartition("_")[0])
        )

    best = max(spare, key=likeness, default=None)
    return best if best is not None and likeness(best) > 0.87 else None
