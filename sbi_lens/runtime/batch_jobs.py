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

from dask_jobqueue import htcondor, lsf, pbs, sge, slurm
from distributed import Client, Security

from sbi_lens.errors import InputError
from sbi_lens.runtime.cluster import KEEP_FREED_MEMORY, LOOPBACK, own_cluster
from sbi_lens.runtime.cluster_settings import BatchCluster
from sbi_lens.runtime.progress import log

_JOB_CLASSES = {
    "slurm": slurm.SLURMJob,
    "pbs": pbs.PBSJob,
    "sge": sge.SGEJob,
    "lsf": lsf.LSFJob,
    "htcondor": htcondor.HTCondorJob,
}
_ENVIRONMENT = {
    **{f"{name}_NUM_THREADS": 1 for name in ("OMP", "MKL", "OPENBLAS", "NUMBA")},
    **{f"DASK_DISTRIBUTED__NANNY__PRE_SPAWN_ENVIRON__{k}": v for k, v in KEEP_FREED_MEMORY.items()},
    "DASK_DISTRIBUTED__WORKER__HTTP__ROUTES": "[]",
    "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
}
_KEYS = ("ca_file", "cert", "key")
_LOST_SECONDS = 45.0  # without a worker, after which a job that had one counts as dead
_FRUITLESS_ROUNDS = 3


class Jobs:
    def __init__(self, cluster: BatchCluster, count: int, client: Client, folder: Path) -> None:
        self._cluster, self._count, self._client, self.folder = cluster, count, client, folder
        self._queued: dict[str, Any] = {}
        self._last_seen: dict[str, float] = {}
        self._submitted = self._fruitless = 0

    def tend(self, workers: Collection[str], progressed: bool) -> None:
        """`workers` are the names of those now connected."""
        now = time.monotonic()
        self._last_seen |= {"-".join(name.split("-")[:2]): now for name in workers}
        self._fruitless *= not progressed
        ended = {path.stem for path in self.folder.glob("*.ended")}
        for name in list(self._queued):
            if name in ended or now - self._last_seen.get(name, now) > _LOST_SECONDS:
                self._client.sync(self._queued.pop(name).close)
                (self.folder / f"{name}.ended").unlink(missing_ok=True)
                self._fruitless += 1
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
        while len(self._queued) < self._count and self._submit():
            pass

    def cancel(self) -> None:
        for job in self._queued.values():
            self._client.sync(job.close)

    def _submit(self) -> bool:
        name = f"job-{self._submitted}"
        job = _job(self._cluster, self._client.cluster.scheduler_address, name, self.folder)
        try:
            self._client.sync(job.start)
        except (OSError, RuntimeError, ValueError) as error:
            if self._submitted:  # a full queue or a busy scheduler, so try again later
                return False
            raise InputError(
                f"{job.submit_command.strip()} did not take the job: {error}\n"
                "Check the cluster file; --dry-run prints the job's script."
            ) from None
        self._queued[name], self._submitted = job, self._submitted + 1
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
    with tempfile.TemporaryDirectory() as folder:  # dask-jobqueue creates the one it is given
        script = _job(cluster, "tls://HOST:PORT", "job-0", Path(folder)).job_script()
    return script.replace(folder, str(_root(cluster) / "RUN"))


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
        "python": cluster.python,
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
        "log_directory": str(folder),
    }
    minutes = math.ceil(cluster.seconds / 60)
    limits = {"lsf": {"walltime": f"{minutes // 60}:{minutes % 60:02d}"}, "htcondor": {}}
    ours |= limits.get(cluster.scheduler, {"walltime": cluster.walltime})
    if taken := sorted(set(cluster.options) & set(ours)):
        raise InputError(f"The cluster file's [options] cannot set {taken[0]}: sbi_lens does.")
    options = {"job_name": "sbi-lens"} | cluster.options
    try:
        return _JOB_CLASSES[cluster.scheduler](address, name=name, **ours, **options)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"The cluster file's [options] do not suit dask-jobqueue: {error}"
        ) from None
