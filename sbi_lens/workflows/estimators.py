"""Finds and loads estimators, those that come with the package too."""

import zlib
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

import torch

Reads = Literal["catalogues", "images"]
_BUILT_IN = {"catalogues": "population.safetensors", "images": "images.safetensors"}


def estimator_path(given: str | Path | None, reads: Reads) -> Path:
    return Path(given or Path(__file__).parents[1] / "estimators" / _BUILT_IN[reads]).absolute()


def checksum(path: Path) -> int:
    return zlib.crc32(path.read_bytes())


def load_estimator(path: Path, reads: Reads, device: torch.device) -> Any:
    """A worker loads it once, and again only if the file changes."""
    return _load(path, path.exists() and path.stat().st_mtime_ns, reads, device)


@lru_cache(maxsize=1)
def _load(path: Path, _version: object, reads: Reads, device: torch.device) -> Any:
    from sbi_lens.engine.column_estimator import ColumnEstimator
    from sbi_lens.imaging.network import ImageEstimator

    return (ImageEstimator if reads == "images" else ColumnEstimator).load(path).to(device)
