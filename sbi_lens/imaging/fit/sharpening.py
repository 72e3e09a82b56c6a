"""From a candidate to the best model of every band, at the pixels' own resolution."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor

from sbi_lens.imaging.data.cutout import Cutout
from sbi_lens.imaging.data.defects import Grain, grain_of
from sbi_lens.imaging.data.filters import bends, significance
from sbi_lens.imaging.fit.band_model import BandModel
from sbi_lens.imaging.fit.blobs import without
from sbi_lens.imaging.fit.candidates import Candidate
from sbi_lens.imaging.fit.field import Field
from sbi_lens.imaging.fit.foreground import Foreground, blob_width
from sbi_lens.imaging.fit.likelihood import Likelihood, best_fit
from sbi_lens.imaging.fit.mass_prior import MassPrior
from sbi_lens.imaging.fit.neighbours import neighbours_in, possible_satellites
from sbi_lens.imaging.fit.quasar.ties import Ties
from sbi_lens.imaging.model.mass import Mass, Multipole, Satellite
from sbi_lens.imaging.model.parameters import Parameter, Space, pair
from sbi_lens.inference.gauss_newton import Quadratic
from sbi_lens.runtime.columns import Columns


class Stage(NamedTuple):
    gaussians: int  # in the source, at most
    loose: float  # the share of the arcs' light by which each pixel may be off
    calls: int
    tolerance: float


_COARSE, _FIRST = Stage(150, 0.07, 5, 1.0), Stage(180, 0.05, 6, 0.5)
_LAST = (Stage(250, 0.03, 6, 0.2), Stage(320, 0.02, 6, 0.1))
_OTHER_SLOPES, _SMOOTH = (-0.3, 0.3), 50  # from the prior's mean; Gaussians to start them with
_VAGUE_SLOPE = 0.12  # an error above which the prior decides it, from any start
_STRAIN_WEIGHT = 6.0  # more times that the prior counts, in choosing among starts
_OTHER_SHAPES = (0.15, 0.15j, -0.15, -0.15j)  # from the ellipticity that the light suggests
_STRAINED, _MISSING = 20.0, 5.0  # chi2 and sigma, above which a model is tried from other starts
_MOST_PIXELS, _MOST_RAYS = 16_000, 64_000
SPACING, FINE_SPACING = 0.065, 0.034  # arcsec, between rays
_SHARP = 1.0  # sigma; smoother arcs need no fine rays
_MULTIPOLES = {3: 0.005, 4: 0.01}  # their priors' widths, in Einstein radii
_SATELLITE_GAIN = 25.0  # in chi2, for a neighbour to be given mass


@dataclass(frozen=True)
class Joint:
    """Every band's model, under one mass."""

    bands: list[BandModel]
    grains: list[Grain]
    prior: MassPrior
    offsets: list[Parameter]  # of further bands, and of a quasar from the centre of mass
    psf_error: float
    quadratic: Quadratic | None = None  # of the posterior, at its mode
    slopes: tuple[float, ...] = ()  # after each stage in which it was free
    unweighed: float = 0.0  # the Einstein radius that a neighbour which got no mass may yet have
    ties: Ties | None = None  # of a quasar's images to the mass

    @property
    def scene(self) -> Columns:
        return self.bands[0].scene

    @property
    def mass(self) -> Mass:
        return self.bands[0].likelihood.mass

    @property
    def space(self) -> Space:
        return self.prior.space(self.mass, *self.offsets)

    @property
    def cost(self) -> float:
        return math.inf if self.quadratic is None else self.quadratic.cost.item()

    @property
    def strain(self) -> float:
        """The chi2 of the mass under its prior."""
        space = self.space
        return space.prior(space.points(self.scene)).cost.item()

    @property
    def missing(self) -> float:
        """The signal to noise of the brightest part of the arcs that the data lack."""
        found = [band.unexplained * (band.arcs > -band.residuals / 2) for band in self.bands]
        return -min(float(each.min()) for each in found)

    @property
    def strained(self) -> bool:
        return self.strain > _STRAINED

    @property
    def troubled(self) -> bool:
        return self.strained or self.missing > _MISSING

    @property
    def precision(self) -> Tensor:
        assert self.quadratic
        return self.quadratic.curvature[0]

    def formal_error(self, name: str) -> float:
        """From the curvature alone; 0 for a fixed parameter."""
        errors = self.precision.inverse().diag().sqrt().tolist()
        return dict(zip(self.space.names, errors, strict=True)).get(name, 0.0)

    def fitted(self, stage: Stage, slope: float | None = None) -> "Joint":
        """With `slope`, that is held, and so is the centre."""
        space = self.prior.space(self.mass, *self.offsets, slope=slope)
        likelihoods: list[Likelihood] = [band.likelihood for band in self.bands]
        likelihoods += [self.ties] if self.ties else []
        scene, quadratic = best_fit(likelihoods, space, self.scene, stage.calls, stage.tolerance)
        bands = [replace(band, scene=scene) for band in self.bands]
        slopes = self.slopes + (scene["gamma"].item(),) * (slope is None)
        return replace(self, bands=bands, quadratic=quadratic, slopes=slopes)

    def shelved(self) -> "Joint":
        """Without its basis images, which take most of a fit's memory and can be made again."""
        bands = [band.with_mass(self.mass, self.scene) for band in self.bands]
        return replace(self, bands=bands)

    def relaid(self, most: int) -> "Joint":
        return replace(self, bands=[band.relaid(most) for band in self.bands])

    def refreshed(self, foregrounds: Sequence[Foreground], stage: Stage, spacing: float) -> "Joint":
        rays = _MOST_RAYS * min(1.5 / len(self.bands), 1)
        bands = [
            band.refreshed(
                each,
                stage.gaussians,
                self.psf_error,
                stage.loose,
                _spacing(each.cutout, spacing, rays),
            )
            for band, each in zip(self.bands, foregrounds, strict=True)
        ]
        return replace(self, bands=bands)

    def with_mass(self, mass: Mass, start: Columns | None = None) -> "Joint":
        space = self.prior.space(mass, *self.offsets)
        scene = space.scenes(space.points(start or self.scene))
        bands = [band.with_mass(mass, scene) for band in self.bands]
        return replace(self, bands=bands, ties=self.ties and replace(self.ties, mass=mass))


