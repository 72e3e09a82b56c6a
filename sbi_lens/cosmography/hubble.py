"""What one lens alone says of H0."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import torch
from scipy.stats import qmc

from sbi_lens.cosmography.distances import LOG_H0, SHARES, Distance, quantiles
from sbi_lens.cosmography.hyper import JointPrior
from sbi_lens.inference.priors import Distribution
from sbi_lens.physics.distances import Cosmology

_UNIVERSES = 64
_SHEETS = np.log([1 / 2.5, 1 / 0.1])  # how far lambda may move a lens's own H0
_BEYOND_PRIOR = 8.0  # in log likelihood: 4 sigma


@dataclass(frozen=True)
class SingleLens:
    prior: JointPrior

    def allows(self, distance: Distance, sheet: bool = False) -> bool:
        """A `sheet` that is free moves each lens's own H0, so that must then leave none out."""
        low, high = np.log(np.maximum(self.prior.h0_prior.bounds, 1e-3)) + _SHEETS * sheet
        inside = (low <= LOG_H0) & (high >= LOG_H0)
        return bool(distance.at(self._universes)[:, inside].max(initial=-np.inf) > -_BEYOND_PRIOR)

    def h0(self, distance: Distance) -> np.ndarray:
        """The 16th, 50th and 84th percentiles."""
        density = np.exp(distance.at(self._universes) + self._log_prior).sum(0)
        return np.exp(quantiles(LOG_H0, density, SHARES))

    @cached_property
    def _log_prior(self) -> np.ndarray:
        return self.prior.h0_prior.log_prob(torch.from_numpy(LOG_H0).exp()).numpy() + LOG_H0

    @cached_property
    def _universes(self) -> Cosmology:
        """Of equal prior weight, and with an H0 of 1."""
        shares = qmc.Sobol(2, scramble=False).random(_UNIVERSES).T + 0.5 / _UNIVERSES
        omega_m, w = (
            given.quantile(share) if isinstance(given, Distribution) else share.new_tensor([given])
            for given, share in zip(
                (self.prior.omega_m, self.prior.w), torch.from_numpy(shares), strict=True
            )
        )
        return Cosmology(1.0, omega_m, w)


def challenge_metrics(lenses: pd.DataFrame, truth: float) -> dict[str, float]:
    """Those of the Time Delay Lens Modeling Challenge, which weigh every lens's own H0 alike."""
    h0, errors = lenses[["h0", "h0_err"]].dropna().to_numpy().T
    return {
        "accuracy": float(np.mean(h0 / truth - 1)),
        "precision": float(np.mean(errors / truth)),
        "goodness": float(np.mean(((h0 - truth) / errors) ** 2)),
        "median_precision": float(np.median(errors / truth)),
    }
