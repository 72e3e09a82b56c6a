"""Components of light. Each gives basis images, whose amplitudes the likelihood solves for."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from sbi_lens.imaging.data.cutout import Cutout
from sbi_lens.imaging.model.camera import Camera
from sbi_lens.imaging.model.mass import Mass
from sbi_lens.imaging.model.parameters import Parameter, pair
from sbi_lens.physics.light.gaussians import concentric, decomposed, rounded
from sbi_lens.physics.mass.power_law import per_row, power
from sbi_lens.runtime.columns import Columns, n_rows


@dataclass(frozen=True)
class Sight:
    """Some scenes, as one band's camera looks at them."""

    scene: Columns
    mass: Mass
    cutout: Cutout
    camera: Camera

    @cached_property
    def single(self) -> Columns:
        return {name: values.float() for name, values in self.scene.items()}

    def offsets(self, name: str) -> tuple[Tensor, Tensor]:
        """Of the camera's rays from the scene's NAME_x and NAME_y, along this band's pixels."""
        x, y = self.camera.rays
        return x - per_row(self.single[f"{name}_x"], x), y - per_row(self.single[f"{name}_y"], y)

    def landing(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """In the source plane, for (1, ...) complex positions in this band."""
        place = self.cutout.registration.to_shared(self.single, positions)
        return self.mass.shoot(self.single, place.real, place.imag)

    @cached_property
    def source_plane(self) -> tuple[Tensor, Tensor]:
        """Where the camera's rays land, as (scenes, rows, columns)."""
        x, y = self.camera.rays
        if not self.cutout.registration.name:  # a row and a column are quicker than a grid
            return self.mass.shoot(self.single, x, y)
        return self.landing(x + 1j * y)


class Light(ABC):
    """Amplitudes are in units of their Gaussian prior, which is centred on 0."""

    positive = False  # whether they may not be negative

    @property
    def parameters(self) -> tuple[Parameter, ...]:
        return ()

    @abstractmethod
    def basis(self, sight: Sight) -> Tensor:
        """Brightness on the rays, as (scenes, amplitudes, rows, columns)."""

    def seen(self, sight: Sight, basis: Tensor) -> Tensor:
        """The pixels that images like those of `basis` give."""
        return sight.camera.expose(basis)

    def changes(self, sight: Sight, nudged: Sight, basis: Tensor, amplitudes: Tensor) -> Tensor:
        """How the brightness differs in each nudged scene, as (scenes, nudges, rows, columns).

        `amplitudes` are (scenes, amplitudes), and `nudged` has as many rows for each scene.
        """
        moved = self.basis(nudged).unflatten(0, (n_rows(sight.scene), -1)).sub_(basis[:, None])
        return torch.einsum("sk,snkyx->snyx", amplitudes, moved)


@dataclass(frozen=True)
class Galaxy(Light):
    """Concentric Gaussians, in sets of one shape each: a bulge, and perhaps a disc."""

    name: str
    position: complex
    wander: float  # how far from there it may lie, along each axis
    widths: Tensor
    peaks: Tensor  # the prior's width for each Gaussian's central brightness
    sets: int = 1
    positive = True

    @property
    def parameters(self) -> tuple[Parameter, ...]:
        shapes = (pair(*self._shape(n), 0j, 0.3, 0.15, -0.6, 0.6) for n in range(self.sets))
        place = [
            Parameter(
                f"{self.name}_{axis}", at, self.wander, 0.05, at - self.wander, at + self.wander
            )
            for axis, at in zip("xy", (self.position.real, self.position.imag), strict=True)
        ]
        return (*place, *(parameter for shape in shapes for parameter in shape))

    def _shape(self, number: int) -> tuple[str, str]:
        return f"{self.name}{number}_e1", f"{self.name}{number}_e2"

    def shapes(self, scene: Columns) -> Tensor:
        """Complex ellipticities, as (scenes, sets)."""
        names = map(self._shape, range(self.sets))
        return torch.stack([torch.complex(scene[e1], scene[e2]) for e1, e2 in names], 1)

    def basis(self, sight: Sight) -> Tensor:
        x, y = sight.offsets(self.name)
        shapes = self.shapes(sight.single).unbind(1)
        sets = [concentric(x, y, shape.real, shape.imag, self.widths) for shape in shapes]
        return torch.cat(sets, 1).mul_(self.peaks.repeat(self.sets)[:, None, None])


class Source(Light):
    """Light behind the lens."""

    @abstractmethod
    def at(self, sight: Sight, x: Tensor, y: Tensor) -> Tensor:
        """At (scenes, ...) positions in the source plane, as (scenes, amplitudes, ...)."""

    def basis(self, sight: Sight) -> Tensor:
        return self.at(sight, *sight.source_plane)


@dataclass(frozen=True)
class CompactSource(Source):
    """One smooth ellipse, (1 + R^2 / size^2)^-2, which has no cusp for sparse rays to miss."""

    peak: float
    smallest: float
    positive = True

    @property
    def parameters(self) -> tuple[Parameter, ...]:
        return (
            *pair("source_x", "source_y", 0j, 1.0, 0.08),
            Parameter("source_size", 0.15, 0.15, 0.06, self.smallest, 0.8),
            *pair("source_e1", "source_e2", 0j, 0.2, 0.25, -0.55, 0.55),
        )

    def at(self, sight: Sight, x: Tensor, y: Tensor) -> Tensor:
        scene = sight.single
        x, y = x - per_row(scene["source_x"], x), y - per_row(scene["source_y"], y)
        u, v = rounded(x, y, scene["source_e1"], scene["source_e2"])
        fall = u.mul_(u).addcmul_(v, v).div_(per_row(scene["source_size"], x) ** 2).add_(1)
        return fall.mul_(fall).reciprocal_().mul_(self.peak)[:, None]


@dataclass(frozen=True)
class SmoothHost(Source):
    """A Sersic profile around a quasar, with its cusp rounded off within a ray's spacing.

    The quasar's images take up the light that is so lost.
    """

    flux: float  # about the width of its prior
    spacing: float
    positive = True

    @property
    def parameters(self) -> tuple[Parameter, ...]:
        return (
            Parameter("source_log_size", -1.3, 0.8, 0.4, -3.7, 0.7),
            Parameter("source_log_index", 0.7, 0.7, 0.4, -0.9, 1.9),
            *pair("source_e1", "source_e2", 0j, 0.2, 0.2, -0.55, 0.55),
        )

    def _profile(self, scene: Columns, squares: Tensor) -> Tensor:
        """At squared radii of shape (scenes, ...), which it overwrites."""
        size, index = (per_row(scene[f"source_log_{k}"], squares) for k in ("size", "index"))
        steep = 2 * index.exp() - 1 / 3
        level = math.log(self.flux / 15) - 2 * size - index / 2 + steep
        rounded_off = squares.add_((0.25 * self.spacing) ** 2)
        scaled = power(rounded_off, 0.5 / index.exp(), steep.log() - size / index.exp())
        return scaled.neg_().add_(level).clamp_(min=-30).exp_()

    def at(self, sight: Sight, x: Tensor, y: Tensor) -> Tensor:
        scene = sight.single
        x, y = x - per_row(scene["source_x"], x), y - per_row(scene["source_y"], y)
        u, v = rounded(x, y, scene["source_e1"], scene["source_e2"])
        return self._profile(scene, u.mul_(u).addcmul_(v, v))[:, None]

    def gaussians(self, scene: Columns) -> tuple[Tensor, Tensor]:
        """For one scene: the fluxes and widths of concentric Gaussians that sum to it."""
        radii = torch.logspace(-2.7, 0.8, 200).to(scene["source_x"])
        return decomposed(radii, self._profile(scene, radii[None] ** 2)[0])
