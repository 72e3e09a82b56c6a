"""Finds and loads estimators, those that come with the package too."""

import zlib
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, Literal

import torch

from sbi_lens.runtime.devices import CPU
from sbi_lens.runtime.locks import exclusive
from sbi_lens.runtime.tensor_files import read_tensors, write_tensors

Reads = Literal["catalogues", "images", "custom"]
_BUILT_IN = {"catalogues": "population", "images": "images", "galaxies": "galaxies"}
_BUILT_IN |= {name: name for name in ("gnfw", "power-law", "contracted")}  # for any other lenses


def estimator_path(given: str | Path | None, built_in: str) -> Path:
    folder = Path(__file__).parents[1] / "estimators"
    return Path(given or folder / f"{_BUILT_IN[built_in]}.safetensors").absolute()


def checksum(path: Path) -> int:
    """Of the file as it was before any calibration was noted in it."""
    return _calibration(path).get("estimator_crc32") or zlib.crc32(path.read_bytes())


def note_calibration(path: Path, summary: dict[str, Any]) -> None:
    """Stores a calibration's verdict in the estimator that it tested."""
    found = {key: summary[key] for key in ("passed", "n_surveys_fitted", "n_lenses")}
    found |= {"faults": summary["survey"]["faults"] + summary.get("lenses", {}).get("faults", [])}
    found |= {"estimator_crc32": checksum(path)}
    with exclusive(path.parent, path.name):
        record, tensors = read_tensors(path, "estimator")
        record["provenance"]["calibration"] = found
        write_tensors(path, "estimator", record, tensors)


def untested(path: str | Path | None) -> list[str]:
    """A warning, if a user's own estimator has had no calibration, or has failed one."""
    if path is None:
        return []
    if not (found := _calibration(Path(path))):
        return [f"{path} is untested. Run sbi-lens calibrate with it as --estimator."]
    return [f"{path} FAILED its calibration: {'; '.join(found['faults'])}."] * (not found["passed"])


def _calibration(path: Path) -> dict[str, Any]:
    return read_tensors(path, "estimator")[0]["provenance"].get("calibration", {})


def load_estimator(path: str | Path, reads: Reads | None = None, device: torch.device = CPU) -> Any:
    """A trained network, which must be of the kind `reads` if that is given."""
    path = Path(path)
    return _load(path.absolute(), path.exists() and path.stat().st_mtime_ns, reads, device)


@lru_cache(maxsize=2)  # a worker loads each once, and again only if the file changes
def _load(path: Path, _version: object, reads: Reads | None, device: torch.device) -> Any:
    from sbi_lens.imaging.network.cartesian import CartesianEstimator
    from sbi_lens.imaging.network.estimator import PolarEstimator
    from sbi_lens.neural.column_estimator import ColumnEstimator
    from sbi_lens.neural.estimator import data_read_by
    from sbi_lens.neural.likelihood_estimator import LikelihoodEstimator
    from sbi_lens.neural.posterior_estimator import PosteriorEstimator

    kinds: dict[str, Any] = {
        k.reads: k for k in (ColumnEstimator, CartesianEstimator, PosteriorEstimator)
    }
    record = read_tensors(path, "estimator")[0]
    kinds |= {"custom": LikelihoodEstimator} if record.get("target") == "likelihood" else {}
    kinds |= {"images": PolarEstimator} if record.get("layout") == "polar" else {}
    return kinds[reads or data_read_by(record)].load(path).to(device)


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

    @cached_property
    def checksum(self) -> int:
        return checksum(self.quasars) ^ checksum(self.galaxies)
