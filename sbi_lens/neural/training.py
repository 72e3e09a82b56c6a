"""Trains an estimator on a stream of blocks, so that memory does not grow with the data."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from sbi_lens.errors import InputError, Stopped
from sbi_lens.neural.estimator import Estimator
from sbi_lens.neural.muon import Muon
from sbi_lens.neural.training_settings import Schedule
from sbi_lens.runtime.columns import Columns, n_rows, split, take, to_device
from sbi_lens.runtime.devices import CPU
from sbi_lens.runtime.progress import log, progress_bar
from sbi_lens.runtime.random import Random
from sbi_lens.runtime.tensor_files import read_tensors, write_tensors

CHECKPOINT_SECONDS = 60.0
Optimisers = dict[str, torch.optim.Optimizer]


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
    checkpoint: Path | None,
    seed: int,
    device: torch.device = CPU,
) -> SomeEstimator:
    """Goes on from the checkpoint if there is one, which must have the same provenance.

    Given a path for one, on SIGTERM it ends its block, writes it, and raises `Stopped`.
    """
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(Random(seed, "weights").integer())
        estimator = build(to_device(examples.held_out, CPU)).to(device)
    optimisers = optimisers_for(estimator)
    first, seen, best = _resume(checkpoint, provenance, estimator, optimisers)
    saved_at, held_out = time.monotonic(), to_device(examples.held_out, device)
    noting = _noting_termination() if checkpoint else nullcontext(threading.Event())
    with progress_bar("Training", examples.n_blocks) as show, noting as terminated:
        for index in range(first, examples.n_blocks):
            random = Random(seed, "network", index, device)
            block = examples.block(index, random)
            batches = list(
                split(take(block, random.permutation(n_rows(block))), schedule.batch_size)
            )
            for step, batch in enumerate(batches):
                done = (index + (step + 0.5) / len(batches)) / examples.n_blocks
                rate = schedule.learning_rate * min(50 * done, 1, 1.5 * (1 - done))
                training_step(estimator, optimisers, batch, schedule.batch_size, rate)
            seen += n_rows(block)
            show(index + 1)
            least = best.get("loss", torch.inf)
            if examples.repeat and (loss := _score(estimator, held_out)) < least:
                best = {k: v.clone() for k, v in estimator.state_dict().items()} | {"loss": loss}
            stop = terminated.is_set()
            if checkpoint and (stop or time.monotonic() - saved_at >= CHECKPOINT_SECONDS):
                record = {"provenance": provenance, "blocks": index + 1, "examples_seen": seen}
                write_tensors(checkpoint, "checkpoint", record, _state(estimator, optimisers, best))
                saved_at = time.monotonic()
            if stop:
                raise Stopped(
                    f"Training is saved in {checkpoint}, after {seen:,} examples. Run the same "
                    "command, without --overwrite, to go on."
                )
    if best:
        estimator.load_state_dict({k: v for k, v in best.items() if k != "loss"})
    loss = _score(estimator, held_out)
    estimator.eval().requires_grad_(False).finish(held_out)
    estimator.provenance = provenance | {"examples_seen": seen, "held_out_loss": float(loss)}
    return estimator.cpu()


def optimisers_for(estimator: Estimator) -> Optimisers:
    matrices = estimator.matrices()
    rest = [w for w in estimator.parameters() if not any(w is matrix for matrix in matrices)]
    return {"adam": torch.optim.Adam(rest, betas=(0.9, 0.99), fused=True), "muon": Muon(matrices)}


def training_step(
    estimator: Estimator, optimisers: Optimisers, batch: Columns, size: int, rate: float
) -> None:
    estimator.zero_grad()
    (estimator.loss(batch).sum() / size).backward()
    torch.nn.utils.clip_grad_norm_(estimator.parameters(), 2.0, foreach=True)
    for optimiser in optimisers.values():
        optimiser.param_groups[0]["lr"] = rate
        optimiser.step()


@torch.no_grad()
def _score(estimator: Estimator, held_out: Columns) -> torch.Tensor:
    loss = torch.cat([*map(estimator.eval().loss, split(held_out, 512))]).mean().cpu()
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


def _state(estimator: Estimator, optimisers: Optimisers, best: Columns) -> Columns:
    moments = {
        f"{kind}/{index}/{name}": values
        for kind, optimiser in optimisers.items()
        for index, state in optimiser.state_dict()["state"].items()
        for name, values in state.items()
    }
    return dict(estimator.state_dict()) | moments | {f"best/{k}": v for k, v in best.items()}


def _resume(
    checkpoint: Path | None,
    provenance: dict[str, Any],
    estimator: Estimator,
    optimisers: Optimisers,
) -> tuple[int, int, Columns]:
    """Restores the state. Returns how many blocks and examples it has seen, and its best yet."""
    if not (checkpoint and checkpoint.exists()):
        return 0, 0, {}
    record, tensors = read_tensors(checkpoint, "checkpoint")
    if record["provenance"] != provenance:
        raise InputError(
            f"{checkpoint} is from a training with other settings. Choose another --out, or "
            "start again with --overwrite."
        )
    for kind, optimiser in optimisers.items():
        state, weights = dict[int, Columns](), optimiser.param_groups[0]["params"]
        for key in [key for key in tensors if key.startswith(f"{kind}/")]:
            _, index, name = key.split("/")
            values, like = tensors.pop(key), weights[int(index)]
            # The fused optimiser needs each moment laid out in memory as its weights are.
            values = torch.empty_like(like).copy_(values) if values.ndim else values
            state.setdefault(int(index), {})[name] = values
        optimiser.load_state_dict(optimiser.state_dict() | {"state": state})
    best = {k.removeprefix("best/"): tensors.pop(k) for k in [*tensors] if k.startswith("best/")}
    estimator.load_state_dict(tensors)
    log(f"Resuming from {checkpoint}, after {record['examples_seen']:,} examples")
    return record["blocks"], record["examples_seen"], best
