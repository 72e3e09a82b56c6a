"""Delays whose errors are asymmetric or correlated, as Gaussians."""

from collections.abc import Iterator

import numpy as np

from sbi_lens.imaging.data.cutout import LABELS
from sbi_lens.io.arrays import read_covariance
from sbi_lens.io.schema import Parsed, Problem, given

DELAYS = [f"dt_{label}" for label in LABELS]
COVARIANCE = "dt_covariance"
_MOST_LOPSIDED = 3.0


def fold_limits(read: Parsed) -> Iterator[Problem]:
    """A median with 68% limits becomes the mean and the scatter of the shifted log-normal,

    t = median + a (exp(s z) - 1),    s = ln(plus / minus),    a = plus / (exp(s) - 1),

    with z a unit normal. The limits' columns are then left as they are.
    """
    values = read.values
    for name in (name for name in DELAYS if f"{name}_plus" in values):
        plus, minus = values[f"{name}_plus"], values[f"{name}_minus"]
        skewed, error = (plus > 0) & (minus > 0), f"{name}_err"
        yield skewed & given(values, error), error, "this delay also has limits. Give one or other"
        yield np.isnan(plus) & (minus > 0), f"{name}_plus", "the value is missing"
        yield np.isnan(minus) & (plus > 0), f"{name}_minus", "the value is missing"
        skew = np.log(np.where(skewed, plus, 1) / np.where(skewed, minus, 1)) + 1e-6
        lopsided = np.abs(skew) > np.log(_MOST_LOPSIDED) + 1e-3
        yield lopsided, f"{name}_plus", f"the two errors differ by over {_MOST_LOPSIDED:g} times"
        scale = np.where(skewed, plus, 0) / np.expm1(skew)
        scatter = np.abs(scale) * np.sqrt(np.exp(skew**2) * np.expm1(skew**2))
        values[name] = values[name] + scale * np.expm1(skew**2 / 2)
        values[error] = np.where(skewed, scatter, values.get(error, np.nan))
        read.theirs.setdefault(error, read.theirs[f"{name}_plus"])


def fold_covariances(read: Parsed) -> list[list[list[float]] | None]:
    """Fills in the errors of each row that has a matrix, and returns its delays' correlations."""
    values, found = read.values, list[list[list[float]] | None]()
    for name in (name for name in DELAYS if name in values and COVARIANCE in values):
        values.setdefault(f"{name}_err", np.full(len(read.names), np.nan))
        read.theirs.setdefault(f"{name}_err", read.theirs[COVARIANCE])
    for row, file in enumerate(values.get(COVARIANCE, [""] * len(read.names))):
        if not file:
            found.append(None)
            continue
        cells = {k: (values[k][row], values[f"{k}_err"][row]) for k in DELAYS if k in values}
        # A delay of 0 with no error marks the image that the others count from.
        timed = [k for k, (dt, error) in cells.items() if np.isfinite(dt) and (dt or error > 0)]
        errors = np.array([cells[name][1] for name in timed])
        what = f"the covariance of {read.names[row]}"
        matrix = read_covariance(read.raw.folder / file, what, errors)
        errors, places = np.sqrt(matrix.diagonal()), [DELAYS.index(name) for name in timed]
        for name, error in zip(timed, errors, strict=True):
            values[f"{name}_err"][row] = error
        correlation = np.eye(len(DELAYS))
        correlation[np.ix_(places, places)] = matrix / np.outer(errors, errors)
        found.append(correlation.tolist())
    return found
