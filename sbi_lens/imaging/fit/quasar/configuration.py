"""Which points are a quasar's images, and which is the lens.

Every choice is fitted with an isothermal lens. It then pays for stars that it leaves out, for
images that are no stars, and for images that it predicts where there are none.
"""

import math
from dataclasses import dataclass, replace
from itertools import combinations

import torch
from torch import Tensor

from sbi_lens.imaging.data.cutout import Cutout, Unfit
from sbi_lens.imaging.fit.delays import nearest_images
from sbi_lens.imaging.fit.peaks import rough_centre
from sbi_lens.imaging.fit.quasar.points import Points, find_points
from sbi_lens.imaging.fit.quasar.ties import QUASAR, Ties
from sbi_lens.imaging.fit.verdict import NO_QUASAR_FOUND
from sbi_lens.imaging.model.mass import Mass
from sbi_lens.imaging.model.parameters import Space
from sbi_lens.imaging.model.scene import as_columns, point, quasar_rays, solve
from sbi_lens.inference.gauss_newton import Quadratic, descend
from sbi_lens.physics.lens_equation import MAX_IMAGES
from sbi_lens.runtime.columns import Columns, take

_SEARCHED, _PSF_REACH, _MOST_PIXELS = 6.0, 30.0, 100_000  # arcsec; core sigmas; a count
_MISS, _OFF_CENTRE, _SHEAR = 0.015, 0.04, 0.12  # of the lens's size; and the shear's prior
_FLUX_SCATTER, _SOLVED = 0.8, 24  # in ln; how many choices have their lens equation solved
_LEFT_OUT, _NO_STAR, _ABSENT, _NO_GALAXY, _THREE = 40.0, 20.0, 8.0, 30.0, 3.0  # chi2
_AS_LENS = 0.6  # of the price of a star that is left out
_STARLIKE = (0.35, 0.75)  # from a sharpness that is no star's to one that is, over the bright ones'
_SIGNIFICANT, _SPLIT_GAIN, _DOUBTFUL = 4.0, 30.0, 40.0  # sigma; chi2


@dataclass(frozen=True)
class Configuration:
    points: Points
    chosen: list[int]
    scene: Columns  # one row
    predicted: Tensor  # all of that lens's images
    cost: float

    @property
    def positions(self) -> Tensor:
        return self.points.positions[self.chosen]

    @property
    def fluxes(self) -> Tensor:
        return self.points.fluxes[self.chosen]

    @property
    def theta_e(self) -> float:
        return self.scene["theta_e"].item()

    @property
    def centre(self) -> complex:
        return point(self.scene, "center").item()


def find_configuration(cutout: Cutout) -> Configuration:
    given = cutout.positions[cutout.positions.isfinite()]
    centre = complex(given.mean()) if len(given) > 1 else rough_centre(cutout)
    part = cutout.around(centre, _SEARCHED)
    if part.image.numel() > _MOST_PIXELS:
        part = part.binned(math.ceil(math.sqrt(part.image.numel() / _MOST_PIXELS)))
    part = replace(part, psf=part.psf.within(_PSF_REACH * part.psf.core_sigma))
    points = find_points(part, centre)
    if not points:
        raise Unfit(NO_QUASAR_FOUND)
    points, required = _with_given(points, given)
    best = _best(points, required)
    if required and best.cost > _DOUBTFUL:  # a position that was mistyped must not make an image
        other = _best(points, [])
        best = other if other.cost < best.cost - _DOUBTFUL else best
    if len(best.chosen) == 3:
        # The pixels have shown the fourth image, so it needs only a lens about as good.
        triple = replace(best, cost=best.cost + _LEFT_OUT / 2)
        best = min([triple, *_completed(best)], key=lambda each: each.cost)
    return best


def _with_given(points: Points, given: Tensor) -> tuple[Points, list[int]]:
    """And the points that the positions given stand for. Two positions near one point split it."""
    if len(given) < 2:
        return points, []
    width = points.images.core
    worth = _starlike(points) * (points.fluxes / points.fluxes.max()) ** 0.25
    matched = nearest_images(given, points.positions, worth)
    for label in (label for label in range(len(given)) if label not in matched):
        apart = (given - given[label]).abs()
        other = int(apart.argsort()[1])
        if other in matched and apart[other] < 5 * width:
            away = complex((given[label] - given[other]).sgn())
            tried = points.split(matched[other], 0.7 * width * away)
        else:
            tried = points.plus(complex(given[label]), 0.3 * float(points.fluxes.min()))
        if tried.significance[-1] > _SIGNIFICANT:
            points, matched[label] = tried, len(points.positions)
    return points, list(matched.values())


def _completed(triple: Configuration) -> list[Configuration]:
    """With the fourth image, if it was too faint to find, or blended with the brightest."""
    points, width = triple.points, triple.points.images.core
    brightest = triple.chosen[int(triple.fluxes.argmax())]
    around = 1j * (points.positions[brightest] - triple.centre).sgn()
    tried = [(points.split(brightest, 0.7 * width * complex(around)), _SPLIT_GAIN)]
    for image in triple.predicted.tolist():
        if (points.positions - image).abs().min() > 2 * width:
            tried.append((points.plus(image, 0.1 * float(triple.fluxes.min())), -math.inf))
    return [
        _best(each, [*triple.chosen, len(points.positions)])
        for each, gain in tried
        if each.distinct and each.significance[-1] > _SIGNIFICANT and points.chi2 - each.chi2 > gain
    ]


