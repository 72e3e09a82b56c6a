"""From a quasar's images to a first model of each band, with one smooth host."""

from dataclasses import replace

import torch
from torch import Tensor

from sbi_lens.imaging.data.cutout import Cutout
from sbi_lens.imaging.data.defects import Grain, grain_of
from sbi_lens.imaging.data.filters import average, smooth
from sbi_lens.imaging.data.noise import PixelNoise
from sbi_lens.imaging.fit.band_model import BandModel, arc_camera
from sbi_lens.imaging.fit.field import Field
from sbi_lens.imaging.fit.foreground import Foreground
from sbi_lens.imaging.fit.likelihood import ImageLikelihood, best_fit
from sbi_lens.imaging.fit.mass_prior import MassPrior, perturbers_of
from sbi_lens.imaging.fit.quasar.configuration import Configuration
from sbi_lens.imaging.fit.quasar.point_images import PointImages
from sbi_lens.imaging.fit.quasar.points import Points
from sbi_lens.imaging.fit.quasar.ties import QUASAR, Ties
from sbi_lens.imaging.fit.settings import Tolerances
from sbi_lens.imaging.fit.sharpening import SPACING, Joint, fine
from sbi_lens.imaging.model.light import SmoothHost
from sbi_lens.imaging.model.parameters import pair
from sbi_lens.imaging.model.scene_prior import ScenePrior

LOOSE_ASTROMETRY = 0.005  # arcsec, while satellites and multipoles are missing
_WIDE, _BEYOND, _OUT_OF_REGISTER = 3.4, 0.9, 0.6  # arcsec: for the lens's size; past the images
_MOST_PIXELS = 32_000
_UNSURE = 0.2  # the share of the light that is not yet known, by which each pixel may be off
_REGISTERED = 0.003  # arcsec


def first_model(
    bands: tuple[Cutout, ...], found: Configuration, prior: ScenePrior, tolerances: Tolerances
) -> tuple[Field, Joint]:
    """And the leading band's wider field. `found` is in that band, which comes first."""
    outermost = float((found.positions - found.centre).abs().max())
    reach = max(outermost + _BEYOND + 4 * found.points.images.core, 2 * found.theta_e + 0.3)
    seen = [(bands[0], found.positions, found.fluxes), *(_located(b, found) for b in bands[1:])]
    fields, grains, foregrounds = zip(
        *(_foreground(*each, found.centre, reach, tolerances.psf_error) for each in seen),
        strict=True,
    )
    lead, device = fields[0], found.positions.device
    mass_prior = MassPrior(
        prior, lead.centre, lead.shape, lead.clarity, device, perturbers_of(bands)
    )
    mass, quasar = mass_prior.mass, foregrounds[0].quasar
    likelihoods = [replace(_smooth_likelihood(each), mass=mass) for each in foregrounds]
    more = [*QUASAR, *likelihoods[0].light.parameters]
    for name in (band.registration.name for band in bands[1:]):
        more += pair(f"{name}_x", f"{name}_y", 0j, _REGISTERED, 0.05)
    ties = Ties.of(quasar, mass, LOOSE_ASTROMETRY, prior.flux_scatter)
    space = mass_prior.space(mass, *more, slope=mass_prior.likeliest_slope)
    scene = best_fit([ties], space, found.scene, 10, 0.5)[0]
    scene = best_fit([*likelihoods, ties], space, scene, 10, 1.0)[0]
    models = [BandModel(*each, scene) for each in zip(foregrounds, likelihoods, strict=True)]
    return lead, Joint(models, list(grains), mass_prior, more, tolerances.psf_error, ties=ties)


def _located(band: Cutout, found: Configuration) -> tuple[Cutout, Tensor, Tensor]:
    """The images' positions and fluxes in a further band, which they also register."""
    registration, width = band.registration, band.psf.core_sigma
    expected = found.positions.new_tensor(
        [registration.to_band(p) for p in found.positions.tolist()]
    )
    light = band.image.new_tensor(band.filled)
    sharp = smooth(light, 0.7 * width) - smooth(light, 3 * width)
    steps = torch.arange(-_OUT_OF_REGISTER, _OUT_OF_REGISTER, band.pixel_scale / 2).to(light)
    shifts = (steps + 1j * steps[:, None]).flatten()
    places = (expected + shifts[:, None] - band.grid[0, 0]) / band.pixel_scale
    rows, columns = (
        at.round().long().clamp(0, n - 1)
        for at, n in zip((places.imag, places.real), light.shape, strict=True)
    )
    heights = sharp[rows, columns].clamp(min=band.blank_noise / 10)
    best = heights.log().sum(1).argmax()
    points = Points.fitted(band, expected + shifts[best], 15 * width**2 * heights[best], 6)
    weights = points.images.errors**-2
    shift = complex(((points.positions - expected) * weights).sum() / weights.sum())
    moved = replace(registration, shift=registration.shift - registration.turned(shift))
    return replace(band, registration=moved), expected + shift, points.fluxes


def _foreground(
    band: Cutout, positions: Tensor, fluxes: Tensor, centre: complex, reach: float, psf_error: float
) -> tuple[Field, Grain, Foreground]:
    centre, wider = band.registration.to_band(centre), max(reach, _WIDE)
    wide = band.circle(centre, wider)
    stars = PointImages.at(wide, positions, fluxes, psf_error)
    noise = torch.hypot(wide.noise, _UNSURE * stars.envelope)
    field = Field.around(
        replace(wide, image=(wide.image - stars.image) * wide.good, noise=noise), centre, wider
    )
    cutout = fine(band.circle(centre, reach), _MOST_PIXELS)
    quasar = PointImages.at(cutout, positions, fluxes, psf_error)
    left = Foreground(cutout, field.lens, (), quasar).subtracted.image
    quiet = cutout.good & (quasar.envelope < 10 * cutout.noise)
    grain = grain_of(left / cutout.noise, quiet, cutout.psf.core_sigma)
    cutout = replace(cutout, noise=cutout.noise * grain.scale)
    return field, grain, Foreground(cutout, field.lens, (), quasar)


def _smooth_likelihood(foreground: Foreground) -> ImageLikelihood:
    cutout = foreground.subtracted
    sigma = torch.hypot(foreground.sigma, _UNSURE * average(cutout.image, cutout.good, 0.8))
    camera = arc_camera(cutout, max(SPACING, 0.65 * cutout.pixel_scale))
    host = SmoothHost(float(cutout.image.abs().sum()), camera.spacing)
    return ImageLikelihood(cutout, camera, PixelNoise(sigma, foreground.patterns[0]), host)
