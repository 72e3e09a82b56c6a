"""The three ways to describe a lens's mass, and how its images fix all but a few numbers of each.

A galaxy is columns: `log_reff` (kpc), `sersic_index`, `z_lens`, and the quantities that its model
names. Logarithms of masses (Msun) and sizes are to base 10.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.special import ndtr

from sbi_lens.inference.priors import normal_log_prob
from sbi_lens.physics.mass import haloes
from sbi_lens.physics.mass.contraction import contracted_nfw
from sbi_lens.physics.mass.profile import LOG_RADII, Mass, Profile
from sbi_lens.physics.mass.projection import project
from sbi_lens.physics.mass.stars import sersic_stars
from sbi_lens.population.mocks import exp10
from sbi_lens.population.model import Model
from sbi_lens.population.nodes import LN10
from sbi_lens.runtime.columns import Columns


@dataclass(frozen=True)
class Images:
    """Two images of one source, as (2, n) radii in kpc. For a ring they are equal."""

    radii: Tensor
    sigma_crit: Tensor

    def deflection(self, mass: Mass) -> Tensor:
        """The sum of the two deflections over the images' separation, which must come to 1."""
        deflections = mass.projected.at(self.radii)[0] / (math.pi * self.sigma_crit * self.radii)
        return deflections.sum(0) / self.radii.sum(0)


@dataclass(frozen=True)
class Solution:
    structure: Columns
    mass: Mass
    # ln |d structure / d (coordinates, ln D)|, where D is the deflection that the images need.
    log_jacobian: Tensor


@dataclass(frozen=True)
class MassModel(ABC):
    model: Model

    # Each quantity with a scaling relation, and what its hyper-parameters' names end in.
    relations: ClassVar[dict[str, str]]
    # The mean and the width of each coordinate that `solve` takes, before any data.
    start: ClassVar[tuple[tuple[float, float], ...]]
    has_stars: ClassVar[bool] = True
    slope: ClassVar[str | None] = None  # the quantity that is cut at `slope_range`
    shape: ClassVar[str | None] = None  # a hyper-parameter that changes every profile

    @property
    def slope_range(self) -> tuple[float, float]:
        return self.model.slope_range

    @property
    def quantities(self) -> tuple[str, ...]:
        return (*["log_mstar_true"] * self.has_stars, *self.relations)

    @property
    def parameters(self) -> tuple[str, ...]:
        terms = ("mu", "beta", "xi", "sigma")
        names = [f"{term}_{end}" for end in self.relations.values() for term in terms]
        stars = ["log_alpha_sps", "sigma_alpha"] * self.has_stars
        return (*names, *stars, *filter(None, [self.shape]))

    @abstractmethod
    def mass(self, galaxies: Columns) -> Mass: ...

    @abstractmethod
    def solve(self, galaxies: Columns, coordinates: Tensor, images: Images) -> Solution:
        """The galaxies that give these images, at unbounded `coordinates` (2, n). NaN if none."""

    def stars(self, galaxies: Columns) -> Mass:
        """Of unit mass."""
        size = exp10(galaxies["log_reff"])
        return sersic_stars(size, galaxies["sersic_index"], self._unit(galaxies))

    def _slope_at(self, coordinate: Tensor) -> tuple[Tensor, Tensor]:
        """A slope within its range, and ln of its derivative."""
        low, high = self.slope_range
        width = coordinate.new_tensor(1 / (high - low))
        return low + ndtr(coordinate) / width, normal_log_prob(coordinate * width, 0.0, width)

    def _unit(self, galaxies: Columns) -> Tensor:
        return torch.full_like(galaxies["log_reff"], self.model.scale_radius)


class GeneralisedNfw(MassModel):
    """Stars, and a halo with a free inner slope (Sonnenfeld & Cautun 2021, Eq. 20).

    Its coordinates are the logit of the halo's share of the deflection, and the slope's.
    """

    relations: ClassVar = {"log_mdm5": "dm", "gamma_dm": "gamma"}
    start, slope, shape = ((-0.5, 2.0), (0.0, 1.0)), "gamma_dm", "log_rs_ratio"

    def mass(self, galaxies: Columns) -> Mass:
        stars, halo = self._parts(galaxies, galaxies["gamma_dm"])
        return stars * exp10(galaxies["log_mstar_true"]) + halo * exp10(galaxies["log_mdm5"])

    def solve(self, galaxies: Columns, coordinates: Tensor, images: Images) -> Solution:
        slope, log_jacobian = self._slope_at(coordinates[1])
        stars, halo = self._parts(galaxies, slope)
        mstar = (-coordinates[0]).sigmoid() / images.deflection(stars)
        mdm = coordinates[0].sigmoid() / images.deflection(halo)
        structure = {"log_mstar_true": mstar.log10(), "log_mdm5": mdm.log10(), "gamma_dm": slope}
        return Solution(structure, stars * mstar + halo * mdm, log_jacobian - 2 * math.log(LN10))

    def _unit(self, galaxies: Columns) -> Tensor:
        return self.model.scale_radius * exp10(galaxies["log_rs_ratio"])

    def _parts(self, galaxies: Columns, slope: Tensor) -> tuple[Mass, Mass]:
        """For a unit stellar mass, and a unit M_DM,5."""
        unit = self._unit(galaxies)
        halo = Mass(haloes.gnfw(slope, unit), haloes.gnfw_in_spheres(slope, unit))
        return self.stars(galaxies), halo * (1 / haloes.aperture_mass(halo.projected))


