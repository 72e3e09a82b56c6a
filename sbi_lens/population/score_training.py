"""The last stage in the training of the paper's networks."""

from itertools import batched

import torch

from sbi_lens.neural.column_estimator import ColumnEstimator
from sbi_lens.neural.score_regression import ScoreRegression
from sbi_lens.neural.training import Examples, train_estimator
from sbi_lens.neural.training_settings import Schedule
from sbi_lens.population.exact_scores import INPUTS, scored_surveys
from sbi_lens.population.features import CONTEXTS
from sbi_lens.population.mocks import PopulationSimulator
from sbi_lens.runtime.columns import Columns, concatenate, n_rows, take
from sbi_lens.runtime.progress import progress_bar
from sbi_lens.runtime.random import Random

_SCHEDULE = Schedule(epochs=30, batch_size=1024, learning_rate=0.003)
_AT_ONCE, _HELD_OUT_SHARE = 64, 0.025  # surveys; of the examples


def trained_on_scores(
    simulator: PopulationSimulator,
    count: int,
    seed: int,
    network: ColumnEstimator,
    device: torch.device,
) -> ColumnEstimator:
    """The network, once it has matched the exact scores of `count` surveys."""
    parts, network = list[Columns](), network.to(device)
    with progress_bar("Solving surveys", count) as show:
        for index, some in enumerate(batched(range(count), _AT_ONCE)):
            random = Random(seed, "scores", index, device)
            parts.append(scored_surveys(simulator, network, len(some), random))
            show(some[-1] + 1)
    scored = concatenate(parts)
    kept = round(_HELD_OUT_SHARE * n_rows(scored))
    held_out, rest = take(scored, slice(kept)), take(scored, slice(kept, None))
    student = ScoreRegression(network, [*CONTEXTS], INPUTS).train()
    examples = Examples(lambda *_: rest, _SCHEDULE.epochs, held_out)
    record = train_estimator(
        lambda _: student, examples, _SCHEDULE, {}, None, seed, device
    ).provenance
    network.provenance |= {"score_loss": record["held_out_loss"]}
    return network
