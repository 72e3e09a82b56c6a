"""Whether posteriors are as right as they claim, from the ranks of true values in them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.stats import kstest

from sbi_lens.inference.posterior import PERCENTILES
from sbi_lens.runtime.random import Random

LEVELS = (0.68, 0.95)
MAX_STANDARD_ERRORS, FALSE_ALARM = 3.0, 0.05


@dataclass(frozen=True)
class Trials:
    """For each parameter, arrays of shape (survey, item). NaN marks an item that was left out.

    A survey has one item for a parameter of its own, and many for a parameter of its lenses.
    """

    ranks: dict[str, np.ndarray]  # the share of the posterior below the truth
    errors: dict[str, np.ndarray]  # the median minus the truth
    sigmas: dict[str, np.ndarray]  # half the 68% interval
    joint_ranks: np.ndarray | None = None  # TARP's, one for each survey

    @classmethod
    def from_draws(
        cls, truths: dict[str, np.ndarray], draws: dict[str, np.ndarray], random: Random
    ) -> "Trials":
        """From true values (survey,), and equally weighted draws (survey, draw)."""
        true = np.stack([truths[name] for name in draws], -1)[:, None]
        drawn = np.stack(list(draws.values()), -1)
        lower, median, upper = np.percentile(drawn, PERCENTILES, axis=1, keepdims=True)
        parts = _rank(drawn, true, random)[:, None], median - true, (upper - lower) / 2
        ranks, errors, sigmas = ({k: part[..., i] for i, k in enumerate(draws)} for part in parts)
        # Lemos et al. 2023: rank the truth by its distance from a point that knows nothing of it.
        sigma = (upper - lower) / 2
        reference = median + sigma * random.numpy.normal(size=median.shape)
        distances = (np.linalg.norm((x - reference) / sigma, axis=-1) for x in (drawn, true))
        return cls(ranks, errors, sigmas, _rank(next(distances), next(distances), random))

    def summary(self) -> dict[str, Any]:
        """Plain values. Standard errors allow for one survey's values being alike."""
        parameters: dict[str, dict[str, Any]] = {}
        for name, ranks in self.ranks.items():
            first = np.array([row[np.isfinite(row)][0] for row in ranks if np.isfinite(row).any()])
            bias, pull = _mean(self.errors[name]), _mean(self.errors[name] / self.sigmas[name])
            parameters[name] = {
                "coverage": _coverage(ranks),
                "rank_p": min(_uniformity(first) * len(self.ranks), 1.0),
                "bias": bias[0],
                "bias_err": bias[1],
                "mean_pull": pull[0],
                "mean_pull_err": pull[1],
                "median_sigma": float(np.nanmedian(self.sigmas[name])),
            }
        pooled = _coverage(np.hstack(list(self.ranks.values())))
        faults = [
            f"{level} intervals cover {found['share']:.1%} of true values"
            for level, found in pooled.items()
            if abs(found["standard_errors"]) > MAX_STANDARD_ERRORS
        ]
        faults += [
            f"the ranks of {name} are not uniform"
            for name, found in parameters.items()
            if found["rank_p"] < FALSE_ALARM
        ]
        tarp = {} if self.joint_ranks is None else {"tarp_p": _uniformity(self.joint_ranks)}
        return {"parameters": parameters, "coverage": pooled, **tarp, "faults": faults}


def _rank(drawn: np.ndarray, true: np.ndarray, random: Random) -> np.ndarray:
    """Spread within its gap between draws, so that it is uniform for any number of them."""
    below = (drawn < true).sum(1)
    return (below + random.numpy.random(below.shape)) / (drawn.shape[1] + 1)


def _uniformity(ranks: np.ndarray) -> float:
    """A p-value. Plain ranks show a shift, and folded ones a wrong width."""
    least = min(kstest(values, "uniform").pvalue for values in (ranks, abs(2 * ranks - 1)))
    return min(2 * float(least), 1.0)


def _coverage(ranks: np.ndarray) -> dict[str, dict[str, float]]:
    found = {}
    for level in LEVELS:
        share, error = _mean(np.where(np.isnan(ranks), np.nan, abs(2 * ranks - 1) < level))
        # The scatter of a few surveys can be zero by chance, but not the error of independent ones.
        error = max(error, np.sqrt(level * (1 - level) / np.isfinite(ranks).sum()).item())
        found[f"{level:.0%}"] = {
            "share": share,
            "error": error,
            "standard_errors": (share - level) / error,
        }
    return found


def _mean(values: np.ndarray) -> tuple[float, float]:
    """Over all items, with its standard error from the scatter between surveys."""
    mean, n = float(np.nanmean(values)), len(values)
    spread = np.square(np.nansum(values - mean, 1)).sum() * n / max(n - 1, 1)
    return mean, float(np.sqrt(spread) / np.isfinite(values).sum())
