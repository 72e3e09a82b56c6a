"""Keeps workers' jobs in a batch scheduler's queue, and replaces those that end."""

import math
import os
import shlex
import shutil
import socket
import tempfile
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from distributed import Client, Security

from sbi_lens.errors import InputError
from sbi_lens.runtime.cluster import KEEP_FREED_MEMORY, LOOPBACK, own_cluster
from sbi_lens.runtime.cluster_settings import BatchCluster
from sbi_lens.runtime.progress import log
from sbi_lens.runtime.schedulers import BUSY, SCHEDULERS

_ENVIRONMENT = {
    **{f"{name}_NUM_THREADS": 1 for name in ("OMP", "MKL", "OPENBLAS", "NUMBA")},
    **KEEP_FREED_MEMORY,
    "DASK_DISTRIBUTED__WORKER__HTTP__ROUTES": "[]",
    "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
}
_KEYS = ("ca_file", "cert", "key")
_LOST_SECONDS = 45.0  # without a worker, after which a job that had one counts as dead
_FRUITLESS_ROUNDS = 3
# The least and the most seconds between questions to the scheduler, and between refused jobs.
_ASK_SECONDS, _PAUSES = (3.0, 30.0), (4.0, 300.0)


class Jobs:
    def __init__(self, cluster: BatchCluster, count: int, client: Client, folder: Path) -> None:
        self._cluster, self._count, self._client, self.folder = cluster, count, client, folder
        self._queued: dict[str, Any] = {}
        self._last_seen: dict[str, float] = {}
        self._submitted = self._fruitless = self._never_ran = 0
        self._scheduler, self._reasons = SCHEDULERS[cluster.scheduler], set[str]()
        self._begun = self._submit_at = time.monotonic()
        self._ask_at, self._pause = self._begun + _ASK_SECONDS[0], _PAUSES[0]

    def tend(self, workers: Collection[str], progressed: bool) -> None:
        """`workers` are the names of those now connected."""
        now = time.monotonic()
        self._last_seen |= {"-".join(name.split("-")[:2]): now for name in workers}
        self._fruitless *= not progressed
        self._never_ran *= not progressed
        ended = {path.stem for path in self.folder.glob("*.ended")}
        for name in list(self._queued):
            if name in ended or now - self._last_seen.get(name, now) > _LOST_SECONDS:
                self._drop(name)
                self._fruitless += 1
                self._submit_at = now  # a limit on jobs now has room
        self._drop_those_that_never_ran(now)
        if not self._last_seen and self._fruitless >= min(self._count, _FRUITLESS_ROUNDS):
            raise InputError(
                f"Jobs start and end, but no worker arrives. Read their logs in {self.folder}, "
                "and check python, prologue and host in the cluster file."
            )
        if self._fruitless > _FRUITLESS_ROUNDS * self._count + 1:
            raise InputError(
                f"{self._fruitless} jobs in a row ended with no work done. Read their logs in "
                f"{self.folder}, and raise walltime or memory_gb in the cluster file."
            )
        while len(self._queued) < self._count and self._submit(now):
            pass

    def cancel(self) -> None:
        for job in self._queued.values():
            self._client.sync(job.close)

    def _drop(self, name: str) -> None:
        self._client.sync(self._queued.pop(name).close)
        (self.folder / f"{name}.ended").unlink(missing_ok=True)

    def _drop_those_that_never_ran(self, now: float) -> None:
        """Only the scheduler knows of a job that was cancelled or held while it waited."""
        waiting = {job.job_id: k for k, job in self._queued.items() if k not in self._last_seen}
        if not waiting or now < self._ask_at:
            return
        self._ask_at = now + min(max((now - self._begun) / 4, _ASK_SECONDS[0]), _ASK_SECONDS[1])
        for job, trouble in self._scheduler.troubles(list(waiting)).items():
            if (self.folder / f"{waiting[job]}.ended").exists():
                continue
            self._drop(waiting[job])
            self._never_ran += 1
            if self._never_ran > _FRUITLESS_ROUNDS * self._count + 1:
                raise InputError(
                    f"{self._never_ran} jobs in a row never ran, and the last {trouble}. Check "
                    f"the cluster file's [options], and that the nodes can write to {self.folder}."
                )
            log(f"Job {job} {trouble}, with no work done. It is replaced.")

    def _submit(self, now: float) -> bool:
        if now < self._submit_at:
            return False
        name = f"job-{self._submitted}"
        job = _job(self._cluster, self._client.cluster.scheduler_address, name, self.folder)
        try:
            self._client.sync(job.start)
        except (OSError, RuntimeError, ValueError) as error:
            reason = str(error).rpartition("stderr:")[2].strip() or str(error)
            refusal = f"{job.submit_command.strip()} did not take the job: {reason}"
            if not self._submitted and not BUSY.search(reason):
                raise InputError(
                    f"{refusal}\nCheck the cluster file; --dry-run prints the job's script."
                ) from None
            if reason not in self._reasons:
                log(f"{refusal}\nIt will be asked again, less and less often.")
            self._reasons.add(reason)
            self._submit_at, self._pause = now + self._pause, min(2 * self._pause, _PAUSES[1])
            return False
        self._queued[name], self._submitted, self._pause = job, self._submitted + 1, _PAUSES[0]
        return True


