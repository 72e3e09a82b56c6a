"""From lenses and their distances to the joint H0, and the summary of a result."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from sbi_lens.analyses.images.config import ImageConfig, ImageModel
from sbi_lens.analyses.unused import name_unused
from sbi_lens.cosmography.constraints import LensConstraints
from sbi_lens.cosmography.hubble import SingleLens, challenge_metrics
from sbi_lens.cosmography.hyper import EXPANSION, SHEET, JointPrior
from sbi_lens.cosmography.joint_fit import TooFewDraws, fit_jointly
from sbi_lens.cosmography.result import LensResult
from sbi_lens.errors import InputError, some_of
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
_SOMETIMES += ["noise_scale", "noise_correlation", "light", "method", "novelty"]
_SOMETIMES += [
    name + end
    for name in ("e1", "e2", "gamma1", "gamma2", "center_x", "center_y", "h0_offset")
    for end in ("", "_err")
]
_MAY_REACH_LIMITS = ("mu_ellipticity", "mu_shear", "mu_beta_ani")  # by nature, or by design
_TENSION, _STRAY, _NEAR_EDGE = 4.5, 5.0, 3.0  # sigma
_FEWEST_TO_OUTVOTE = 3


def joint_result(
    folder: Path,
    constraints: list[LensConstraints],
    settings: ImageConfig,
    record: dict[str, Any],
    carried: pd.DataFrame | None = None,
    idle: Sequence[str] = (),
) -> LensResult:
    """`record` starts the summary, with its `true_h0`. `carried` has further columns.

    `idle` are keys of the config that the lenses' own fits had no use for.
    """
    alone, sheet = SingleLens(settings.model), any(lens.has_dispersion for lens in constraints)
    lenses = [dict(lens.values) for lens in constraints]
    for lens, own in zip(lenses, alone.estimates(constraints, sheet), strict=True):
        lens |= own or {}
        if own is None:
            lens["status"] = (
                f"outside the prior: its delays imply no H0 in {settings.model.h0}. Check their "
                "signs and units"
            )
            lens |= {
                name: math.nan for name in lens if name.endswith("_err") and name not in _GIVEN
            }
    for row, sigma in _strays(lenses).items():
        lenses[row]["status"] = (
            f"outlier: its H0 lies {sigma:.0f} sigma from that of the other lenses. Check its "
            "delays or distance, and its redshifts"
        )
    used = {row: constraints[row] for row, lens in enumerate(lenses) if lens["status"] == OK}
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
    idle = [*idle, *_idle_keys([*used.values()], posterior, settings.model)]
    unused = name_unused(settings, f"fit {record['analysis']}", idle)
    summary = header("result") | {
        "parameters": posterior.summary,
        "n_lenses": len(table),
        "n_lenses_ok": int((table["status"] == OK).sum()),
        "n_lenses_in_h0": sum(bool(lens.distance) for lens in used.values()),
        "n_lenses_with_dispersion": sum(lens.has_dispersion for lens in used.values()),
        **record,
        "warnings": _warnings(table, posterior, settings.model, bool(record["true_h0"]))
        + unused
        + record["warnings"],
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


def _strays(lenses: list[dict[str, Any]]) -> dict[int, float]:
    """The rows whose own H0 is far from the mean of the others', and by how many sigma.

    Where the lenses all scatter beyond their errors, as mass sheets make them, that sets the sigma.
    """
    rows = np.array([row for row, lens in enumerate(lenses) if "h0" in lens], int)
    h0, errors = (np.array([lenses[row][name] for row in rows]) for name in ("h0", "h0_err"))
    values, variances, found = np.log(h0), (errors / h0) ** 2, dict[int, float]()
    while len(rows) >= _FEWEST_TO_OUTVOTE:
        worst = int(np.abs(_pulls(values, variances)).argmax())
        others = np.arange(len(rows)) != worst
        usual = 1.48 * np.median(np.abs(_pulls(values[others], variances[others])))
        sigma = abs(_pulls(values, variances)[worst]) / max(usual, 1.0)
        if not sigma > _STRAY:
            break
        found[int(rows[worst])] = sigma
        rows, values, variances = rows[others], values[others], variances[others]
    return found


def _pulls(values: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """Of each from the weighted mean of the rest."""
    weights = 1 / variances
    rest = weights.sum() - weights
    return (values - (weights @ values - weights * values) / rest) / np.sqrt(variances + 1 / rest)


def check_sheet(model: ImageModel, dispersions: bool, distances: bool) -> None:
    stated = [key for key in SHEET if getattr(model, key) != getattr(JointPrior(), key)]
    if stated and distances and not dispersions:
        raise InputError(
            f"The config sets {stated[0]}, but no lens has a velocity dispersion, and without one "
            "H0 is found for power laws. Give column sigma_v, or remove that key."
        )


def _idle_keys(used: list[LensConstraints], posterior: Posterior, model: ImageModel) -> list[str]:
    """Those of a config that these lenses gave no use."""
    dispersions, distances = any(lens.has_dispersion for lens in used), "h0" in posterior.draws
    modelled = any(lens.prior for lens in used)
    active = {"population", *model.of_population()} if modelled else set()
    active |= {*("anisotropy", *model.of_dispersions) * dispersions, *["h0"] * distances}
    active |= {*EXPANSION * (distances or dispersions)}
    idle = [f"model.{key}" for key in JointPrior.model_fields if key not in active]
    quasars = any(lens.values.get("quasar") for lens in used)
    return idle + ["model.astrometry", "prior.quasar_mag", "prior.flux_scatter"] * (not quasars)


def _with_carried(table: pd.DataFrame, carried: pd.DataFrame) -> pd.DataFrame:
    taken, names = {*table, *_SOMETIMES}, []
    for name in carried.columns:
        while column_key(name) in taken or name in names:
            name = f"input_{name}"
        names.append(name)
    return pd.concat([table, carried.set_axis(names, axis=1).reset_index(drop=True)], axis=1)


def _warnings(
    table: pd.DataFrame, posterior: Posterior, model: ImageModel, scored: bool
) -> list[str]:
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
        unscored = ", and the true one was not used" * scored
        return [*warnings, f"No lens that is ok has delays, so there is no H0{unscored}."]
    name = "h0_power_law" if "h0_power_law" in posterior.draws else "h0"
    h0, sigma = posterior.summary[name]["median"], posterior.sigma(name)
    table = table[table["status"] == OK]
    apart = table["name"][(table["h0"] - h0).abs() > _TENSION * np.hypot(table["h0_err"], sigma)]
    if len(apart):
        warnings.append(
            f"The lenses disagree, and no single one is to blame, so H0's error is NOT to be "
            f"trusted. These lie over {_TENSION:g} sigma from it: {some_of(apart.tolist())}."
        )
    return warnings
