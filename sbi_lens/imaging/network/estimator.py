"""The posterior of a scene given its pixels: a convolutional embedding and an sbi density."""

import math
from abc import abstractmethod
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from sbi_lens.errors import InputError
from sbi_lens.imaging.mocks.instrument import Instrument
from sbi_lens.imaging.mocks.simulator import ImageSimulator
from sbi_lens.imaging.model.scene import as_columns, point
from sbi_lens.imaging.model.scene_prior import ScenePrior
from sbi_lens.imaging.network import latents
from sbi_lens.imaging.network.polar import PolarEmbedding, in_rings, planes_of
from sbi_lens.imaging.network.stamps import mock_stamps
from sbi_lens.imaging.network.view import View
from sbi_lens.inference.priors import bounds
from sbi_lens.neural.estimator import Estimator
from sbi_lens.neural.layers import residual_blocks
from sbi_lens.neural.mixture import Mixture, SharpMixtureNetwork
from sbi_lens.neural.novelty import Novelty
from sbi_lens.neural.training_settings import Architecture
from sbi_lens.runtime.columns import Columns, split, take, to_device
from sbi_lens.runtime.random import Random

_RING = 14.0  # where a quasar's Einstein radius is put, in pixels
# In training, views miss by a scatter that is drawn between these limits, so that a network can
# mend a rough view and still learns nothing from a close one.
_CENTRING = {False: (0.04, 4.0), True: (0.15, 5.0)}  # pixels of the view, without and with a quasar
_ZOOMING = (0.05, 0.4)  # in ln
_MOST_LOOKS, _SAME_ZOOM = 8, 0.1  # the latter in ln
_SETTLED = {False: 1.0, True: 0.5}  # pixels, of the view or of the stamp if those are larger
_NOISE_ERROR = 0.2  # of a noise map, in ln
_BLUR = 1e-4  # of every latent value, so that one which the prior fixes has a density too
_BEYOND = 1.25  # a factor past the range of training that does no harm
_ENOUGH = 3300  # mocks, to set scales by
_WILD = 5.0  # sigma; a miss counts as no larger
_LIGHT_WEIGHT = 0.1  # in the loss: light is measured well and matters little
_SLOPE, _SLOPE_WEIGHT = latents.MASS.index("gamma"), 4.0  # it is measured worst, and sets H0


class Sight(NamedTuple):
    """What a network makes of some stamps."""

    view: View
    parts: tuple[Mixture, ...]  # independent, over successive latent values
    novelty: Tensor  # above 1 for a lens unlike the mocks

    def replaced(self, rows: Tensor, other: "Sight") -> "Sight":
        def put(old: Iterable[Tensor], new: Iterable[Tensor]) -> list[Tensor]:
            return [a.index_put((rows,), b) for a, b in zip(old, new, strict=True)]

        parts = (Mixture(*put(*pair)) for pair in zip(self.parts, other.parts, strict=True))
        novelty = self.novelty.index_put((rows,), other.novelty)
        return Sight(View(*put(self.view, other.view)), tuple(parts), novelty)


class ImageEstimator(Estimator):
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

    @abstractmethod
    def look(self, stamps: Columns, origin: Tensor, ring: Tensor) -> Sight:
        """Around guesses at each lens's centre and Einstein radius."""

    @abstractmethod
    def scenes_of(self, latent: Tensor) -> Columns:
        """In the view, from (lens, draw, value), or from the first part's values alone."""

    @abstractmethod
    def training_moments(self, pixel_scale: Tensor) -> tuple[Tensor, Tensor]:
        """(lens, trait): the means and variances of `latents.traits` that it takes for granted."""

    def knows(self, stamps: Columns, ring: Tensor) -> Tensor:
        """Which lenses have about the size and the PSF of some that it was trained on."""
        return torch.ones_like(ring, dtype=torch.bool)

    def see(self, stamps: Columns, origin: Tensor, ring: Tensor) -> tuple[Sight, Tensor]:
        """Each look aims the next, until a lens is found where it was looked for. Returns each
        lens's last look, and whether that came about."""
        return self._settle(stamps, *self._found(self.look(stamps, origin, ring)), _MOST_LOOKS - 1)

    def _settle(
        self, stamps: Columns, origin: Tensor, ring: Tensor, looks: int
    ) -> tuple[Sight, Tensor]:
        centre, size = self._found(sight := self.look(stamps, origin, ring))
        pixel = _unit(stamps, ring, self.scenes.quasar).maximum(stamps["pixel_scale"])
        settled = (centre - origin).abs() < _SETTLED[self.scenes.quasar] * pixel
        if self.scenes.quasar:
            settled &= (size / ring).log().abs() < _SAME_ZOOM
        rows = (~settled).nonzero()[:, 0]
        if looks == 1 or not len(rows):
            return sight, settled
        again, at_last = self._settle(take(stamps, rows), centre[rows], size[rows], looks - 1)
        return sight.replaced(rows, again), settled.index_put((rows,), at_last)

    def _found(self, sight: Sight) -> tuple[Tensor, Tensor]:
        """The centre and Einstein radius of the likeliest component."""
        shares, means, _ = sight.parts[0]
        likeliest = means.take_along_dim(shares.argmax(1)[:, None, None], 1)
        scene = sight.view.from_network(self.scenes_of(likeliest))
        return point(scene, "center")[:, 0].to(torch.complex64), scene["theta_e"][:, 0].float()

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


