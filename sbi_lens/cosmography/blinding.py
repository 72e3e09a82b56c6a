"""Keeps H0 and distances out of sight until their owner asks for them.

A seal stops a glance, a search and a plot. It is no encryption: it is for a team's own discipline.
"""

import zlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from sbi_lens.inference.posterior import Posterior

MARK, SEALED = "BLINDED", "sealed.bin"  # files in the result folder
NOTICE = "H0 and distances are hidden. To see them: sbi-lens unblind FOLDER\n"
_HIDDEN = ["ddt", "ddt_err", "h0", "h0_err"]


def is_blinded(folder: Path) -> bool:
    return (folder / MARK).exists()


def seal(content: bytes) -> bytes:
    return zlib.compress(content, 1).translate(bytes(range(255, -1, -1)))


def unseal(content: bytes) -> bytes:
    return zlib.decompress(content.translate(bytes(range(255, -1, -1))))


def blinded(
    posterior: Posterior, lenses: pd.DataFrame, known: Sequence[int] = ()
) -> tuple[Posterior, pd.DataFrame]:
    """With each H0 as an offset from its median, which leaves errors and tensions to be judged.

    The rows of `known` get none: their own H0 is open, and its offset would give the median away.
    """
    draws = {}
    for name, values in posterior.draws.items():
        hidden = name.startswith("h0")
        draws[f"{name}_offset" if hidden else name] = (
            values / np.median(values) - 1 if hidden else values
        )
    joint = posterior.draws.get("h0_power_law", posterior.draws.get("h0", np.nan))
    own = lenses[["h0", "h0_err"]] / np.median(joint)
    own.iloc[list(known)] = np.nan
    table = lenses.assign(h0_offset=own["h0"] - 1, h0_offset_err=own["h0_err"])
    return replace(posterior, draws=draws), table.assign(**dict.fromkeys(_HIDDEN, np.nan))
