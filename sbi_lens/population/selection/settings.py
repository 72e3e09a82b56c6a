"""The [parent] and [selection] sections of a config."""

from typing import Literal, Self

import numpy as np
from pydantic import Field, PositiveFloat, model_validator

from sbi_lens.population.model import MagnificationLimit
from sbi_lens.runtime.settings import Settings

Measured = tuple[float, PositiveFloat]  # a value and its error


class ParentSettings(Settings):
    """The galaxies among which lenses were sought. Polynomials start with their constant term.

    The defaults are quiescent galaxies: Muzzin et al. 2013's masses, Hyde & Bernardi 2009's sizes.
    """

    table: str | None = None  # a file of such galaxies, in place of the other keys
    z_range: tuple[float, float] = (0.05, 1.0)
    log_mstar_range: tuple[float, float] = (10.0, 12.5)
    knee: float = Field(11.06, ge=9, le=13)  # of Schechter's function
    faint_slope: float = Field(-1.207, ge=-3, le=3)
    mass_limit: tuple[float, ...] = Field((0.0,), min_length=1)  # the least log M*, in z
    size: tuple[float, ...] = Field((7.55, -1.84, 0.11), min_length=1)  # log R_e (kpc), in log M*
    size_scatter: float = Field(0.112, ge=0.01, le=1)

    @model_validator(mode="after")
    def _check_ranges(self) -> Self:
        if self.table and (others := sorted(self.model_fields_set - {"table"})):
            fields = type(self).model_fields
            if changed := [key for key in others if getattr(self, key) != fields[key].default]:
                raise ValueError(f"a table takes the place of {changed[0]}. Give one of the two")
        if not 0.005 <= self.z_range[0] < self.z_range[1] <= 5:
            raise ValueError("z_range must be [low, high], between 0.005 and 5")
        low, high = self.log_mstar_range
        if not 8 <= low < high <= 13.5 or low > self.knee + 1.5:
            raise ValueError("log_mstar_range must be [low, high] within 8 to 13.5, near the knee")
        polynomial = np.polynomial.polynomial.polyval
        if polynomial(np.linspace(*self.z_range), self.mass_limit).min() >= high:
            raise ValueError("mass_limit leaves no galaxy. Its constant term comes first")
        if np.abs(polynomial(np.linspace(low, high), self.size) - 0.75).max() > 2:
            raise ValueError("size must give log R_e in kpc, with its constant term first")
        return self


class Fibre(Settings):
    """For lenses found in spectra: the images must bring this many times the source's light."""

    radius: float = Field(1.5, ge=0.1, le=10)  # arcsec
    seeing: float = Field(1.5, ge=0, le=5)
    min_magnification: float = Field(3.0, ge=0.1, le=50)


class DispersionPlane(Settings):
    """What is known of the parent's log sigma, as a plane in log stellar mass and excess size."""

    above: float = Field(11.0, ge=8, le=12.5)  # the least log M* of the galaxies fitted
    mean: Measured  # at the model's pivot
    slope: Measured  # in log M*
    scatter: Measured


class SelectionSettings(Settings):
    min_magnification: MagnificationLimit | None = None  # by default the model's, or else 1
    fibre: Fibre | None = None
    finding: Literal["einstein-radius", "dispersion", "all"] = "einstein-radius"
    dispersion_plane: DispersionPlane | None = None
