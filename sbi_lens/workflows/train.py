"""A network, from a store or from fresh simulations."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from sbi_lens.engine.column_estimator import ColumnEstimator
from sbi_lens.engine.columns import Columns
from sbi_lens.engine.devices import resolve_device, torch_threads
from sbi_lens.engine.estimator import Estimator
from sbi_lens.engine.files import check_writable
from sbi_lens.engine.random import Random
from sbi_lens.engine.simulator import simulate_rows
from sbi_lens.engine.store import Store
from sbi_lens.engine.training import Examples, train_estimator
from sbi_lens.engine.training_settings import Architecture
from sbi_lens.errors import InputError
from sbi_lens.imaging import network
from sbi_lens.imaging.mocks import ImageSimulator
from sbi_lens.population import features
from sbi_lens.population.mocks import PopulationSimulator
from sbi_lens.workflows.config import ConfigLike, load_config
from sbi_lens.workflows.image_config import ImageConfig, ImageTraining
from sbi_lens.workflows.population_config import Training

_HELD_OUT_BATCHES = 4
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
    """Train the likelihood of a catalogue's lens, or the posterior of a cutout's.

    Without a store, every epoch simulates new lenses. Called again, it resumes from a checkpoint.
    """
    settings, path, target = load_config(config, seed), Path(out), resolve_device(device)
    check_writable(path, overwrite)
    images = isinstance(settings, ImageConfig)
    training = settings.training or (ImageTraining() if images else Training())
    source = None if store is None else _training_store(Path(store), images)
    kind = ImageSimulator if images else PopulationSimulator
    simulator = kind(**source.attributes["simulator"]) if source else settings.simulator("training")
    architecture = Architecture(**training.model_dump(include=set(Architecture.model_fields)))
    build, prepare = _network_for(simulator, architecture)
    size, n_fresh = simulator.batch_size, training.n_lenses * training.epochs

    def block(index: int, random: Random) -> Columns:
        if source:
            return prepare(random, source.block(index % source.n_blocks))
        stop = min((index + 1) * size, n_fresh)
        return prepare(random, simulate_rows(simulator, settings.seed, index * size, stop, target))

    random = Random(settings.seed, "held out")
    held_out = prepare(
        random, simulate_rows(simulator, random.integer(), 0, _HELD_OUT_BATCHES * size)
    )
    n_blocks = source.n_blocks * training.epochs if source else -(-n_fresh // size)
    provenance = {
        "simulator": simulator.model_dump(mode="json", exclude={"psf"}),
        "training": training.model_dump(mode="json"),
        "n_lenses": source.n_rows if source else n_fresh,
        "store_seed": source.attributes["seed"] if source else None,
        "seed": settings.seed,
    }
    checkpoint = path.with_name(f"{path.name}.checkpoint")
    if overwrite:
        checkpoint.unlink(missing_ok=True)
    # On batches this small, a second thread gains little, and stalls badly on a busy machine.
    with torch_threads(1 if workers is None else workers):
        examples = Examples(block, n_blocks, held_out)
        estimator = train_estimator(
            build, examples, training, provenance, checkpoint, settings.seed, target
        )
    estimator.save(path)
    checkpoint.unlink(missing_ok=True)
    return TrainingResult(path, estimator)


def _network_for(
    simulator: ImageSimulator | PopulationSimulator, architecture: Architecture
) -> tuple[Callable[[Columns], Estimator], Callable[[Random, Columns], Columns]]:
    """What builds the network from examples, and what makes examples of mocks."""
    if isinstance(simulator, ImageSimulator):
        return (
            partial(network.ImageEstimator, simulator.scenes, simulator.instrument, architecture),
            partial(network.training_examples, simulator),
        )
    return (
        partial(ColumnEstimator, features.contexts_for(simulator), architecture),
        partial(features.training_examples, simulator),
    )


def _training_store(path: Path, images: bool) -> Store:
    store = Store.open(path)
    if store.holds_images != images:
        held, wanted = ("catalogues", "images") if images else ("images", "catalogues")
        raise InputError(f"{path} holds {held}, but the config is for {wanted}.")
    if not images and store.attributes["simulator"]["purpose"] != "training":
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
