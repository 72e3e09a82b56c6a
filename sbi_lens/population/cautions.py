"""What a reader must be told before trusting a fit."""

from collections import defaultdict

import numpy as np
import torch

from sbi_lens.errors import some_of
from sbi_lens.inference.coreset import MAX_ERROR
from sbi_lens.inference.posterior import Posterior
from sbi_lens.inference.priors import Prior
from sbi_lens.inference.results import OK
from sbi_lens.population.checks import STATISTICS, Check
from sbi_lens.population.exact_fit import MAX_GRID_ERROR
from sbi_lens.population.fit import OUTLIER, PopulationFit
from sbi_lens.population.model import Lensing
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
    if diagnostics.get("grid_error", 0) > MAX_GRID_ERROR:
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
        elif status != OK:
            by_status[status.capitalize()].append(name)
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
    return found + prior_limits(fit.posterior, prior)


def lensing_cautions(lenses: Columns, lensing: Lensing) -> list[str]:
    """Where the chosen use of the images is known to bias the fit."""
    if lensing == "positions-unbounded":
        return ["Sources are taken to be detectable at any offset, which biases most surveys."]
    if lensing == "einstein-radius" and (lenses["ring"] == lenses["half_separation"]).any():
        return [
            "Half the image separation stands in for the Einstein radius, which biases large "
            "samples. --lensing half-separation does not make that approximation."
        ]
    return []


def unused_cells(given: Columns, names: list[str], lensing: Lensing) -> list[str]:
    absent = torch.full_like(given["z_lens"], torch.nan)
    images, ring, ratio = (
        given.get(name, absent).isfinite() for name in ("theta_1", "theta_e", "radial_mag_ratio")
    )
    notes = {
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


def prior_limits(posterior: Posterior, prior: Prior) -> list[str]:
    """Names the parameters that the prior decides, wholly or on one side."""
    unconstrained, against_edge = [], []
    for name, distribution in prior.free.items():
        shares = distribution.cdf(torch.from_numpy(posterior.draws[name])).numpy().ravel()
        lower, upper = np.percentile(shares, [16, 84])
        if upper - lower > 0.5:  # the prior itself gives 0.68
            unconstrained.append(name)
            continue
        # A Gaussian 1.7 sigma from an edge has 3.5% of its draws within 0.3 sigma of it.
        reach = 0.15 * (upper - lower)
        for limit, distances in zip(distribution.bounds, (shares, 1 - shares), strict=True):
            if np.mean(distances < reach) > 0.035:
                against_edge.append(f"{name} (at {limit:g})")
    messages = {
        "The data barely constrain {}: the prior sets the range.": unconstrained,
        "The posterior lies against the prior's edge for {}.": against_edge,
    }
    return [message.format(", ".join(names)) for message, names in messages.items() if names]
