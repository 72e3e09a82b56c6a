"""Trains an estimator on a stream of blocks, so that memory does not grow with the data."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from sbi_lens.errors import InputError, Stopped
from sbi_lens.neural.estimator import Estimator
from sbi_lens.neural.training_settings import Schedule
from sbi_lens.runtime.columns import Columns, n_rows, split, take, to_device
from sbi_lens.runtime.devices import CPU
from sbi_lens.runtime.progress import log, progress_bar
from sbi_lens.runtime.random import Random
from sbi_lens.runtime.tensor_files import read_tensors, write_tensors

CHECKPOINT_SECONDS = 60.0


@dataclass(frozen=True)
class Examples:
    """Numbered blocks. Each is made with a random stream of its own, so a run can resume at any."""

    block: Callable[[int, Random], Columns]
    n_blocks: int
    held_out: Columns  # sets the scales, and scores the result
    # If the very same examples come again, the weights that scored best are kept, not the last.
    repeat: bool = False


def train_estimator[SomeEstimator: Estimator](
    build: Callable[[Columns], SomeEstimator],
    examples: Examples,
    schedule: Schedule,
    provenance: dict[str, Any],
    checkpoint: Path,
    seed: int,
    device: torch.device = CPU,
) -> SomeEstimator:
    """Goes on from the checkpoint if there is one, which must have the same provenance.

    On SIGTERM it ends its block, writes a checkpoint, and raises `Stopped`.
    """
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(Random(seed, "weights").integer())
        estimator = build(to_device(examples.held_out, CPU)).to(device)
    optimiser = torch.optim.Adam(estimator.parameters(), betas=(0.9, 0.99), fused=True)
    first, seen, best = _resume(checkpoint, provenance, estimator, optimiser)
    saved_at, held_out = time.monotonic(), to_device(examples.held_out, device)
    with progress_bar("Training", examples.n_blocks) as show, _noting_termination() as terminated:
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
            least = best.get("loss", torch.inf)
            if examples.repeat and (loss := _score(estimator, held_out)) < least:
                best = {k: v.clone() for k, v in estimator.state_dict().items()} | {"loss": loss}
            stop = terminated.is_set()
            if stop or time.monotonic() - saved_at >= CHECKPOINT_SECONDS:
                record = {"provenance": provenance, "blocks": index + 1, "examples_seen": seen}
                write_tensors(checkpoint, "checkpoint", record, _state(estimator, optimiser, best))
                saved_at = time.monotonic()
            if stop:
                raise Stopped(
                    f"Training is saved in {checkpoint}, after {seen:,} examples. Run the same "
                    "command, without --overwrite, to go on."
                )
    if best:
        estimator.load_state_dict({k: v for k, v in best.items() if k != "loss"})
    loss = _score(estimator, held_out)
    estimator.eval().requires_grad_(False)
    estimator.provenance = provenance | {"examples_seen": seen, "held_out_loss": float(loss)}
    return estimator.cpu()


@torch.no_grad()
def _score(estimator: Estimator, held_out: Columns) -> torch.Tensor:
    loss = estimator.eval().loss(held_out).mean().cpu()
    estimator.train()
    return loss


@contextmanager
def _noting_termination() -> Iterator[threading.Event]:
    terminated = threading.Event()
    if threading.current_thread() is not threading.main_thread():  # signals reach no other
        yield terminated
        return
    before = signal.signal(signal.SIGTERM, lambda *_: terminated.set())
    try:
        yield terminated
    finally:
        signal.signal(signal.SIGTERM, before)


def _state(estimator: Estimator, optimiser: torch.optim.Optimizer, best: Columns) -> Columns:
    moments = {
        f"adam/{index}/{name}": values
        for index, state in optimiser.state_dict()["state"].items()
        for name, values in state.items()
    }
    return dict(estimator.state_dict()) | moments | {f"best/{k}": v for k, v in best.items()}


def _resume(
    checkpoint: Path,
    provenance: dict[str, Any],
    estimator: Estimator,
    optimiser: torch.optim.Optimizer,
) -> tuple[int, int, Columns]:
    """Restores the state. Returns how many blocks and examples it has seen, and its best yet."""
    if not checkpoint.exists():
        return 0, 0, {}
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
    best = {k.removeprefix("best/"): tensors.pop(k) for k in [*tensors] if k.startswith("best/")}
    estimator.load_state_dict(tensors)
    optimiser.load_state_dict(optimiser.state_dict() | {"state": state})
    log(f"Resuming from {checkpoint}, after {record['examples_seen']:,} examples")
    return record["blocks"], record["examples_seen"], best
