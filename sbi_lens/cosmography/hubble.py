"""H0 in flat LCDM from time-delay distances, on a grid. The prior is counted once."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import torch
from scipy.interpolate import Akima1DInterpolator

from sbi_lens.cosmography.distances import LOG_H0, SHARES, Distance, quantiles
from sbi_lens.inference.posterior import Posterior
from sbi_lens.inference.priors import Distribution, Variable
from sbi_lens.runtime.random import Random

_DENSITIES, _FINE_POINTS, _DEPTH = 64, 2000, 25.0
_CHAINS, _DRAWS = 4, 2500
_BEYOND_PRIOR = 8.0  # in log likelihood: 4 sigma


@dataclass(frozen=True)
class Cosmology:
    """The priors."""

    h0: Distribution
    omega_m: Variable

    @cached_property
    def densities(self) -> np.ndarray:
        """Matter densities of equal prior weight."""
        if not isinstance(self.omega_m, Distribution):
            return np.array([self.omega_m])
        return self.omega_m.quantile((torch.arange(_DENSITIES).double() + 0.5) / _DENSITIES).numpy()

    def log_prior(self, log_h0: np.ndarray) -> np.ndarray:
        return self.h0.log_prob(torch.from_numpy(log_h0).exp()).numpy() + log_h0

    def allows(self, distance: Distance) -> bool:
        inside = np.isfinite(self.log_prior(LOG_H0))
        return bool(distance.at(self.densities)[:, inside].max(initial=-np.inf) > -_BEYOND_PRIOR)

    def own_h0(self, distance: Distance) -> np.ndarray:
        """The 16th, 50th and 84th percentiles from one lens."""
        density = np.exp(distance.at(self.densities) + self.log_prior(LOG_H0)).sum(0)
        return np.exp(quantiles(LOG_H0, density, SHARES))

    def joint(self, distances: list[Distance], random: Random) -> Posterior:
        """Independent draws."""
        total = sum((distance.at(self.densities) for distance in distances), np.zeros(1))
        coarse = (total + self.log_prior(LOG_H0)).max(0)
        near = np.flatnonzero(coarse > coarse.max() - _DEPTH)
        # Thousands of lenses give a posterior narrower than one step of their tables.
        first, last = LOG_H0[np.clip([near[0] - 2, near[-1] + 2], 0, len(LOG_H0) - 1)]
        fine = np.linspace(first, last, _FINE_POINTS)
        log_density = Akima1DInterpolator(LOG_H0, total, axis=1)(fine) + self.log_prior(fine)
        density = np.exp(log_density - log_density.max())

        n = _CHAINS * _DRAWS
        shares = (np.stack([random.numpy.permutation(n) for _ in range(2)]) + 0.5) / n
        cells = np.interp(
            shares[0], np.cumsum([0, *density.sum(1)]) / density.sum(), np.arange(len(density) + 1)
        )
        draws = {"h0": np.empty(n)}
        for cell in np.unique(cells.astype(int)):
            rows = cells.astype(int) == cell
            draws["h0"][rows] = np.exp(quantiles(fine, density[cell], shares[1, rows]))
        if isinstance(self.omega_m, Distribution):
            draws["omega_m"] = self.omega_m.quantile(torch.from_numpy(cells / len(density))).numpy()
        return Posterior({name: values.reshape(_CHAINS, _DRAWS) for name, values in draws.items()})


def challenge_metrics(lenses: pd.DataFrame, truth: float) -> dict[str, float]:
    """Those of the Time Delay Lens Modeling Challenge, which weigh every lens's own H0 alike."""
    h0, errors = lenses[["h0", "h0_err"]].dropna().to_numpy().T
    return {
        "accuracy": float(np.mean(h0 / truth - 1)),
        "precision": float(np.mean(errors / truth)),
        "goodness": float(np.mean(((h0 - truth) / errors) ** 2)),
        "median_precision": float(np.median(errors / truth)),
    }
