"""From a survey's area, depth and resolution to its sources, its selection and its yield."""

import math

import torch
from pydantic import Field

from sbi_lens.population.galaxies import Population
from sbi_lens.population.selection.draws import PairProposal, Typical
from sbi_lens.runtime.random import Random
from sbi_lens.runtime.settings import Settings

_EXTENDED = 1.0  # magnitudes by which a galaxy must outshine the faintest point source


class Forecast(Settings):
    area: float = Field(gt=0, le=41_253)  # square degrees
    depth: float = Field(ge=22, le=30)  # AB magnitude of a point source at 5 sigma, near 800 nm
    resolution: float = Field(ge=0.03, le=2)  # FWHM of the PSF, arcsec
    galaxy_density: float = Field(1.009e-3, gt=0, le=1)  # Schechter's phi*, per cubic Mpc

    @property
    def sources(self) -> float:
        """In a square arcsec: 30 a square arcmin at 24.5 (Laureijs et al. 2011), doubling a mag."""
        return 30 / 3600 * 2 ** (self.depth - _EXTENDED - 24.5)

    @property
    def truth(self) -> dict[str, float]:
        """Sources lie about Schrabback et al. 2010's median redshift. Half of the lenses are found
        at an Einstein radius of three times the resolution."""
        redshift = max(0.23 * (self.depth - _EXTENDED - 20.6), 0.3)
        return {
            "mu_z_source": redshift,
            "sigma_z_source": 0.8 * redshift,
            "theta_0": 3 * self.resolution,
            "log_a": math.log10(2 / self.resolution),
        }

    def lens_yield(self, population: Population, typical: Typical, truth: dict[str, float]) -> int:
        """The galaxies in the area, times each one's mean number of lensed sources found."""
        random, hyper = Random(0, "yield"), {k: torch.tensor([v]) for k, v in truth.items()}
        draws = PairProposal.towards(population, typical, hyper, random).sobol(2**15, random)
        galaxies = getattr(population.parent, "count", 0.0) * self.galaxy_density
        steradians = self.area * math.radians(1) ** 2
        return round(steradians * galaxies * self.sources * float(draws.total(hyper)))
