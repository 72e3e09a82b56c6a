"""What every inference method returns."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from sbi_lens.runtime.columns import Columns

PERCENTILES = (16, 50, 84)


def chain_statistics() -> Any:
    """ArviZ's, which takes over a second to import, and which many commands never need."""
    from arviz_stats.base import array_stats

    return array_stats


def interval(values: dict[str, float]) -> str:
    """A median and its 68% limits, to two digits of the smaller error."""
    median = values["median"]
    plus, minus = values["upper"] - median, median - values["lower"]
    digits = int(np.clip(1 - np.floor(np.log10(max(min(plus, minus), 1e-9))), 0, 6))
    return f"{median:z.{digits}f} +{plus:.{digits}f} -{minus:.{digits}f}"


@dataclass(frozen=True)
class Pointwise:
    """Each lens's log-likelihood at some of the draws of every chain."""

    draws: np.ndarray  # their places in a chain
    rows: np.ndarray  # of the catalogue, from 0
    values: np.ndarray  # (chain, draw, lens)


@dataclass(frozen=True)
class Posterior:
    """Named draws of shape (chain, draw), with their diagnostics."""

    draws: dict[str, np.ndarray]
    diagnostics: dict[str, Any] = field(default_factory=dict)

    @cached_property
    def summary(self) -> dict[str, dict[str, float]]:
        """For each parameter: percentiles, bulk effective sample size and split R-hat."""
        summary = {}
        for name, draws in self.draws.items():
            lower, median, upper = np.percentile(draws, PERCENTILES).tolist()
            summary[name] = {
                "median": median,
                "lower": lower,
                "upper": upper,
                "ess": float(chain_statistics().ess(draws)),
                "r_hat": float(chain_statistics().rhat(draws)),
            }
        return summary

    def sigma(self, name: str) -> float:
        """Half of the 68% interval."""
        return (self.summary[name]["upper"] - self.summary[name]["lower"]) / 2

    def percentile_error(self, name: str) -> float:
        """The largest Monte Carlo error of the reported percentiles, in sigma."""
        errors = [
            chain_statistics().mcse(self.draws[name], method="quantile", prob=p / 100)
            for p in PERCENTILES
        ]
        return float(max(errors)) / max(self.sigma(name), 1e-300)

    def thinned(self, n: int) -> Columns:
        """n draws spread evenly over all chains."""
        size = next(iter(self.draws.values())).size
        rows = np.linspace(0, size - 1, n).astype(int)
        return {name: torch.from_numpy(d.ravel()[rows]) for name, d in self.draws.items()}

    def save(
        self, path: Path, attributes: dict[str, Any], pointwise: Pointwise | None = None
    ) -> None:
        """Write netCDF in the layout that ArviZ opens."""
        import h5netcdf  # xarray would first import all of Dask

        shape = next((draws.shape for draws in self.draws.values()), (0, 0))
        with h5netcdf.File(path, "w") as file:
            group = file.create_group("posterior")
            group.attrs.update(attributes)
            group.dimensions = axes = dict(zip(("chain", "draw"), shape, strict=True))
            for axis, size in axes.items():
                group.create_variable(axis, (axis,), data=np.arange(size))
            for name, draws in self.draws.items():
                group.create_variable(name, tuple(axes), data=draws)
            if pointwise:
                group = file.create_group("log_likelihood")
                labels = {
                    "chain": np.arange(shape[0]),
                    "draw": pointwise.draws,
                    "lens": pointwise.rows,
                }
                group.dimensions = {axis: len(values) for axis, values in labels.items()}
                for axis, values in labels.items():
                    group.create_variable(axis, (axis,), data=values)
                group.create_variable("lenses", tuple(labels), data=pointwise.values)

    @classmethod
    def load(cls, path: Path, diagnostics: dict[str, Any]) -> "Posterior":
        import xarray as xr

        dataset = xr.load_dataset(path, group="posterior", engine="h5netcdf")
        return cls({str(name): values.to_numpy() for name, values in dataset.items()}, diagnostics)
