"""Reads a cluster file, and turns a command's options into its workers."""

from pathlib import Path

import torch

from sbi_lens.analyses.loading import read_toml, validate
from sbi_lens.errors import InputError
from sbi_lens.runtime.cluster_settings import BatchCluster, Cluster, RunningCluster, Workers
from sbi_lens.runtime.devices import resolve_device

ClusterLike = Cluster | dict | str | Path | None
_PATHS = ("folder", "ca_file", "cert", "key")


def load_cluster(source: ClusterLike) -> Cluster | None:
    """From a TOML file, whose paths are relative to it, or from the same keys in a dictionary."""
    if source is None or isinstance(source, Cluster):
        return source
    values, origin = source, "cluster"
    if not isinstance(values, dict):
        path = Path(values)
        if not path.is_file():
            raise InputError(f"{path} is not a file. Copy one from sbi_lens's cluster/ folder.")
        values, origin = read_toml(path, path), str(path)
        for key in (key for key in _PATHS if isinstance(values.get(key), str)):
            values[key] = str(path.absolute().parent / Path(values[key]).expanduser())
    kind = RunningCluster if values.get("scheduler") == "existing" else BatchCluster
    return validate(kind, values, origin)


def choose_workers(count: int | None, source: ClusterLike, device: str) -> Workers:
    cluster = load_cluster(source)
    if count is not None and count < (1 if cluster else 0):
        raise InputError(f"The number of workers cannot be {count}.")
    if not cluster:
        return Workers(count, None, resolve_device(device))
    if device not in ("cpu", cluster.device):
        raise InputError(
            f'A cluster\'s device is set in its file. Write device = "{device}" there.'
        )
    return Workers(count, cluster, torch.device(cluster.device))


def job_script(cluster: ClusterLike) -> str:
    """The script that each of a cluster's jobs would run."""
    from sbi_lens.runtime import batch_jobs

    settings = load_cluster(cluster)
    if not isinstance(settings, BatchCluster):
        raise InputError("There is a job script only with a --cluster file for a batch scheduler.")
    return batch_jobs.job_script(settings)
