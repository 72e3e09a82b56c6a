"""Feeds blocks to Dask workers, whichever come and go, and collects their results."""

import asyncio
import math
import pickle
import queue
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import islice
from typing import Any

import cloudpickle
from distributed import Client, KilledWorker, WorkerPlugin, get_worker

from sbi_lens.errors import InputError
from sbi_lens.runtime.cluster import join, local_workers, own_cluster
from sbi_lens.runtime.cluster_settings import BatchCluster, Cluster, Workers
from sbi_lens.runtime.devices import resolve_device
from sbi_lens.runtime.progress import log

_ATTEMPTS = 4  # Dask itself gives up on a task after four deaths of its workers
_TASKS_A_WORKER = 3
_WORKERS_A_BLOCK = 100  # for each such number, a task holds one more block, to spare the scheduler
_TEND_SECONDS, _FIRST_NOTICE_SECONDS = 1.0, 60.0


def dispatch(
    work: Callable[[Any], Any], blocks: dict[int, Any], workers: Workers
) -> Iterator[tuple[int, Any]]:
    """Each block's number and result, as they finish. The first error ends the run."""
    parcel = _Parcel(work, str(workers.device))
    with _connected(workers, len(blocks)) as (client, jobs):
        client.register_plugin(parcel)
        feeder, watch = _Feeder(client, parcel.name, blocks), _Watch(workers.cluster, jobs)
        tended, progressed = -math.inf, False
        try:
            for _ in blocks:
                while True:
                    if time.monotonic() - tended > _TEND_SECONDS:
                        found = client.scheduler_info(n_workers=-1)["workers"].values()
                        watch([str(worker["name"]) for worker in found], progressed)
                        feeder.keep_busy(sum(worker["nthreads"] for worker in found))
                        tended, progressed = time.monotonic(), False
                    with suppress(queue.Empty):
                        result = feeder.results.get(timeout=_TEND_SECONDS)
                        break
                if isinstance(result, BaseException):
                    raise result
                progressed = True
                yield result
        finally:
            feeder.stop()
            with suppress(OSError, ValueError):
                client.unregister_worker_plugin(parcel.name)


@contextmanager
def _connected(workers: Workers, most: int) -> Iterator[tuple[Client, Any]]:
    cluster = workers.cluster
    if isinstance(cluster, BatchCluster):
        from sbi_lens.runtime.batch_jobs import batch_cluster

        count = min(workers.count or cluster.jobs * cluster.cores, most)
        with batch_cluster(cluster, count) as both:
            yield both
    else:
        with (
            join(cluster) if cluster else own_cluster(local_workers(workers.count, most)) as client
        ):
            yield client, None


class _Parcel(WorkerPlugin):
    """The work, sent once to every worker. It is opened in a task, where errors come back."""

    def __init__(self, work: Callable[[Any], Any], device: str) -> None:
        self._device = device
        self.name, self._packed = f"sbi-lens-{uuid.uuid4().hex}", cloudpickle.dumps(work)

    @cached_property
    def work(self) -> Callable[[Any], Any]:
        resolve_device(self._device)
        return pickle.loads(self._packed)


def _run(parcel: str, blocks: list[tuple[int, Any]]) -> list[tuple[int, Any]]:
    work = get_worker().plugins[parcel].work  # type: ignore[attr-defined]
    return [(number, work(block)) for number, block in blocks]


class _Feeder:
    """Keeps a few tasks a worker in flight, so that a longer run takes no more memory."""

    def __init__(self, client: Client, parcel: str, blocks: dict[int, Any]) -> None:
        self._client, self._parcel, self._waiting = client, parcel, iter(blocks.items())
        self._left, self._threads = len(blocks), 1
        self._lanes: list[Any] = []
        self.results: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def keep_busy(self, threads: int) -> None:
        self._threads = max(threads, 1)
        while len(self._lanes) < _TASKS_A_WORKER * self._threads:
            loop = self._client.loop.asyncio_loop  # type: ignore[union-attr]
            self._lanes.append(asyncio.run_coroutine_threadsafe(self._lane(), loop))

    def stop(self) -> None:
        for lane in self._lanes:
            lane.cancel()

    async def _lane(self) -> None:
        try:
            while group := self._next_group():
                for result in await self._finish(group):
                    self.results.put(result)
        except BaseException as error:  # the driver's thread raises it
            self.results.put(error)

    def _next_group(self) -> list[tuple[int, Any]]:
        even = self._left // (2 * _TASKS_A_WORKER * self._threads)
        group = list(islice(self._waiting, 1 + min(self._threads // _WORKERS_A_BLOCK, even)))
        self._left -= len(group)
        return group

    async def _finish(self, group: list[tuple[int, Any]]) -> list[tuple[int, Any]]:
        for _ in range(_ATTEMPTS):
            with suppress(KilledWorker):
                key = f"block-{uuid.uuid4().hex}"
                return await self._client.submit(_run, self._parcel, _Opaque(group), key=key)
        raise InputError(
            f"Every worker that tried block {group[0][0]} died, most likely for want of memory. "
            "Use fewer workers, or raise memory_gb in the cluster file."
        )


class _Opaque:
    """Dask searches plain lists and tuples for tasks of its own."""

    def __init__(self, items: list[Any]) -> None:
        self._items = items

    def __iter__(self) -> Iterator[Any]:
        return iter(self._items)


class _Watch:
    """Says when no worker is there, and in the end gives up."""

    def __init__(self, cluster: Cluster | None, jobs: Any) -> None:
        self._patience, self._jobs = 3600 * cluster.wait_hours if cluster else 300.0, jobs
        self._since, self._notice = time.monotonic(), _FIRST_NOTICE_SECONDS

    def __call__(self, workers: list[str], progressed: bool) -> None:
        if self._jobs:
            self._jobs.tend(workers, progressed)
        if workers:
            self._since, self._notice = time.monotonic(), _FIRST_NOTICE_SECONDS
        waited = time.monotonic() - self._since
        message = f"No worker has arrived in {waited / 60:.0f} minutes."
        if self._jobs:
            message += f" Jobs may still be queued. Their logs are in {self._jobs.folder}."
        if waited > self._patience:
            raise InputError(f"{message} The same command goes on from here.")
        if waited > self._notice:
            log(message)
            self._notice *= 4
