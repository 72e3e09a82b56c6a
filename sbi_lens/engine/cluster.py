"""Starts the Dask cluster that work is spread over."""

import logging
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from distributed import Client

_LOOPBACK = "127.0.0.1"

# By default Dask has workers return freed memory at once, and page faults then take half the time.
_KEEP_FREED_MEMORY = {
    "distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": 2**28,
    "distributed.nanny.pre-spawn-environ.MALLOC_MMAP_THRESHOLD_": 2**25,
}


def available_cores() -> int:
    from dask.system import CPU_COUNT

    return CPU_COUNT


@contextmanager
def local_cluster(workers: int) -> Iterator["Client"]:
    """Single-threaded worker processes on this machine, listening on loopback only."""
    import dask
    from distributed import Client, LocalCluster

    with (
        _main_module_hidden(),
        tempfile.TemporaryDirectory(prefix="sbi-lens-") as scratch,
        dask.config.set({"temporary-directory": scratch} | _KEEP_FREED_MEMORY),
        LocalCluster(
            n_workers=workers,
            threads_per_worker=1,
            host=_LOOPBACK,
            # Even without a dashboard there are HTTP servers, by default on every interface.
            dashboard_address=f"{_LOOPBACK}:0",
            worker_dashboard_address=None,
            scheduler_kwargs={"dashboard": False},
            memory_limit=0,
            silence_logs=logging.ERROR,
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        # Ctrl-C reaches the workers too, and each would print a traceback. The driver stops them.
        client.run(_ignore_interrupts)
        yield client


def _ignore_interrupts() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)


@contextmanager
def _main_module_hidden() -> Iterator[None]:
    """New processes import the main script, and so would run again one that has no main guard."""
    main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main
