"""Trains an estimator on a stream of blocks, so that memory does not grow with the data."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch

from sbi_lens.engine.columns import Columns, n_rows, split, take, to_device
from sbi_lens.engine.devices import CPU
from sbi_lens.engine.estimator import Estimator
from sbi_lens.engine.progress import log, progress_bar
from sbi_lens.engine.random import Random
from sbi_lens.engine.tensor_files import read_tensors, write_tensors
from sbi_lens.engine.training_settings import Schedule
from sbi_lens.errors import InputError

SomeEstimator = TypeVar("SomeEstimator", bound=Estimator)

CHECKPOINT_SECONDS = 60.0


@dataclass(frozen=True)
class Examples:
    """Numbered blocks. Each is made with a random stream of its own, so a run can resume at any."""

    block: Callable[[int, Random], Columns]
    n_blocks: int
    held_out: Columns  # sets the scales, and scores the result


def train_estimator(
    build: Callable[[Columns], SomeEstimator],
    examples: Examples,
    schedule: Schedule,
    provenance: dict[str, Any],
    checkpoint: Path,
    seed: int,
    device: torch.device = CPU,
) -> SomeEstimator:
    """Goes on from the checkpoint if there is one, which must have the same provenance."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(Random(seed, "weights").integer())
        estimator = build(to_device(examples.held_out, CPU)).to(device)
    optimiser = torch.optim.Adam(estimator.parameters(), betas=(0.9, 0.99), fused=True)
    first, seen = _resume(checkpoint, provenance, estimator, optimiser)
    saved_at = time.monotonic()
    with progress_bar("Training", examples.n_blocks) as show:
        for index in range(first, examples.n_blocks):
            random = Random(seed, "network", index, device)
            block = examples.block(index, random)
            batches = list(
                split(take(block, random.permutation(n_rows(block))), schedule.batch_size)
            )
            for step, batch in enumerate(batches):
                done = (index + (step + 0.5) / len(batches)) / examples.n_blocks
                rate = schedule.learning_rate * min(50 * done, 1, 1.5 * (1 - done))
                optimiser.param_groups[0]["lr"] = rate
                optimiser.zero_grad()
                (estimator.loss(batch).sum() / schedule.batch_size).backward()
                torch.nn.utils.clip_grad_norm_(estimator.parameters(), 2.0, foreach=True)
                optimiser.step()
            seen += n_rows(block)
            show(index + 1)
            if time.monotonic() - saved_at >= CHECKPOINT_SECONDS:
                record = {"provenance": provenance, "blocks": index + 1, "examples_seen": seen}
                write_tensors(checkpoint, "checkpoint", record, _state(estimator, optimiser))
                saved_at = time.monotonic()
    estimator.eval().requires_grad_(False)
    loss = float(estimator.loss(to_device(examples.held_out, device)).mean())
    estimator.provenance = provenance | {"examples_seen": seen, "held_out_loss": loss}
    return estimator.cpu()


def _state(estimator: Estimator, optimiser: torch.optim.Optimizer) -> Columns:
    moments = {
        f"adam/{index}/{name}": values
        for index, state in optimiser.state_dict()["state"].items()
        for name, values in state.items()
    }
    return dict(estimator.state_dict()) | moments


def _resume(
    checkpoint: Path,
    provenance: dict[str, Any],
    estimator: Estimator,
    optimiser: torch.optim.Optimizer,
) -> tuple[int, int]:
    """Restores the state, and returns how many blocks and examples it has seen."""
    if not checkpoint.exists():
        return 0, 0
    record, tensors = read_tensors(checkpoint, "checkpoint")
    if record["provenance"] != provenance:
        raise InputError(
            f"{checkpoint} is from a training with other settings. Choose another --out, or "
            "start again with --overwrite."
        )
    state, weights = dict[int, Columns](), list(estimator.parameters())
    for key in [key for key in tensors if key.startswith("adam/")]:
        _, index, name = key.split("/")
        values, like = tensors.pop(key), weights[int(index)]
        # The fused optimiser needs each moment laid out in memory as its weights are.
        values = torch.empty_like(like).copy_(values) if values.ndim else values
        state.setdefault(int(index), {})[name] = values
    estimator.load_state_dict(tensors)
    optimiser.load_state_dict(optimiser.state_dict() | {"state": state})
    log(f"Resuming from {checkpoint}, after {record['examples_seen']:,} examples")
    return record["blocks"], record["examples_seen"]
