"""A table of lenses that others have modelled: their distances, convergences and dispersions."""

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from sbi_lens.cosmography.constraints import LensConstraints
from sbi_lens.cosmography.distances import Distance
from sbi_lens.cosmography.published import (
    LensDistance,
    Published,
    Quantiles,
    through_samples,
    through_three_points,
)
from sbi_lens.errors import InputError, some_of
from sbi_lens.inference.results import OK
from sbi_lens.io import dispersions
from sbi_lens.io.arrays import read_chain
from sbi_lens.io.schema import REDSHIFTS, Parsed, Problem, Schema, given
from sbi_lens.io.tables import TableLike

_MODEL = {
    "theta_e": (0.05, 30, "the power law's Einstein radius, in arcsec"),
    "gamma": (1.2, 2.8, "the power law's slope, with 2 for isothermal"),
    "gamma_err": (0, 0.4, "its 1-sigma error"),
    "r_eff": (0.02, 30, "the lens's half-light radius, in arcsec"),
}
_LIMITS = {
    **REDSHIFTS,
    "ddt": (50, 100_000, "the median time-delay distance in Mpc, with no thousands separator"),
    "ddt_plus": (2, 100_000, "the 84th percentile minus the median, in Mpc"),
    "ddt_minus": (2, 100_000, "the median minus the 16th percentile, in Mpc, without a sign"),
    "kappa_ext": (-0.5, 0.5, "the median external convergence"),
    "kappa_ext_err": (0, 0.2, "its 1-sigma error, or 0 to fix it"),
    "kappa_ext_plus": (0.0001, 0.3, "the 84th percentile minus the median"),
    "kappa_ext_minus": (0.0001, 0.3, "the median minus the 16th percentile, without a sign"),
    **_MODEL,
    **dispersions.LIMITS,
}
_DDT, _KAPPA = (
    tuple(name + end for end in ("", "_plus", "_minus")) for name in ("ddt", "kappa_ext")
)
_UNITS = (
    dict.fromkeys(_DDT, "Mpc") | dict.fromkeys(("theta_e", "r_eff"), "arcsec") | dispersions.UNITS
)
_MEASURED = ("sigma_v", "kinematics")


def _needed(found: Collection[str]) -> dict[str, str]:
    measured = any(name in found for name in _MEASURED)
    names = [*REDSHIFTS, *dispersions.needed(found), *(_MODEL if measured else ())]
    names += _DDT if "ddt" in found or not (measured or "samples" in found) else ()
    if any(name in found for name in _KAPPA[1:]):
        names += _KAPPA
    elif "kappa_ext" in found:
        names += ["kappa_ext_err"]
    return {name: name for name in names}


SCHEMA = Schema(
    _LIMITS,
    ("samples", "kappa_ext_samples", *dispersions.FILES),
    _needed,
    serves=dict.fromkeys(_DDT[1:], "ddt") | {"kappa_ext_err": "kappa_ext"} | dispersions.SERVES,
    minor=tuple(_MODEL),
    refused={
        "mu_lambda": "the mass sheet is inferred from dispersions. Set its prior in a config."
    },
)


def read_distances(
    source: TableLike, columns: Mapping[str, str] | None
) -> tuple[Parsed, list[LensConstraints]]:
    renames = SCHEMA.renames(columns)
    read = SCHEMA.parse(SCHEMA.read(source, renames), renames)
    read.convert(_UNITS)
    read.check(_find_problems(read.values))
    for note, rows in _unused(read.values).items():
        names = some_of(read.table["name"][rows].tolist()) if rows.any() else ""
        read.warnings.extend([f"{note}, for {names}."] * bool(names))
    cells: Any = read.table.to_dict("records")
    each = zip(cells, dispersions.apertures_of(read), strict=True)
    return read, [_constraints(row, apertures, read.raw.folder) for row, apertures in each]