class PowerLaw(MassModel):
    """All mass has a density of r^-slope, and M_5 of it is projected within 5 kpc."""

    relations: ClassVar = {"log_m5": "m5", "slope": "slope"}
    start, slope, has_stars = ((0.0, 0.6),), "slope", False

    @property
    def slope_range(self) -> tuple[float, float]:
        return 1.2, 2.8

    def mass(self, galaxies: Columns) -> Mass:
        return self._of_unit_mass(galaxies, galaxies["slope"]) * exp10(galaxies["log_m5"])

    def solve(self, galaxies: Columns, coordinates: Tensor, images: Images) -> Solution:
        slope, log_jacobian = self._slope_at(coordinates[0])
        mass = self._of_unit_mass(galaxies, slope)
        m5 = 1 / images.deflection(mass)
        structure = {"log_m5": m5.log10(), "slope": slope}
        return Solution(structure, mass * m5, log_jacobian - math.log(LN10))

    def _of_unit_mass(self, galaxies: Columns, slope: Tensor) -> Mass:
        """A sphere holds 2 Gamma(g / 2) / (sqrt(pi) Gamma((g - 1) / 2)) of its cylinder's mass."""
        unit, power = self._unit(galaxies), 3 - slope[:, None]
        log_radii = LOG_RADII.values() + math.log(self.model.scale_radius / haloes.APERTURE)
        enclosed = torch.exp(power * log_radii.to(slope))
        projected = Profile(torch.stack([enclosed, power * enclosed], 1), unit)
        share = torch.exp(torch.lgamma(slope / 2) - torch.lgamma((slope - 1) / 2))
        return Mass(projected, projected * (2 / math.sqrt(math.pi) * share))


class ContractedNfw(MassModel):
    """Stars in an NFW halo that they contract. Its coordinate is log M200."""

    relations: ClassVar = {"log_m200": "m200"}
    start, shape = ((13.0, 0.8),), "contraction_efficiency"
    _NUDGE: ClassVar = 0.05  # in ln M*

    def mass(self, galaxies: Columns) -> Mass:
        stars = self.stars(galaxies) * exp10(galaxies["log_mstar_true"])
        return stars + self._halo(galaxies, stars.spherical)

    def solve(self, galaxies: Columns, coordinates: Tensor, images: Images) -> Solution:
        """What the stars add to the bare halo's deflection is nearly a power of their mass."""
        galaxies = galaxies | {"log_m200": coordinates[0]}
        stars = self.stars(galaxies)
        bare, per_mass = images.deflection(self._halo(galaxies, None)), images.deflection(stars)

        def excess(log_mstar: Tensor) -> tuple[Tensor, Mass]:
            halo = self._halo(galaxies, stars.spherical * log_mstar.exp())
            added = (images.deflection(halo) - bare).clamp(min=0) + per_mass * log_mstar.exp()
            return torch.log(added / (1 - bare)), halo

        guess = torch.log((1 - bare) / per_mass)
        guess = guess - 1.07 * excess(guess)[0]
        (low, lighter), (high, heavier) = (excess(guess + k * self._NUDGE) for k in (-1, 1))
        along = low / (low - high)
        log_mstar = guess + (2 * along - 1) * self._NUDGE
        mass = stars * log_mstar.exp() + lighter * (1 - along) + heavier * along
        response = (1 - bare) * (high - low) / (2 * self._NUDGE)  # d ln D / d ln M*
        structure = {"log_mstar_true": log_mstar / LN10, "log_m200": coordinates[0]}
        return Solution(structure, mass, -torch.log(LN10 * response))

    def _halo(self, galaxies: Columns, stars: Profile | None) -> Mass:
        log_m200, model = galaxies["log_m200"], self.model
        m200 = exp10(log_m200)
        # Dutton & Maccio 2014, Eq. 8
        usual = exp10(0.905 - 0.101 * (log_m200 + math.log10(model.h0 / 100) - 12))
        concentration = torch.full_like(m200, model.concentration) if model.concentration else usual
        r200 = model.cosmology.r200(m200, galaxies["z_lens"])
        pulling = stars and stars * galaxies["contraction_efficiency"]
        halo = contracted_nfw(
            m200, r200, concentration, self._unit(galaxies), pulling, model.contraction
        )
        return Mass(project(halo), halo)


MASS_MODELS: dict[str, type[MassModel]] = {
    "gnfw": GeneralisedNfw,
    "power-law": PowerLaw,
    "contracted": ContractedNfw,
}