def coarse_model(
    fields: Sequence[Field], start: Candidate, prior: MassPrior, psf_error: float
) -> Joint:
    """Still of the likeliest slope, and in binned pixels."""
    bands, grains = [_entered(start, field) for field in fields], [f.grain for f in fields]
    joint = Joint(bands, grains, prior, _offsets(fields), psf_error)
    joint = joint.refreshed([band.foreground for band in bands], _COARSE, 2 * SPACING)
    return joint.fitted(_COARSE, prior.likeliest_slope).relaid(_COARSE.gaussians)


def first_model(fields: Sequence[Field], coarse: Joint, reaches: list[float]) -> Joint:
    """Of each band within its reach of the lens, with the slope and the multipoles free."""
    foregrounds = []
    for field, band, reach in zip(fields, coarse.bands, reaches, strict=True):
        cutout = fine(field.cutout.circle(field.lens.centre, reach))
        foregrounds.append(band.foreground_in(cutout, reach + 0.5, neighbours_in(band)))
    mass = with_multipoles(coarse.mass, coarse.scene)
    moved = replace(coarse, prior=replace(coarse.prior, centre=foregrounds[0].lens.centre))
    return moved.with_mass(mass).refreshed(foregrounds, _FIRST, SPACING).fitted(_FIRST)


def with_multipoles(mass: Mass, scene: Columns) -> Mass:
    theta_e = scene["theta_e"].item()
    return mass.plus(*(Multipole(order, sigma * theta_e) for order, sigma in _MULTIPOLES.items()))


def restarted(first: Joint, coarse: Joint) -> Joint:
    """A flexible source adapts to the mass that it starts from. So it starts again from two other
    slopes; and if the best so far looks wrong, from four other shapes."""
    prior = coarse.prior

    def again(slope: float, step: complex) -> Joint:
        other = replace(coarse, prior=replace(prior, held_at=step))
        other = other.relaid(_SMOOTH).fitted(_COARSE._replace(calls=8), slope)
        other = replace(other, prior=prior).relaid(_COARSE.gaussians).fitted(_COARSE, slope)
        bands = zip(other.with_mass(first.mass).bands, first.bands, strict=True)
        carried = [band.like(model, _FIRST.gaussians) for band, model in bands]
        return replace(first, bands=carried).fitted(_FIRST).shelved()

    slope, free = prior.likeliest_slope, 0 < first.formal_error("gamma") < _VAGUE_SLOPE
    best = _best([first, *(again(slope + step, 0j) for step in _OTHER_SLOPES * free)])
    return _best([best, *(again(slope, s) for s in _OTHER_SHAPES)]) if best.troubled else best


def _best(tried: list[Joint]) -> Joint:
    """A source that was laid for its start is not yet at its best, so the leaders get another."""
    first, *rest = sorted(tried, key=_tempered)
    others = [each for each in rest if _differ(each.scene, first.scene)][:1]
    again = _FIRST._replace(calls=3)
    ended = [each.relaid(again.gaussians).fitted(again) for each in (first, *others)]
    return min(ended, key=_tempered)


def _tempered(joint: Joint) -> float:
    """A source that adapts makes a gain in chi2 cheap, so a strained prior counts for more."""
    return joint.cost + _STRAIN_WEIGHT * joint.strain


