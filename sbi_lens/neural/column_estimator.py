"""sbi densities of single columns, each given a few others."""

from typing import Any, Self

import torch
from sbi.neural_nets.estimators.mixture_density_estimator import MixtureDensityEstimator
from sbi.utils.sbiutils import Standardize
from torch import Tensor, nn

from sbi_lens.inference.priors import normal_log_prob
from sbi_lens.neural.estimator import Estimator
from sbi_lens.neural.mixture import MixtureNetwork
from sbi_lens.neural.training_settings import Architecture
from sbi_lens.runtime.columns import Columns

_RANGE_TAIL, _LEAST_PRECISION = 1e-4, 1e-4


class ColumnEstimator(Estimator):
    """One mixture density for each target column, given that target's context columns.

    Chained, they form a joint density, from which a fit leaves out what was not measured.
    """

    reads = "catalogues"

    def __init__(
        self, contexts: dict[str, list[str]], architecture: Architecture, examples: Columns
    ) -> None:
        """`examples` set the scale of each column, and the range that counts as trained on."""
        super().__init__(architecture, examples)
        self.contexts = contexts
        tails = next(iter(examples.values())).new_tensor([_RANGE_TAIL, 1 - _RANGE_TAIL])
        self.ranges = {name: values.quantile(tails).tolist() for name, values in examples.items()}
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
        log_shares, means, variances = self.mixture(target, columns)
        if (noise := columns.get(f"{target}_err")) is not None:
            variances = variances + noise[:, None] ** 2
        parts = normal_log_prob(columns[target][:, None], means, variances.sqrt())
        return (parts + log_shares).logsumexp(-1)

    def mixture(self, target: str, columns: Columns) -> tuple[Tensor, Tensor, Tensor]:
        """The log share, mean and variance of each component, for each row."""
        density: Any = self.densities[target]
        # The target of a row whose context is not finite is not finite either.
        context = self._context(target, columns).nan_to_num(0.0, 0.0, 0.0)
        log_shares, means, factors = density.net.mixture(density.embedding_net(context))
        return log_shares, means[..., 0], 1 / (factors[..., 0, 0].square() + _LEAST_PRECISION)

    def matrices(self) -> list[nn.Parameter]:
        return [w for name, w in self.named_parameters() if "_hidden_net" in name and w.ndim == 2]

    def knows(self, name: str, values: Tensor) -> Tensor:
        """Which values of a column lie in or near the range trained on."""
        low, high = self.ranges[name]
        margin = 0.05 * (high - low) + 1e-3
        return (values > low - margin) & (values < high + margin)

    @property
    def design(self) -> dict[str, Any]:
        return super().design | {"contexts": self.contexts, "ranges": self.ranges}

    @classmethod
    def rebuild(cls, design: dict[str, Any], probes: Columns) -> Self:
        estimator = cls(design["contexts"], Architecture(**design["architecture"]), probes)
        estimator.ranges = design["ranges"]
        return estimator

    def _context(self, target: str, columns: Columns) -> Tensor:
        return torch.stack([columns[name] for name in self.contexts[target]], -1)


def _mixture(
    target: Tensor, context: Tensor, architecture: Architecture
) -> MixtureDensityEstimator:
    # Smooth activations, because a population fit depends on the density's gradient.
    width, layers = architecture.width, list[nn.Module]()
    for inputs in [context.shape[1]] + [width] * (architecture.depth - 1):
        layers += [nn.Linear(inputs, width), nn.SiLU()]
    network = MixtureNetwork(
        1,
        context.shape[1],
        width,
        architecture.components,
        hidden_net=nn.Sequential(*layers),
        epsilon=_LEAST_PRECISION,
    )
    scaling = Standardize(context.mean(0), context.std(0).clamp(min=1e-3))
    return MixtureDensityEstimator(network, target.shape[1:], context.shape[1:], scaling)
