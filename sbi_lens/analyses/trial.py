"""One mock survey of a calibration: a truth is drawn, simulated and fitted."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from sbi_lens.errors import InputError
from sbi_lens.inference.posterior import Posterior
from sbi_lens.inference.priors import Prior
from sbi_lens.inference.results import OK
from sbi_lens.runtime.blocks import Receipt
from sbi_lens.runtime.devices import torch_threads
from sbi_lens.runtime.progress import quiet
from sbi_lens.runtime.random import Random

DRAWS = 200  # kept of each posterior; sampling for more would not sharpen a rank test
_RANKED_LENSES = 200


@dataclass(frozen=True)
class Trial(ABC):
    n_lenses: int
    estimator: Path | None  # None: the built-in one, or none
    device: torch.device

    def __call__(self, index: int) -> Receipt:
        """A survey that the fit refuses is a finding, and stops no other."""
        try:
            with quiet(), torch_threads(1):
                return self._fit(index)
        except InputError as error:
            return {"refused": str(error)}

    @property
    def estimator_file(self) -> Path:
        assert self.estimator
        return self.estimator

    @property
    def fit_options(self) -> dict[str, Any]:
        return {"method": "neural"}

    @abstractmethod
    def _fit(self, index: int) -> Receipt: ...


def one_draw(prior: Prior, random: Random) -> dict[str, float]:
    return {name: value.item() for name, value in prior.sample(random, 1).items()}


def receipt(
    truth: dict[str, Any], posterior: Posterior, lenses: dict[str, Any], statuses: list[str]
) -> Receipt:
    """`lenses` has, for each quantity, every lens's rank, error and sigma."""

    def plain(values: Any) -> list[float | None]:
        return [
            float(f"{v:.6g}") if np.isfinite(v) else None for v in values[:_RANKED_LENSES].tolist()
        ]

    return {
        "truth": {name: truth[name] for name in posterior.draws if name in truth},
        "draws": {k: v.tolist() for k, v in posterior.thinned(DRAWS).items() if k in truth},
        "lenses": {name: [plain(values) for values in found] for name, found in lenses.items()},
        "converged": posterior.diagnostics.get("converged", True),
        "lenses_not_ok": sum(status != OK for status in statuses),
    }