@contextmanager
def batch_cluster(cluster: BatchCluster, workers: int) -> Iterator[tuple[Client, Jobs]]:
    """Jobs for at most this many workers. Their logs stay, and the keys do not."""
    root = _root(cluster)
    root.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix=time.strftime("%Y-%m-%d-%H%M-"), dir=root))  # private
    host = {"host": cluster.host or socket.gethostname()}
    listening = {"interface": cluster.interface} if cluster.interface else host
    with own_cluster(0, **listening) as client:
        jobs = Jobs(cluster, math.ceil(workers / cluster.cores), client, folder)
        try:
            (folder / "keys").mkdir()
            keys = client.security.get_tls_config_for_role("worker")
            for name in _KEYS:
                (folder / "keys" / name).write_text(keys[name])
            log(f"Submitting jobs to {cluster.scheduler}. Their logs are in {folder}")
            yield client, jobs
        finally:
            jobs.cancel()
            shutil.rmtree(folder / "keys")


def job_script(cluster: BatchCluster) -> str:
    """With a place holder for the scheduler's address, and for the run's folder."""
    with tempfile.TemporaryDirectory() as scratch:  # dask-jobqueue creates the one it is given
        folder = Path(scratch, *_root(cluster).parts[1:], "RUN")
        return _job(cluster, "tls://HOST:PORT", "job-0", folder).job_script().replace(scratch, "")


def _root(cluster: BatchCluster) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(cluster.folder or cache / "sbi-lens" / "jobs").expanduser().absolute()


def _job(cluster: BatchCluster, address: str, name: str, folder: Path) -> Any:
    files = {key: shlex.quote(str(folder / "keys" / key)) for key in _KEYS}
    # Workers leave by themselves just before the scheduler would kill them.
    lifetime = cluster.seconds - min(cluster.seconds // 10, 120)
    arguments = ["--lifetime", f"{lifetime}s", "--memory-limit", "0"]
    arguments += ["--no-dashboard", "--dashboard-address", f"{LOOPBACK}:0"]
    mark_end = f"touch {shlex.quote(str(folder / f'{name}.ended'))}"
    ours = {
        "cores": cluster.cores,
        "processes": cluster.cores,
        "memory": f"{cluster.cores * cluster.memory_gb:g}GiB",
        "interface": cluster.interface,
        "protocol": "tls",
        "security": Security(
            tls_ca_file=files["ca_file"], tls_worker_cert=files["cert"], tls_worker_key=files["key"]
        ),
        "worker_extra_args": arguments,
        "job_script_prologue": [
            f"trap {shlex.quote(mark_end)} EXIT",
            *cluster.prologue,
            *(f"export {key}={shlex.quote(str(value))}" for key, value in _ENVIRONMENT.items()),
        ],
    }
    minutes = math.ceil(cluster.seconds / 60)
    limits = {"lsf": {"walltime": f"{minutes // 60}:{minutes % 60:02d}"}, "htcondor": {}}
    ours |= limits.get(cluster.scheduler, {"walltime": cluster.walltime})
    if taken := sorted(set(cluster.options) & {*ours, "python", "log_directory", "name"}):
        raise InputError(f"The cluster file's [options] cannot set {taken[0]}: sbi_lens does.")
    options = {"job_name": "sbi-lens"} | cluster.options
    return SCHEDULERS[cluster.scheduler].job(
        address, folder, cluster.python, name=name, **ours, **options
    )
