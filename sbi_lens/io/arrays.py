"""Small files of numbers that a table's cells name: chains, and covariance matrices."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sbi_lens.errors import InputError

_LEAST_SAMPLES = 100
_SAME_ERROR = 0.05  # a share, which allows for rounding


class Numbers(NamedTuple):
    names: list[str]  # in the last line above them, in lower case
    values: np.ndarray  # (rows, columns)


def read_numbers(path: Path, what: str) -> Numbers:
    """From `.npy`, or from text with commas, semicolons or spaces between the numbers."""
    names: list[str] = []
    try:
        if path.suffix.lower() == ".npy":
            values = np.load(path).astype(float)
        else:
            lines = re.sub(r'[,;"]', " ", path.read_text("utf-8-sig")).strip().splitlines()
            first = next(
                n for n, line in enumerate(lines) if re.fullmatch(r"[-+.\deE\s]*\d\s*", line)
            )
            names = " ".join(lines[:first][-1:]).lower().lstrip("# ").split()
            values = np.loadtxt(lines[first:], ndmin=2)
    except (OSError, ValueError, StopIteration) as error:
        raise InputError(f"{path}, {what}, cannot be read: {error or 'no numbers'}") from None
    if values.ndim not in (1, 2) or not values.size or not np.isfinite(values).all():
        raise InputError(f"{path}, {what}, must be a table of finite numbers.")
    return Numbers(names, values.reshape(len(values), -1))


def read_chain(path: Path, what: str, most_columns: int) -> Numbers:
    names, values = read_numbers(path, what)
    values = values.T if len(values) == 1 else values
    if len(values) < _LEAST_SAMPLES or values.shape[1] > most_columns:
        raise InputError(
            f"{path}, {what}, has {len(values)} rows and {values.shape[1]} columns. It needs at "
            f"least {_LEAST_SAMPLES} rows, and at most {most_columns} columns."
        )
    if values.shape[1] == 2 and len(names) != 2 and not (values % 1).any():
        raise InputError(
            f"{path}, {what}, seems to have decimal commas. Write points, or name both columns."
        )
    return Numbers(names if len(names) == values.shape[1] else [""] * values.shape[1], values)


def read_covariance(path: Path, what: str, errors: np.ndarray) -> np.ndarray:
    """It must agree with those of the 1-sigma `errors` that are not NaN."""
    matrix, n = read_numbers(path, what).values, len(errors)
    if matrix.shape != (n, n):
        raise InputError(f"{path}, {what}, must have {n} rows and {n} columns, one for each value.")
    if not np.allclose(matrix, matrix.T, rtol=1e-3) or np.linalg.eigvalsh(matrix).min() <= 0:
        raise InputError(f"{path}, {what}, is not symmetric and positive definite.")
    if (np.abs(np.sqrt(matrix.diagonal()) / errors - 1) > _SAME_ERROR).any():
        raise InputError(
            f"{path}, {what}, has errors of {np.sqrt(matrix.diagonal()).round(2)} on its diagonal, "
            f"where the table has {errors}. Give the whole covariance, and mend or remove those."
        )
    return (matrix + matrix.T) / 2
