"""The networks that 0.3.0 trained, which see square pixels of their own size and depth."""

from functools import cached_property
from typing import Any

import torch
from sbi.neural_nets.estimators.mixture_density_estimator import MixtureDensityEstimator
from torch import Tensor

from sbi_lens.imaging.mocks.instrument import Instrument
from sbi_lens.imaging.model.scene import point
from sbi_lens.imaging.model.scene_prior import ScenePrior
from sbi_lens.imaging.network import latents
from sbi_lens.imaging.network.estimator import ImageEstimator, Sight
from sbi_lens.imaging.network.stamps import sampled
from sbi_lens.imaging.network.view import View
from sbi_lens.inference.priors import Prior
from sbi_lens.neural.layers import ImageEmbedding, mixture_head
from sbi_lens.neural.training_settings import Architecture
from sbi_lens.runtime.columns import Columns
from sbi_lens.runtime.random import Random


class CartesianEstimator(ImageEstimator):
    """Its density is over the space in which the training prior is a unit normal."""

    def __init__(
        self,
        scenes: ScenePrior,
        instrument: Instrument,
        architecture: Architecture,
        examples: Columns,
    ) -> None:
        super().__init__(scenes, instrument, architecture, examples)
        width, size = architecture.width, len(scenes.free)
        mixture = mixture_head(size, width, architecture.depth - 1, architecture.components)
        embedding = ImageEmbedding(examples["pixels"], width)
        self.density: Any = MixtureDensityEstimator(
            mixture, torch.Size([size]), torch.Size(instrument.shape), embedding
        )

    def loss(self, columns: Columns) -> Tensor:
        return self.density.loss(columns["latent"], columns["pixels"])

    def look(self, stamps: Columns, origin: Tensor, ring: Tensor) -> Sight:
        """A lens that is larger, smaller, brighter or fainter than the mocks is made like them."""
        instrument, scale = self.instrument, stamps["pixel_scale"]
        (small, usual, large), (deep, _, shallow) = self._usual
        zoom = (ring / usual).where((ring < small) | (ring > large), 1.0)
        ratio = zoom * instrument.pixel_scale / scale
        # The origin moves by under half a pixel, so that pixels of one size are copied as they are.
        odd = [
            (n - own) % 2 / 2
            for n, own in zip(instrument.shape, stamps["pixels"].shape[1:], strict=True)
        ]
        middle = point(stamps, "middle") + scale * complex(*odd[::-1])
        origin = middle + scale * torch.view_as_complex(
            torch.view_as_real((origin - middle) / scale).round()
        )
        y, x = (
            (ratio * scale)[:, None] * (torch.arange(n).to(scale) - (n - 1) / 2)
            for n in instrument.shape
        )
        places = (origin.real[:, None] + x)[:, None], (origin.imag[:, None] + y)[..., None]
        unit = 10 ** (0.4 * (instrument.zero_point - stamps["depth"]))
        gain = (unit * ratio).clamp(deep, shallow) / ratio
        pixels = (
            sampled(stamps, *torch.broadcast_tensors(*places))[0] * (gain * ratio**2)[:, None, None]
        )
        one = torch.ones_like(zoom)
        fields = (origin, zoom, one + 0j, one, -2.5 * torch.log10(gain / unit))
        mixture = self.density.net.mixture(self.density.embedding_net(pixels))
        return Sight(View(*(field[:, None] for field in fields)), (mixture,), 0 * one)

    def scenes_of(self, latent: Tensor) -> Columns:
        return {name: v.to(latent.dtype) for name, v in self.scenes.from_normal(latent).items()}

    def training_moments(self, pixel_scale: Tensor) -> tuple[Tensor, Tensor]:
        mean, variance = (x.to(pixel_scale) for x in latents.moments(self.scenes))
        return latents.zoomed(mean, variance, torch.ones_like(pixel_scale))

    @cached_property
    def _usual(self) -> list[list[float]]:
        """The 5th, 50th and 95th percentiles of the Einstein radius and of the noise."""
        own = {"exposure": self.instrument.exposure, "sky": self.instrument.sky}
        drawn = Prior(own | {"theta_e": self.scenes.theta_e}).sample(Random(0, "usual"), 4000)
        shares = torch.tensor([0.05, 0.5, 0.95])
        return [
            x.quantile(shares).tolist()
            for x in (drawn["theta_e"], self.instrument.sky_noise(drawn))
        ]
