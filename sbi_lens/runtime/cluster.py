"""Starts or joins the Dask cluster that work is spread over."""

import logging
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import dask
from dask.system import CPU_COUNT
from distributed import Client, LocalCluster

from sbi_lens.errors import InputError
from sbi_lens.runtime.cluster_settings import RunningCluster
from sbi_lens.runtime.tls import Keys

LOOPBACK = "127.0.0.1"

# By default Dask has workers return freed memory at once, and page faults then take half the time.
KEEP_FREED_MEMORY = {"MALLOC_TRIM_THRESHOLD_": 2**30, "MALLOC_MMAP_MAX_": 0, "MALLOC_ARENA_MAX": 1}
_CONFIG = {
    **{f"distributed.nanny.pre-spawn-environ.{k}": v for k, v in KEEP_FREED_MEMORY.items()},
    # Even without a dashboard there are HTTP servers. They get no pages, and stay on loopback.
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    "distributed.worker.profile.enabled": False,
}


@contextmanager
def own_cluster(workers: int, **listening: Any) -> Iterator[Client]:
    """A scheduler, with this many single-threaded worker processes beside it.

    Whoever can reach a scheduler can run code as its owner, so it speaks only TLS, with keys that
    last one run. It listens on loopback unless given a `host` or an `interface`.
    """
    with (
        _main_module_hidden(),
        tempfile.TemporaryDirectory(prefix="sbi-lens-") as scratch,
        dask.config.set({"temporary-directory": scratch} | _CONFIG),
        LocalCluster(
            n_workers=workers,
            threads_per_worker=1,
            security=Keys.temporary(),
            dashboard_address=f"{LOOPBACK}:0",
            worker_dashboard_address=None,
            scheduler_kwargs={"dashboard": False},
            memory_limit=0,
            silence_logs=logging.CRITICAL,
            **listening or {"host": LOOPBACK},
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        # Ctrl-C reaches the workers too, and each would print a traceback. The driver stops them.
        client.run(_ignore_interrupts, on_error="ignore")
        yield client


def local_workers(asked: int | None, most: int) -> int:
    return min(asked or CPU_COUNT, most)


def join(cluster: RunningCluster) -> Client:
    files = {
        "tls_ca_file": cluster.ca_file,
        "tls_client_cert": cluster.cert,
        "tls_client_key": cluster.key,
    }
    try:
        security = Keys(require_encryption=True, **files) if cluster.cert else None
        return Client(cluster.address, security=security, set_as_default=False, timeout=20)
    except OSError as error:
        raise InputError(
            f"No Dask scheduler answers at {cluster.address} with these keys: {error}"
        ) from None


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
