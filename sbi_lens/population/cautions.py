"""What a reader must be told before trusting a fit."""

from collections import defaultdict

import torch

from sbi_lens.errors import some_of
from sbi_lens.inference.coreset import MAX_ERROR
from sbi_lens.inference.priors import Prior
from sbi_lens.inference.results import OK
from sbi_lens.population.checks import STATISTICS, Check
from sbi_lens.population.exact_fit import MAX_GRID_ERROR
from sbi_lens.population.fitter import OUTLIER, UNMEASURED, PopulationFit, PopulationFitter
from sbi_lens.population.prior_limits import prior_limits
from sbi_lens.population.weighted.fit import MAX_NODE_ERROR, MAX_SELECTION_ERROR
from sbi_lens.runtime.columns import Columns


def cautions(
    fit: PopulationFit, checks: dict[str, Check], names: list[str], prior: Prior
) -> list[str]:
    diagnostics, found = fit.posterior.diagnostics, []
    if not diagnostics["converged"]:
        found.append(
            f"The chains did NOT converge in {diagnostics['likelihood_calls']:,} likelihood calls: "
            f"{diagnostics['min_ess']:.0f} effective draws, R-hat {diagnostics['max_r_hat']:.2f}. "
            "Raise max_calls under [sampling] in a config."
        )
    limit = MAX_NODE_ERROR if "nodes" in diagnostics else MAX_GRID_ERROR
    if diagnostics.get("selection_error", 0) > MAX_SELECTION_ERROR:
        found.append(
            f"The selection's normaliser is off by {diagnostics['selection_error']:.2f} in "
            "log-likelihood, which may move a parameter by as many sigma."
        )
    if diagnostics.get("grid_error", 0) > limit:
        found.append(
            "The grids did NOT converge: their log-likelihood is off by "
            f"{diagnostics['grid_error']:.2f}, "
            "which may move a parameter by as many sigma."
        )
    if diagnostics.get("coreset_error", 0) > MAX_ERROR:
        found.append(
            "The weighted lenses that stood for the catalogue are off by "
            f"{diagnostics['coreset_error']:.2f} in log-likelihood, which may move a "
            "parameter by as many sigma."
        )
    by_status = defaultdict(list)
    for name, status in zip(names, fit.statuses, strict=True):
        if status.startswith(OUTLIER):
            by_status["Outliers, left out: check them for typing errors"].append(
                f"{name} ({status.partition(': ')[2]})"
            )
        elif status.startswith(UNMEASURED):
            by_status["With no image fit that is ok, and so counted as a selection"].append(name)
        elif status != OK:
            by_status[status[0].upper() + status[1:]].append(name)
    found += [
        f"{status} ({len(group)} of {len(names)}): {some_of(group)}."
        for status, group in by_status.items()
    ]
    found += [
        f"The model fails the predictive check on the {STATISTICS[name]}: "
        f"{check.share_above:.1%} of predicted surveys exceed the observed value. "
        "Its parameters may be biased."
        for name, check in checks.items()
        if not check.passed
    ]
    return found + prior_limits(fit.posterior, prior).warnings


def lensing_cautions(given: Columns, fitter: PopulationFitter) -> list[str]:
    """Where the chosen use of the images is known to bias the fit."""
    lensing, absent = fitter.lensing, torch.full_like(given["z_lens"], torch.nan)
    images, ring = (given.get(name, absent).isfinite() for name in ("theta_1", "theta_e"))
    if lensing == "positions-unbounded":
        return ["Sources are taken to be detectable at any offset, which biases most surveys."]
    if lensing == "einstein-radius" and (images & ~ring).any():
        return [
            "Half the image separation stands in for the Einstein radius, which biases large "
            "samples. --lensing half-separation does not make that approximation."
        ]
    return []


def unused_cells(given: Columns, names: list[str], fitter: PopulationFitter) -> list[str]:
    absent, lensing = torch.full_like(given["z_lens"], torch.nan), fitter.lensing
    images, ring, ratio, source, slope = (
        given.get(name, absent).isfinite()
        for name in ("theta_1", "theta_e", "radial_mag_ratio", "z_source", "gamma")
    )
    notes = {
        "There is no source redshift, so it was inferred": ~source & given["z_lens"].isfinite(),
        "The network took the magnification ratio, and gamma was not used": (
            slope & ratio & images & (fitter.estimator is not None)
        ),
        "A magnification ratio needs both images, so it was not used": ratio & ~images,
        "The two images were fitted, and theta_e was not used": (
            ring & images & (lensing != "einstein-radius")
        ),
    }
    return [
        f"{note} for {some_of([names[row] for row in rows.nonzero()[:, 0].tolist()])}."
        for note, rows in notes.items()
        if rows.any()
    ]
