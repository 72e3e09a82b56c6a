"""From lenses and their distances to the joint H0, and the summary of a result."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from sbi_lens.analyses.images.config import ImageConfig, ImageModel
from sbi_lens.cosmography.evidence import Evidence
from sbi_lens.cosmography.hubble import Cosmology, challenge_metrics
from sbi_lens.cosmography.joint_fit import TooFewDraws, fit_jointly
from sbi_lens.cosmography.result import LensResult
from sbi_lens.errors import some_of
from sbi_lens.inference.posterior import Posterior
from sbi_lens.inference.results import OK
from sbi_lens.io.column_names import column_key
from sbi_lens.io.results import versions
from sbi_lens.runtime.formats import header
from sbi_lens.runtime.random import Random

_LEADING = ["name", "status", "n_images"]
_LEADING += [name + end for name in ("theta_e", "gamma", "ddt", "h0") for end in ("", "_err")]
_LEADING += ["chi2", "efficiency", "q", "q_err", "r_eff", "r_eff_err", "magnitude", "magnitude_err"]
_LEADING += ["arc_snr", "n_satellites", "seconds"]
_GIVEN = ("kappa_ext_err", "sigma_v_err")
# Columns that not every fit has. A name is taken, or free, whatever became of the lenses.
_SOMETIMES = ["quasar", "bands", "light_q", "ess", "mcmc", "counter_image_snr", "n_neighbours"]
_SOMETIMES += ["noise_scale", "noise_correlation"]
_SOMETIMES += [
    name + end
    for name in ("e1", "e2", "gamma1", "gamma2", "center_x", "center_y", "h0_offset")
    for end in ("", "_err")
]
_MAY_REACH_LIMITS = ("mu_ellipticity", "mu_shear")  # zero is a natural value of these
_TENSION, _NEAR_EDGE = 4.5, 3.0  # sigma


def joint_result(
    folder: Path,
    evidence: list[Evidence],
    settings: ImageConfig,
    record: dict[str, Any],
    carried: pd.DataFrame | None = None,
) -> LensResult:
    """`record` starts the summary, with its `true_h0`. `carried` has further columns."""
    cosmology = Cosmology(settings.model.h0_prior, settings.model.omega_m)
    lenses, used = [dict(lens.values) for lens in evidence], {}
    for row, lens in enumerate(lenses):
        distance = evidence[row].distance
        if distance and not cosmology.allows(distance):
            lens["status"] = (
                f"outside the prior: its delays imply no H0 in {settings.model.h0}. Check their "
                "signs and units"
            )
            lens |= {
                name: math.nan for name in lens if name.endswith("_err") and name not in _GIVEN
            }
        elif distance:
            for name, values in (
                ("ddt", distance.percentiles()),
                ("h0", cosmology.own_h0(distance)),
            ):
                lens |= {name: values[1], f"{name}_err": (values[2] - values[0]) / 2}
        if lens["status"] == OK:
            used[row] = evidence[row]
    table = pd.DataFrame(lenses)
    table = table.reindex(columns=list(dict.fromkeys([*_LEADING, *table]))).astype(
        {"n_images": "Int64"}
    )
    try:
        random = Random(settings.seed, "h0")
        posterior = fit_jointly([*used.values()], settings.model, settings.prior.gamma, random)
    except TooFewDraws as error:
        error.lenses = [[*used][index] for index in error.lenses]
        raise
    summary = header("result") | {
        "parameters": posterior.summary,
        "n_lenses": len(table),
        "n_lenses_ok": int((table["status"] == OK).sum()),
        "n_lenses_in_h0": sum(bool(lens.distance) for lens in used.values()),
        "n_lenses_with_dispersion": sum(lens.has_dispersion for lens in used.values()),
        **record,
        "warnings": _warnings(table, posterior, settings.model) + record["warnings"],
        "diagnostics": posterior.diagnostics,
        "versions": versions(),
    }
    if "h0" in posterior.draws and record["true_h0"]:
        summary["metrics"] = challenge_metrics(table, record["true_h0"])
    if carried is not None and len(carried.columns):
        table = _with_carried(table, carried)
        summary["carried"] = {
            name: str(table[name].dtype) for name in table.columns[-carried.shape[1] :]
        }
    return LensResult(folder, summary, posterior, table)


def _with_carried(table: pd.DataFrame, carried: pd.DataFrame) -> pd.DataFrame:
    taken, names = {*table, *_SOMETIMES}, []
    for name in carried.columns:
        while column_key(name) in taken or name in names:
            name = f"input_{name}"
        names.append(name)
    return pd.concat([table, carried.set_axis(names, axis=1).reset_index(drop=True)], axis=1)


def _warnings(table: pd.DataFrame, posterior: Posterior, model: ImageModel) -> list[str]:
    flagged, warnings = table[table["status"] != OK], []
    if len(flagged):
        listed = [f"{name} ({status})" for name, status in flagged[["name", "status"]].to_numpy()]
        warnings.append(
            f"{len(flagged):,} of {len(table):,} lenses are not ok, and are left out of the "
            f"joint fit, which is a selection: {some_of(listed, 5, '; ')}."
        )
    if not posterior.diagnostics.get("converged", True):
        warnings.append("The sampling of the joint fit has not converged.")
    for name in (name for name in posterior.draws if name == "h0" or name.startswith("mu_")):
        prior, sigma = getattr(model, name), posterior.sigma(name)
        edge = min(abs(posterior.summary[name]["median"] - limit) for limit in prior.bounds)
        if edge < _NEAR_EDGE * sigma and name not in _MAY_REACH_LIMITS:
            label = name.replace("h0", "H0")
            warnings.append(
                f"{label} reaches a limit of its prior, {prior}, which so shapes the result."
            )
    if "h0" not in posterior.draws:
        return [*warnings, "No lens that is ok has delays, so there is no H0."]
    name = "h0_power_law" if "h0_power_law" in posterior.draws else "h0"
    h0, sigma = posterior.summary[name]["median"], posterior.sigma(name)
    apart = table["name"][(table["h0"] - h0).abs() > _TENSION * np.hypot(table["h0_err"], sigma)]
    if len(apart):
        warnings.append(
            f"These lenses are in H0, but lie over {_TENSION:g} sigma from it: "
            f"{some_of(apart.tolist())}."
        )
    return warnings
