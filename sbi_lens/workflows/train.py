"""A network, from a store or from fresh simulations."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from sbi_lens.analyses.kinds import analysis_of
from sbi_lens.analyses.loading import AnyConfig, ConfigLike, load_config
from sbi_lens.analyses.training_examples import (
    fresh_examples,
    only_stored_examples,
    stored_examples,
)
from sbi_lens.analyses.unused import idle_in_training, name_unused
from sbi_lens.errors import InputError
from sbi_lens.neural.estimator import Estimator
from sbi_lens.neural.training import train_estimator
from sbi_lens.neural.training_settings import Architecture
from sbi_lens.runtime.devices import resolve_device, torch_threads
from sbi_lens.runtime.files import Place
from sbi_lens.runtime.progress import log
from sbi_lens.runtime.store import Store
from sbi_lens.workflows.outputs import claim_file

_LEAST_ROWS = 1000


@dataclass(frozen=True)
class TrainingResult:
    path: Path
    estimator: Estimator

    def __repr__(self) -> str:
        record = self.estimator.provenance
        return (
            f"{self.path}: {record['examples_seen']:,} examples from {record['n_lenses']:,} "
            f"lenses, held-out loss {record['held_out_loss']:.4f}"
        )


def train(
    config: ConfigLike,
    store: str | Place | None = None,
    *,
    out: str | Path,
    start: str | Path | None = None,
    seed: int | None = None,
    workers: int | None = None,
    device: str = "cpu",
    overwrite: bool = False,
) -> TrainingResult:
    """Train the likelihood of a catalogue's lens, or the posterior of any other mock.

    Without a store, every epoch simulates new lenses. Called again, it resumes from a checkpoint.
    `start` is a network for images whose weights it learns on from, or "built-in".
    """
    settings, path, target = load_config(config, seed), Path(out), resolve_device(device)
    checkpoint = path.parent / f"{path.name}.checkpoint"
    with claim_file(path, {path: "estimator", checkpoint: "checkpoint"}, overwrite):
        estimator = _trained(settings, store, start, checkpoint, workers, target, overwrite)
        estimator.save(path)
        checkpoint.unlink(missing_ok=True)
    return TrainingResult(path, estimator)


def _trained(
    settings: AnyConfig,
    store: str | Place | None,
    start: str | Path | None,
    checkpoint: Path,
    threads: int | None,
    target: torch.device,
    afresh: bool,
) -> Estimator:
    training: Any = settings.section("training")
    command = "train" if store is None else "train --store"
    for line in name_unused(settings, command, idle_in_training(settings)):
        log(line)
    analysis = analysis_of(settings)
    source = None if store is None else Store.open(store).expect(settings.kind)
    simulator = analysis.simulator_of(source) if source else settings.simulator("training")
    if source:
        _check(source)
    architecture = Architecture(**training.model_dump(include=set(Architecture.model_fields)))
    build, prepare = analysis.network(simulator, architecture, source)
    started: dict[str, Any] = {}
    if start is not None:
        build, started["start"] = analysis.started(build, start)
    last_stage = analysis.last_stage(simulator)
    n_fresh = training.n_lenses * training.epochs
    n_examples = source.n_rows * training.epochs if source else n_fresh
    training = training.suited(n_examples, target.type != "cpu")
    if source and not analysis.built_in:
        examples = only_stored_examples(source, prepare, training, settings.seed)
    elif source:
        examples = stored_examples(source, simulator, prepare, training, settings.seed)
    else:
        examples = fresh_examples(
            analysis, simulator, prepare, n_fresh, training.batch_size, settings.seed, target
        )
    provenance = {
        "simulator": {k: v for k, v in simulator.model_dump(mode="json").items() if k != "psf"},
        "training": training.model_dump(mode="json"),
        "n_lenses": source.n_rows if source else n_fresh,
        "store_seed": source.attributes["seed"] if source else None,
        "seed": settings.seed,
    } | started
    if afresh:
        checkpoint.unlink(missing_ok=True)
    # On batches this small, a second thread gains little, and stalls badly on a busy machine.
    with torch_threads(threads or 1):
        estimator = train_estimator(
            build, examples, training, provenance, checkpoint, settings.seed, target
        )
        return last_stage(estimator, target) if last_stage else estimator


def _check(store: Store) -> None:
    if store.n_rows < _LEAST_ROWS:
        raise InputError(
            f"{store.path} has {store.n_rows} rows. Training needs at least {_LEAST_ROWS}, and "
            "wants millions."
        )
    store.verify()  # now, and not hours into the training
