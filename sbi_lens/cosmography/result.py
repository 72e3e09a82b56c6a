"""A finished fit of images or of distances, as users and reports see it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from sbi_lens.cosmography.lens_files import LensFiles
from sbi_lens.engine.posterior import Posterior
from sbi_lens.errors import InputError

POWER_LAW = "Every lens is taken to be a power law with shear, with no mass sheet of its own."


@dataclass(frozen=True)
class LensResult:
    path: Path
    summary: dict[str, Any]  # the content of summary.json
    posterior: Posterior
    lenses: pd.DataFrame  # the content of lenses.csv

    @property
    def parameters(self) -> dict[str, dict[str, float]]:
        return self.summary["parameters"]

    @property
    def warnings(self) -> list[str]:
        return self.summary["warnings"]

    @property
    def from_images(self) -> bool:
        return self.summary["analysis"] == "images"

    def draws(self, lens: str | int) -> dict[str, np.ndarray]:
        """Equally weighted posterior draws of one lens, by its name or its row from 0."""
        drawn = LensFiles(self.path).read(self._row(lens), "draw")
        return {name: values.numpy() for name, values in drawn.items()}

    def lenstronomy(self, lens: str | int) -> dict[str, Any]:
        """The best model of one lens, as lenstronomy's keyword arguments."""
        receipt = LensFiles(self.path).receipt(self._row(lens))
        if "lenstronomy" not in receipt:
            raise InputError(f"Lens {lens} has no model: {receipt['status']}")
        return receipt["lenstronomy"]

    @property
    def headline(self) -> list[str]:
        summary, metrics = self.summary, self.summary.get("metrics")
        lines = [
            f"{summary['n_lenses_ok']:,} of {summary['n_lenses']:,} lenses are ok, and "
            f"{summary['n_lenses_in_h0']:,} give a distance."
        ]
        if h0 := self.parameters.get("h0"):
            lines.append(
                f"H0 = {h0['median']:.2f} +{h0['upper'] - h0['median']:.2f} "
                f"-{h0['median'] - h0['lower']:.2f} km/s/Mpc "
                f"({self.posterior.sigma('h0') / h0['median']:.2%})"
            )
        if metrics:
            lines.append(
                f"Against the true {summary['true_h0']:g}, per lens: mean bias "
                f"{metrics['accuracy']:+.1%}, mean error {metrics['precision']:.1%} "
                f"(median {metrics['median_precision']:.1%}), chi2 {metrics['goodness']:.2f}."
            )
        return lines

    def __str__(self) -> str:
        others = [
            f"{name} = {p['median']:.3f} +{p['upper'] - p['median']:.3f} "
            f"-{p['median'] - p['lower']:.3f}"
            for name, p in self.parameters.items()
            if name != "h0"
        ]
        warnings = [f"Warning: {warning}" for warning in self.warnings]
        return "\n".join(
            [*self.headline, *others, *warnings, f"Report: {self.path / 'report.html'}"]
        )

    def _row(self, lens: str | int) -> int:
        rows = np.flatnonzero(
            (self.lenses["name"] if isinstance(lens, str) else self.lenses.index) == lens
        )
        if len(rows) != 1 or not self.from_images:
            raise InputError(f"{self.path} holds no single fitted image for lens {lens!r}.")
        return int(rows[0])
