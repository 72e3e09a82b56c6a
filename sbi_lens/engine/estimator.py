"""sbi densities of some columns given others, saved without pickle."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from sbi.neural_nets.estimators.mixture_density_estimator import (
    MixtureDensityEstimator,
    MultivariateGaussianMDN,
)
from sbi.utils.sbiutils import Standardize
from torch import Tensor, nn

from sbi_lens.engine.columns import Columns, take
from sbi_lens.engine.files import replacing
from sbi_lens.engine.formats import check_header, header
from sbi_lens.engine.priors import normal_log_prob
from sbi_lens.engine.training_settings import Architecture
from sbi_lens.errors import InputError

_PROBE_ROWS = 8
_RANGE_TAIL = 1e-4


class Estimator(nn.Module):
    """One mixture density for each target column, given that target's context columns.

    Chained, they form a joint density, from which a fit leaves out what was not measured.
    """

    def __init__(
        self, contexts: dict[str, list[str]], architecture: Architecture, examples: Columns
    ) -> None:
        """`examples` set the scale of each column, and the range that counts as trained on."""
        super().__init__()
        self.contexts, self.architecture = contexts, architecture
        self.provenance: dict[str, Any] = {}
        tails = next(iter(examples.values())).new_tensor([_RANGE_TAIL, 1 - _RANGE_TAIL])
        self.ranges = {name: values.quantile(tails).tolist() for name, values in examples.items()}
        self._probes = take(examples, slice(_PROBE_ROWS))
        self.densities = nn.ModuleDict(
            {
                target: _mixture(
                    examples[target][:, None], self._context(target, examples), architecture
                )
                for target in contexts
            }
        )

    def loss(self, columns: Columns) -> Tensor:
        """For each row, minus the log density summed over targets."""
        return -torch.stack([self.log_prob(target, columns) for target in self.contexts]).sum(0)

    def log_prob(self, target: str, columns: Columns) -> Tensor:
        """The log density of a target. A column `TARGET_err` is Gaussian noise that it holds.

        The network describes the target without that noise, so it serves errors of any size.
        """
        density: Any = self.densities[target]
        mixture = density.get_uncorrected_mog(self._context(target, columns))
        variance = 1 / mixture.precisions[..., 0, 0]
        if (noise := columns.get(f"{target}_err")) is not None:
            variance = variance + noise[:, None] ** 2
        parts = normal_log_prob(columns[target][:, None], mixture.means[..., 0], variance.sqrt())
        return (parts + mixture.logits.log_softmax(-1)).logsumexp(-1)

    def save(self, path: Path) -> None:
        tensors = dict(self.state_dict()) | {f"probe.{k}": v for k, v in self._probes.items()}
        tensors["probe_loss"] = self.loss(self._probes).detach()
        record = header("estimator") | {
            "contexts": self.contexts,
            "architecture": self.architecture.model_dump(),
            "ranges": self.ranges,
            "provenance": self.provenance,
        }
        tensors = {name: tensor.clone() for name, tensor in tensors.items()}
        with replacing(path) as partial:
            partial.write_bytes(save(tensors, {"sbi_lens": json.dumps(record)}))

    @classmethod
    def load(cls, path: Path) -> "Estimator":
        """Rebuilds the network, and checks that it still gives the values saved with it."""
        try:
            with safe_open(path, "pt") as file:
                record = json.loads((file.metadata() or {}).get("sbi_lens", "{}"))
                tensors = {name: file.get_tensor(name) for name in list(file.keys())}
        except (SafetensorError, OSError) as error:
            raise InputError(
                f"{path} is not an estimator made by sbi-lens train: {error}"
            ) from None
        check_header(record, "estimator", path)
        probes = {name: tensors.pop(f"probe.{name}") for name in record["ranges"]}
        expected = tensors.pop("probe_loss")
        estimator = cls(record["contexts"], Architecture(**record["architecture"]), probes)
        estimator.load_state_dict(tensors)
        estimator.ranges, estimator.provenance = record["ranges"], record["provenance"]
        if not torch.allclose(estimator.loss(probes), expected, rtol=1e-3, atol=1e-3):
            raise InputError(f"{path} does not give the values saved with it. Train it again.")
        return estimator.requires_grad_(False)

    def _context(self, target: str, columns: Columns) -> Tensor:
        return torch.stack([columns[name] for name in self.contexts[target]], -1)


def _mixture(
    target: Tensor, context: Tensor, architecture: Architecture
) -> MixtureDensityEstimator:
    # Smooth activations, because a population fit depends on the density's gradient.
    width, layers = architecture.width, list[nn.Module]()
    for inputs in [context.shape[1]] + [width] * (architecture.depth - 1):
        layers += [nn.Linear(inputs, width), nn.SiLU()]
    network = MultivariateGaussianMDN(
        1, context.shape[1], width, architecture.components, hidden_net=nn.Sequential(*layers)
    )
    scaling = Standardize(context.mean(0), context.std(0).clamp(min=1e-3))
    return MixtureDensityEstimator(network, target.shape[1:], context.shape[1:], scaling)
