"""For each kind of simulator: its network, and the stream of examples that it learns from."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import batched
from typing import Any

import torch

from sbi_lens.analyses.batches import in_batches_of
from sbi_lens.analyses.custom.config import CustomConfig
from sbi_lens.analyses.custom.simulator import SUCCEEDED
from sbi_lens.errors import InputError
from sbi_lens.imaging.mocks.simulator import ImageSimulator
from sbi_lens.imaging.network import estimator as images
from sbi_lens.inference.priors import Prior
from sbi_lens.neural import simulator_estimator
from sbi_lens.neural.column_estimator import ColumnEstimator
from sbi_lens.neural.estimator import Estimator
from sbi_lens.neural.likelihood_estimator import LikelihoodEstimator
from sbi_lens.neural.posterior_estimator import PosteriorEstimator
from sbi_lens.neural.training import Examples
from sbi_lens.neural.training_settings import Architecture, Schedule
from sbi_lens.population import features
from sbi_lens.population.amortised.features import contexts
from sbi_lens.population.amortised.training import training_examples
from sbi_lens.population.mocks import PopulationSimulator
from sbi_lens.population.surveys.simulator import SurveySimulator
from sbi_lens.runtime.columns import Columns, concatenate, n_rows, take
from sbi_lens.runtime.random import Random
from sbi_lens.runtime.simulator import Simulator, simulate_rows
from sbi_lens.runtime.store import Store

Prepare = Callable[[Random, Columns], Columns]  # makes examples of mocks
_HELD_OUT_BATCHES, _LEAST_HELD_OUT, _LEAST_BLOCK = 4, 512, 8192
_HELD_OUT_SHARE, _MOST_BLOCK_BYTES = 0.1, 2**27
_LARGE_BATCHES = 16  # to a block


def network_for(
    simulator: Simulator, settings: object, architecture: Architecture, store: Store | None
) -> tuple[Callable[[Columns], Estimator], Prepare]:
    """What builds the network from examples, and what makes those."""
    if isinstance(simulator, ImageSimulator):
        return (
            partial(images.PolarEstimator, simulator.scenes, simulator.instrument, architecture),
            partial(images.training_examples, simulator),
        )
    if isinstance(simulator, PopulationSimulator):
        return (
            partial(ColumnEstimator, features.contexts_for(simulator), architecture),
            partial(features.training_examples, simulator),
        )
    if isinstance(simulator, SurveySimulator):
        return (
            partial(ColumnEstimator, contexts(simulator.population), architecture),
            partial(training_examples, simulator),
        )
    assert isinstance(settings, CustomConfig)
    training, prior = settings.training, Prior(settings.prior)
    columns = store.attributes["columns"] if store else settings.simulator("training").example
    outputs = [name for name in columns if not name.startswith("true_") and name != SUCCEEDED]
    wanted = {"observed": training.observed or (), "given": training.given}
    for key, names in wanted.items():
        if unknown := [name for name in names if name not in outputs]:
            raise InputError(
                f"training.{key} names {unknown[0]}, but the simulator gives {', '.join(outputs)}."
            )
    observed = list(dict.fromkeys([*(training.observed or outputs), *training.given]))
    if set(observed) <= set(training.given):
        raise InputError("training.given names every output, which leaves no likelihood to learn.")
    kind: Any = PosteriorEstimator
    if training.target == "likelihood":
        kind = partial(LikelihoodEstimator, given=training.given)
    return (
        partial(kind, prior, architecture, training.density),
        partial(simulator_estimator.training_examples, prior, observed),
    )


def fresh_examples(
    simulator: Simulator, prepare: Prepare, n: int, batch_size: int, seed: int, device: torch.device
) -> Examples:
    held_out = _held_out(simulator, prepare, seed)
    size = simulator.batch_size * -(-_LEAST_HELD_OUT // simulator.batch_size)
    if batch_size >= size or device.type != "cpu":
        size = max(_LARGE_BATCHES * batch_size, size)
        simulator = in_batches_of(simulator, min(size, n))

    def block(index: int, random: Random) -> Columns:
        stop = min((index + 1) * size, n)
        return prepare(random, simulate_rows(simulator, seed, index * size, stop, device))

    return Examples(block, -(-n // size), held_out)


def stored_examples(
    store: Store, simulator: Simulator, prepare: Prepare, schedule: Schedule, seed: int
) -> Examples:
    """Two blocks are in memory at a time, or twice as many as make a batch."""
    epochs = schedule.epochs
    least = -(-schedule.batch_size // store.attributes["block_rows"])
    if store.holds != "custom":
        parts = list(batched(range(store.n_blocks), least))
        read = _reading_ahead(store, parts, epochs)

        def mocks(index: int, random: Random) -> Columns:
            return prepare(random, read(index))

        return Examples(mocks, len(parts) * epochs, _held_out(simulator, prepare, seed))
    # Such a simulator may be slow, its blocks small and its noise fixed: nothing is simulated.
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
