"""What a store asks of a simulator, and how its rows get their random numbers."""

from collections.abc import Iterator
from typing import Any, Literal, Protocol

import torch

from sbi_lens.runtime.columns import Columns, concatenate, take
from sbi_lens.runtime.devices import CPU, torch_threads
from sbi_lens.runtime.random import Random

Purpose = Literal["survey", "training"]
MAX_MOCKS = 10**10


class Simulator(Protocol):
    """Frozen settings, and a call that returns one batch. A row that failed holds NaN.

    Columns of more than one axis may have `axes`, which names the others for each column.
    """

    @property
    def purpose(self) -> str:
        """Names the random stream, so that training and test sets differ under one seed."""

    @property
    def batch_size(self) -> int: ...

    def __call__(self, random: Random) -> Columns: ...

    def model_dump(self, *, mode: str) -> dict[str, Any]:
        """The settings, which are the provenance of every row."""


def simulate_batches(
    simulator: Simulator, seed: int, start: int, stop: int, device: torch.device = CPU
) -> Iterator[Columns]:
    """Rows start to stop of the simulator's endless sequence for this seed.

    Each batch has a stream of its own, so a row is the same however the work is divided.
    """
    size = simulator.batch_size
    for index in range(start // size, -(-stop // size)):
        # Threads split vectors at different places, which changes the last bit of some results.
        with torch_threads(1):
            batch = simulator(Random(seed, simulator.purpose, index, device))
        yield take(batch, slice(max(start - index * size, 0), stop - index * size))


def simulate_rows(
    simulator: Simulator, seed: int, start: int, stop: int, device: torch.device = CPU
) -> Columns:
    return concatenate(simulate_batches(simulator, seed, start, stop, device))


def example_rows(simulator: Simulator, seed: int) -> Columns:
    """A few rows that show the columns. A slow simulator has its own `example`, of just one."""
    example = getattr(simulator, "example", None)
    return example or simulate_rows(simulator, seed, 0, 16)


def failed(columns: Columns) -> torch.Tensor:
    """Which rows hold a single value that is not finite. Arrays may be padded with NaN."""
    return ~torch.stack([v for v in columns.values() if v.ndim == 1]).sum(0).isfinite()
