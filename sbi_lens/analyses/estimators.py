"""Finds and loads estimators, those that come with the package too."""

import zlib
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

import torch

from sbi_lens.runtime.devices import CPU

Reads = Literal["catalogues", "images", "custom"]
_BUILT_IN = {"catalogues": "population", "images": "images", "galaxies": "galaxies"}
_BUILT_IN |= {name: name for name in ("gnfw", "power-law", "contracted")}  # for any other lenses


def estimator_path(given: str | Path | None, built_in: str) -> Path:
    folder = Path(__file__).parents[1] / "estimators"
    return Path(given or folder / f"{_BUILT_IN[built_in]}.safetensors").absolute()


def checksum(path: Path) -> int:
    return zlib.crc32(path.read_bytes())


def load_estimator(path: str | Path, reads: Reads | None = None, device: torch.device = CPU) -> Any:
    """A trained network, which must be of the kind `reads` if that is given."""
    path = Path(path)
    return _load(path.absolute(), path.exists() and path.stat().st_mtime_ns, reads, device)


@lru_cache(maxsize=2)  # a worker loads each once, and again only if the file changes
def _load(path: Path, _version: object, reads: Reads | None, device: torch.device) -> Any:
    from sbi_lens.imaging.fit.network import ImageEstimator
    from sbi_lens.neural.column_estimator import ColumnEstimator
    from sbi_lens.neural.estimator import data_read_by
    from sbi_lens.neural.posterior_estimator import PosteriorEstimator
    from sbi_lens.runtime.tensor_files import read_tensors

    kinds: dict[str, Any] = {
        k.reads: k for k in (ColumnEstimator, ImageEstimator, PosteriorEstimator)
    }
    return kinds[reads or data_read_by(read_tensors(path, "estimator")[0])].load(path).to(device)


@dataclass(frozen=True)
class ImageNetworks:
    """One for lensed quasars and one for galaxies. A user's own replaces that of its kind."""

    quasars: Path
    galaxies: Path
    device: torch.device

    @classmethod
    def with_own(cls, given: str | Path | None, device: torch.device) -> "ImageNetworks":
        quasar = given is None or load_estimator(given, "images").scenes.quasar
        return cls(
            estimator_path(given if quasar else None, "images"),
            estimator_path(None if quasar else given, "galaxies"),
            device,
        )

    def __call__(self, quasar: bool) -> Any:
        return load_estimator(self.quasars if quasar else self.galaxies, "images", self.device)

    @property
    def checksum(self) -> int:
        return checksum(self.quasars) ^ checksum(self.galaxies)
