"""What one lens alone says of H0."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import batched
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.stats import qmc

from sbi_lens.cosmography.constraints import LensConstraints
from sbi_lens.cosmography.distances import LOG_H0, SHARES, Distance, quantiles
from sbi_lens.cosmography.gaussian_lenses import GaussianDistance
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

    def estimates(
        self, lenses: Sequence[LensConstraints], sheet: bool
    ) -> list[dict[str, float] | None]:
        """Each one's `ddt` and `h0` with their errors, or None if the prior allows it no H0."""
        bulk = [row for row, x in enumerate(lenses) if isinstance(x.distance, GaussianDistance)]
        found = dict(
            zip(bulk, self._of_gaussians([lenses[row] for row in bulk], sheet), strict=True)
        )
        for row, distance in enumerate(lens.distance for lens in lenses):
            if isinstance(distance, Distance):
                found[row] = self._of_table(distance) if self.allows(distance, sheet) else None
        return [found.get(row, {}) for row in range(len(lenses))]

    def _of_table(self, distance: Distance) -> dict[str, float]:
        own = {"h0": self.h0(distance)} if self.allows(distance) else {}
        found = ({"ddt": distance.percentiles()} | own).items()
        return {k: v[1] for k, v in found} | {f"{k}_err": (v[2] - v[0]) / 2 for k, v in found}

    def _of_gaussians(
        self, lenses: list[LensConstraints], sheet: bool
    ) -> Iterator[dict[str, float] | None]:
        names = ("z_lens", "z_source", "kappa_ext", "kappa_ext_err")
        listed: Any = [(x.distance, x.values) for x in lenses]
        cells = [(*distance, *(values[k] for k in names)) for distance, values in listed]
        low, high = np.array(self.prior.h0_prior.bounds) * np.exp(_SHEETS * sheet)
        for part in map(torch.tensor, batched(cells, 4096)):
            mpc, error, near, far, kappa_ext, kappa_ext_err = part.double().T
            ddt, error = mpc / (1 - kappa_ext), torch.hypot(error, kappa_ext_err / (1 - kappa_ext))
            each = self._universes.time_delay_distance(near[:, None], far[:, None]) / ddt[:, None]
            h0 = each.mean(1)
            sigma = torch.hypot(h0 * error, each.std(1, correction=0))
            allowed = (h0 - h0.clamp(low, high)).square() < 2 * _BEYOND_PRIOR * sigma**2
            for kept, *values in zip(
                *(x.tolist() for x in (allowed, ddt, ddt * error, h0, sigma)), strict=True
            ):
                yield (
                    dict(zip(("ddt", "ddt_err", "h0", "h0_err"), values, strict=True))
                    if kept
                    else None
                )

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