def _differ(first: Columns, second: Columns) -> bool:
    return any(abs(first[name] - second[name]).item() > 0.08 for name in ("gamma", "e1", "e2"))


def last_model(joint: Joint) -> Joint:
    """With the noise measured again, satellites where they help, and a finer source."""
    foregrounds, grains = zip(*map(_remeasured, joint.bands, joint.grains), strict=True)
    joint = replace(joint, grains=list(grains), slopes=joint.slopes[-1:])
    if possible := possible_satellites(foregrounds[0], joint.scene["theta_e"].item()):
        joint = joint.refreshed(foregrounds, _FIRST, SPACING).fitted(_FIRST)
    for place, radius in possible:
        heavier = joint.mass.plus(Satellite(len(joint.mass.satellites) + 1, place, radius))
        tried = replace(joint, slopes=()).with_mass(heavier).fitted(_FIRST._replace(calls=10))
        doubted = replace(joint, unweighed=max(joint.unweighed, radius))
        joint = tried if tried.cost < joint.cost - _SATELLITE_GAIN else doubted
    sharp = max(map(_sharpness, joint.bands)) > _SHARP
    for stage in _LAST:
        joint = joint.refreshed(foregrounds, stage, FINE_SPACING if sharp else SPACING)
        joint = replace(joint, bands=[band.tolerant() for band in joint.bands]).fitted(stage)
    return joint


def _sharpness(band: BandModel) -> float:
    """The most by which the arcs' light bends from pixel to pixel, over the noise."""
    return float((bends(band.arcs).abs() / band.foreground.sigma).max())


def _entered(start: Candidate, field: Field) -> BandModel:
    """The candidate's lens and source in a band, with that band's neighbours subtracted."""
    band, blobs = start.model, start.neighbours
    if band.foreground is not field.coarse:
        masked = without(field.capped_noise, field.blobs)
        band = band.carried(field.coarse, masked, _COARSE.gaussians)
        blobs = band.unlensed(field.blobs)
    foreground = band.foreground_in(band.cutout, field.reach, neighbours_in(band, blobs))
    return band.carried(foreground, field.capped_noise, _COARSE.gaussians)


def _offsets(fields: Sequence[Field]) -> list[Parameter]:
    """The arcs correct each further band's registration, which its lens's light gave."""
    found = list[Parameter]()
    for field in fields[1:]:
        name, sigma = field.cutout.registration.name, min(0.02 + 1 / max(field.clarity, 1.0), 0.2)
        found += pair(f"{name}_x", f"{name}_y", 0j, sigma, 0.05)
    return found


def extent(band: BandModel) -> float:
    """The radius that holds the ring and all significant arcs, with a margin."""
    cutout, theta_e = band.cutout, band.scene["theta_e"].item()
    found = significance(band.arcs, band.foreground.sigma, blob_width(cutout))
    arcs = cutout.good & (found > max(4.0, 0.06 * float(found.max())))
    radius = (cutout.grid - band.foreground.lens.centre).abs()
    return max(theta_e + 0.4, float((radius * arcs).max())) + 0.3 + 2 * band.likelihood.camera.blur


def fine(cutout: Cutout, most: int = _MOST_PIXELS) -> Cutout:
    """Binned only where pixels are too many, or far smaller than the PSF."""
    core = cutout.psf.core_sigma
    factor = max(math.ceil(math.sqrt(int(cutout.good.sum()) / most)), int(core / 1.5))
    return cutout.binned(factor, 2 if cutout.psf.supersampling > 1 and core < factor else 1)


def _spacing(cutout: Cutout, wanted: float, rays: float) -> float:
    """A whole share of a pixel, and no finer than the PSF or the number of rays warrants."""
    pixel = cutout.pixel_scale
    wanted = max(wanted, 0.25 * cutout.psf.core_sigma * pixel)
    most = max(int(math.sqrt(rays / cutout.image.numel())), 1)
    return 1.001 * pixel / min(math.ceil(pixel / wanted), most, 3)


def _remeasured(band: BandModel, last: Grain) -> tuple[Foreground, Grain]:
    """The noise and the lens's light again, now that the arcs are out of the residuals."""
    cutout, foreground = band.cutout, band.foreground
    quiet = (
        cutout.good & (band.arcs < 3 * cutout.noise) & (foreground.pixel_sigma < 1.2 * cutout.noise)
    )
    pulls = band.residuals / cutout.noise * last.scale
    grain = grain_of(pulls, quiet, cutout.psf.core_sigma, last)
    cutout = replace(cutout, noise=cutout.noise * grain.scale / last.scale)
    return band.foreground_in(cutout, foreground.lens.reach, neighbours_in(band)), grain
