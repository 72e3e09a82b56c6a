"""A table of published time-delay distances."""

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from sbi_lens.cosmography.distances import Distance
from sbi_lens.errors import InputError, some_of
from sbi_lens.io.schema import REDSHIFTS, Parsed, Problem, Schema
from sbi_lens.io.tables import TableLike

_LIMITS = {
    **REDSHIFTS,
    "ddt": (50, 100_000, "the median time-delay distance in Mpc, with no thousands separator"),
    "ddt_plus": (2, 100_000, "the 84th percentile minus the median, in Mpc"),
    "ddt_minus": (2, 100_000, "the median minus the 16th percentile, in Mpc, without a sign"),
}
_PERCENTILES = ("ddt", "ddt_plus", "ddt_minus")
_LEAST_SAMPLES = 100


def _needed(found: Collection[str]) -> dict[str, str]:
    sampled = "samples" in found and "ddt" not in found
    return {name: name for name in (*REDSHIFTS, *(() if sampled else _PERCENTILES))}


_AS_GIVEN = "a published distance is taken as it stands, so this would not be applied."
SCHEMA = Schema(
    _LIMITS,
    ("samples",),
    _needed,
    serves=dict.fromkeys(_PERCENTILES[1:], "ddt"),
    refused={
        "kappa_ext": f"{_AS_GIVEN} Give distances that include it, and remove this column.",
        "mu_lambda": f"{_AS_GIVEN} Give distances that include it, and remove this column.",
        "sigma_v": f"{_AS_GIVEN} Give it with the lens's images, or remove this column.",
    },
)


def read_distances(
    source: TableLike, columns: Mapping[str, str] | None
) -> tuple[Parsed, list[Distance]]:
    renames = SCHEMA.renames(columns)
    read = SCHEMA.parse(SCHEMA.read(source, renames), renames)
    read.convert(dict.fromkeys(_PERCENTILES, "Mpc"))
    read.check(_find_problems(read.values))
    if "ddt" in read.values and "samples" in read.values:
        both = read.table["name"][(read.values["samples"] != "") & ~np.isnan(read.values["ddt"])]
        note = f"Their samples were used, and not their ddt, for {some_of(both.tolist())}."
        read.warnings.extend([note] * bool(len(both)))
    return read, [_distance(row, read.raw.folder) for row in read.table.to_dict("records")]


def _find_problems(values: dict[str, np.ndarray]) -> Iterator[Problem]:
    unsampled = values.get("samples", np.array("")) == ""
    required = dict.fromkeys(REDSHIFTS, True) | dict.fromkeys(_PERCENTILES, unsampled)
    yield from SCHEMA.problems(values, required)
    if "ddt" not in values:
        yield unsampled, "samples", "the value is missing. Give a file of distances in Mpc"
        return
    yield values["ddt_minus"] >= values["ddt"], "ddt_minus", "{} is not below the median"
    yield (
        (values["ddt_plus"] > values["ddt"]) & (values["ddt_minus"] > values["ddt"] / 2),
        "ddt_plus",
        "{} looks like the limit itself. Give its distance from the median",
    )


def _distance(row: dict[Any, Any], folder: Path) -> Distance:
    if not row.get("samples"):
        return Distance.from_percentiles(*(row[name] for name in (*REDSHIFTS, *_PERCENTILES)))
    path = folder / row["samples"]
    try:
        if path.suffix == ".npy":
            samples = np.load(path).astype(float).squeeze()
        else:
            samples = np.genfromtxt(path, delimiter=",", encoding="utf-8-sig")
            has_header = samples.ndim and np.isnan(samples[0]).all()
            samples = samples[1:] if has_header else samples
    except (OSError, ValueError, IndexError) as error:
        raise InputError(f"{path}, the samples of {row['name']}, cannot be read: {error}") from None
    if (
        samples.ndim != 1
        or len(samples) < _LEAST_SAMPLES
        or not (samples > _LIMITS["ddt"][0]).all()
    ):
        raise InputError(
            f"{path}, the samples of {row['name']}, must be one column of at least "
            f"{_LEAST_SAMPLES} distances in Mpc."
        )
    return Distance.from_samples(row["z_lens"], row["z_source"], samples)
