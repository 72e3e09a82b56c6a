"""What all trained densities share: a loss, and a file that is checked on loading."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from sbi_lens.errors import InputError
from sbi_lens.neural.training_settings import Architecture
from sbi_lens.runtime.columns import Columns
from sbi_lens.runtime.tensor_files import read_tensors, write_tensors

_PROBE_ROWS, _PROBE = 8, "probe."


class Estimator(nn.Module, ABC):
    """An sbi density of some columns given others."""

    reads: ClassVar[str]  # the kind of data that it serves

    def __init__(self, architecture: Architecture, examples: Columns) -> None:
        super().__init__()
        self.architecture = architecture
        self.provenance: dict[str, Any] = {}
        self._probes = {name: values[:_PROBE_ROWS].clone() for name, values in examples.items()}

    @abstractmethod
    def loss(self, columns: Columns) -> Tensor:
        """For each row, minus the log density."""

    def matrices(self) -> list[nn.Parameter]:
        """The weights that Muon trains. Adam trains the rest."""
        return []

    def finish(self, held_out: Columns) -> None:
        """Whatever depends on the trained weights."""

    @property
    def design(self) -> dict[str, Any]:
        """All that `rebuild` needs, as JSON."""
        return {"reads": self.reads, "architecture": self.architecture.model_dump()}

    @classmethod
    @abstractmethod
    def rebuild(cls, design: dict[str, Any], probes: Columns) -> Self: ...

    def save(self, path: Path) -> None:
        tensors = dict(self.state_dict()) | {_PROBE + k: v for k, v in self._probes.items()}
        tensors["probe_loss"] = self.eval().loss(self._probes).detach()
        write_tensors(path, "estimator", self.design | {"provenance": self.provenance}, tensors)

    @classmethod
    def load(cls, path: Path) -> Self:
        """Rebuilds the network, and checks that it still gives the values saved with it."""
        record, tensors = read_tensors(path, "estimator")
        if (reads := data_read_by(record)) != cls.reads:
            raise InputError(f"{path} is an estimator for {reads}, not for {cls.reads}.")
        names = [name for name in tensors if name.startswith(_PROBE)]
        probes = {name.removeprefix(_PROBE): tensors.pop(name) for name in names}
        expected = tensors.pop("probe_loss")
        estimator = cls.rebuild(record, probes).eval()
        estimator.load_state_dict(tensors)
        estimator.provenance = record["provenance"]
        if not torch.allclose(estimator.loss(probes), expected, rtol=1e-3, atol=1e-3):
            raise InputError(f"{path} does not give the values saved with it. Train it again.")
        return estimator.requires_grad_(False)


def data_read_by(record: dict[str, Any]) -> str:
    return record.get("reads", "catalogues")  # estimators of 0.1.0 do not say
