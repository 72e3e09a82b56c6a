"""From starting scenes to the best model of the pixels."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from sbi_lens.imaging.data.cutout import Cutout
from sbi_lens.imaging.data.defects import Grain, grain_of, hits
from sbi_lens.imaging.data.noise import PixelNoise
from sbi_lens.imaging.fit.coordinates import Coordinates
from sbi_lens.imaging.fit.magnitudes import SOLVED
from sbi_lens.imaging.fit.mass_prior import MICROLENSING
from sbi_lens.imaging.fit.psf_errors import noise_around
from sbi_lens.imaging.fit.settings import Tolerances
from sbi_lens.imaging.fit.starts import CORE, sersic_likelihood, with_amplitudes, with_source_images
from sbi_lens.imaging.fit.target import PixelTarget, missing_images, model_image, visible
from sbi_lens.imaging.model.scene import as_columns, point, quasar_rays
from sbi_lens.imaging.model.scene_prior import ScenePrior
from sbi_lens.inference.least_squares import Mode
from sbi_lens.physics.lens_equation import MAX_IMAGES
from sbi_lens.runtime.columns import Columns

_MOST_TRIES, _MOST_TENSION = 5, 30.0
_VANISHED, _SETTLED = 1.5, 0.3  # magnitudes
_LINEARISATIONS, _HOPELESS = 3, 3.0  # a count; chi2 per pixel
# The first steps see bright pixels as uncertain and the lens equation as loose, and so go far.
_FIRST_PIXEL_ERROR, _FIRST_ASTROMETRY = 0.03, 0.008
_ANCHORINGS, _ANCHORED = 2, 0.02  # arcsec
_FAINT, _CHANCE = 8.0, 4.5  # sigma
_RING = 1.6  # Einstein radii


@dataclass(frozen=True)
class Model:
    target: PixelTarget
    mode: Mode
    grain: Grain = Grain()

    @cached_property
    def scene(self) -> Columns:
        return self.target.best(self.mode.point)

    @property
    def pulls(self) -> Tensor:
        """Data minus model, over the noise as stated or, if that is more, as measured."""
        noise, grain = self.target.likelihood.noise, self.grain
        pulls = -noise.spread(self.mode.residuals[: len(noise.used)])
        spare = (grain.scale**2 - max(grain.scatter, 1) ** 2) * self.target.cutout.noise**2
        return pulls * (1 - spare / noise.sigma**2).rsqrt().nan_to_num(0.0)

    def misfit(self, allowed: float) -> float | None:
        """The chi2 per pixel, overall or on the ring, if it is above `allowed` beyond chance."""
        cutout, scene = self.target.cutout, self.scene
        near = (cutout.grid - point(scene, "center")).abs() < _RING * scene["theta_e"]
        for pixels in (cutout.good, cutout.good & near):
            chi2, n = float(self.pulls[pixels].square().mean()), max(int(pixels.sum()), 1)
            if not chi2 <= max(allowed, 1 + _CHANCE * math.sqrt(2 / n)):
                return chi2
        return None

    @property
    def tension(self) -> float:
        """The chi2 of all but the pixels, beyond one for each term."""
        rest = self.mode.residuals[len(self.target.likelihood.noise.used) :]
        return float(rest.square().sum()) - len(rest)

    @property
    def strained(self) -> bool:
        return not self.tension < _MOST_TENSION

    @property
    def hits(self) -> Tensor:
        """Cosmic rays on bright light, which show only once that is taken away."""
        cutout, noise = self.target.cutout, self.target.likelihood.noise
        left = (cutout.image - model_image(cutout, self.scene)[0]) * cutout.good
        return hits(left - noise.explained(left), noise.sigma, cutout.psf) & cutout.good

    @property
    def hidden(self) -> Tensor:
        """Which of a quad's images are lost in the lens's core, as beside a naked cusp."""
        cutout, scene = self.target.cutout, self.scene
        central = (point(scene, "image") - point(scene, "center")).abs() < CORE * scene["theta_e"]
        optional = central.shape[1] == MAX_IMAGES > int(cutout.positions.isfinite().sum())
        return (central & ~visible(cutout, scene))[0] & optional

    @property
    def unlensed(self) -> Tensor:
        """The quasar's magnitude, as each image's flux and magnification give it."""
        return (
            self.scene["image_mag"][0]
            + 2.5 * quasar_rays(self.scene).magnification[0].abs().log10()
        )

    @property
    def vanished(self) -> Tensor:
        """Which images have come out far fainter than the lens makes them."""
        unlensed = self.unlensed
        return unlensed > unlensed.min() + _VANISHED


def best_model(
    cutout: Cutout, starts: list[Columns], prior: ScenePrior, tolerances: Tolerances
) -> Model:
    """Tries starts until one fits. A model with images too many or too few is tried again."""
    tried, fitting, queue = list[Model](), list[Model](), list(starts)
    while queue and len(tried) < _MOST_TRIES:
        start = queue.pop(0)
        model = _descend(cutout, start, prior, tolerances)
        if not cutout.exact_psf and not tried and (struck := model.hits).any():
            cutout = cutout.keeping(cutout.good & ~struck)
            model = _descend(cutout, model.scene, prior, tolerances)
        # A place for an image that no pixel shows would tie the slope to the noise there.
        if model.hidden.any():
            seen = as_columns("image", point(model.scene, "image")[:, ~model.hidden])
            model = _descend(cutout, model.scene | seen, prior, tolerances)
        tried.append(model)
        extra = missing_images(cutout, model.scene)[0]
        extra = extra[extra.isfinite()]
        if model.misfit(allowed_chi2(cutout, tolerances)) is None and not model.strained:
            if not len(extra):
                return model
            fitting.append(model)  # near a caustic, most of its posterior may still be allowed
        elif fitting:
            break
        own = point(model.scene, "image")[0]
        images = own[~model.vanished] if model.vanished.any() else torch.cat([own, extra])
        fresh = any(start is other for other in starts)  # or retries could crowd the others out
        if fresh and 2 <= len(images) <= MAX_IMAGES and len(images) != len(own):
            queue.insert(0, model.scene | as_columns("image", images[None]))
    return min(fitting or tried, key=_badness)


def microlensed(model: Model, tolerances: Tolerances) -> Model:
    """The model with its images' fluxes as free as stars in the lens can make them, if it fits the
    pixels and each image is plainly there."""
    cutout, scene = model.target.cutout, model.scene
    plain = visible(cutout, scene | {"quasar_mag": model.unlensed.max()[None]}).all()
    if not plain or model.misfit(allowed_chi2(cutout, tolerances)):
        return model
    prior = model.target.coordinates.prior.model_copy(update={"flux_scatter": MICROLENSING})
    return _descend(cutout, scene, prior, tolerances)


def best_arcs(
    cutout: Cutout, starts: Iterable[Columns], prior: ScenePrior, tolerances: Tolerances
) -> Model:
    """Without a quasar: tries starts until one fits, and has a source with several images."""
    tried = []
    for start in starts:
        tried.append(model := _descend(cutout, with_source_images(start), prior, tolerances))
        fits = model.misfit(allowed_chi2(cutout, tolerances)) is None and not model.strained
        if fits and model.scene["image_x"].shape[1] > 1:
            return model
    return min(tried, key=_badness)


def allowed_chi2(cutout: Cutout, tolerances: Tolerances) -> float:
    """A simulator's own images must fit to the noise."""
    return 1.0 if cutout.exact_psf else tolerances.max_chi2