def training_examples(simulator: ImageSimulator, random: Random, mocks: Columns) -> Columns:
    """Stamps with fresh noise, their true scenes, and views that miss those a little."""
    n, mocks = len(mocks["noise_seed"]), to_device(mocks, random.device)
    stamps = mock_stamps(simulator, mocks | {"noise_seed": random.seeds(n)})
    scene = {name: mocks[f"true_{name}"] for name in latents.names(simulator.scenes.quasar)}
    near, (pull_x, pull_y, pull_ring, pull_noise) = (
        random.uniform(n).float() ** 3,
        random.normal(4, n),
    )
    limits = (_CENTRING[simulator.scenes.quasar], _ZOOMING)
    centring, zooming = (low * (high / low) ** near for low, high in limits)
    ring = scene["theta_e"] * torch.exp(zooming * pull_ring)
    miss = centring * _unit(stamps, ring, simulator.scenes.quasar) * torch.complex(pull_x, pull_y)
    gain = torch.exp(_NOISE_ERROR * pull_noise)
    stamps["pixels"].mul_(gain[:, None, None])
    blur = _BLUR * random.normal(n, len(scene))
    stamps["depth"] += 2.5 * gain.log10()
    return (
        stamps
        | scene
        | as_columns("origin", point(scene, "center") + miss)
        | {"ring": ring, "blur": blur}
    )


