"""One population fit, from a checked catalogue to posteriors, checks and warnings."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import torch

from sbi_lens.engine.columns import Columns, take
from sbi_lens.engine.mcmc import Sampling
from sbi_lens.engine.posterior import Posterior
from sbi_lens.engine.priors import Prior
from sbi_lens.engine.progress import log
from sbi_lens.engine.random import Random
from sbi_lens.errors import InputError
from sbi_lens.population.checks import Check, predictive_checks
from sbi_lens.population.exact import Scout
from sbi_lens.population.exact_fit import fit_exact
from sbi_lens.population.individual import MAX_TENSION, impossible_lenses, lens_posteriors
from sbi_lens.population.model import Lensing, Model
from sbi_lens.population.nodes import Nodes

if TYPE_CHECKING:
    from sbi_lens.engine.column_estimator import ColumnEstimator

Method = Literal["exact", "neural"]
OK, LEFT_OUT, OUTLIER = "ok", "left out", "outlier"
_LENS_DRAWS = 64


@dataclass(frozen=True)
class PopulationFit:
    posterior: Posterior
    checks: dict[str, Check]
    lenses: Columns  # a row for every lens given, NaN for those left out
    statuses: list[str]


def fit_lenses(
    names: list[str],
    lenses: Columns,
    model: Model,
    lensing: Lensing,
    prior: Prior,
    sampling: Sampling,
    estimator: "ColumnEstimator | None",
    random: Random,
) -> PopulationFit:
    """With an estimator the likelihood is neural, and without one it is exact."""
    log(f"Solving {len(names):,} lenses")
    no_images = lenses["ring"].isnan().tolist()
    reasons = {row: "this mock is no lens" for row, absent in enumerate(no_images) if absent}
    while True:
        used = [row for row in range(len(names)) if row not in reasons]
        if not used:
            raise InputError(
                f"The model can produce none of the lenses. For {names[0]}, {reasons[0]}. "
                "Check the units and the columns with sbi-lens info."
            )
        kept = take(lenses, torch.tensor(used, device=random.device))
        scout = Scout(Nodes(kept, model, lensing))
        if not (impossible := impossible_lenses(scout, prior)):
            break
        reasons |= {used[index]: reason for index, reason in impossible.items()}
    statuses = [f"{LEFT_OUT}: {reasons[i]}" if i in reasons else OK for i in range(len(names))]

    if estimator is None:
        posterior = fit_exact(scout, prior, sampling, random)
    else:
        from sbi_lens.population.neural import fit_neural

        posterior = fit_neural(
            estimator, [names[i] for i in used], scout.nodes, prior, sampling, random
        )

    log("Finding each lens's posterior, and checking the fit")
    found = lens_posteriors(scout, prior.complete(posterior.thinned(_LENS_DRAWS)))
    for row, tension in zip(used, found["tension"].tolist(), strict=True):
        if tension > MAX_TENSION:
            statuses[row] = (
                f"{OUTLIER}: kept in the fit, but {tension:.1f} sigma from the population"
            )
    table = {name: torch.full((len(names),), torch.nan) for name in found}
    for name, values in found.items():
        table[name][used] = values.cpu()
    checks = predictive_checks(kept, model, lensing, prior, posterior, random)
    return PopulationFit(posterior, checks, table, statuses)
