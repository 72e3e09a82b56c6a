"""Mocks as the networks see them."""

import torch
from torch import Tensor

from sbi_lens.inference.priors import Prior
from sbi_lens.population.amortised.features import (
    OF_DISPERSION,
    OF_SLOPE,
    features,
    measured_targets,
    own_quantities,
    prepared,
)
from sbi_lens.population.measurements import measurements, with_rules
from sbi_lens.population.surveys.simulator import SurveySimulator, with_gaps
from sbi_lens.runtime.columns import Columns, in_batches, n_rows, take, to_device
from sbi_lens.runtime.random import Random
from sbi_lens.runtime.simulator import failed

_FARTHEST = 25.0  # rarer misses would swamp the gradient
_UNMEASURED = 30.0  # an error so wide that its target teaches nothing
_LEAST_RING = 0.03  # arcsec


def training_examples(simulator: SurveySimulator, random: Random, mocks: Columns) -> Columns:
    """Each lens shows a random part of what was measured, and so they teach every combination."""
    population = simulator.population
    mocks = take(to_device(mocks, random.device), mocks["true_theta_e"] > _LEAST_RING)

    def convert(part: Columns) -> Columns:
        def sometimes(values: Tensor, share: float) -> Tensor:
            return values.where(random.uniform(n_rows(part)) < share, torch.nan)

        shown = with_gaps(part) | {"theta_1": sometimes(part["theta_1"], 0.3)}
        shown["radial_mag_ratio"] = sometimes(part["radial_mag_ratio"], 0.7)
        lenses = with_rules(
            measurements(shown, simulator.model, "half-separation"), simulator.model
        )
        lenses = prepared(population, lenses)
        # The targets learn from every mock, and only what follows them is kept in the dark.
        columns = features(population, part, population.light(part, lenses), lenses)
        for target, has in measured_targets(lenses).items():
            columns[target] = columns[target].where(has, 0.0)
            columns[f"{target}_err"] = columns[f"{target}_err"].where(has, _UNMEASURED)
        for names in (OF_DISPERSION, OF_SLOPE):
            kept = random.uniform(n_rows(part)) < 0.6
            columns |= {name: columns[name] * kept for name in names}
        columns["reach"] = torch.log(part["true_source_limit"] / lenses["radius"]).clamp(-4, 4)
        for name in own_quantities(population):
            miss = part[f"true_{name.removesuffix('_true')}"] - columns[f"{name}_centre"]
            columns[f"own_{name}"] = miss / columns[f"{name}_unit"]
        # A sure redshift would be a spike, of endless density.
        columns["own_z_source"] += 0.05 * random.normal(n_rows(part))
        return columns

    examples = in_batches(convert, Prior(simulator.hyper).complete(mocks))
    targets = [
        k for k in examples if k.startswith("own_") or k in ("radius", "dispersion", "slope")
    ]
    examples |= {name: examples[name].clamp(-_FARTHEST, _FARTHEST) for name in targets}
    return take(examples, ~failed(examples))
