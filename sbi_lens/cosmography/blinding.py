"""Keeps H0 and distances out of sight until their owner asks for them.

A seal stops a glance, a search and a plot. It is no encryption: it is for a team's own discipline.
"""

import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from sbi_lens.inference.posterior import Posterior

MARK = "BLINDED"  # a file in the result folder
_HIDDEN = ["ddt", "ddt_err", "h0", "h0_err"]


def is_blinded(folder: Path) -> bool:
    return (folder / MARK).exists()


def seal(content: bytes) -> bytes:
    return zlib.compress(content, 1).translate(bytes(range(255, -1, -1)))


def unseal(content: bytes) -> bytes:
    return zlib.decompress(content.translate(bytes(range(255, -1, -1))))


def blinded(posterior: Posterior, lenses: pd.DataFrame) -> tuple[Posterior, pd.DataFrame]:
    """With each H0 as an offset from its median, which leaves errors and tensions to be judged."""
    draws = {}
    for name, values in posterior.draws.items():
        hidden = name.startswith("h0")
        draws[f"{name}_offset" if hidden else name] = (
            values / np.median(values) - 1 if hidden else values
        )
    joint = posterior.draws.get("h0_power_law", posterior.draws.get("h0", np.nan))
    own = lenses[["h0", "h0_err"]] / np.median(joint)
    table = lenses.assign(h0_offset=own["h0"] - 1, h0_offset_err=own["h0_err"])
    return replace(posterior, draws=draws), table.assign(**dict.fromkeys(_HIDDEN, np.nan))
