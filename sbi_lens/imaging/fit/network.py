"""The posterior of a scene given its pixels: a convolutional embedding and an sbi density."""

from typing import Any, Self

import torch
from sbi.neural_nets.estimators.mixture_density_estimator import (
    MixtureDensityEstimator,
)
from torch import Tensor

from sbi_lens.imaging.mocks.instrument import Instrument
from sbi_lens.imaging.mocks.simulator import ImageSimulator
from sbi_lens.imaging.model.scene_prior import ScenePrior
from sbi_lens.inference.priors import Distribution, Variable
from sbi_lens.neural.estimator import Estimator
from sbi_lens.neural.layers import ImageEmbedding, mixture_head
from sbi_lens.neural.training_settings import Architecture
from sbi_lens.runtime.columns import Columns, to_device
from sbi_lens.runtime.random import Random


def training_examples(simulator: ImageSimulator, random: Random, mocks: Columns) -> Columns:
    """Mocks as the network sees them, with fresh noise."""
    mocks = to_device(mocks, random.device)
    fresh = {"noise_seed": random.seeds(len(mocks["noise_seed"]))}
    truth = {name: mocks[f"true_{name}"] for name in simulator.scenes.free}
    return {
        "pixels": simulator.instrument.observe(mocks | fresh)["image"],
        "latent": simulator.scenes.to_normal(truth).float(),
    }


class ImageEstimator(Estimator):
    """Its density is over the space in which the training prior is a unit normal.

    So no draw leaves the prior, and dividing the prior out again is exact.
    """

    reads = "images"

    def __init__(
        self,
        scenes: ScenePrior,
        instrument: Instrument,
        architecture: Architecture,
        examples: Columns,
    ) -> None:
        super().__init__(architecture, examples)
        self.scenes, self.instrument = scenes, instrument
        width, size = architecture.width, len(scenes.free)
        mixture = mixture_head(size, width, architecture.depth - 1, architecture.components)
        embedding = ImageEmbedding(examples["pixels"], width)
        self.density = MixtureDensityEstimator(
            mixture, torch.Size([size]), torch.Size(instrument.shape), embedding
        )

    def loss(self, columns: Columns) -> Tensor:
        return self.density.loss(columns["latent"], columns["pixels"])

    def gaussians(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and covariance of each image's posterior, in the latent space."""
        mixture = self.density.get_uncorrected_mog(pixels)
        shares, means = mixture.logits.double().softmax(-1)[..., None], mixture.means.double()
        mean = (shares * means).sum(1)
        apart = (means - mean[:, None])[..., None]
        spread = mixture.precisions.double().inverse() + apart @ apart.mT
        return mean, (shares[..., None] * spread).sum(1)

    def usual(self, name: str) -> list[float]:
        """The 5th, 50th and 95th percentiles of a parameter in training."""
        return _usual(self.scenes.independent.variables[name]).tolist()

    @property
    def usual_noise(self) -> list[float]:
        """That of a blank pixel in the deeper and in the shallower of the training images."""
        conditions = {name: _usual(getattr(self.instrument, name)) for name in ("exposure", "sky")}
        return self.instrument.sky_noise(conditions)[[2, 0]].tolist()

    @property
    def design(self) -> dict[str, Any]:
        return super().design | {
            "scenes": self.scenes.model_dump(mode="json"),
            "instrument": self.instrument.model_dump(mode="json"),
        }

    @classmethod
    def rebuild(cls, design: dict[str, Any], probes: Columns) -> Self:
        scenes, instrument = ScenePrior(**design["scenes"]), Instrument(**design["instrument"])
        return cls(scenes, instrument, Architecture(**design["architecture"]), probes)


def _usual(variable: Variable) -> Tensor:
    shares = torch.tensor([0.05, 0.5, 0.95])
    return (
        variable.quantile(shares) if isinstance(variable, Distribution) else 0 * shares + variable
    )