def _find_problems(values: dict[str, np.ndarray]) -> Iterator[Problem]:
    measured, sampled = dispersions.measured(values), given(values, "samples")
    timed = ~sampled & (~measured | np.any([given(values, name) for name in _DDT], 0))
    skewed, even = (
        given(values, _KAPPA[1]) | given(values, _KAPPA[2]),
        given(values, "kappa_ext_err"),
    )
    stated = given(values, "kappa_ext")
    required = dict.fromkeys(REDSHIFTS, True) | dict.fromkeys(_DDT, timed)
    required |= dict.fromkeys(_MODEL, measured) | dispersions.required(values)
    required |= dict.fromkeys(_KAPPA[1:], skewed | (stated & ("kappa_ext_err" not in values)))
    required |= {"kappa_ext": skewed | even, "kappa_ext_err": stated & ~skewed}
    yield from SCHEMA.problems(values, required)
    yield from dispersions.problems(values)
    yield skewed & even, "kappa_ext_err", "this row also has 68% limits. Give one kind of error"
    if "ddt" not in values:
        column = next(name for name in ("samples", *_MEASURED) if name in values)
        yield timed, column, "the value is missing, and this row has no distance or dispersion"
        return
    yield values["ddt_minus"] >= values["ddt"], "ddt_minus", "{} is not below the median"
    yield (
        (values["ddt_plus"] > values["ddt"]) & (values["ddt_minus"] > values["ddt"] / 2),
        "ddt_plus",
        "{} looks like the limit itself. Give its distance from the median",
    )


def _unused(values: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    modelled = np.any([given(values, name) for name in _MODEL], 0)
    return {
        "Their samples were used, and not their ddt": given(values, "samples")
        & given(values, "ddt"),
        "Their kappa_ext_samples were used, and not their kappa_ext": (
            given(values, "kappa_ext_samples") & given(values, "kappa_ext")
        ),
        f"Without a dispersion, {', '.join(_MODEL)} were not used": (
            modelled & ~dispersions.measured(values)
        ),
    }


def _constraints(
    row: dict[str, Any], apertures: list[dict[str, Any]] | None, folder: Path
) -> LensConstraints:
    redshifts, distance, own = (row["z_lens"], row["z_source"]), None, None
    if row.get("samples"):
        distance, own = _chain(folder / row["samples"], row)
    elif np.isfinite(row.get("ddt", np.nan)):
        distance = Distance.from_percentiles(*redshifts, *(row[name] for name in _DDT))
    published = Published(distance, _convergence(row, folder), own)
    values = {name: row[name] for name in ("name", *_LIMITS) if name in row and name not in _DDT}
    lens = LensConstraints(
        values | {"status": OK}, published.distance, None, None, published, apertures
    )
    if own and lens.has_dispersion:
        raise InputError(
            f"The chain of {row['name']} has the lens's own distance, which comes from its "
            "dispersion. That would count twice: remove one or the other."
        )
    return lens


def _chain(path: Path, row: dict[str, Any]) -> tuple[Distance, LensDistance | None]:
    """D_dt always exceeds the lens's own distance, and a weight is no distance."""
    what = f"the samples of {row['name']}"
    names, values = read_chain(path, what, 3)
    least = _LIMITS["ddt"][0]
    weighs = np.array([name.startswith("w") for name in names]) | (np.median(values, 0) < least)
    weights = values[:, weighs].prod(1)
    distances = sorted(values.T[~weighs], key=np.median, reverse=True)
    unknown = [name for name in names if name and name[0] not in "dw"] * (len(names) > 1)
    if unknown or weighs.sum() > 1 or len(distances) not in (1, 2) or np.min(distances) <= 0:
        raise InputError(
            f"{path}, {what}, must have a column ddt of distances in Mpc, and no others but weight "
            "and dd, the distance to the lens."
        )
    if weights.min() < 0 or not weights.any():
        raise InputError(f"{path}, {what}, has weights that are not positive. Are they logarithms?")
    own = LensDistance.from_chain(distances[0], distances[1], weights) if distances[1:] else None
    return Distance.from_samples(row["z_lens"], row["z_source"], distances[0], weights), own


def _convergence(row: dict[str, Any], folder: Path) -> Quantiles | None:
    if file := row.get("kappa_ext_samples"):
        what = f"the convergences of {row['name']}"
        samples = read_chain(folder / file, what, 1).values[:, 0]
        if abs(np.median(samples)) > _LIMITS["kappa_ext"][1]:
            raise InputError(f"{folder / file}, {what}, has a median outside -0.5 to 0.5.")
        return through_samples(samples)
    median, plus, minus, error = (row.get(name, np.nan) for name in (*_KAPPA, "kappa_ext_err"))
    if np.isnan(median):
        return None
    return through_three_points(median, *((plus, minus) if np.isnan(error) else (error, error)))
