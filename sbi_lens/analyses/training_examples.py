"""The stream of examples that a network learns from: fresh mocks, or a store's."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import batched
from typing import Any

import torch

from sbi_lens.analyses.analysis import Analysis, Prepare
from sbi_lens.neural.training import Examples
from sbi_lens.neural.training_settings import Schedule
from sbi_lens.runtime.columns import Columns, concatenate, n_rows, take
from sbi_lens.runtime.random import Random
from sbi_lens.runtime.simulator import Simulator, simulate_rows
from sbi_lens.runtime.store import Store

_HELD_OUT_BATCHES, _LEAST_HELD_OUT, _LEAST_BLOCK = 4, 512, 8192
_HELD_OUT_SHARE, _MOST_BLOCK_BYTES = 0.1, 2**27
_LARGE_BATCHES = 16  # to a block


def fresh_examples(
    analysis: Analysis[Any],
    simulator: Simulator,
    prepare: Prepare,
    n: int,
    batch_size: int,
    seed: int,
    device: torch.device,
) -> Examples:
    held_out = _held_out(simulator, prepare, seed)
    size = simulator.batch_size * -(-_LEAST_HELD_OUT // simulator.batch_size)
    if batch_size >= size or device.type != "cpu":
        size = max(_LARGE_BATCHES * batch_size, size)
        simulator = analysis.in_batches_of(simulator, min(size, n))

    def block(index: int, random: Random) -> Columns:
        stop = min((index + 1) * size, n)
        return prepare(random, simulate_rows(simulator, seed, index * size, stop, device))

    return Examples(block, -(-n // size), held_out)


def stored_examples(
    store: Store, simulator: Simulator, prepare: Prepare, schedule: Schedule, seed: int
) -> Examples:
    """Two blocks are in memory at a time, or twice as many as make a batch."""
    groups = list(batched(range(store.n_blocks), _blocks_to_a_batch(store, schedule)))
    read = _reading_ahead(store, groups, schedule.epochs)

    def block(index: int, random: Random) -> Columns:
        return prepare(random, read(index))

    return Examples(block, len(groups) * schedule.epochs, _held_out(simulator, prepare, seed))


def only_stored_examples(store: Store, prepare: Prepare, schedule: Schedule, seed: int) -> Examples:
    """A user's simulator may be slow, its blocks small and its noise fixed. So nothing is
    simulated, and a tenth of the store is held out."""
    epochs, least = schedule.epochs, _blocks_to_a_batch(store, schedule)
    first = store.block(0)
    fitting = _MOST_BLOCK_BYTES // sum(values.nbytes for values in first.values())
    size = max(min(_LEAST_BLOCK // n_rows(first), fitting), least)
    groups = list(batched(range(store.n_blocks), size))
    first = concatenate(map(store.block, groups[0]))
    kept = min(round(_HELD_OUT_SHARE * store.n_rows), n_rows(first) // 2, 4 * _LEAST_HELD_OUT)
    read = _reading_ahead(store, groups, epochs)

    def block(index: int, random: Random) -> Columns:
        return prepare(random, take(read(index), slice(0 if index % len(groups) else kept, None)))

    held_out = prepare(Random(seed, "held out"), take(first, slice(kept)))
    return Examples(block, len(groups) * epochs, held_out, repeat=epochs > 1)


def _blocks_to_a_batch(store: Store, schedule: Schedule) -> int:
    return -(-schedule.batch_size // store.attributes["block_rows"])


def _reading_ahead(
    store: Store, groups: list[tuple[int, ...]], epochs: int
) -> Callable[[int], Columns]:
    """Gives a group of blocks by its turn, while a thread reads the next."""
    reader, begun = ThreadPoolExecutor(1), dict[int, Future[Columns]]()

    def read(turn: int) -> Columns:
        for wanted in range(turn, min(turn + 2, epochs * len(groups))):
            if wanted not in begun:
                begun[wanted] = reader.submit(
                    concatenate, map(store.block, groups[wanted % len(groups)])
                )
        return begun.pop(turn).result()

    return read


def _held_out(simulator: Simulator, prepare: Prepare, seed: int) -> Columns:
    random = Random(seed, "held out")
    n = max(_HELD_OUT_BATCHES * simulator.batch_size, _LEAST_HELD_OUT)
    return prepare(random, simulate_rows(simulator, random.integer(), 0, n))