def _coordinates(prior: ScenePrior, scene: Columns) -> Coordinates:
    solved = {name: scene[name] for name in SOLVED if name in scene}
    return Coordinates(prior, point(scene, "image")[0], solved)


def _descend(cutout: Cutout, start: Columns, prior: ScenePrior, tolerances: Tolerances) -> Model:
    noise = torch.hypot(cutout.noise, _FIRST_PIXEL_ERROR * cutout.image)
    start = with_amplitudes(cutout, start, noise)
    coordinates = _coordinates(prior, start)
    # A double's outer image is its minimum, even if the start has it beyond a critical curve.
    radii = (point(start, "image")[0] - point(start, "center")).abs()
    parities = (radii - radii.flip(0)).sign() if len(radii) == 2 else None
    astrometry = max(_FIRST_ASTROMETRY, tolerances.astrometry)
    likelihood = sersic_likelihood(cutout, PixelNoise(noise))
    loose = PixelTarget(cutout, coordinates, astrometry, None, likelihood, parities)
    rough = Model(loose, loose.mode_from(coordinates.point_of(start), tolerance=10, calls=20))
    return _polish(rough, tolerances) if prior.quasar else _polish_arcs(rough, tolerances)


def _polish(rough: Model, tolerances: Tolerances) -> Model:
    cutout, grain = rough.target.cutout, Grain()
    noise = PixelNoise(cutout.noise)
    if not cutout.exact_psf:
        image = model_image(cutout, rough.scene)[0]
        # Where there is much light, the residuals are the model's and not the noise's.
        faint = cutout.good & (image - image.median() < _FAINT * cutout.noise)
        grain = grain_of((cutout.image - image) / cutout.noise, faint, cutout.psf.core_sigma)
        noise = noise_around(cutout, rough.scene, tolerances.psf_error, grain.scale)
    model, likelihood = rough, sersic_likelihood(cutout, noise)
    # The magnitudes' prior is only exact near those that it was linearised about.
    for _ in range(_LINEARISATIONS):
        before = model.scene
        coordinates = model.target.coordinates.about(before)
        target = PixelTarget(cutout, coordinates, tolerances.astrometry, None, likelihood)
        model = Model(target, target.mode_from(model.mode.point, model.mode.axes), grain)
        moved = (model.scene[name] - before[name] for name in SOLVED[1:] if name in before)
        if all(change.abs().max() < _SETTLED for change in moved) or model.misfit(_HOPELESS):
            break
    return model


def _polish_arcs(model: Model, tolerances: Tolerances) -> Model:
    """The source's cusp is rendered finely only near the anchors, so they follow its images."""
    for _ in range(_ANCHORINGS):
        scene = with_source_images(model.scene)
        images = point(scene, "image")[0]
        coordinates = _coordinates(model.target.coordinates.prior, scene)
        moved = replace(model.mode, point=coordinates.point_of(scene))
        model = _polish(Model(replace(model.target, coordinates=coordinates), moved), tolerances)
        found = point(with_source_images(model.scene), "image")[0]
        if found.shape == images.shape and (found - images).abs().max() < _ANCHORED:
            break
    return model


def _badness(model: Model) -> float:
    """Models differ in the PSF's share of the noise, so they are compared under one noise."""
    cutout = model.target.cutout
    noise = torch.hypot(cutout.noise, _FIRST_PIXEL_ERROR * cutout.image)
    pulls = (model_image(cutout, model.scene)[0] - cutout.image) / noise
    return float(pulls.square().sum().nan_to_num(math.inf)) + model.tension
