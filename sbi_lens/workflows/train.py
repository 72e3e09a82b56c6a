"""A neural likelihood, from a store or from fresh simulations."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from sbi_lens.engine.columns import Columns
from sbi_lens.engine.devices import resolve_device, torch_threads
from sbi_lens.engine.estimator import Estimator
from sbi_lens.engine.files import check_writable
from sbi_lens.engine.random import Random
from sbi_lens.engine.simulator import simulate_batches, simulate_rows
from sbi_lens.engine.store import Store
from sbi_lens.engine.training import train_estimator
from sbi_lens.engine.training_settings import Architecture
from sbi_lens.errors import InputError
from sbi_lens.population.features import CONTEXTS, training_examples
from sbi_lens.population.mocks import PopulationSimulator
from sbi_lens.workflows.config import ConfigLike, Training, load_config

_HELD_OUT_ROWS = 2**17
_LEAST_ROWS = 1000


@dataclass(frozen=True)
class TrainingResult:
    path: Path
    estimator: Estimator

    def __str__(self) -> str:
        record = self.estimator.provenance
        return (
            f"{self.path}: {record['examples_seen']:,} examples from {record['n_lenses']:,} "
            f"lenses, held-out loss {record['held_out_loss']:.4f}"
        )


def train(
    config: ConfigLike,
    store: str | Path | None = None,
    *,
    out: str | Path,
    seed: int | None = None,
    workers: int | None = None,
    device: str = "cpu",
    overwrite: bool = False,
) -> TrainingResult:
    """Train the likelihood of one lens. Without a store, every epoch simulates new lenses."""
    settings, path = load_config(config, seed), Path(out)
    check_writable(path, overwrite)
    training = settings.training or Training()
    random = Random(settings.seed, "network", device=resolve_device(device))
    source = None if store is None else _training_store(Path(store))
    simulator = (
        PopulationSimulator(**source.attributes["simulator"])
        if source
        else settings.simulator("training")
    )
    rows = source.n_rows if source else training.n_lenses

    def epoch(index: int) -> Iterator[Columns]:
        fresh = simulate_batches(
            simulator, settings.seed, index * rows, (index + 1) * rows, random.device
        )
        for block in source.blocks() if source else fresh:
            yield training_examples(simulator, random, block)

    held_out = training_examples(
        simulator, random, simulate_rows(simulator, random.integer(), 0, _HELD_OUT_ROWS)
    )
    architecture = Architecture(**training.model_dump(include=set(Architecture.model_fields)))
    # On batches this small, a second thread gains little, and stalls badly on a busy machine.
    with torch_threads(1 if workers is None else workers):
        estimator = train_estimator(CONTEXTS, architecture, training, held_out, epoch, rows, random)
    estimator.provenance |= {
        "simulator": simulator.model_dump(mode="json"),
        "training": training.model_dump(mode="json"),
        "n_lenses": rows if source else rows * training.epochs,
        "seed": settings.seed,
    }
    estimator.save(path)
    return TrainingResult(path, estimator)


def _training_store(path: Path) -> Store:
    store = Store.open(path)
    if store.attributes["simulator"]["purpose"] != "training":
        raise InputError(
            f"{path} holds one population, from which a network cannot learn how lenses "
            "depend on it. Make a store with sbi-lens simulate CONFIG --purpose training."
        )
    if store.n_rows < _LEAST_ROWS:
        raise InputError(
            f"{path} has {store.n_rows} rows. Training needs at least {_LEAST_ROWS}, and "
            "wants millions."
        )
    return store
