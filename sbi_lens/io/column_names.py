"""Ties a table's column names to ours."""

import difflib
import re
from collections.abc import Iterable, Mapping

from sbi_lens.errors import InputError

_UNIT_IN_BRACKETS = re.compile(r"(.+?)\s*[\[(](.+)[\])]")
_UNITS = "mpc|gpc|kpc|pc|arcsec|arcmin|mas|deg|pix|px|pixels|days|hours|kms|km_s|percent|pct"
_UNIT_AT_END = re.compile(rf".+?_({_UNITS})")
_FILLER = re.compile(rf"_({_UNITS}|file|filename|path|fits|map|value|obs|mean|median)$")
_ERROR = re.compile(r"_?(error|errs|err|uncertainty|unc|std)(?=_|$)|^(e|err|error)_|_(plus|minus)$")
_PERHAPS_ERROR = re.compile(r"^(sigma|sig|d)_|_(sigma|sig|sd|e|er|erro|eror|rer|rms)$")
_CLOSE = 0.87

# Only ever suggested: a guess that is wrong would give a wrong result.
_OTHER_NAMES = {
    "z_lens": ("zd", "zl"),
    "z_source": ("zs", "zsrc"),
    "theta_1": ("theta_a",),
    "theta_2": ("theta_b",),
    "theta_e": ("theta_ein", "einstein_radius"),
    "radial_mag_ratio": ("mag_ratio", "rmur"),
    "log_mstar": ("lmstar", "logm"),
    "r_eff": ("reff", "re"),
    "image": ("cutout", "sci"),
    "noise": ("sigma", "rms", "weight", "variance"),
    "psf_supersampling": ("oversampling", "psf_oversampling", "supersampling"),
    "pixel_scale": ("pixscale", "pixel_size"),
    "zero_point": ("zp", "magzp"),
    "kappa_ext": ("kext", "kappa", "external_convergence"),
    **{f"dt_{k}": (f"dt_a{k}", f"dt_{k}a", f"delay_{k}", f"time_delay_{k}") for k in "bcd"},
    "mu_lambda": ("lambda_mst", "lambda_int"),
    "sigma_v": ("veldisp", "vdisp", "velocity_dispersion"),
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
        if not (wanted := renames.get(name, name)):  # the table is said to have none
            continue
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


def suggest(ours: str, spare: Iterable[str], surely: bool = False) -> str | None:
    """The unused column whose name is most like ours, if any is close.

    Unless it must be so `surely`, any last word may be left off, as from lMstar_Chab.
    """
    stem = ours.removesuffix("_err")
    names = (stem, *_OTHER_NAMES.get(stem, ()))
    joined = [name.replace("_", "") for name in names]

    def likeness(other: str) -> float:
        key = column_key(other)
        error = _ERROR.search(key) or (stem != ours and _PERHAPS_ERROR.search(key))
        if bool(error) != (stem != ours) and not (error and ours.endswith(error[0])):
            return 0
        key = key.replace(error[0], "", 1) if error and stem != ours else key
        loosely = not surely and key.rpartition("_")[0].replace("_", "") in joined
        forms = key, _FILLER.sub("", key)
        return max(_CLOSE * loosely, *(_likeness(name, form) for name in names for form in forms))

    best = max(spare, key=likeness, default=None)
    return best if best is not None and likeness(best) >= _CLOSE else None


def is_misspelt(ours: str, other: str) -> bool:
    """And not just another name for it."""
    return _likeness(ours, column_key(other)) > _CLOSE


def _likeness(name: str, other: str) -> float:
    """One slip of the keys is always close, unless it names another image, as theta_3 does."""
    label = name[-2:-1] == "_" and len(name.partition("_")[0]) < 6
    name, other = name.replace("_", ""), other.replace("_", "")
    if label and name[:-1] == other[:-1] and name != other:
        return 0
    matcher = difflib.SequenceMatcher(None, name, other)
    missed = max(len(name), len(other)) - sum(m.size for m in matcher.get_matching_blocks())
    swapped = missed == 1 and sorted(name) == sorted(other)
    slip = swapped or (missed == 1 and len(name) > (4 if len(name) == len(other) else 2))
    return max(matcher.ratio(), 0.88 * slip)
