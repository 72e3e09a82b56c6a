"""The parent galaxies of a config, from its formula or from a table."""

from functools import lru_cache
from pathlib import Path

import numpy as np
import torch

from sbi_lens.errors import InputError
from sbi_lens.io.catalogue import LIMITS, UNITS
from sbi_lens.io.schema import Schema
from sbi_lens.population.model import Model
from sbi_lens.population.selection.parent import Parent, SchechterParent, TableParent
from sbi_lens.population.selection.settings import ParentSettings

_NEEDED = ("z_lens", "log_mstar", "r_eff")
_FEWEST = 1000
_ERRORS = {"log_mstar_err": (0, 2, "a 1-sigma error, in dex")}
SCHEMA = Schema({k: LIMITS[k] for k in _NEEDED} | _ERRORS, (), lambda _: {k: k for k in _NEEDED})


def load_parent(settings: ParentSettings, model: Model) -> Parent:
    if settings.table is None:
        return SchechterParent(settings, model.cosmology)
    path = Path(settings.table)
    return _read(path, path.is_file() and path.stat().st_mtime_ns, model)


@lru_cache(maxsize=1)
def _read(path: Path, _version: object, model: Model) -> TableParent:
    raw = SCHEMA.read(path, {"z": "z"})
    # These galaxies are no lenses, so their redshift may simply be z.
    names = {str(name).strip().casefold() for name in raw.cells}
    renames = {"z_lens": "z"} if "z" in names and "z_lens" not in names else {}
    try:
        read = SCHEMA.parse(raw, renames)
    except InputError as error:
        raise InputError(
            f"{error}\n--column is not for a table of parents: rename its column."
        ) from None
    kpc = model.cosmology.kpc_per_arcsec(torch.from_numpy(read.values["z_lens"]))
    read.convert(UNITS, lambda length: length / kpc.numpy())
    read.check(SCHEMA.problems(read.values, dict.fromkeys(read.values, True)))
    if len(kpc) < _FEWEST:
        raise InputError(
            f"{path} has {len(kpc):,} parent galaxies. At least {_FEWEST:,} are needed."
        )
    values = {"log_mstar_err": np.zeros(len(kpc))} | read.values
    galaxies = {name: torch.from_numpy(column) for name, column in values.items()}
    return TableParent(galaxies | {"log_reff": torch.log10(galaxies["r_eff"] * kpc)})
