"""Mock lenses into a store."""

from pathlib import Path

from sbi_lens.engine.devices import resolve_device
from sbi_lens.engine.simulator import MAX_MOCKS, Purpose
from sbi_lens.engine.store import Store, fill_store
from sbi_lens.errors import InputError
from sbi_lens.workflows.config import ConfigLike, load_config

# Fewer batches than this are done before a cluster would have started.
_CLUSTER_BATCHES = 31


def simulate(
    config: ConfigLike,
    n: int | None = None,
    *,
    out: str | Path,
    purpose: Purpose | None = None,
    seed: int | None = None,
    workers: int | None = None,
    device: str = "cpu",
    overwrite: bool = False,
) -> Store:
    """Write n mock lenses to a Zarr store. Called again, it finishes or repairs the store.

    `purpose` is "survey" for lenses of one population, to fit, or "training" for the wider range
    that a network learns from: the default if the config has a [training] section.
    """
    settings, target = load_config(config, seed), resolve_device(device)
    purpose = purpose or ("training" if settings.training else "survey")
    n = settings.section(purpose).n_lenses if n is None else n
    if not 1 <= n <= MAX_MOCKS:
        raise InputError(f"The number of mocks must be between 1 and {MAX_MOCKS:,}, not {n:,}.")
    simulator = settings.simulator(purpose)
    if workers is None and (n < _CLUSTER_BATCHES * simulator.batch_size or target.type != "cpu"):
        workers = 0
    return fill_store(
        simulator,
        n,
        Path(out),
        seed=settings.seed,
        workers=workers,
        device=target,
        overwrite=overwrite,
    )
