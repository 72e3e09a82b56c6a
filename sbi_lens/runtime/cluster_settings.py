"""Where work is spread: the content of a cluster file, and the workers that a command asks for."""

import json
import re
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import Field, model_validator

from sbi_lens.runtime.devices import CPU
from sbi_lens.runtime.settings import Settings

Device = Annotated[str, Field(pattern=r"^(cpu|cuda(:\d+)?)$")]


class BatchCluster(Settings):
    """Workers that run as jobs of a batch scheduler."""

    scheduler: Literal["slurm", "pbs", "sge", "lsf", "htcondor"]
    jobs: int = Field(10, ge=1, le=10_000)  # at once
    cores: int = Field(1, ge=1, le=1024)  # of a job; each is one worker
    memory_gb: float = Field(2.0, gt=0)  # of a worker
    walltime: str = Field("01:00:00", pattern=r"^\d+:[0-5]\d:[0-5]\d$")
    device: Device = "cpu"
    prologue: tuple[str, ...] = ()  # shell lines that a job runs first
    python: str | None = None  # by default this one
    host: str | None = None  # by which jobs reach this machine; by default its name
    interface: str | None = None  # or the network that both ends use
    folder: str | None = None  # for logs and keys, which jobs must see; by default in the cache
    wait_hours: float = Field(48.0, gt=0)  # with no worker, before giving up
    options: dict[str, Any] = Field(default_factory=dict)  # for dask-jobqueue's job class

    @property
    def seconds(self) -> int:
        hours, minutes, seconds = map(int, self.walltime.split(":"))
        return 3600 * hours + 60 * minutes + seconds

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.seconds < 10:
            raise ValueError("walltime must be at least 00:00:10, as hours:minutes:seconds")
        if self.host and self.interface:
            raise ValueError("give host or interface, not both")
        texts = {"python": self.python, "folder": self.folder} | self.options
        for key, value in texts.items():
            if any(mark in json.dumps(value, default=str) for mark in ("\\n", "\\r")):
                raise ValueError(f"{key} has a line break. Lines of shell belong in prologue")
        if set(self.folder or "") & set('"%\\'):
            raise ValueError('folder cannot have ", % or \\ in it: schedulers read those')
        if not re.fullmatch(r"[\w.:\[\]-]*", self.host or self.interface or ""):
            raise ValueError("host or interface must be a plain name or address")
        return self


class RunningCluster(Settings):
    """A Dask scheduler that someone else has started."""

    scheduler: Literal["existing"]
    address: str
    ca_file: str | None = None
    cert: str | None = None
    key: str | None = None
    device: Device = "cpu"
    wait_hours: float = Field(1.0, gt=0)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.address.startswith(("tls://", "tcp://")):
            raise ValueError("address must start with tls://, or with tcp:// for no encryption")
        if self.address.startswith("tls://") != bool(self.ca_file and self.cert):
            raise ValueError("an address with tls:// goes with ca_file and cert")
        return self


Cluster = BatchCluster | RunningCluster


@dataclass(frozen=True)
class Workers:
    count: int | None = None  # None: all cores, or all of the cluster; 0: this process
    cluster: Cluster | None = None
    device: torch.device = CPU

    def for_job(self, small: bool = False) -> Self:
        """Unless asked for, there are none for a GPU or a job that would end before they start."""
        unasked = self.count is None and self.cluster is None
        return replace(self, count=0) if unasked and (small or self.device.type != "cpu") else self
