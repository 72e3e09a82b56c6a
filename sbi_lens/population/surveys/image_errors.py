"""How far the power-law models of mock images lie from the mocks' own values."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from sbi_lens.runtime.columns import Columns


@dataclass(frozen=True)
class Misses:
    """Of the lenses whose image fit is ok."""

    true: np.ndarray
    measured: np.ndarray
    error: np.ndarray

    @property
    def summary(self) -> dict[str, float]:
        miss, weights = self.measured - self.true, self.error**-2
        bias = np.average(miss, weights=weights)
        return {
            "n_lenses": len(miss),
            "bias": float(bias),
            "bias_err": float(np.linalg.norm(weights * (miss - bias)) / weights.sum()),
            "median_error": float(np.median(self.error)),
            "pulls": float(np.sqrt(np.mean(weights * miss**2))),
        }


def image_errors(table: pd.DataFrame, mocks: Columns) -> dict[str, Misses]:
    """For the Einstein radius and the slope, in the catalogue that a folder of fits gives."""
    ok = table["gamma"].notna().to_numpy()
    table = table.assign(
        gamma_err=np.hypot(table["gamma_err"], table["gamma_link"] * table["theta_e_err"])
    )
    return {
        name: Misses(
            mocks[f"true_{name}"].numpy()[ok],
            *(table[name + k].to_numpy()[ok] for k in ("", "_err")),
        )
        for name in ("theta_e", "gamma")
    }