def _starlike(points: Points) -> Tensor:
    """A PSF that is too sharp, or a bright host, gives every image a halo."""
    usual = points.sharpness[points.fluxes > 0.25 * points.fluxes.max()].quantile(0.75)
    low, high = _STARLIKE
    return ((points.sharpness / usual - low) / (high - low)).clamp(0, 1)


def _best(points: Points, required: list[int]) -> Configuration:
    """Choices are padded with an index that stands for no point."""
    none = len(points.positions)
    choices = [
        [*chosen, *[none] * (MAX_IMAGES - n), lens]
        for n in range(2, MAX_IMAGES + 1)
        for chosen in combinations(range(none), n)
        for lens in range(none + 1)
        if lens not in chosen and set(required) <= set(chosen)
    ]
    if not choices:
        raise Unfit(NO_QUASAR_FOUND)
    indices, starlike = torch.tensor(choices, device=points.fluxes.device), _starlike(points)
    every = torch.arange(none).to(indices)

    def chosen(values: Tensor) -> Tensor:
        return torch.cat([values, math.nan * values[:1]])[indices]

    places, fluxes = chosen(points.positions.to(torch.complex128)), chosen(points.fluxes.double())
    images, fluxes = places[:, :-1], fluxes[:, :-1]
    scenes, cost = _fitted(images, fluxes, places[:, -1], points.images.core)
    count, spare = images.isfinite().sum(1), (indices[:, :-1, None] != every).all(1)
    share = (points.fluxes / fluxes.nanmean(1, keepdim=True)).clamp(max=1)
    prices = _LEFT_OUT * starlike.maximum(share / 2) * share**0.4 * spare
    cost += (prices * torch.where(indices[:, -1:] == every, _AS_LENS, 1.0)).sum(1)
    likely = chosen(starlike.maximum(points.fluxes / points.fluxes.max()))[:, :-1]
    cost += _NO_STAR * (1 - likely).nansum(1) + _THREE * (count == 3)
    brightest = (points.haloes * spare).amax(1)
    own = (chosen(points.haloes)[:, -1] / brightest).nan_to_num(0.0).sqrt()
    cost += _NO_GALAXY * (1 - own) * (brightest > 0)
    rows = cost.nan_to_num(math.inf).argsort()[:_SOLVED]
    scenes = take(scenes, rows)
    predicted = solve(scenes)[0]
    # A double hardly fixes its lens, which may so predict images that another would not.
    cost = cost[rows] + _ABSENT * (count[rows] - 1) * _mismatch(scenes, predicted, images[rows])
    best = int(cost.nan_to_num(math.inf).argmin())
    kept = choices[int(rows[best])][:-1]
    return Configuration(
        points,
        [index for index in kept if index != none],
        take(scenes, slice(best, best + 1)),
        predicted[best][predicted[best].isfinite()],
        float(cost[best]),
    )


def _fitted(images: Tensor, fluxes: Tensor, lens: Tensor, core: float) -> tuple[Columns, Tensor]:
    """For each row, the likeliest lens and its chi2. `lens` is NaN where its place is unknown."""
    # A double's images are about as bright as they are far from the lens.
    weights = fluxes ** -(images.isfinite().sum(1, keepdim=True) == 2).double()
    centre = lens.where(lens.isfinite(), _mean(images * weights) / _mean(weights + 0 * fluxes))
    size = (images - centre[:, None]).abs().nanmean(1)
    errors = (_MISS * size + 0.03 * core)[:, None].expand(-1, MAX_IMAGES)
    ties = Ties(Mass(), images, errors, fluxes, 0.002, _FLUX_SCATTER)
    wider = [replace(p, sigma=_SHEAR) for p in Mass().parameters if p.name in ("gamma1", "gamma2")]
    space = Space([*Mass().parameters, *wider, *QUASAR], images.device)
    axes = [space.names.index(name) for name in ("center_x", "center_y")]
    pull = (_OFF_CENTRE * size + 0.2 * core).pow(-2) * lens.isfinite()

    def expand(points: Tensor, rows: Tensor) -> Quadratic:
        own = replace(ties, positions=images[rows], errors=errors[rows], fluxes=fluxes[rows])
        cost, gradient, curvature = space.prior(points).plus(own.expand(space, points))
        offset = points[:, axes] - torch.view_as_real(centre[rows])
        gradient[:, axes] += pull[rows, None] * offset
        curvature[:, axes, axes] += pull[rows, None]
        return Quadratic(cost + pull[rows] * offset.square().sum(1), gradient, curvature)

    start = as_columns("center", centre) | {"theta_e": size}
    offsets = images - centre[:, None]
    start |= as_columns("source", _mean(offsets - size[:, None] * offsets.sgn()))
    found, quadratic = descend(expand, space.points(start), space.scales, space.confine, 12, 0.5)
    return space.scenes(found), quadratic.cost


def _mean(places: Tensor) -> Tensor:
    return places.nan_to_num(0.0).sum(1) / places.isfinite().sum(1)


def _mismatch(scenes: Columns, predicted: Tensor, images: Tensor) -> Tensor:
    """How many images are predicted and not seen, or the reverse. Faint ones count less."""
    apart = (predicted[..., None] - images[:, None]).abs().nan_to_num(math.inf)
    unmatched = (apart / (0.4 * scenes["theta_e"][:, None, None])).clamp(max=1) ** 2
    gain = quasar_rays(scenes | as_columns("image", predicted)).magnification.abs().nan_to_num(0.0)
    bright = (5 * gain / gain.amax(1, keepdim=True)).clamp(max=1).nan_to_num(0.0)
    return (unmatched.amin(2) * bright).sum(1) + (unmatched.amin(1) * images.isfinite()).sum(1)
