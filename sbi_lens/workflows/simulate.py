"""Mock lenses into a store."""

from pathlib import Path

from sbi_lens.analyses.kinds import analysis_of
from sbi_lens.analyses.loading import ConfigLike, load_config
from sbi_lens.analyses.unused import NETWORK, idle_in_training, name_unused
from sbi_lens.errors import InputError
from sbi_lens.runtime.files import locate
from sbi_lens.runtime.progress import log
from sbi_lens.runtime.simulator import MAX_MOCKS, Purpose
from sbi_lens.runtime.store import Store
from sbi_lens.runtime.store_writing import fill_store
from sbi_lens.workflows.clusters import ClusterLike, choose_workers
from sbi_lens.workflows.outputs import resuming

# Fewer batches than this are done before a cluster would have started.
_CLUSTER_BATCHES = 31
_GPU_BATCHES = 8  # of a CPU's, in one


def simulate(
    config: ConfigLike,
    n: int | None = None,
    *,
    out: str | Path,
    purpose: Purpose | None = None,
    seed: int | None = None,
    workers: int | None = None,
    cluster: ClusterLike = None,
    device: str = "cpu",
    overwrite: bool = False,
) -> Store:
    """Write n mock lenses to a Zarr store. Called again, it finishes, repairs or extends it.

    `out` is a path or an fsspec address. `purpose` is "survey" for lenses of one population, to
    fit, or "training" for the wider range that a network learns from: the default if the config
    has a [training] section.
    """
    settings, pool = load_config(config, seed), choose_workers(workers, cluster, device)
    purpose = purpose or ("training" if settings.training else "survey")
    n = settings.section(purpose).n_lenses if n is None else n
    if not 1 <= n <= MAX_MOCKS:
        raise InputError(f"The number of mocks must be between 1 and {MAX_MOCKS:,}, not {n:,}.")
    analysis, simulator = analysis_of(settings), settings.simulator(purpose)
    if purpose == "training" and pool.device.type != "cpu":  # a survey is the same on any device
        simulator = analysis.in_batches_of(simulator, min(_GPU_BATCHES * simulator.batch_size, n))
    idle = [*NETWORK, *idle_in_training(settings) * (purpose == "training")]
    for line in name_unused(settings, f"simulate --purpose {purpose}", idle):
        log(line)
    # Nothing is known of the speed of a user's simulator.
    least = _CLUSTER_BATCHES if analysis.built_in else 2
    pool = pool.for_job(small=n < least * simulator.batch_size)
    with resuming():
        return fill_store(
            simulator, n, locate(out), seed=settings.seed, workers=pool, overwrite=overwrite
        )
