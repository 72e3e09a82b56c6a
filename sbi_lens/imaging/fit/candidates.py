"""From the search's starts to a few distinct lens models, ranked by how well they explain a band.

A blob may be an image or a neighbour. So the search runs with blobs and without, and a model that
leaves one unexplained is forgiven most of it.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sbi_lens.imaging.fit.band_model import BandModel, arc_camera
from sbi_lens.imaging.fit.blobs import Blob, without
from sbi_lens.imaging.fit.field import Field
from sbi_lens.imaging.fit.likelihood import ImageLikelihood, best_fit
from sbi_lens.imaging.fit.mass_prior import MassPrior
from sbi_lens.imaging.fit.search import search
from sbi_lens.imaging.model.light import CompactSource
from sbi_lens.imaging.model.scene import point
from sbi_lens.runtime.columns import split

_STARTS, _MOST_CANDIDATES, _DISTINCT = (14, 6), 5, 0.05
_GAUSSIANS = (70, 110)  # in the source, stage by stage
_SIMPLE_SAY = 0.4  # of a score
_FORGIVEN = 0.75  # of a blob's chi2
_UNSEEN, _SEEN = 2.0, 5.0  # sigma, for a counter-image


@dataclass(frozen=True)
class Candidate:
    """Gains are in chi2 under the field's capped noise, over a sky with blobs and no arcs."""

    model: BandModel
    neighbours: list[Blob]  # which its noise masks
    simple_radius: float  # the Einstein radius with one smooth source,
    simple_gain: float  # its gain,
    counter_image: float  # and the signal to noise of its fainter side
    gain: float  # with a flexible source, less what that flexibility costs
    inside: bool = True  # whether the smooth source's outer image lies among the pixels
    # The same lens, with neighbours in place of blobs that could be more of its source.
    variant: "Candidate | None" = None

    @property
    def theta_e(self) -> float:
        return self.model.scene["theta_e"].item()

    @property
    def score(self) -> float:
        """A flexible source can fit one image at a time, which needs no lens. So the smooth source
        has a say too, and its counter-image counts twice."""
        gain = _SIMPLE_SAY * self.simple_gain + (1 - _SIMPLE_SAY) * self.gain
        seen = min(max((self.counter_image - _UNSEEN) / (_SEEN - _UNSEEN), 0), 1) * self.inside
        return (gain + max(self.counter_image, 0) ** 2) * (0.5 + 0.5 * seen)


def candidates(
    field: Field, prior: MassPrior, radii: tuple[float, float], guess: float | None
) -> list[Candidate]:
    """Best first. `guess` is an Einstein radius to start from as well."""
    foreground, noise = field.coarse, field.capped_noise
    cutout, judge = foreground.subtracted, _Judge(field)
    camera = arc_camera(cutout, max(0.13, 0.65 * cutout.pixel_scale))
    peak = 30 * float(cutout.image.max().clamp(min=cutout.blank_noise)) / cutout.pixel_scale**2
    source = CompactSource(peak, 0.8 * camera.spacing)
    whole, simple = ImageLikelihood(cutout, camera, noise, source, prior.mass), list[Candidate]()
    space = prior.space(prior.mass, *source.parameters, slope=prior.likeliest_slope)
    for most, masked in zip(_STARTS, ([], field.blobs)[: 1 + bool(field.blobs)], strict=False):
        likelihood = replace(whole, noise=without(noise, masked))
        starts = search(cutout, likelihood.noise, prior.centre, prior.shape, radii, guess, most)
        scenes = best_fit([likelihood], space, starts, calls=14, tolerance=1.0)[0]
        for scene in split(scenes, 1):
            model = BandModel(foreground, likelihood, scene)
            gain = judge.gain(model) - space.prior(space.points(scene)).cost.item()
            simple.append(_candidate(model, gain, whole, model.unlensed(field.blobs)))
    pairs = [(_flexible(each, prior, judge), each) for each in _distinct(simple, _MOST_CANDIDATES)]
    (best, start), *rest = sorted(pairs, key=lambda pair: -pair[0].score)
    if len(unmade := start.model.unmade(field.blobs)) > len(start.neighbours):
        other = _candidate(start.model, start.gain, whole, unmade)
        best = replace(best, variant=_flexible(other, prior, judge))
    return [best, *(each for each, _ in rest)]


class _Judge:
    def __init__(self, field: Field) -> None:
        self._noise, self._image = field.capped_noise, field.coarse.subtracted.image
        self._blobs = [blob.pixels.flatten()[self._noise.used] for blob in field.blobs]
        self._blank = self._noise.whiten(self._image) ** 2
        self._nothing = self._chi2(self._blank)

    def gain(self, model: BandModel) -> float:
        squares = self._noise.whiten(self._image - model.arcs) ** 2
        return self._nothing - self._chi2(squares)

    def _chi2(self, squares: Tensor) -> float:
        total = float(squares.sum())
        for pixels in self._blobs:
            allowed = torch.lerp(self._blank[pixels].sum(), pixels.sum().float(), _FORGIVEN)
            total -= float((squares[pixels].sum() - allowed).clamp(min=0))
        return total


def _candidate(
    model: BandModel, gain: float, whole: ImageLikelihood, neighbours: list[Blob]
) -> Candidate:
    theta_e = model.scene["theta_e"].item()
    likelihood = replace(whole, noise=without(whole.noise, neighbours))
    model = replace(model, likelihood=likelihood)
    radius = (model.cutout.grid - model.foreground.lens.centre).abs()[model.cutout.good]
    inside = theta_e + abs(point(model.scene, "source").item()) < float(radius.quantile(0.99))
    return Candidate(model, neighbours, theta_e, gain, min(model.sides), gain, inside)


def _flexible(candidate: Candidate, prior: MassPrior, judge: _Judge) -> Candidate:
    model, space = candidate.model, prior.space(prior.mass, slope=prior.likeliest_slope)
    for most in _GAUSSIANS:
        model = model.relaid(most)
        scene, quadratic = best_fit([model.likelihood], space, model.scene, 6, 1.0)
        model = replace(model, scene=scene)
    price = quadratic.cost.item() - float(model.solution.residuals.square().sum())
    return replace(candidate, model=model, gain=judge.gain(model) - price)


def _distinct(every: list[Candidate], most: int) -> list[Candidate]:
    kept = list[Candidate]()
    for each in sorted(every, key=lambda each: -each.score):
        new = all(abs(each.theta_e / other.theta_e - 1) > _DISTINCT for other in kept)
        if not kept or (new and each.score > 0.25 * kept[0].score):
            kept.append(each)
    return kept[:most]
