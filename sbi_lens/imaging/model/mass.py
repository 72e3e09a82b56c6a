"""The components of a lens's mass. All act in one plane, so their deflections add."""

import cmath
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import chain, count, takewhile

import torch
from torch import Tensor

from sbi_lens.imaging.model.parameters import Parameter, pair
from sbi_lens.physics.mass.perturbers import multipole_deflection, sphere_deflection
from sbi_lens.physics.mass.power_law import galaxy_deflection, linear, per_row, squared
from sbi_lens.physics.tiling import images_of
from sbi_lens.runtime.columns import Columns

Profile = tuple[str, dict[str, float]]  # lenstronomy's name for it, and its keywords
Spins = dict[tuple[str, str], int]  # pairs of columns that turn as x + iy, so many times over


class MassComponent(ABC):
    @property
    @abstractmethod
    def parameters(self) -> tuple[Parameter, ...]: ...

    @property
    @abstractmethod
    def spins(self) -> Spins: ...

    @abstractmethod
    def deflection(self, scene: Columns, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """At offsets from the centre of mass, of shape (scenes, ...)."""

    def potential(self, scene: Columns, x: Tensor, y: Tensor) -> Tensor:
        """One that grows as radius^n is position . deflection / n, by Euler's theorem."""
        along_x, along_y = self.deflection(scene, x, y)
        return (x * along_x + y * along_y) / self._power(scene, x)

    def _power(self, scene: Columns, x: Tensor) -> Tensor | float:
        return 1.0

    @abstractmethod
    def profile(self, values: Mapping[str, float]) -> Profile: ...


def _centre(values: Mapping[str, float]) -> dict[str, float]:
    return {name: values[name] for name in ("center_x", "center_y")}


@dataclass(frozen=True)
class PowerLaw(MassComponent):
    """An ellipse whose density falls as radius^-gamma."""

    @property
    def parameters(self) -> tuple[Parameter, ...]:
        return (
            Parameter("theta_e", 1.2, 1.0, 0.1, 0.1, 30.0),
            Parameter("gamma", 2.0, 0.0, 0.25, 1.2, 2.9),
            *pair("e1", "e2", 0j, 0.2, 0.12, -0.6, 0.6),
            *pair("center_x", "center_y", 0j, 2.0, 0.06),
        )

    @property
    def spins(self) -> Spins:
        return {("center_x", "center_y"): 1, ("e1", "e2"): 2}

    def deflection(self, scene: Columns, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        return galaxy_deflection(scene, x, y)[:2]

    def _power(self, scene: Columns, x: Tensor) -> Tensor:
        return 3 - per_row(scene["gamma"], x)

    def profile(self, values: Mapping[str, float]) -> Profile:
        shape = {name: values[name] for name in ("gamma", "e1", "e2")}
        return "EPL", {"theta_E": values["theta_e"]} | shape | _centre(values)


@dataclass(frozen=True)
class Shear(MassComponent):
    """Of the lens's surroundings, about its centre."""

    @property
    def parameters(self) -> tuple[Parameter, ...]:
        return pair("gamma1", "gamma2", 0j, 0.08, 0.06, -0.35, 0.35)

    @property
    def spins(self) -> Spins:
        return {("gamma1", "gamma2"): 2}

    def deflection(self, scene: Columns, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        gamma1, gamma2 = per_row(scene["gamma1"], x), per_row(scene["gamma2"], x)
        return linear(x, y, gamma1, gamma2), linear(x, y, gamma2, -gamma1)

    def _power(self, scene: Columns, x: Tensor) -> float:
        return 2.0

    def profile(self, values: Mapping[str, float]) -> Profile:
        shear = {name: values[name] for name in ("gamma1", "gamma2")}
        return "SHEAR", shear | {"ra_0": values["center_x"], "dec_0": values["center_y"]}


@dataclass(frozen=True)
class Multipole(MassComponent):
    """Lopsided (order 3), or boxy or discy (order 4). `sigma` is its prior's width in arcsec."""

    order: int
    sigma: float = 0.01

    @property
    def _names(self) -> tuple[str, str]:
        return f"m{self.order}_cos", f"m{self.order}_sin"

    @property
    def parameters(self) -> tuple[Parameter, ...]:
        return pair(*self._names, 0j, self.sigma, 0.1)

    @property
    def spins(self) -> Spins:
        return {self._names: self.order}

    def deflection(self, scene: Columns, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        return multipole_deflection(self.order, scene[self._names[0]], scene[self._names[1]], x, y)

    def profile(self, values: Mapping[str, float]) -> Profile:
        size, angle = cmath.polar(complex(*(values[name] for name in self._names)))
        shape = {"m": self.order, "a_m": size, "phi_m": angle / self.order}
        return "MULTIPOLE", shape | _centre(values)


@dataclass(frozen=True)
class Satellite(MassComponent):
    """An isothermal sphere where its light is, as heavy as `expected` or less."""

    number: int
    position: complex = 0j
    expected: float = 0.0

    @property
    def _names(self) -> list[str]:
        kind = type(self).__name__.lower()
        return [f"{kind}{self.number}_{part}" for part in ("theta_e", "x", "y")]

    @property
    def radius(self) -> str:
        """The name of its Einstein radius."""
        return self._names[0]

    @property
    def parameters(self) -> tuple[Parameter, ...]:
        radius, x, y = self._names
        return (
            Parameter(radius, 0.0, self.expected, 0.1, 0.0),
            *pair(x, y, self.position, 0.0, 0.1),
        )

    @property
    def spins(self) -> Spins:
        return {(self._names[1], self._names[2]): 1}

    def deflection(self, scene: Columns, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        return sphere_deflection(scene[self._names[0]], *self._offsets(scene, x, y))

    def potential(self, scene: Columns, x: Tensor, y: Tensor) -> Tensor:
        return per_row(scene[self._names[0]], x) * torch.hypot(*self._offsets(scene, x, y))

    def _offsets(self, scene: Columns, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        own_x, own_y = (scene[name] for name in self._names[1:])
        return x - per_row(own_x - scene["center_x"], x), y - per_row(own_y - scene["center_y"], y)

    def profile(self, values: Mapping[str, float]) -> Profile:
        keys = ("theta_E", "center_x", "center_y")
        return "SIS", {key: values[name] for key, name in zip(keys, self._names, strict=True)}


@dataclass(frozen=True)
class Perturber(Satellite):
    """A sphere far from the lens, whose Einstein radius is `expected` to within `error`.

    Its pull at the lens's centre only shifts the source plane, and is left out, so that a source
    behind the lens stays near 0.
    """

    error: float = 0.0

    @property
    def parameters(self) -> tuple[Parameter, ...]:
        radius, *place = super().parameters
        return replace(radius, mean=self.expected, sigma=self.error), *place

    def pull(self, scene: Columns, like: Tensor) -> tuple[Tensor, Tensor]:
        zero = torch.zeros_like(per_row(scene["theta_e"], like))
        return super().deflection(scene, zero, zero)

    def deflection(self, scene: Columns, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        (along_x, along_y), pull = super().deflection(scene, x, y), self.pull(scene, x)
        return along_x - pull[0], along_y - pull[1]

    def potential(self, scene: Columns, x: Tensor, y: Tensor) -> Tensor:
        return super().potential(scene, x, y) - linear(x, y, *self.pull(scene, x))


@dataclass(frozen=True)
class Mass:
    components: tuple[MassComponent, ...] = (PowerLaw(), Shear())

    @classmethod
    def of(cls, scene: Mapping[str, object]) -> "Mass":
        """With the components whose columns a scene has."""

        def present(part: MassComponent) -> bool:
            return next(iter(part.spins))[0] in scene

        multipoles = filter(present, (Multipole(3), Multipole(4)))
        spheres = (takewhile(present, map(kind, count(1))) for kind in (Satellite, Perturber))
        return cls().plus(*multipoles, *chain(*spheres))

    def plus(self, *more: MassComponent) -> "Mass":
        return Mass((*self.components, *more))

    @property
    def parameters(self) -> tuple[Parameter, ...]:
        return tuple(parameter for part in self.components for parameter in part.parameters)

    @property
    def satellites(self) -> list[Satellite]:
        return [part for part in self.components if type(part) is Satellite]

    def source_shift(self, scene: Columns) -> complex:
        """For one scene: from where `shoot` lands a ray to where the whole deflection would."""
        far = (part for part in self.components if isinstance(part, Perturber))
        return -sum(torch.complex(*part.pull(scene, scene["theta_e"])).item() for part in far)

    def shoot(self, scene: Columns, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """Where rays through (scenes, ...) positions land, from the centre of mass."""
        x, y = x - per_row(scene["center_x"], x), y - per_row(scene["center_y"], y)
        along_x, along_y = self.components[0].deflection(scene, x, y)
        for part in self.components[1:]:
            more_x, more_y = part.deflection(scene, x, y)
            along_x, along_y = along_x.add_(more_x), along_y.add_(more_y)
        return torch.sub(x, along_x, out=along_x), torch.sub(y, along_y, out=along_y)

    def fermat_potential(self, scene: Columns, positions: Tensor, source: Tensor) -> Tensor:
        """|position - source|^2 / 2 - potential, in square arcsec, at complex positions of shape
        (scenes, images). Each scene's source is from its centre of mass."""
        place = positions - torch.complex(scene["center_x"], scene["center_y"])[:, None]
        potential = sum(part.potential(scene, place.real, place.imag) for part in self.components)
        return squared(place - source[:, None]) / 2 - potential

    def landing(self, scene: Columns, positions: Tensor) -> Tensor:
        """`shoot` for one scene, and complex positions of any shape."""
        scene = {name: values.to(positions.real) for name, values in scene.items()}
        return torch.complex(*self.shoot(scene, positions.real[None], positions.imag[None]))[0]

    def images(self, scene: Columns, source: complex) -> tuple[Tensor, Tensor]:
        """For one scene: a source's images from the outermost, and their magnifications."""
        pairs = [names for part in self.components for names, n in part.spins.items() if n == 1]
        centres = torch.cat([torch.complex(scene[x], scene[y]) for x, y in pairs])
        reach = 2 * (abs(source) + 2 * scene["theta_e"].item())
        return images_of(lambda at: self.landing(scene, at), source, centres, reach)
