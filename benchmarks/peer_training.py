"""Examples a core-second beside sbi's own trainer, with the same network, examples and batches.

python benchmarks/peer_training.py
"""

import contextlib
import io
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import torch
from sbi.inference import NPE

import sbi_lens
from sbi_lens.analyses.kinds import analysis_of
from sbi_lens.neural.column_estimator import ColumnEstimator
from sbi_lens.neural.training import Examples, train_estimator
from sbi_lens.neural.training_settings import Architecture
from sbi_lens.population.features import CONTEXTS
from sbi_lens.runtime.columns import n_rows, split
from sbi_lens.runtime.progress import quiet
from sbi_lens.runtime.random import Random
from sbi_lens.runtime.simulator import simulate_rows

EPOCHS, HELD_OUT = 3, 1024


def ours(build, examples, schedule):
    stream = Examples(lambda *_: examples, EPOCHS, next(split(examples, HELD_OUT)))
    train_estimator(build, stream, schedule, {}, Path("checkpoint"), 0)
    return EPOCHS * n_rows(examples)


def theirs(density, targets, contexts, schedule):
    trainer = NPE(density_estimator=lambda *_: density, show_progress_bars=False)
    trainer.append_simulations(targets, contexts).train(
        training_batch_size=schedule.batch_size,
        validation_fraction=HELD_OUT / len(targets),
        max_num_epochs=EPOCHS - 1,
    )
    return trainer.summary["epochs_trained"][-1] * (len(targets) - HELD_OUT)


def compare(name, n):
    config = sbi_lens.load_config(name)
    schedule, simulator = config.training, config.simulator("training")
    architecture = Architecture(**schedule.model_dump(include=set(Architecture.model_fields)))
    build, prepare = analysis_of(config).network(simulator, architecture, None)
    examples = prepare(Random(0, "benchmark"), simulate_rows(simulator, 0, 0, n))
    # sbi trains one density at a time.
    build = partial(ColumnEstimator, {"ratio": CONTEXTS["ratio"]}, architecture)
    examples = {key: examples[key] for key in ("ratio", *CONTEXTS["ratio"])}
    contexts = torch.stack([examples[key] for key in CONTEXTS["ratio"]], -1)
    parts = build(examples).densities["ratio"], examples["ratio"][:, None], contexts
    rates = []
    for run in (partial(ours, build, examples), partial(theirs, *parts)):
        start = time.process_time()
        with quiet(), contextlib.redirect_stdout(io.StringIO()):
            rates.append(run(schedule) / (time.process_time() - start))
    mine, stock = rates
    print(f"{name}: {mine:,.0f} examples a second; sbi {stock:,.0f}: {mine / stock:.1f}x")


def main():
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):  # for sbi's logs
        compare("quickstart", 500_000)


if __name__ == "__main__":
    main()
