"""A population of galaxies: what it predicts of each one, and draws from it."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.special import ndtr

from sbi_lens.physics.circular import CircularLens
from sbi_lens.physics.circular import Selection as Faintest
from sbi_lens.population.mass_models import MASS_MODELS, MassModel
from sbi_lens.population.mocks import MIN_Z_GAP
from sbi_lens.population.model import LIGHT, Model, Slopes
from sbi_lens.population.observables import source_limit
from sbi_lens.population.priors import DISPERSIONS, FINDING, FITTING, MODELLING, SOURCES
from sbi_lens.population.selection.parent import Parent
from sbi_lens.population.selection.settings import SelectionSettings
from sbi_lens.runtime.columns import Columns

PULLS = 4  # the unit normals that `Population.structure` takes


@dataclass(frozen=True)
class Population:
    """With a selection it describes the parent galaxies, and otherwise the lenses themselves."""

    model: Model
    parent: Parent | None = None  # without one, masses and sizes are Gaussian
    selection: SelectionSettings | None = None

    @cached_property
    def mass(self) -> MassModel:
        return MASS_MODELS[self.model.mass](self.model)

    @property
    def finding(self) -> str:
        return self.selection.finding if self.selection else "all"

    @property
    def faintest(self) -> float:
        """The least magnification of a second image that is found."""
        stated = self.selection and self.selection.min_magnification
        return stated or self.model.min_magnification or 1.0

    def parameters(self, lenses_have: Collection[str]) -> tuple[str, ...]:
        """`lenses_have` is from `what_lenses_have`."""
        related = self.model.dispersions == "relation" and "sigma_v" in lenses_have
        return (
            *self.mass.parameters,
            *DISPERSIONS * related,
            *LIGHT * (self.parent is None),
            *SOURCES * bool(self.selection or "unsure_sources" in lenses_have),
            *["source_radius"] * bool(self.selection),
            *FINDING * (self.finding != "all"),
            *MODELLING * ("image_fits" in lenses_have),
            *FITTING * ("failures" in lenses_have),
        )

    def light(self, hyper: Columns, lenses: Columns) -> Columns:
        """As `Parent.stellar_mass`, whose columns the lenses have if there is a parent."""
        if self.parent:
            return lenses
        light = self.model.stellar_mass(hyper, lenses)
        excess = lenses["log_reff"] - self.model.mean_log_size(hyper, light["log_msps"])
        return light | {"size_excess": excess, "size_trend": hyper["beta_reff"]}

    def mean(self, hyper: Columns, end: str, galaxies: Columns) -> Tensor:
        """mu + beta (log M* - pivot) + xi (excess log size), for the names with this `end`."""
        mass = galaxies["log_mstar_true" if self._follows_true(end) else "log_msps"]
        at_pivot = hyper[f"mu_{end}"] + hyper[f"xi_{end}"] * galaxies["size_excess"]
        return at_pivot.addcmul(hyper[f"beta_{end}"], mass - self.model.pivot)

    def trend(self, hyper: Columns, end: str, light: Columns) -> Tensor:
        """That mean's derivative in log M*(sps), at a fixed size and true stellar mass."""
        through_size = -hyper[f"xi_{end}"] * light["size_trend"]
        return through_size if self._follows_true(end) else through_size + hyper[f"beta_{end}"]

    def structure(self, hyper: Columns, light: Columns, pulls: Tensor) -> Columns:
        """Galaxies of this `log_msps` and `size_excess`, with PULLS unit normals (first axis).

        They move smoothly with the hyper-parameters.
        """
        mass, found = self.mass, Columns()
        if mass.has_stars:
            mean = light["log_msps"] + hyper["log_alpha_sps"]
            found["log_mstar_true"] = mean.addcmul(hyper["sigma_alpha"], pulls[2])
        for pull, (name, end) in zip(pulls, mass.relations.items(), strict=False):
            mean, sigma = self.mean(hyper, end, light | found), hyper[f"sigma_{end}"]
            cut = name == mass.slope
            found[name] = (
                Slopes(mean, sigma, mass.slope_range).at(pull) if cut else mean + sigma * pull
            )
        if "mu_sigma_v" in hyper:
            halo = hyper["nu_sigma_v"] * hyper[f"sigma_{next(iter(mass.relations.values()))}"]
            scatter = halo * pulls[0] + hyper["sigma_sigma_v"] * pulls[3]
            found["log_sigma_v"] = self.mean(hyper, "sigma_v", light) + scatter
        return found | ({mass.shape: hyper[mass.shape]} if mass.shape else {})

    def source_limit(
        self, lens: CircularLens, ring: Tensor, kpc_per_arcsec: Tensor
    ) -> tuple[Tensor, Faintest]:
        """The radius in kpc of the disc of sources that can be found, and the faintest image."""
        faint, fibre = (
            lens.selection(self.faintest),
            self.selection.fibre if self.selection else None,
        )
        return source_limit(lens, ring, faint, fibre, kpc_per_arcsec), faint

    def distance_ratio(self, z_lens: Tensor, z_source: Tensor) -> Tensor:
        """D_ls / D_s, from a polynomial: draws that move would otherwise spend their time here."""

        def distance(z: Tensor) -> Tensor:
            s, total = torch.rsqrt(1 + z), torch.zeros_like(z)
            for coefficient in self._distance_terms:
                total = total.mul(s).add_(coefficient)
            return total * (1 - s)

        return 1 - distance(z_lens) / distance(z_source)

    @cached_property
    def _distance_terms(self) -> list[float]:
        """The comoving distance over 1 - s is nearly a polynomial in s = (1 + z)^(-1/2)."""
        s = torch.linspace(0.2, 0.999, 64, dtype=torch.float64)
        distance = self.model.cosmology.comoving_distance(0 * s, s**-2 - 1)
        return np.polyfit(s, distance / (1 - s), 6).tolist()

    def _follows_true(self, end: str) -> bool:
        return self.model.halo_follows == "true" and self.mass.has_stars and end != "sigma_v"


def share_behind(hyper: Columns, z_lens: Tensor) -> Tensor:
    """Of the Gaussian of source redshifts, the share at least MIN_Z_GAP behind a lens."""
    return ndtr((hyper["mu_z_source"] - z_lens - MIN_Z_GAP) / hyper["sigma_z_source"])


def source_behind(hyper: Columns, z_lens: Tensor, pull: Tensor) -> Tensor:
    """The redshift, among that share, with the rank of a unit normal's value."""
    farther = (2 * share_behind(hyper, z_lens) * ndtr(-pull)).clamp(2e-6, 2 - 2e-6)
    z = hyper["mu_z_source"] + math.sqrt(2) * hyper["sigma_z_source"] * torch.erfinv(1 - farther)
    return z.maximum(z_lens + MIN_Z_GAP)
