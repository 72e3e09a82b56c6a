"""The lens galaxy's size and magnitude as catalogues quote them: those of one Sersic profile."""

import math
from dataclasses import replace

import torch

from sbi_lens.imaging.data.noise import PixelNoise
from sbi_lens.imaging.fit.band_model import BandModel
from sbi_lens.imaging.fit.field import Field
from sbi_lens.imaging.fit.foreground import Foreground, sky_patterns
from sbi_lens.imaging.fit.likelihood import ImageLikelihood, best_fit
from sbi_lens.imaging.model.parameters import Space
from sbi_lens.imaging.model.sersic_light import SersicGalaxy
from sbi_lens.runtime.columns import Columns
from sbi_lens.runtime.random import Random

_SERSIC_ERROR = 0.03  # of each pixel, by which a real galaxy is no Sersic profile
_SKY_LEFT, _SKY_SHOWS = 0.03, 1.6  # of the noise, in an image said to have none; a ratio of chi2
# The scatter in ln of the radius about that from wide images, with the sky known and fitted.
_RADIUS_ERRORS = (0.2, 0.37)
_FLUX_FOLLOWS = 0.55  # d ln flux / d ln radius, along their degeneracy


def sersic_summary(
    band: BandModel, field: Field, n: int, random: Random
) -> tuple[Columns, Columns]:
    """The best profile, and n draws of it.

    A cutout cannot tell a galaxy's wings from sky, so the sky is taken to have been subtracted
    unless the pixels clearly say otherwise.
    """
    wide, lens = field.coarse.cutout, band.foreground.lens
    foreground = Foreground(wide, lens, band.foreground.neighbours)
    others = sum(foreground.neighbour_images, band.arcs_image(wide))
    cutout = replace(wide, image=wide.image - others)
    errors = _SERSIC_ERROR * foreground.lens_image + 0.3 * others
    sigma, free = torch.hypot(field.capped_noise.sigma, errors), sky_patterns(wide)[:1]
    flux = max(float(lens.flux_within(field.reach).sum()), 10 * wide.blank_noise)
    galaxy = SersicGalaxy(lens.centre, lens.shape(), 10 * flux)
    space, fits = Space(galaxy.parameters, sigma.device), []
    for sky in (torch.full_like(free, _SKY_LEFT * wide.blank_noise), free):
        likelihood = ImageLikelihood(cutout, wide.camera, PixelNoise(sigma, sky), galaxy)
        fits.append(likelihood.solve(best_fit([likelihood], space, {}, 12, 1.0)[0]))
    has_sky = bool(fits[0].chi2 > _SKY_SHOWS * fits[1].chi2)
    total = (galaxy.flux * fits[has_sky].amplitudes[:, 0]).clamp(min=1e-30).double()
    best = galaxy.described(fits[has_sky].sight.scene, band.scene)
    best["light_mag"] = wide.zero_point - 2.5 * total.log10()

    stretch = _RADIUS_ERRORS[has_sky] * random.normal(n).double()
    draws = {name: values.expand(n) for name, values in best.items()}
    draws["light_radius"] = best["light_radius"] * stretch.exp()
    draws["light_mag"] = best["light_mag"] - 2.5 / math.log(10) * _FLUX_FOLLOWS * stretch
    return best, draws
