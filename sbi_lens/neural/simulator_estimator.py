"""What the networks for a user's simulator share: a prior, named outputs, and a test of novelty."""

import math
import warnings
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from pydantic import TypeAdapter
from torch import Tensor, nn

from sbi_lens.errors import InputError, some_of
from sbi_lens.inference.posterior import Posterior
from sbi_lens.inference.priors import Prior, Variable
from sbi_lens.neural.estimator import Estimator
from sbi_lens.neural.novelty import Novelty
from sbi_lens.neural.scaling import Compression
from sbi_lens.neural.training_settings import Architecture, Density, Target
from sbi_lens.runtime.columns import Columns, n_rows, take, to_device
from sbi_lens.runtime.random import Random
from sbi_lens.runtime.simulator import failed

LATENT = "_latent"  # a column: the parameters, in the space where their prior is a unit normal
VARIABLES = TypeAdapter(dict[str, Variable])

Observed = Mapping[str, Any] | Sequence[Mapping[str, Any]]


class UnlikeMocksWarning(UserWarning):
    """An observation lies where the network has seen no mocks, so its answer may be wrong."""


class UntestedWarning(UserWarning):
    """Nothing shows that a network's posteriors are as right as they claim."""


def training_examples(prior: Prior, observed: list[str], random: Random, mocks: Columns) -> Columns:
    """Leaving out failed rows biases nothing, since a real observation is one that did not fail."""
    mocks = to_device(take(mocks, ~failed(mocks)), random.device)
    latent = prior.to_normal({name: mocks[f"true_{name}"] for name in prior.free})
    return {name: mocks[name] for name in observed} | {LATENT: latent.float()}


class SimulatorEstimator(Estimator):
    reads = "custom"
    target: ClassVar[Target]

    def __init__(
        self, prior: Prior, architecture: Architecture, kind: Density | None, examples: Columns
    ) -> None:
        """With no `kind`, it is as releases up to 0.3.0 stored it: a mixture, and no such test."""
        super().__init__(architecture, examples)
        self.prior, self.kind = prior, kind
        self.shapes = {k: tuple(v.shape[1:]) for k, v in examples.items() if k != LATENT}
        if kind:
            self.scales = nn.ModuleList(Compression.suited(examples[k]) for k in self.shapes)
            self.novelty = Novelty(self._features(examples))

    def posterior(
        self, observed: Observed, n: int = 4000, seed: int = 0
    ) -> Posterior | list[Posterior]:
        """About n draws, given an observation in the form that the simulator returns.

        A list of observations, or arrays with one more axis in front, give a list. Each posterior's
        `diagnostics` has its `novelty`, and whether that leaves it `like_mocks`.
        """
        columns, single = self.columns(observed)
        if not self.provenance.get("calibration", {}).get("passed"):
            message = "This network has passed no calibration. Run sbi-lens calibrate with it."
            warnings.warn(message, UntestedWarning, stacklevel=2)
        found = self._posteriors(columns, n, seed)
        for posterior, novelty in zip(found, self.remoteness(columns).tolist(), strict=True):
            posterior.diagnostics.update(novelty=novelty, like_mocks=not novelty > 1)
        if odd := [str(row) for row, p in enumerate(found) if not p.diagnostics["like_mocks"]]:
            which = "This observation is" if single else f"Observations {some_of(odd)} are"
            message = f"{which} unlike the mocks, so the posterior is not to be trusted."
            warnings.warn(message, UnlikeMocksWarning, stacklevel=2)
        return found[0] if single else found

    def to_sbi(self, observed: Observed | None = None) -> Any:
        """An sbi posterior, over the free parameters in the prior's order.

        Its x is as `vector` gives it, and `observed` becomes the default one.
        """
        posterior = self._sbi_posterior()
        return posterior if observed is None else posterior.set_default_x(self.vector(observed))

    def vector(self, observed: Observed) -> Tensor:
        """(observation, value): the outputs flattened and joined, in the simulator's order."""
        return torch.cat(
            [v.reshape(len(v), -1) for v in self.columns(observed)[0].values()], 1
        ).float()

    def of_vectors(self, x: Tensor) -> Columns:
        parts = x.reshape(len(x), -1).split([math.prod(s) for s in self.shapes.values()], 1)
        return {k: v.reshape(-1, *self.shapes[k]) for k, v in zip(self.shapes, parts, strict=True)}

    def columns(self, observed: Observed) -> tuple[Columns, bool]:
        """Checked, with a first axis; and whether this was one observation."""
        device, columns, batched = next(self.parameters()).device, Columns(), set()
        for name, shape in self.shapes.items():
            try:
                listed = isinstance(observed, Sequence)
                given = [row[name] for row in observed] if listed else observed[name]  # type: ignore[call-overload,index]
                values = np.array(given.cpu().numpy() if torch.is_tensor(given) else given, float)
            except (KeyError, ValueError, TypeError):
                values = np.empty((0, 0, *shape))
            batched.add(values.shape != shape)
            if shape not in (values.shape, values.shape[1:]) or not values.size:
                raise InputError(f"The observation needs {name}, with the shape {shape}.")
            columns[name] = torch.tensor(values.reshape(-1, *shape), device=device)
            if not shape and not columns[name].isfinite().all():
                raise InputError(f"The observation's {name} is not a finite number.")
        if len(batched) > 1 or len({len(values) for values in columns.values()}) > 1:
            raise InputError(f"{', '.join(columns)} must hold as many observations as each other.")
        return columns, not batched.pop()

    @torch.no_grad()
    def remoteness(self, columns: Columns) -> Tensor:
        """Above 1, a row is unlike the mocks. NaN if the network cannot tell."""
        if not self.kind:
            return torch.full((n_rows(columns),), torch.nan)
        return self.novelty(self._features(columns))

    def matrices(self) -> list[nn.Parameter]:
        # The layers that start at zero are left out: Muon would give them a full step at once.
        return [
            w
            for w in self.parameters()
            if w.ndim == 2 and min(w.shape) >= 16 and w.abs().max() > 1e-2
        ]

    @property
    def design(self) -> dict[str, Any]:
        prior = VARIABLES.dump_python(self.prior.variables, mode="json")
        own = {"density": self.kind, "target": self.target, "outputs": list(self.shapes)}
        return super().design | {"prior": prior} | (own if self.kind else {})

    @abstractmethod
    def _posteriors(self, columns: Columns, n: int, seed: int) -> list[Posterior]: ...

    @abstractmethod
    def _sbi_posterior(self) -> Any: ...

    def _features(self, columns: Columns) -> Tensor:
        """A value that is absent counts as one far below the rest."""
        scaled = [
            scale(columns[name]) for name, scale in zip(self.shapes, self.scales, strict=True)
        ]
        return torch.cat(scaled, 1).nan_to_num(-5.0, 1e3, -1e3)


def rebuilt_parts(
    design: dict[str, Any], probes: Columns
) -> tuple[Prior, Architecture, Density | None, Columns]:
    """The arguments of a `SimulatorEstimator`, from what its file holds."""
    prior = Prior(VARIABLES.validate_python(design["prior"]))
    ordered = {name: probes[name] for name in design.get("outputs", sorted(probes))} | probes
    return prior, Architecture(**design["architecture"]), design.get("density"), ordered
