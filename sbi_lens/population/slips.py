"""Finds rows in which a size, the image positions or a stellar mass is off by a power of ten.

One such row widens the fitted scatters enough to hide in them, so it is looked for before the fit.
With y = (log M*, log R_e, log R_Ein), a row has slipped by s if, given the other rows,

    p(y - s) / p(y) > N / (slips of that kind expected among N rows).

A regression of y gives the ratio roughly, and names suspects. The model then gives it exactly.

A source of unknown redshift can give as small a ring as it likes. So such a lens's mass and size
are judged by the regression of those two alone, and its ring can only be too large.
"""

import math

import numpy as np
import torch
from torch import Tensor

from sbi_lens.inference.priors import Prior
from sbi_lens.population.exact import CoarseLikelihood
from sbi_lens.population.exact_fit import find_mode, focused
from sbi_lens.population.individual import impossible_lenses
from sbi_lens.population.model import Model
from sbi_lens.population.nodes import Nodes
from sbi_lens.runtime.columns import Columns, concatenate, n_rows, take
from sbi_lens.runtime.random import Random

_SLIPS = np.concatenate([power * np.eye(3) for power in (1, -1, 2, -2, 3, -3)])
_EXPECTED = 0.25 ** np.abs(_SLIPS).sum(1)  # in a catalogue, before any has been found
_FEWEST, _CORE, _SUSPECT = 12, 0.9, -4.0  # rows; a share of them; log odds
_LEAST_SCATTER = 0.03  # dex
_WITNESSES, _DRAWS = 200, 96


def decimal_slips(lenses: Columns, model: Model, prior: Prior, random: Random) -> dict[int, str]:
    """The rows that have slipped, each with how. A column `guessed` marks the unknown sources."""
    n = n_rows(lenses)
    if n < _FEWEST:
        return {}
    guessed = lenses.get("guessed", torch.zeros(n, dtype=torch.bool)).cpu().numpy()[:, None]
    by_light = guessed & (_SLIPS[:, 2] == 0)
    # No model confirms these, so they count half: real tails are heavier than the regression's.
    rough = np.where(by_light, _rough_log_ratios(lenses, 2) / 2, _rough_log_ratios(lenses, 3))
    odds = np.where(guessed & (_SLIPS[:, 2] < 0), -np.inf, rough) + np.log(_EXPECTED / n)
    rows = np.flatnonzero(odds.max(1) > _SUSPECT)
    if not len(rows) or n - len(rows) < _FEWEST // 2:
        return {}
    kinds, others = odds[rows].argmax(1), np.setdiff1d(np.arange(n), rows)
    witnesses = _rows(lenses, others[:: math.ceil(len(others) / _WITNESSES)])
    suspects = _rows(lenses, rows)
    both = concatenate([suspects, _corrected(suspects, _SLIPS[kinds])])
    given, corrected = _log_predictive(both, witnesses, model, prior, random).reshape(2, -1)
    # A row that no lens could give has a status of its own.
    ratios, slipped = corrected - np.where(np.isfinite(given), given, np.inf), np.zeros(len(rows))
    ratios = np.where(by_light[rows, kinds], rough[rows, kinds], ratios)
    for _ in range(4):  # where there are several of a kind, another is likelier
        found = np.bincount(kinds, slipped, len(_SLIPS))[kinds] - slipped
        slipped = 1.0 * (ratios + np.log((_EXPECTED[kinds] + found) / n) > 0)
    return {int(rows[i]): _described(_SLIPS[kinds[i]]) for i in np.flatnonzero(slipped)}


def _rough_log_ratios(lenses: Columns, size: int) -> np.ndarray:
    """As (rows, slips), from the first `size` of y. It is nearly Gaussian, about a mean that is
    linear in log Sigma_crit."""
    given = lenses["log_mstar"], lenses["log_reff"], lenses["ring"].log10()
    y, slips = torch.stack(given[:size], 1).cpu().double().numpy(), _SLIPS[:, :size]
    density = lenses["sigma_crit"].log10().cpu().double().numpy()
    x = np.column_stack([np.ones(len(y)), density - np.median(density)])
    # Slips could hide each other, so the regression keeps to the rows nearest to it.
    core = np.ones(len(y), bool)
    for _ in range(4):
        slopes = np.linalg.solve(x[core].T @ x[core] + np.diag([0, 1e-2]), x[core].T @ y[core])
        residuals = y - x @ slopes
        precision = np.linalg.inv(np.cov(residuals[core].T) + _LEAST_SCATTER**2 * np.eye(size))
        chi2 = (residuals @ precision * residuals).sum(1)
        core = chi2 <= np.quantile(chi2, _CORE)
    return residuals @ precision @ slips.T - (slips @ precision * slips).sum(1) / 2


def _log_predictive(
    lenses: Columns, witnesses: Columns, model: Model, prior: Prior, random: Random
) -> np.ndarray:
    """The log density of each lens's y, under the population that the witnesses give."""
    found = np.full(n_rows(lenses), -np.inf)
    (jury, heard), (coarse, rows) = (_possible(each, model, prior) for each in (witnesses, lenses))
    if len(heard) and len(rows):
        draws = prior.from_normal(find_mode(jury, prior, random)[1].draw(random, _DRAWS))
        densities = focused(coarse, prior, draws).per_lens(draws).logsumexp(0)
        found[rows] = (densities + _length(coarse.nodes.lenses).log()).cpu().numpy()
    return found


def _possible(lenses: Columns, model: Model, prior: Prior) -> tuple[CoarseLikelihood, np.ndarray]:
    """The coarse grid of those that the model can produce, and their rows."""
    coarse = CoarseLikelihood(Nodes(lenses, model, "half-separation"))
    rows = np.setdiff1d(np.arange(n_rows(lenses)), list(impossible_lenses(coarse, prior)))
    if 0 < len(rows) < n_rows(lenses):
        coarse = CoarseLikelihood(Nodes(_rows(lenses, rows), model, "half-separation"))
    return coarse, rows


def _length(lenses: Columns) -> Tensor:
    return lenses["half_separation"].where(lenses["half_separation"].isfinite(), lenses["ring"])


def _corrected(lenses: Columns, slips: np.ndarray) -> Columns:
    mass, size, images = lenses["ring"].new_tensor(slips).T
    scaled = {name: lenses[name] / 10**images for name in ("ring", "half_separation")}
    logs = {"log_mstar": lenses["log_mstar"] - mass, "log_reff": lenses["log_reff"] - size}
    return lenses | scaled | logs


def _rows(lenses: Columns, rows: np.ndarray) -> Columns:
    return take(lenses, torch.tensor(rows, device=lenses["ring"].device))


def _described(slip: np.ndarray) -> str:
    what = ("stellar mass", "size", "Einstein radius")[int(np.abs(slip).argmax())]
    factor = f"{10 ** abs(slip.sum()):g} times too {'large' if slip.sum() > 0 else 'small'}"
    return f"its {what} seems {factor}"
