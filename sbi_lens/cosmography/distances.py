"""The likelihood of each lens's time-delay distance, tabulated in its logarithm."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import scipy
import torch

from sbi_lens.inference.posterior import PERCENTILES
from sbi_lens.physics.distances import Cosmology
from sbi_lens.runtime.columns import Columns

# A table runs over the H0 that each distance implies in this universe, so all share one grid.
_REFERENCE = Cosmology(1.0, 0.3)
LOG_H0 = np.arange(math.log(4), math.log(1200), 0.0025)
SHARES = np.array(PERCENTILES) / 100
_STEP = LOG_H0[1] - LOG_H0[0]
_KERNEL, _WIDEST = 0.5, 0.1  # a smoothing kernel's share of the draws' spread in ln, and its limit
_LEAST, _OFF_GRID = 1e-300, 1e-6
_SAMPLES = 4000


@dataclass(frozen=True)
class Distance:
    z_lens: float
    z_source: float
    log_likelihood: np.ndarray  # on LOG_H0, with a peak of 0

    @classmethod
    def from_draws(
        cls,
        z_lens: float,
        z_source: float,
        distances: np.ndarray,
        errors: np.ndarray,
        kappa_ext: float = 0.0,
        kappa_ext_err: float = 0.0,
    ) -> "Distance":
        """From draws of a lens model, each with a distance and its error for no kappa_ext.

        As in Park et al. 2021, 1 / (1 - kappa_ext) is Gaussian. The true distance is that many
        times the model's.
        """
        grid = distance_grid(z_lens, z_source)
        distances, errors, kernel = _shrunk(distances.astype(float), errors.astype(float))
        widths = np.hypot(errors, _STEP * distances)[:, None]
        pulls = torch.from_numpy((grid - distances[:, None]) / widths)
        weights = errors / widths[:, 0]
        table = weights @ pulls.square_().clamp_(max=1400).mul_(-0.5).exp_().numpy()
        table *= table.max() > _OFF_GRID * weights.sum()  # as for delays of the wrong sign
        shifts = _STEP * np.arange(-(len(grid) // 4), len(grid) // 4 + 1)
        factor, mean = np.exp(-shifts), 1 / (1 - kappa_ext)
        external = _gaussian(factor - mean, mean * max(mean * kappa_ext_err, _STEP / 2)) * factor
        for smoothing in (_gaussian(shifts, max(kernel, _STEP / 4)), external):
            table = np.convolve(table, smoothing, "same")
        return cls(z_lens, z_source, _scaled_log(table))

    @classmethod
    def of_lens(cls, lens: Mapping[str, float], draws: Columns) -> "Distance":
        """From a catalogue's row, and the draws of its fit."""
        model = draws["ddt_model"].numpy(), draws["ddt_model_err"].numpy()
        return cls.from_draws(
            lens["z_lens"], lens["z_source"], *model, lens["kappa_ext"], lens["kappa_ext_err"]
        )

    @classmethod
    def from_samples(
        cls, z_lens: float, z_source: float, samples: np.ndarray, weights: np.ndarray
    ) -> "Distance":
        """Their density is the likelihood: no prior is divided out."""
        shares = (np.arange(_SAMPLES) + 0.5) / _SAMPLES
        typical = np.quantile(samples, shares, weights=weights, method="inverted_cdf")
        return cls.from_draws(z_lens, z_source, typical, np.full(_SAMPLES, 1e-6 * typical.mean()))

    @classmethod
    def from_percentiles(
        cls, z_lens: float, z_source: float, median: float, plus: float, minus: float
    ) -> "Distance":
        """The shifted log-normal with this median and these 68% limits."""
        skew = math.log(plus / minus) or 1e-9
        stretch = 1 + (distance_grid(z_lens, z_source) - median) * math.expm1(skew) / plus
        stretch = stretch.clip(min=_LEAST)
        return cls(
            z_lens, z_source, _scaled_log(scipy.stats.norm.pdf(np.log(stretch) / skew) / stretch)
        )

    def percentiles(self, shares: np.ndarray = SHARES) -> np.ndarray:
        """Of the distance in Mpc, under a flat prior; by default the 16th, 50th and 84th."""
        grid = distance_grid(self.z_lens, self.z_source)
        return quantiles(grid[::-1], (grid * np.exp(self.log_likelihood))[::-1], shares)

    def behind(self, factors: np.ndarray, shares: np.ndarray) -> "Distance":
        """The true distance, if this is that times one of some values of 1 - kappa_ext."""
        table = shares @ np.exp(self._shifted(-np.log(factors)))
        return Distance(self.z_lens, self.z_source, _scaled_log(table))

    def at(self, universes: Cosmology) -> np.ndarray:
        """The log likelihood on LOG_H0, with a row for each universe, whose own H0 is 1."""
        usual, theirs = (_ddt(self.z_lens, self.z_source, c) for c in (_REFERENCE, universes))
        return self._shifted(np.log(usual / theirs))

    def _shifted(self, shifts: np.ndarray) -> np.ndarray:
        return np.interp(LOG_H0 + shifts[:, None], LOG_H0, self.log_likelihood)


@lru_cache(maxsize=8)
def distance_grid(z_lens: float, z_source: float) -> np.ndarray:
    return _ddt(z_lens, z_source, _REFERENCE) / np.exp(LOG_H0)


def quantiles(values: np.ndarray, weights: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Of a density tabulated at rising values."""
    total = np.concatenate([[0], np.cumsum(weights[1:] + weights[:-1])])
    return np.interp(shares * total[-1], total, values)


def _ddt(z_lens: float, z_source: float, cosmology: Cosmology) -> np.ndarray:
    near, far = torch.tensor([z_lens, z_source], dtype=torch.float64)
    return cosmology.time_delay_distance(near, far).numpy()


def _shrunk(distances: np.ndarray, errors: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    """Draws pulled together by as much as a kernel of the returned width spreads them again.

    A product over many lenses needs smooth tails, and must not be widened to get them.
    """
    logs = np.log(np.abs(distances).clip(min=_LEAST))
    spread = max(float(logs.std()), 1e-9)
    kernel = _KERNEL * min(spread, _WIDEST)
    factors = np.exp((math.sqrt(1 - (kernel / spread) ** 2) - 1) * (logs - logs.mean()))
    return distances * factors, errors * factors, kernel


def _gaussian(x: np.ndarray, sigma: float) -> np.ndarray:
    return np.exp(-0.5 * (x / sigma) ** 2)


def _scaled_log(table: np.ndarray) -> np.ndarray:
    return np.log((table / max(table.max(), _LEAST)).clip(min=_LEAST))
