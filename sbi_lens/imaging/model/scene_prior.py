"""Distributions of scenes, for mocks, for training and as the prior of a fit."""

import math
from typing import Annotated, Any, Self

import torch
from pydantic import Discriminator, Field, Tag, model_validator
from torch import Tensor
from torch.special import ndtr, ndtri

from sbi_lens.imaging.model.scene import POINTS, SHAPES
from sbi_lens.inference.priors import (
    Distribution,
    LogUniform,
    Normal,
    Prior,
    Rayleigh,
    TruncatedNormal,
    Uniform,
    Variable,
    bounds,
)
from sbi_lens.runtime.columns import Columns
from sbi_lens.runtime.random import Random
from sbi_lens.runtime.settings import Settings


class Modulus(Settings):
    """An ellipticity or a shear that points anywhere, by the distribution of its size."""

    modulus: Variable

    @property
    def given(self) -> Variable:
        return self.modulus

    def convert(self, values: Tensor) -> Tensor:
        """From the size to the quantity given, and back."""
        return values

    def share_above(self, share: Tensor) -> Tensor:
        """From the given quantity's quantile to the share of larger sizes, and back."""
        return 1 - share

    def log_slope(self, size: Tensor) -> Tensor:
        return torch.zeros_like(size)


class AxisRatio(Settings):
    """An ellipticity that points anywhere, by the distribution of its axis ratio."""

    axis_ratio: Variable

    @property
    def given(self) -> Variable:
        return self.axis_ratio

    def convert(self, values: Tensor) -> Tensor:
        return (1 - values) / (1 + values)

    def share_above(self, share: Tensor) -> Tensor:
        return share

    def log_slope(self, size: Tensor) -> Tensor:
        return torch.log(2 / (1 + size) ** 2)


def _shape_kind(value: Any) -> str | None:
    keys = type(value).model_fields if isinstance(value, Settings) else value
    return f"<{next(iter(keys), None)}>" if isinstance(keys, dict) else None


Shape = Annotated[
    Annotated[Modulus, Tag("<modulus>")] | Annotated[AxisRatio, Tag("<axis_ratio>")],
    Discriminator(
        _shape_kind,
        custom_error_type="shape",
        custom_error_message="Write { axis_ratio = DISTRIBUTION } or { modulus = DISTRIBUTION }",
    ),
]

# Where the profiles are defined and the lens equation is solved.
LIMITS = {
    "theta_e": (0.05, 30.0),
    "gamma": (1.2, 2.9),
    "light_radius": (0.01, 50.0),
    "host_radius": (0.005, 10.0),
    "light_index": (0.3, 12.0),
    "host_index": (0.3, 12.0),
}
MOST_ELLIPTICAL, MOST_SHEAR = 0.85, 0.5


def _within(mean: float, sigma: float, low: float, high: float) -> TruncatedNormal:
    return TruncatedNormal(truncated_normal=(mean, sigma, low, high))


def _any_way(sigma: float, most: float) -> Modulus:
    return Modulus(modulus=Rayleigh(rayleigh=(sigma, most)))


