"""A finished fit of images or of distances, as users and reports see it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from sbi_lens.cosmography.lens_files import LensFiles
from sbi_lens.engine.posterior import Posterior
from sbi_lens.errors import InputError

_POWER_LAW = (
    "Every lens is assumed to be a power law: with no velocity dispersions, a mass sheet of its "
    "own would move H0 unseen."
)
_H0_LABELS = {"h0": "with the mass sheet free", "h0_power_law": "if every lens is a power law"}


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
        both = bool(summary.get("n_lenses_with_dispersion"))
        for name, label in _H0_LABELS.items():
            ending = f", {label}" * both
            if h0 := self.parameters.get(name):
                lines.append(
                    f"H0 = {h0['median']:.2f} +{h0['upper'] - h0['median']:.2f} "
                    f"-{h0['median'] - h0['lower']:.2f} km/s/Mpc "
                    f"({self.posterior.sigma(name) / h0['median']:.2%}){ending}"
                )
            elif f"{name}_offset" in self.parameters:
                error = self.posterior.sigma(f"{name}_offset")
                lines.append(f"H0 is blinded, and known to {error:.2%}{ending}")
        lines += [_POWER_LAW] * (self._has_models and summary["n_lenses_in_h0"] > 0 and not both)
        if metrics:
            lines.append(
                f"Against the true {summary['true_h0']:g}, per lens as a power law: mean bias "
                f"{metrics['accuracy']:+.1%}, mean error {metrics['precision']:.1%} "
                f"(median {metrics['median_precision']:.1%}), chi2 {metrics['goodness']:.2f}."
            )
        return lines

    def __str__(self) -> str:
        others = [
            f"{name} = {p['median']:.3f} +{p['upper'] - p['median']:.3f} "
            f"-{p['median'] - p['lower']:.3f}"
            for name, p in self.parameters.items()
            if not name.startswith("h0")
        ]
        warnings = [f"Warning: {warning}" for warning in self.warnings]
        return "\n".join(
            [*self.headline, *others, *warnings, f"Report: {self.path / 'report.html'}"]
        )

    @property
    def _has_models(self) -> bool:
        """A published distance rests on its authors' assumptions, not on ours."""
        return bool(self.lenses["theta_e"].notna().any())

    def _row(self, lens: str | int) -> int:
        rows = np.flatnonzero(
            (self.lenses["name"] if isinstance(lens, str) else self.lenses.index) == lens
        )
        if len(rows) != 1 or not self.from_images:
            raise InputError(f"{self.path} holds no single fitted image for lens {lens!r}.")
        return int(rows[0])
