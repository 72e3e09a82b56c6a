"""From the first model of a lensed quasar to the best.

Each stage rebuilds the PSF, the galaxies, the noise and the host from the last, and then moves the
mass. The slope is held until the satellites are known.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import torch

from sbi_lens.imaging.data.defects import Grain, grain_of, hits
from sbi_lens.imaging.data.filters import significance
from sbi_lens.imaging.fit.band_model import BandModel
from sbi_lens.imaging.fit.foreground import Foreground, blob_width
from sbi_lens.imaging.fit.quasar.errors import host_clarity, slope_error
from sbi_lens.imaging.fit.quasar.first_model import LOOSE_ASTROMETRY
from sbi_lens.imaging.fit.quasar.satellites import neighbours_now, weighing, with_satellites
from sbi_lens.imaging.fit.quasar.ties import Ties
from sbi_lens.imaging.fit.sharpening import FINE_SPACING, SPACING, Joint, Stage, with_multipoles
from sbi_lens.imaging.model.source import FlexibleSource


class _Step(NamedTuple):
    stage: Stage
    spacing: float
    search: bool = False  # for more neighbours
    free: bool = True  # whether the slope is
    prune: bool = False  # the satellites that have shown no mass


_STEPS = (
    _Step(Stage(100, 0.07, 5, 1.0), SPACING, search=True, free=False),
    _Step(Stage(160, 0.05, 6, 0.5), SPACING, search=True, free=False),
    _Step(Stage(200, 0.04, 6, 0.5), SPACING, search=True),
    _Step(Stage(240, 0.03, 6, 0.2), FINE_SPACING),
    _Step(Stage(300, 0.02, 6, 0.1), FINE_SPACING, prune=True),
)
_RICH, _RICH_ERROR, _GROWTH, _MOST_GAUSSIANS = 1.5, 0.05, 1.6, 800  # chi2; a share; a factor
_SMOOTH, _SMOOTHEST = 0.7, 0.2  # chi2 of a galaxy whose errors are right; the least roughness
_FORMAL_SLOPE = 4.0  # the error that the pixels usually claim, times the host's signal to noise


def best_model(joint: Joint, astrometry: float) -> Joint:
    for step in _STEPS:
        first = step is _STEPS[0]
        joint = _advanced(joint, step, max(astrometry, LOOSE_ASTROMETRY * first))
        joint = joint.with_mass(with_multipoles(joint.mass, joint.scene)) if first else joint
    return joint


def _advanced(joint: Joint, step: _Step, astrometry: float) -> Joint:
    kept, claimed = weighing(joint) if step.prune else None, _claimed_error(joint)
    rebuilt = (_rebuilt(*each, step.search) for each in zip(joint.bands, joint.grains, strict=True))
    foregrounds, grains = zip(*rebuilt, strict=True)
    lead, stage = foregrounds[0], _suited(step.stage, joint.bands[0], foregrounds[0].roughness)
    joint = joint.refreshed(foregrounds, stage, step.spacing)
    joint = replace(joint, bands=[band.tolerant() for band in joint.bands], grains=list(grains))
    # A faint host would lead the slope astray, and all else would then adapt to that.
    formal = claimed or _FORMAL_SLOPE / host_clarity(joint)
    trust = formal / math.hypot(formal, slope_error(joint))
    ties = Ties.of(lead.quasar, joint.mass, astrometry, joint.prior.stated.flux_scatter)
    prior = replace(joint.prior, centre=lead.lens.centre, slope_trust=trust)
    joint = with_satellites(replace(joint, prior=prior, ties=ties), kept)
    return joint.fitted(stage, None if step.free else prior.likeliest_slope)


def _claimed_error(joint: Joint) -> float | None:
    """Of the slope, from the data alone, if it was free in the last fit."""
    if not joint.slopes or not (error := joint.formal_error("gamma")):
        return None
    prior = joint.space.sigma[joint.space.names.index("gamma")].item()
    return max(error**-2 - prior**-2, 1.0) ** -0.5


def _rebuilt(band: BandModel, last: Grain, search: bool) -> tuple[Foreground, Grain]:
    cutout, sigma, roughness = band.cutout, band.likelihood.noise.sigma, 1.0
    if isinstance(band.likelihood.light, FlexibleSource):
        # Cosmic rays and dead pixels on bright light show only once that is taken away.
        struck = hits(band.residuals, sigma, cutout.psf) | hits(-band.residuals, sigma, cutout.psf)
        cutout, roughness = cutout.keeping(cutout.good & ~struck), _roughness(band)
    quiet = cutout.good & (sigma < 1.5 * cutout.noise)
    grain = grain_of(band.residuals / cutout.noise * last.scale, quiet, cutout.psf.core_sigma, last)
    cutout = replace(cutout, noise=cutout.noise * grain.scale / last.scale)
    foreground = band.foreground_in(
        cutout, band.foreground.lens.reach, neighbours_now(band, search)
    )
    return replace(foreground, roughness=roughness), grain


def _roughness(band: BandModel) -> float:
    """From the patches that are left where the lens galaxy's errors count."""
    foreground, sigma = band.foreground, band.likelihood.noise.sigma
    squares = significance(band.residuals, sigma, blob_width(band.cutout)).square().clamp(max=9)
    weights = (foreground.lens_image / sigma).square()
    weights = weights.clamp(max=float(weights[band.cutout.good].quantile(0.9))) + 1e-20
    chi2 = float((squares * weights).sum() / weights.sum())
    return min(max(foreground.roughness * chi2 / _SMOOTH, _SMOOTHEST), 1.0)


def _suited(stage: Stage, band: BandModel, roughness: float) -> Stage:
    """A host with more detail than its Gaussians can make gets more, and looser pixels."""
    host = band.likelihood.light
    if not isinstance(host, FlexibleSource):
        return stage
    sigma = torch.hypot(band.foreground.sigma, 0.02 * band.arcs)
    squares = significance(band.residuals, sigma, blob_width(band.cutout)).square().clamp(max=50)
    weights = (band.arcs / band.likelihood.noise.sigma).clamp(0, 5).square()
    most = max(len(host.centres), stage.gaussians)
    if (squares * weights).sum() > _RICH * weights.sum():
        return stage._replace(
            gaussians=min(int(_GROWTH * most), _MOST_GAUSSIANS), loose=_RICH_ERROR
        )
    return stage._replace(gaussians=most, loose=stage.loose * max(roughness, 0.5))