class PolarEstimator(ImageEstimator):
    """It has one density for the mass and what is tied to it, and one for the rest of the light."""

    centre: Tensor
    spread: Tensor
    sums: Tensor
    widening: Tensor

    def __init__(
        self,
        scenes: ScenePrior,
        instrument: Instrument,
        architecture: Architecture,
        examples: Columns,
    ) -> None:
        super().__init__(scenes, instrument, architecture, examples)
        width, self.names = architecture.width, latents.names(scenes.quasar)
        self.embedding = PolarEmbedding(width).to(memory_format=torch.channels_last)
        self.hidden = residual_blocks(width, architecture.depth - 1)
        self.densities = nn.ModuleList(
            SharpMixtureNetwork(size, width, width, n, nn.Identity(), custom_initialization=True)
            for size, n in (
                (len(latents.MASS), architecture.components),
                (len(self.names) - len(latents.MASS), 1),
            )
        )
        some = take(examples, slice(_ENOUGH))
        latent = self._latent(some, self._shown(some, *_aim(some))[0])
        self.register_buffer("centre", latent.mean(0))
        self.register_buffer("spread", latent.std(0))
        self.register_buffer("sums", torch.zeros(3, len(latents.TRAITS), dtype=torch.float64))
        self.register_buffer("widening", torch.ones(len(latents.MASS)))
        self.novelty = Novelty(torch.eye(width))
        self.ranges = {
            k: [float(x) for x in examples[k].aminmax()] for k in ("pixel_scale", "psf_width")
        }

    def loss(self, columns: Columns) -> Tensor:
        view, planes, conditions = self._shown(columns, *_aim(columns))
        latent = self._standard(columns, view)
        mass, light = self._mixtures(self.embedding(planes, conditions))
        own, rest = latent.tensor_split([len(latents.MASS)], 1)
        loss = -mass.log_prob(own) - _LIGHT_WEIGHT * light.log_prob(rest)
        if not self.training:
            return loss
        traits = latents.traits(columns).double()  # held-out mocks are too few to give these
        self.sums += torch.stack([traits**power for power in range(3)]).sum(1)
        # The true posterior is still the best answer, since it has the true marginal too.
        return loss - _SLOPE_WEIGHT * mass.marginal(_SLOPE).log_prob(own[:, _SLOPE, None])

    def started(self, other: ImageEstimator) -> Self:
        """With the other's weights, to learn on from."""
        alike = isinstance(other, PolarEstimator) and other.names == self.names
        if not alike or other.architecture != self.architecture:
            raise InputError(
                "--start needs a network for the same kind of lens, with or without a quasar, and "
                "with the width, depth and components of this config's [training]."
            )
        self.load_state_dict(other.state_dict())
        self.sums.zero_()
        return self

    def matrices(self) -> list[nn.Parameter]:
        inner = [*self.embedding.named_parameters(), *self.hidden.named_parameters()]
        return [w for name, w in inner if w.ndim in (2, 4) and not name.startswith("conditions")]

    def finish(self, held_out: Columns) -> None:
        """A density over many values gets each one's own width only roughly. So those are widened
        to match the misses on mocks, looked at as a fit would."""
        self.widening.fill_(1.0)
        features, pulls = [], []
        for part in split(take(held_out, slice(_ENOUGH)), 256):
            aim = self._found(self.see(part, *_aim(part))[0])
            view, planes, conditions = self._shown(part, *aim)
            features.append(self.embedding(planes, conditions))
            mean, covariance = self._mixtures(features[-1])[0].moments()
            true = self._standard(part, view)[:, : mean.shape[1]]
            pulls.append((true - mean) / covariance.diagonal(0, 1, 2).sqrt())
        self.widening.copy_(torch.cat(pulls).clamp(-_WILD, _WILD).square().mean(0).sqrt())
        self.novelty = Novelty(_alike(torch.cat(features)).cpu()).to(self.widening.device)

    def look(self, stamps: Columns, origin: Tensor, ring: Tensor) -> Sight:
        view, planes, conditions = self._shown(stamps, origin, ring)
        mass, light = self._mixtures(features := self.embedding(planes, conditions))
        return Sight(view, (mass.widened(self.widening), light), self.novelty(_alike(features)))

    def scenes_of(self, latent: Tensor) -> Columns:
        size = latent.shape[-1]
        values = torch.addcmul(self.centre[:size], latent, self.spread[:size])
        return latents.decoded(
            dict(zip(self.names, values.movedim(-1, 0).contiguous(), strict=False))
        )

    def training_moments(self, pixel_scale: Tensor) -> tuple[Tensor, Tensor]:
        mean, square = self.sums[1:] / self.sums[0]
        ratio = pixel_scale / self.ranges["pixel_scale"][0]
        return latents.zoomed(mean.float(), (square - mean**2).float(), ratio)

    def knows(self, stamps: Columns, ring: Tensor) -> Tensor:
        (small, large), (sharp, blurred) = bounds(self.scenes.theta_e), self.ranges["psf_width"]
        size = ring / stamps["pixel_scale"] * self.instrument.pixel_scale
        known = (size > small) & (stamps["psf_width"] < _BEYOND * blurred)
        if self.scenes.quasar:  # it is zoomed, so only its size beside the PSF's counts
            return known & (size / stamps["psf_width"] < _BEYOND**2 * large / sharp)
        return known & (size < large)

    @property
    def design(self) -> dict[str, Any]:
        return super().design | {"layout": "polar", "ranges": self.ranges}

    @classmethod
    def rebuild(cls, design: dict[str, Any], probes: Columns) -> Self:
        estimator = super().rebuild(design, probes)
        estimator.ranges = design["ranges"]
        return estimator

    def _shown(self, stamps: Columns, origin: Tensor, ring: Tensor) -> tuple[View, Tensor, Tensor]:
        unit = _unit(stamps, ring, self.scenes.quasar)
        planes, turn, hand = planes_of(*in_rings(stamps, origin, unit))
        zoom = unit / stamps["pixel_scale"]
        conditions = torch.stack([2 * (stamps["psf_width"] / (4 * zoom)).log(), 2 * zoom.log()], 1)
        dimming = 5 * zoom.log10() - stamps["depth"]
        fields = (origin, unit, turn, hand, dimming)
        return View(*(field[:, None] for field in fields)), planes, conditions

    def _latent(self, examples: Columns, view: View) -> Tensor:
        scene = view.to_network({name: examples[name][:, None] for name in self.names})
        found = latents.encoded(scene)
        return torch.cat([found[name] for name in self.names], 1) + examples["blur"]

    def _standard(self, examples: Columns, view: View) -> Tensor:
        return (self._latent(examples, view) - self.centre) / self.spread

    def _mixtures(self, features: Tensor) -> tuple[Mixture, ...]:
        hidden, densities = self.hidden(features), list[Any](self.densities)
        return tuple(density.mixture(hidden) for density in densities)


def _aim(examples: Columns) -> tuple[Tensor, Tensor]:
    return point(examples, "origin"), examples["ring"]


def _unit(stamps: Columns, ring: Tensor, quasar: bool) -> Tensor:
    """Of the view's lengths. Faint arcs leave their size too unsure to be zoomed by it."""
    return ring / _RING if quasar else stamps["pixel_scale"]


def _alike(features: Tensor) -> Tensor:
    return features * math.sqrt(features.shape[1]) / features.norm(dim=1, keepdim=True)
