"""The folder of a fit of images, as a population's catalogue."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from sbi_lens.cosmography.evidence import without_prior
from sbi_lens.cosmography.lens_files import LensFiles
from sbi_lens.cosmography.result import LensResult
from sbi_lens.errors import InputError, some_of
from sbi_lens.imaging.model.scene_prior import ScenePrior
from sbi_lens.inference.priors import Distribution, Variable
from sbi_lens.inference.results import OK
from sbi_lens.io import dispersions
from sbi_lens.io.catalogue import REQUIRED, SCHEMA, Catalogue, checked
from sbi_lens.io.column_names import column_key
from sbi_lens.io.results import load_result, whole
from sbi_lens.io.tables import RawTable
from sbi_lens.population.model import Model
from sbi_lens.runtime.columns import Columns

_KEPT = ("name", "z_lens", "z_source", *dispersions.LIMITS)
_MEASURED = ("theta_e", "theta_e_err", "gamma", "gamma_err", "gamma_link")


def read_image_fit(folder: Path, columns: Mapping[str, str] | None, model: Model) -> Catalogue:
    """Einstein radii and slopes come from the draws, and the rest from the carried columns."""
    result, renames = load_result(folder), SCHEMA.renames(columns)
    if not isinstance(result, LensResult) or result.summary["analysis"] != "images":
        raise InputError(f"{folder} holds the result of another command than fit images.")
    lenses, files, warnings = result.lenses, LensFiles(folder), []
    with whole(folder, "result"):
        receipts = [files.receipt(row) for row in range(len(lenses))]
        usual = result.summary["settings"]["prior"]
        found = [
            _measured(
                files.read(row, "draw"), ScenePrior(gamma=r.get("prior", usual)["gamma"]).gamma
            )
            if r["status"] == OK
            else {}
            for row, r in enumerate(receipts)
        ]
    measured = pd.DataFrame(found, columns=_MEASURED, dtype=float)
    cells = lenses[[*(k for k in _KEPT if k in lenses), *result.summary.get("carried", ())]]
    cells = cells.rename(
        columns=lambda k: k.removeprefix("input_") if column_key(k) == "input_r_eff" else k
    )
    if not any(column_key(name) == "r_eff" for name in (*cells, *renames)):
        cells = cells.assign(r_eff=lenses["r_eff"])
        warnings.append(
            "The catalogue of cutouts had no r_eff, so that of the image fits was used."
        )
    if several := [r["name"] for r in receipts if r.get("apertures")]:
        warnings.append(f"Dispersions in several apertures were not used: {some_of(several)}.")
    raw = RawTable(str(folder), pd.concat([cells, measured[["theta_e"]]], axis=1))
    try:
        read = checked(raw, renames, model, gaps=True)
    except InputError as error:
        raise InputError(
            f"{error}\nThose columns come from the catalogue of cutouts. Mend that and run fit "
            "images again, which fits no lens anew for a column that it only carries."
        ) from None
    table = read.table.assign(**measured)
    lacking = table[list(REQUIRED)].isna()
    left_out = {
        row: f"it has no {', '.join(lacking.columns[lacking.iloc[row]])}"
        for row in np.flatnonzero(lacking.any(axis=1)).tolist()
    }
    failed = {row: r["status"] for row, r in enumerate(receipts) if r["status"] != OK}
    if len(failed | left_out) == len(table):
        raise InputError(f"{folder} has no lens that is ok and has {', '.join(REQUIRED)}.")
    return Catalogue(str(folder), table, read.warnings + warnings, left_out, failed)


def _measured(draws: Columns, prior: Variable) -> dict[str, float]:
    """The Gaussian likelihood of the Einstein radius and the slope: their draws over their prior.

    `gamma_err` is at a given Einstein radius, and `gamma_link` is the slope's trend with that.
    """
    both = torch.stack([draws["theta_e"], draws["gamma"]]).double()
    (ring, slope), ((ring_variance, shared), (_, variance)) = (
        both.mean(1).tolist(),
        both.cov().tolist(),
    )
    if not isinstance(prior, Distribution):
        return {"theta_e": ring, "theta_e_err": ring_variance**0.5}
    shift, freed, _ = without_prior(prior, torch.tensor([slope], dtype=torch.float64), variance)
    trend = shared / variance
    ring_variance += trend**2 * (freed - variance) + 1e-10
    link = trend * freed / ring_variance
    return {
        "theta_e": ring + trend * float(shift),
        "theta_e_err": ring_variance**0.5,
        "gamma": slope + float(shift),
        "gamma_err": max(freed - link**2 * ring_variance, 1e-6) ** 0.5,
        "gamma_link": link,
    }