class ScenePrior(Settings):
    """The defaults are wide enough for real lenses. A point's entry serves both its x and y."""

    theta_e: Variable = LogUniform(log_uniform=(0.25, 4.0))
    gamma: Variable = Uniform(uniform=(1.3, 2.8))
    mass_shape: Shape = _any_way(0.2, 0.7)
    shear: Shape = _any_way(0.08, 0.35)
    center: Variable = Normal(normal=(0.0, 2.0))
    light: Variable = 0.0
    light_mag: Variable = Uniform(uniform=(10.0, 30.0))
    light_radius: Variable = LogUniform(log_uniform=(0.05, 10.0))
    light_index: Variable = _within(3.5, 2.0, 0.4, 10.0)
    light_shape: Shape = _any_way(0.2, 0.75)
    source: Variable = Normal(normal=(0.0, 1.0))
    host_mag: Variable = Normal(normal=(23.0, 3.0))
    host_radius: Variable = LogUniform(log_uniform=(0.03, 2.0))
    host_index: Variable = _within(2.5, 1.5, 0.4, 8.0)
    host_shape: Shape = _any_way(0.2, 0.75)
    quasar: bool = True
    quasar_mag: Variable = Uniform(uniform=(12.0, 30.0))
    background: Variable = Normal(normal=(0.0, 2.0))  # sky left over, in a blank pixel's noise
    flux_scatter: float = Field(0.25, ge=0.001, le=2)  # of each image about its prediction, in ln

    @model_validator(mode="after")
    def _check_limits(self) -> Self:
        for name, (least, most) in LIMITS.items():
            low, high = bounds(getattr(self, name))
            if low < least or high > most:
                raise ValueError(f"{name} must be bounded, within {least:g} to {most:g}")
        for name, shape in self.shapes.items():
            sizes = shape.convert(torch.tensor(bounds(shape.given)))
            most = MOST_SHEAR if name == "shear" else MOST_ELLIPTICAL
            if (
                not isinstance(shape.given, Distribution)
                or not (sizes == sizes.clamp(0, most)).all()
            ):
                raise ValueError(
                    f"{name} needs a bounded distribution, with a modulus of 0 to {most:g} "
                    f"(axis ratios of {(1 - most) / (1 + most):.2f} to 1)"
                )
        return self

    @property
    def asks_for_sersic(self) -> bool:
        """Whether a key was set that only Sersic light has."""
        own = ("light", "host", "source", "background", "quasar_mag")
        return any(key.startswith(own) for key in self.model_fields_set)

    @property
    def shapes(self) -> dict[str, Modulus | AxisRatio]:
        return {name: getattr(self, name) for name in SHAPES}

    @property
    def independent(self) -> Prior:
        """Over the plain parameters, and the quantity given for each shape."""
        variables: dict[str, Variable] = {}
        for name, value in self:
            if name in POINTS:
                variables |= {f"{name}_x": value, f"{name}_y": value}
            elif name not in ("quasar", "flux_scatter") and (self.quasar or name != "quasar_mag"):
                variables[name] = value.given if name in SHAPES else value
        return Prior(variables)

    @property
    def free(self) -> list[str]:
        return [part for name in self.independent.free for part in SHAPES.get(name, (name,))]

    def sample(self, random: Random, n: int) -> Columns:
        scene = self.independent.sample(random, n)
        for name, shape in self.shapes.items():
            size, angle = shape.convert(scene.pop(name)), 2 * math.pi * random.uniform(n).float()
            scene |= dict(zip(SHAPES[name], (size * angle.cos(), size * angle.sin()), strict=True))
        return scene

    def log_prob(self, scene: Columns) -> Tensor:
        sizes = self._sizes(scene)
        spread = sum(
            self.shapes[name].log_slope(size) - torch.log(2 * math.pi * size)
            for name, size in sizes.items()
        )
        return self.independent.log_prob(self.as_given(scene)) + spread

    def to_normal(self, scene: Columns) -> Tensor:
        """Rows of the space in which the prior is a unit normal, in the order of `free`."""
        sizes, given, latent = self._sizes(scene), self.as_given(scene), []
        for name, distribution in self.independent.free.items():
            share = distribution.cdf(given[name].double()).clamp(1e-12, 1 - 1e-12)
            if name in SHAPES:
                stretch = torch.sqrt(-2 * self.shapes[name].share_above(share).log()) / sizes[name]
                latent += [(stretch * scene[part]).nan_to_num(0.0) for part in SHAPES[name]]
            else:
                latent.append(ndtri(share))
        return torch.stack(latent, -1)

    def from_normal(self, latent: Tensor) -> Columns:
        normal, scene = dict(zip(self.free, latent.double().unbind(-1), strict=True)), Columns()
        for name, distribution in self.independent.free.items():
            if name in SHAPES:
                shape, length = self.shapes[name], torch.hypot(*(normal[k] for k in SHAPES[name]))
                size = shape.convert(
                    distribution.quantile(shape.share_above((-(length**2) / 2).exp()))
                )
                scene |= {part: size / length * normal[part] for part in SHAPES[name]}
            else:
                scene[name] = distribution.quantile(ndtr(normal[name]))
        return self.independent.complete(scene)

    def as_given(self, scene: Columns) -> Columns:
        """The scene, with a column for each shape in the terms of its distribution."""
        return scene | {k: self.shapes[k].convert(size) for k, size in self._sizes(scene).items()}

    def _sizes(self, scene: Columns) -> Columns:
        return {
            name: torch.hypot(scene[a], scene[b]) for name, (a, b) in SHAPES.items() if a in scene
        }
