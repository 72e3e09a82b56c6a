"""A lens that others have modelled, as Gaussian kernels for the joint fit.

A variable with quantile function Q is Q(z) of a unit normal z, and that normal is a mixture,

    N(z; 0, 1) = sum_k N(z; z_k, s^2) N(z_k; 0, 1 - s^2) dz,

of kernels so narrow that Q is straight across each. So skew and tails carry over to the kernels.
"""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import cached_property

import numpy as np
import torch
from scipy.special import ndtr, softmax

from sbi_lens.cosmography.distances import Distance
from sbi_lens.cosmography.kinematics import Kinematics
from sbi_lens.physics.jeans import Anisotropy
from sbi_lens.runtime.columns import Columns

Quantiles = Callable[[np.ndarray], np.ndarray]  # a variable's values at unit-normal scores

_KERNEL, _SPACING = 0.42, 0.5
_DISTANCE_REACH, _KAPPA_REACH = 6.0, 4.0  # sigma
_LEAST_WIDTH, _MOST_KAPPA, _SLOPE_STEP = 5e-4, 0.9, 0.02


def through_three_points(median: float, plus: float, minus: float) -> Quantiles:
    """The shifted log-normal with this median and these distances to its 68% limits."""
    skew = (minus and math.log(plus / minus)) or 1e-9
    return lambda z: median + plus * np.expm1(skew * z) / math.expm1(skew)


def through_samples(samples: np.ndarray) -> Quantiles:
    return lambda z: np.quantile(samples, ndtr(z))


@dataclass(frozen=True)
class LensDistance:
    """The angular distance to the lens: ln D_l is Gaussian, about a line in ln D_dt."""

    intercept: float
    slope: float
    precision: float

    @classmethod
    def from_chain(cls, ddt: np.ndarray, dd: np.ndarray, weights: np.ndarray) -> "LensDistance":
        x, y = np.log(ddt), np.log(dd)
        slope, intercept = np.polyfit(x, y, 1, w=np.sqrt(weights))
        variance = np.average((y - intercept - slope * x) ** 2, weights=weights)
        return cls(intercept, slope, 1 / max(variance, _LEAST_WIDTH**2))


@dataclass(frozen=True)
class Published:
    model_distance: Distance | None  # it lacks `kappa_ext`, if there is one
    kappa_ext: Quantiles | None = None
    lens_distance: LensDistance | None = None

    @cached_property
    def distance(self) -> Distance | None:
        """With the external convergence marginalised."""
        if not (self.model_distance and self.kappa_ext):
            return self.model_distance
        z = np.linspace(-_KAPPA_REACH, _KAPPA_REACH, 161)
        return self.model_distance.behind(self._outside(z), softmax(-(z**2) / 2))

    def kernels(
        self, row: dict[str, float], kinematics: Kinematics | None, anisotropy: Anisotropy
    ) -> Columns:
        """Over the distance; and with dispersions, which it also changes, over the convergence."""
        apart = bool(kinematics and self.kappa_ext)
        distance = self.model_distance if apart else self.distance
        outside, spread, log_weight = (
            _mixture(self._outside, _KAPPA_REACH) if apart else np.array([[1.0], [0.0], [0.0]])
        )
        found = {"outside": outside, "outside_variance": (spread / outside) ** 2}
        found["log_weight"] = log_weight
        if distance:
            centre, width, share = _mixture(
                lambda z: distance.percentiles(ndtr(z)), _DISTANCE_REACH
            )
            width = width.clip(min=_LEAST_WIDTH * centre)
            timed = {"delay": centre / width, "lag": 1 / width}
            found = {name: values.repeat(len(centre)) for name, values in found.items()}
            found |= {name: np.tile(values, len(outside)) for name, values in timed.items()}
            found["log_weight"] += np.tile(share - np.log(width), len(outside))
        columns = {name: torch.from_numpy(values) for name, values in found.items()}
        if self.lens_distance:
            line = asdict(self.lens_distance)
            columns |= {f"dd_{name}": torch.tensor([value]) for name, value in line.items()}
        return columns | (_dispersions(row, kinematics, anisotropy) if kinematics else {})

    def _outside(self, z: np.ndarray) -> np.ndarray:
        assert self.kappa_ext
        return 1 - self.kappa_ext(z).clip(max=_MOST_KAPPA)


def _mixture(quantiles: Quantiles, reach: float) -> np.ndarray:
    """Each kernel's mean, width and log share."""
    z = np.arange(-reach, reach + _SPACING / 2, _SPACING)
    below, above = quantiles(np.stack([z - _KERNEL, z + _KERNEL]))
    shares = softmax(-(z**2) / (2 * (1 - _KERNEL**2)))
    return np.stack([(above + below) / 2, np.abs(above - below) / 2, np.log(shares)])


def _dispersions(row: dict[str, float], kinematics: Kinematics, anisotropy: Anisotropy) -> Columns:
    """The slope's error is the model's, and is taken to be independent of the distance's."""
    given = {"theta_e": row["theta_e"], "gamma": row["gamma"], "light_radius": row["r_eff"]}
    usual = {name: torch.tensor(value) for name, value in given.items()}
    slopes = usual["gamma"] + _SLOPE_STEP * torch.tensor([-1, 0, 1])
    below, at, above = kinematics.predicted(usual | {"gamma": slopes}, torch.zeros(()), anisotropy)
    return kinematics.columns(usual, anisotropy) | {
        "dispersion": at[None],
        "dispersion_trend": (above / below).log()[None] / (2 * _SLOPE_STEP),
        "kernel_variance": torch.tensor([row["gamma_err"] ** 2]),
    }
