"""A population catalogue, in our names and units, with every row checked."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from sbi_lens.io import dispersions
from sbi_lens.io.schema import (
    MAX_LENSES,
    REDSHIFTS,
    Parsed,
    Problem,
    Schema,
    check_no_renames,
    given,
    names_a_store,
)
from sbi_lens.io.tables import (
    RawTable,
    TableLike,
    check_rows,
)
from sbi_lens.io.units import DEX, LOG_MASS
from sbi_lens.population.model import Model
from sbi_lens.population.surveys.simulator import with_gaps
from sbi_lens.runtime.columns import Columns

# The values that a column may take, and what it means.
LIMITS = {
    **REDSHIFTS,
    "theta_1": (0.01, 100, "the outer image's distance from the centre, in arcsec"),
    "theta_2": (-100, 100, "the inner image's distance from the centre, in arcsec"),
    "theta_e": (0.01, 100, "the Einstein radius, in arcsec"),
    "radial_mag_ratio": (-2, 10, "the ratio of radial magnifications, or empty if unknown"),
    "radial_mag_ratio_err": (0.001, 10, "a positive 1-sigma error"),
    "log_mstar": (7, 14, "log10 of the stellar mass in solar masses"),
    "log_mstar_err": (0.001, 2, "a positive 1-sigma error, in dex"),
    "r_eff": (0.005, 300, "the half-light radius, in arcsec"),
    "theta_e_err": (0, 10, "a 1-sigma error in arcsec, or 0 for none"),
    "z_lens_err": (0, 1, "a 1-sigma error, or 0 for none"),
    "z_source_err": (0, 5, "a 1-sigma error, or 0 for none"),
    "sersic_index": (0.5, 16, "the Sersic index of the lens's light"),
    "gamma": (0.5, 4, "the slope of a power-law lens model, which is 2 if isothermal"),
    "gamma_err": (0.002, 3, "a positive 1-sigma error"),
    **dispersions.LIMITS,
}
REQUIRED = ("z_lens", "log_mstar", "log_mstar_err", "r_eff")
UNITS = dict.fromkeys(("theta_1", "theta_2", "theta_e", "theta_e_err", "r_eff"), "arcsec")
UNITS |= {"log_mstar": LOG_MASS, "log_mstar_err": DEX} | dispersions.UNITS


def _needed(found: Collection[str]) -> dict[str, str]:
    has_images = "theta_1" in found or "theta_2" in found
    lensing = ("theta_1", "theta_2") if has_images else ()
    errors = [f"{name}_err" for name in ("radial_mag_ratio", "gamma") if name in found]
    needed = {name: name for name in (*REQUIRED, *lensing, *errors, *dispersions.needed(found))}
    return needed if has_images else needed | {"theta_e": "theta_e, nor theta_1 and theta_2"}


SCHEMA = Schema(
    LIMITS,
    (),
    _needed,
    serves={f"{name}_err": name for name in ("radial_mag_ratio", "theta_e", "z_source", "gamma")}
    | dispersions.SERVES,
    minor=("theta_e", "sigma_v", "gamma", "sersic_index"),
    refused={
        f"theta_{n}": "a circular lens has two images. For one with more, leave theta_1 and "
        "theta_2 empty and give theta_e; then remove this column."
        for n in (3, 4)
    },
)


@dataclass(frozen=True)
class Catalogue:
    origin: str
    table: pd.DataFrame  # `name`, and those other columns that were given
    warnings: list[str]
    left_out: dict[int, str] = field(default_factory=dict)  # rows that no fit can use, and why
    failed: dict[int, str] = field(default_factory=dict)  # the status of image fits that are not ok

    @property
    def names(self) -> list[str]:
        return self.table["name"].tolist()

    def columns(self, device: torch.device) -> Columns:
        numeric = self.table.drop(columns="name")
        return {
            name: torch.tensor(values.to_numpy(), device=device) for name, values in numeric.items()
        }


def read_catalogue(
    source: TableLike, columns: Mapping[str, str] | None = None, model: Model | None = None
) -> Catalogue:
    """A table or a store. `columns` maps our names to the file's; `model` converts from kpc."""
    renames = SCHEMA.renames(columns)
    if names_a_store(source):
        check_no_renames(renames, source)
        # Its values are the simulator's own, and its failed rows get a status in the fit.
        read = SCHEMA.parse(_read_store(source), renames)
        unlensed = np.flatnonzero(~given(read.values, "theta_1") & ~given(read.values, "theta_e"))
        left_out = dict.fromkeys(unlensed.tolist(), "this mock is no lens")
        return Catalogue(read.raw.origin, read.table, read.warnings, left_out)
    read = checked(SCHEMA.read(source, renames), renames, model)
    return Catalogue(read.raw.origin, read.table, read.warnings)


def checked(
    raw: RawTable, renames: dict[str, str], model: Model | None, gaps: bool = False
) -> Parsed:
    """In our names and units. With `gaps`, a row may lack even what every lens needs."""
    read = SCHEMA.parse(raw, renames)
    z_lens = torch.from_numpy(read.values["z_lens"])
    read.convert(
        UNITS, lambda kpc: kpc / (model or Model()).cosmology.kpc_per_arcsec(z_lens).numpy()
    )
    read.check(_find_problems(read.values, gaps))
    return read


def store_as_csv(path: Path) -> str:
    return read_catalogue(path).table.to_csv(index=False, lineterminator="\n")


def _read_store(path: TableLike) -> RawTable:
    from sbi_lens.runtime.store import Store

    store = Store.open(path).expect("catalogues")
    check_rows(store.n_rows, MAX_LENSES, path)
    cells = pd.DataFrame(
        {name: values.numpy() for name, values in with_gaps(store.read()).items() if name in LIMITS}
    )
    mixed = "This is a training store: every lens in it comes from another population."
    return RawTable(
        str(path),
        cells,
        warnings=[mixed] * (store.attributes["simulator"]["purpose"] == "training"),
    )


def _find_problems(values: dict[str, np.ndarray], gaps: bool) -> Iterator[Problem]:
    absent = np.full_like(values["z_lens"], np.nan)
    outer, inner, ring, ratio = (
        values.get(k, absent) for k in ("theta_1", "theta_2", "theta_e", "radial_mag_ratio")
    )
    no_lensing = np.isnan(outer) & np.isnan(inner) & np.isnan(ring) & (not gaps)
    required = dict.fromkeys(REQUIRED, np.bool_(not gaps)) | {
        "gamma_err": given(values, "gamma"),
        **dispersions.required(values),
        "theta_1": ~np.isnan(inner) | no_lensing,
        "theta_2": ~np.isnan(outer),
        "theta_e": no_lensing & ("theta_1" not in values),
        "radial_mag_ratio_err": ~np.isnan(ratio),
    }
    yield from SCHEMA.problems(values, required)
    yield from dispersions.problems(values)
    yield (
        np.abs(inner) > np.abs(outer),
        "theta_2",
        "at {} the inner image is outside the outer one. Are they swapped?",
    )
    yield (
        inner == 0,
        "theta_2",
        "an image cannot lie at the centre. Leave both empty and give theta_e",
    )
