"""Images of a mock catalogue's lenses: elliptical stars and haloes, and clumpy sources."""

import cmath
import math
from pathlib import Path

import numpy as np
import scipy
import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import avg_pool2d

from sbi_lens.imaging.data.psf import Psf
from sbi_lens.imaging.mocks.instrument import Instrument
from sbi_lens.inference.priors import LogUniform, Rayleigh, TruncatedNormal, Variable, draw, uniform
from sbi_lens.physics.circular import CircularLens
from sbi_lens.physics.light.sersic import Sersic, counts
from sbi_lens.physics.mass.ellipsoids import RADII, Ellipsoids
from sbi_lens.population.galaxies import Population
from sbi_lens.runtime.columns import Columns
from sbi_lens.runtime.random import Random

_FINE, _MARGIN = 3, 8  # rays along a pixel's side; pixels from which light blurs in
_SUN = 4.7  # its absolute AB magnitude at 1.6 microns, where old stars have M / L near 1


class Cutouts(Instrument):
    """The [cutouts] section. A cutout grows beyond `pixels` if its arcs need the room."""

    axis_ratio: Variable = TruncatedNormal(truncated_normal=(0.78, 0.13, 0.45, 1.0))
    shear: Variable = Rayleigh(rayleigh=(0.03, 0.15))
    source_mag: Variable = uniform(22.5, 24.0)
    source_size: Variable = LogUniform(log_uniform=(0.08, 0.3))  # half-light radius, arcsec
    clumps: int = Field(3, ge=0, le=20)

    def kernel(self) -> np.ndarray:
        """The PSF, with `psf_supersampling` samples along a pixel's side."""
        from sbi_lens.io.fits_files import read_psf

        return read_psf(Path(self.psf)).pixels if self.psf else self.computed_psf()


def cutout(
    settings: Cutouts, psf: Psf, population: Population, galaxy: Columns, random: Random
) -> Columns:
    """The `image`, `noise` and `psf` of one galaxy, whose columns have one row of true values."""
    drawn = {
        k: draw(getattr(settings, k), random, 1)
        for k in (*settings.conditions, "axis_ratio", "shear")
    }
    cosmology, scale = population.model.cosmology, settings.pixel_scale
    kpc, sigma_crit = cosmology.lensing_scales(galaxy["z_lens"], galaxy["z_source"])
    size = galaxy["r_eff"] * kpc
    lens = CircularLens(
        population.mass.mass(galaxy | {"log_reff": size.log10()}).projected, sigma_crit
    )
    q, turn = drawn["axis_ratio"].item(), _direction(random)
    mass = Ellipsoids.matching(lens.at(kpc * RADII[:, None].float())[0][:, 0].double(), q, turn)
    limit = float(population.source_limit(lens, lens.einstein_radius(), kpc)[0] / kpc)
    source = limit * float(random.uniform(1)) ** 0.5 * _direction(random)

    room = 2 * math.ceil((1.3 * float(galaxy["theta_e"]) + 1.5 * abs(source) + 0.7) / scale)
    shape = [max(side, room) for side in settings.shape]
    y, x = (scale / _FINE * _centred(_FINE * (side + 2 * _MARGIN)) for side in shape)
    sky = x + 1j * y[:, None] + scale * complex(*random.uniform(2) - 0.5)
    shear = drawn["shear"].item() * _direction(random)
    behind = sky - mass.deflection(sky) - shear * sky.conj() - source
    modulus = 5 * torch.log10(
        1e5 * cosmology.angular_distance(galaxy["z_lens"]) * (1 + galaxy["z_lens"]) ** 1.5
    )
    magnitude = _SUN - 2.5 * galaxy["log_mstar_sps"] + modulus
    shine = _Shine(settings.zero_point)
    light = shine(
        sky, magnitude, galaxy["r_eff"], galaxy["sersic_index"], (1 - q) / (1 + q) * turn**2
    )
    magnitude, radius = (draw(v, random, 1) for v in (settings.source_mag, settings.source_size))
    light += shine(behind, magnitude, radius, 1.0, 0.15 * complex(*random.normal(2).clamp(-3, 3)))
    for _ in range(settings.clumps):
        place, fainter = radius * complex(*random.normal(2)), 2 + 1.5 * random.uniform(1)
        light += shine(behind - place, magnitude + fainter, 0.04, 0.7, 0j)

    psf = psf.blurred(drawn["seeing"].item() / scale)
    fine = psf.rebinned(1, _FINE).kernel.numpy()
    blurred = avg_pool2d(
        torch.from_numpy(scipy.signal.fftconvolve(light, fine, "same"))[None], _FINE
    )[0]
    clean = (blurred[_MARGIN:-_MARGIN, _MARGIN:-_MARGIN] * scale**2).float()[None]
    seen = settings.model_copy(update={"pixels": tuple(shape)}).observe(
        drawn | {"noise_free": clean, "noise_seed": random.seeds(1)}
    )
    return {name: pixels[0] for name, pixels in seen.items()} | {"psf": psf.kernel}


class _Shine:
    def __init__(self, zero_point: float) -> None:
        self._zero_point = zero_point

    def __call__(
        self,
        at: Tensor,
        magnitude: Tensor,
        radius: Tensor | float,
        index: Tensor | float,
        shape: complex,
    ) -> Tensor:
        values = counts(magnitude, self._zero_point), radius, index, shape.real, shape.imag
        profile = Sersic(*(torch.as_tensor(value).float().view(1) for value in values))
        return profile.brightness(at.real.flatten()[None], at.imag.flatten()[None]).view(at.shape)


def _centred(count: int) -> Tensor:
    return torch.arange(count) - (count - 1) / 2


def _direction(random: Random) -> complex:
    return cmath.rect(1, 2 * math.pi * float(random.uniform(1)))
