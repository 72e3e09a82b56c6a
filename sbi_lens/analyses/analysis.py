"""What `simulate`, `train`, `calibrate` and `run` need to know of one kind of config."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import torch

from sbi_lens.analyses.trial import Trial
from sbi_lens.errors import InputError
from sbi_lens.neural.training_settings import Architecture
from sbi_lens.runtime.columns import Columns
from sbi_lens.runtime.random import Random
from sbi_lens.runtime.simulator import Simulator
from sbi_lens.runtime.store import Store

if TYPE_CHECKING:  # sbi takes seconds to import
    from sbi_lens.neural.estimator import Estimator

Prepare = Callable[[Random, Columns], Columns]
Build = Callable[[Columns], "Estimator"]  # from some examples
LastStage = Callable[[Any, torch.device], "Estimator"]


class Network(NamedTuple):
    build: Build
    prepare: Prepare  # makes examples of mocks


class TrialOptions(NamedTuple):
    """Those of `calibrate`."""

    mocks: Any  # another config, of the same kind
    n_lenses: int | None
    estimator: str | Path | None
    device: torch.device
    fit: dict[str, Any]


@dataclass(frozen=True)
class Analysis[SomeConfig](ABC):
    config: SomeConfig

    # Whether the simulator is ours: quick, with batches of any size, and with noise to draw again.
    built_in: ClassVar[bool] = True

    @abstractmethod
    def simulator_of(self, store: Store) -> Simulator:
        """The one that made a store for training. Refuses a store that cannot serve."""

    @abstractmethod
    def network(
        self, simulator: Any, architecture: Architecture, store: Store | None
    ) -> Network: ...

    @abstractmethod
    def trial(self, options: TrialOptions) -> Trial:
        """With all that could be refused checked before any work."""

    def started(self, build: Build, start: str | Path) -> tuple[Build, dict[str, Any]]:
        """With a trained network's weights to learn on from; and that network's provenance."""
        raise InputError("--start is for the networks of fit images. Leave it out.")

    def last_stage(self, simulator: Any) -> LastStage | None:
        """Any training that follows that on the mocks. Refuses at once what cannot have it."""
        return None

    def in_batches_of(self, simulator: Any, least: int) -> Any:
        """Larger batches of mocks, for a GPU."""
        return simulator.model_copy(update={"least_batch": least}) if self.built_in else simulator

    @property
    def first_fit_has_network(self) -> bool:
        return True
