"""Posterior predictive checks on the Einstein radii (Sonnenfeld & Cautun 2021, section 6.2)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from sbi_lens.inference.posterior import Posterior
from sbi_lens.inference.priors import Prior
from sbi_lens.population.mocks import draw_light, replicate, scattered
from sbi_lens.population.model import LIGHT, Lensing, Model
from sbi_lens.runtime.columns import Columns, batch_rows, concatenate, n_rows, split
from sbi_lens.runtime.random import Random

STATISTICS = {
    "mean": "mean Einstein radius",
    "scatter": "scatter of Einstein radii",
    "mass_correlation": "correlation of Einstein radius with stellar mass",
    "size_correlation": "correlation of Einstein radius with size",
    "dispersion": "mean velocity dispersion",
    "slope": "mean lensing slope",
}
LEAST_TAIL = 0.01
MIN_LENSES = 5
_LEAST_SURVEYS, _MOST_SURVEYS, _MOST_MOCKS = 101, 400, 10**7


@dataclass(frozen=True)
class Check:
    observed: float
    predicted: list[float]

    @property
    def share_above(self) -> float:
        """The share of predicted surveys whose value exceeds the observed one."""
        return sum(value > self.observed for value in self.predicted) / len(self.predicted)

    @property
    def passed(self) -> bool:
        return LEAST_TAIL <= self.share_above <= 1 - LEAST_TAIL


def predictive_checks(
    lenses: Columns,
    model: Model,
    lensing: Lensing,
    prior: Prior,
    posterior: Posterior,
    random: Random,
) -> dict[str, Check]:
    """Compares the catalogue with surveys of its size and redshifts, drawn from the posterior.

    Where the distribution of mass and size is known, each survey draws new galaxies from it, as in
    the paper. Otherwise galaxies keep their measured mass and size, which in real surveys depend
    on redshift in ways that the model does not describe.
    """
    n = n_rows(lenses)
    if n < MIN_LENSES:
        return {}
    selection = model.min_magnification if lensing == "positions" else None
    uses_ring = lenses["asymmetry"].isnan()
    if lensing == "einstein-radius":
        uses_ring |= lenses["ring"] != lenses["half_separation"]
    surveys = []
    draws = prior.complete(
        posterior.thinned(min(max(_MOST_MOCKS // n, _LEAST_SURVEYS), _MOST_SURVEYS))
    )
    for part in split(draws, max(1, batch_rows(random.device) // n)):
        hyper = {
            name: values.to(lenses["ring"]).repeat_interleave(n) for name, values in part.items()
        }
        galaxies = {name: values.repeat(n_rows(part)) for name, values in lenses.items()}
        if not any(name in prior.free for name in LIGHT):
            log_msps, log_reff = draw_light(model, hyper, random)
            galaxies["log_reff"] = scattered(log_reff, model.log_r_eff_err, random)
            galaxies["log_mstar"] = log_msps + galaxies["log_mstar_err"] * random.normal(
                len(log_msps)
            )
        mocks = replicate(model, hyper, galaxies, random, selection)
        surveys.append(_statistics({k: v.view(-1, n) for k, v in mocks.items()}, uses_ring))
    predicted, observed = concatenate(surveys), _statistics(lenses, uses_ring)
    return {
        name: Check(float(observed[name]), predicted[name].tolist())
        for name in observed
        if observed[name].isfinite() and predicted[name].isfinite().all()
    }


def _statistics(lenses: Columns, uses_ring: Tensor) -> Columns:
    """Along the last axis, in arcsec. A mock galaxy that is no lens has a radius of zero."""
    radius = lenses["ring"].where(uses_ring, lenses["half_separation"]) / lenses["kpc_per_arcsec"]
    radius = radius.nan_to_num(0.0).double()

    def standardise(values: Tensor) -> Tensor:
        return (values - values.mean(-1, keepdim=True)) / values.std(-1, correction=0, keepdim=True)

    correlations = {
        f"{name}_correlation": torch.mean(
            standardise(radius) * standardise(lenses[column].double()), -1
        )
        for name, column in (("mass", "log_mstar"), ("size", "log_reff"))
    }
    return {"mean": radius.mean(-1), "scatter": radius.std(-1), **correlations}
