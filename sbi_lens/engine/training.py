"""Trains an estimator on a stream of blocks, so that memory does not grow with the data."""

from collections.abc import Callable, Iterable, Iterator

import torch

from sbi_lens.engine.columns import Columns, n_rows, split, take, to_device
from sbi_lens.engine.devices import CPU
from sbi_lens.engine.estimator import Estimator
from sbi_lens.engine.progress import progress_bar
from sbi_lens.engine.random import Random
from sbi_lens.engine.training_settings import Architecture, Schedule


def train_estimator(
    contexts: dict[str, list[str]],
    architecture: Architecture,
    schedule: Schedule,
    held_out: Columns,
    epoch: Callable[[int], Iterable[Columns]],
    rows_per_epoch: int,
    random: Random,
) -> Estimator:
    """`epoch` gives the blocks of a numbered pass. `held_out` sets scales and scores the result."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(random.integer())
        estimator = Estimator(contexts, architecture, to_device(held_out, CPU)).to(random.device)
    optimiser = torch.optim.Adam(estimator.parameters(), betas=(0.9, 0.99), fused=True)
    total, seen = schedule.epochs * rows_per_epoch, 0

    def batches() -> Iterator[Columns]:
        for index in range(schedule.epochs):
            for block in epoch(index):
                yield from split(
                    take(block, random.permutation(n_rows(block))), schedule.batch_size
                )

    with progress_bar("Training", total) as show:
        for batch in batches():
            seen += n_rows(batch)
            warm_up, decay = 50 * seen / total, 1.5 * (1 - seen / total)
            optimiser.param_groups[0]["lr"] = schedule.learning_rate * max(
                min(warm_up, decay, 1), 0
            )
            optimiser.zero_grad()
            (estimator.loss(batch).sum() / schedule.batch_size).backward()
            torch.nn.utils.clip_grad_norm_(estimator.parameters(), 2.0, foreach=True)
            optimiser.step()
            show(seen)
        show(total)
    estimator.requires_grad_(False)
    estimator.provenance = {
        "examples_seen": seen,
        "held_out_loss": float(estimator.loss(held_out).mean()),
    }
    return estimator.cpu()
