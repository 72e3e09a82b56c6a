"""The folder of a fit of images, as a population's catalogue."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from sbi_lens.cosmography.constraints import LensConstraints, without_prior
from sbi_lens.cosmography.gaussian_lenses import GaussianLenses
from sbi_lens.cosmography.result import LensResult
from sbi_lens.errors import InputError, some_of
from sbi_lens.inference.priors import Distribution, Variable
from sbi_lens.io import dispersions
from sbi_lens.io.catalogue import REQUIRED, SCHEMA, Catalogue, checked
from sbi_lens.io.column_names import column_key
from sbi_lens.io.results import load_result, whole
from sbi_lens.io.tables import RawTable
from sbi_lens.population.model import Model

_KEPT = ("name", "z_lens", "z_source", *dispersions.LIMITS)
_MEASURED = ("theta_e", "theta_e_err", "gamma", "gamma_err", "gamma_link")


def read_image_fit(folder: Path, columns: Mapping[str, str] | None, model: Model) -> Catalogue:
    """Einstein radii and slopes come from the draws, and the rest from the carried columns."""
    result, renames = load_result(folder), SCHEMA.renames(columns)
    if not isinstance(result, LensResult) or result.summary["analysis"] != "images":
        raise InputError(f"{folder} holds the result of another command than fit images.")
    lenses, warnings = result.lenses, []
    with whole(folder, "result"):
        constraints = result.constraints()
    measured = _measured(constraints)
    cells = lenses[[*(k for k in _KEPT if k in lenses), *result.summary.get("carried", ())]]
    cells = cells.rename(
        columns=lambda k: k.removeprefix("input_") if column_key(k) == "input_r_eff" else k
    )
    if not any(column_key(name) == "r_eff" for name in (*cells, *renames)):
        cells = cells.assign(r_eff=lenses["r_eff"])
        warnings.append(
            "The catalogue of cutouts had no r_eff, so that of the image fits was used."
        )
    if several := [lens.values["name"] for lens in constraints if lens.apertures]:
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
    failed = {row: x.values["status"] for row, x in enumerate(constraints) if not x.prior}
    if len(failed | left_out) == len(table):
        raise InputError(f"{folder} has no lens that is ok and has {', '.join(REQUIRED)}.")
    return Catalogue(str(folder), table, read.warnings + warnings, left_out, failed)


def _measured(constraints: list[LensConstraints]) -> pd.DataFrame:
    bulk, parts = (
        defaultdict[GaussianLenses, dict](dict),
        [pd.DataFrame(columns=_MEASURED, dtype=float)],
    )
    for row, lens in enumerate(constraints):
        if lens.gaussian:
            bulk[lens.gaussian.among][row] = lens.gaussian.row
        elif lens.draws and lens.prior:
            both = torch.stack([lens.draws["theta_e"], lens.draws["gamma"]]).double()
            found = _likelihood(both.mean(1)[None], both.cov()[None], lens.prior.gamma)
            parts.append(pd.DataFrame(found, [row]))
    for among, rows in bulk.items():
        means, covariances = (values[list(rows.values())] for values in among.ring_and_slope())
        parts.append(pd.DataFrame(_likelihood(means, covariances, among.prior.gamma), list(rows)))
    return pd.concat(parts).reindex(range(len(constraints)))


def _likelihood(means: Tensor, covariances: Tensor, prior: Variable) -> dict[str, np.ndarray]:
    """The Gaussian one of the Einstein radius and the slope: their posterior over their prior.

    `gamma_err` is at a given Einstein radius, and `gamma_link` is the slope's trend with that.
    """
    (ring, slope), ((ring_variance, shared), (_, variance)) = means.T, covariances.permute(1, 2, 0)
    if not isinstance(prior, Distribution):
        return {"theta_e": ring.numpy(), "theta_e_err": ring_variance.sqrt().numpy()}
    shift, freed, _ = without_prior(prior, slope, variance)
    trend = shared / variance
    ring_variance = ring_variance + trend**2 * (freed - variance) + 1e-10
    link = trend * freed / ring_variance
    found = {
        "theta_e": ring + trend * shift,
        "theta_e_err": ring_variance.sqrt(),
        "gamma": slope + shift,
        "gamma_err": (freed - link**2 * ring_variance).clamp(min=1e-6).sqrt(),
        "gamma_link": link,
    }
    return {name: values.numpy() for name, values in found.items()}
