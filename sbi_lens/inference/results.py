"""What finished work has in common: a folder with a report, and for a fit its posterior."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from sbi_lens.inference.posterior import Posterior, interval
from sbi_lens.runtime.output import REPORT

OK = "ok"  # the status of an item that nothing is wrong with


@dataclass(frozen=True, repr=False)
class Reported:
    path: Path

    def __repr__(self) -> str:
        return f"<{type(self).__name__} in {self.path}>"

    def _repr_html_(self) -> str:
        """For notebooks: the report, as far as the section with its first plot."""
        body = (self.path / REPORT).read_text(encoding="utf-8").partition("</h1>")[2]
        opening, image, rest = body.partition("<footer>")[0].partition("<img")
        return opening + image + rest.partition("<h2>")[0]


@dataclass(frozen=True, repr=False)
class FitResult(Reported):
    summary: dict[str, Any]  # the content of summary.json
    posterior: Posterior
    lenses: pd.DataFrame  # the content of lenses.csv

    @property
    def parameters(self) -> dict[str, dict[str, float]]:
        return self.summary["parameters"]

    @property
    def warnings(self) -> list[str]:
        return self.summary["warnings"]

    def _closing_lines(self) -> list[str]:
        return [*(f"Warning: {text}" for text in self.warnings), f"Report: {self.path / REPORT}"]


@dataclass(frozen=True, repr=False)
class ObjectsResult(FitResult):
    """A population fit with a user's own simulator."""

    @property
    def headline(self) -> str:
        return (
            f"{self.summary['n_lenses_fitted']:,} of {self.summary['n_lenses']:,} objects fitted."
        )

    def __str__(self) -> str:
        values = [f"{name} = {interval(found)}" for name, found in self.parameters.items()]
        return "\n".join([self.headline, *values, *self._closing_lines()])
