"""One cutout to the posterior of its lens, with a verdict."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from sbi_lens.imaging.data.cutout import Cutout, Unfit
from sbi_lens.imaging.fit import verdict
from sbi_lens.imaging.fit.coordinates import Coordinates, within_limits
from sbi_lens.imaging.fit.delays import Delays, match_labels
from sbi_lens.imaging.fit.guide import Guide, consult
from sbi_lens.imaging.fit.network import ImageEstimator
from sbi_lens.imaging.fit.peaks import Peaks, find_peaks, rough_centre, shows_quasar
from sbi_lens.imaging.fit.refine import Model, allowed_chi2, best_arcs, best_model
from sbi_lens.imaging.fit.settings import LensSampling, Method, Tolerances
from sbi_lens.imaging.fit.starts import (
    likeliest_draw,
    starting_scenes,
    with_amplitudes,
    with_source_images,
)
from sbi_lens.imaging.fit.target import NeuralTarget, Target, missing_images, model_image
from sbi_lens.imaging.model.scene import fermat_potentials, point
from sbi_lens.imaging.model.scene_prior import ScenePrior
from sbi_lens.inference.importance import sample_near
from sbi_lens.inference.least_squares import Mode
from sbi_lens.inference.results import OK
from sbi_lens.runtime.columns import Columns, take, to_device
from sbi_lens.runtime.devices import CPU
from sbi_lens.runtime.random import Random

_SEARCHED, _LEAST_REACH, _REACH = 10.0, 3.6, 2.4  # arcsec, arcsec, and Einstein radii
_ARC_REACH, _LEAST_PIXELS = 1.9, 200
_NEAR_CENTRE = 0.25  # arcsec
_PEAK_ERROR, _UNSEEN_ERROR = 0.15, 2.0  # of an image's position, in sigmas of the PSF's core


@dataclass(frozen=True)
class LensFit:
    status: str
    best: Columns = field(default_factory=dict)  # one row; images in order of arrival
    draws: Columns = field(default_factory=dict)  # with `ddt_model` if there are delays
    pictures: Columns = field(default_factory=dict)  # `data`, `model` in blank noise, and `pulls`
    diagnostics: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class LensFitter:
    estimator: Callable[[bool], ImageEstimator]  # for lenses with a quasar, or without
    method: Method
    prior: ScenePrior
    tolerances: Tolerances
    sampling: LensSampling

    def __call__(self, cutout: Cutout, random: Random) -> LensFit:
        """Where it is not known whether the source is a quasar, the likelier is tried first."""
        if cutout.good.sum() < _LEAST_PIXELS:
            return LensFit(f"no data: fewer than {_LEAST_PIXELS} pixels are usable")
        given = cutout.positions[cutout.positions.isfinite()]
        cutout = cutout.around(complex(given.mean()) if len(given) else cutout.centre, _SEARCHED)
        if cutout.quasar is not None:
            return self._fit(cutout, cutout.quasar, random)
        if len(given) or not self.prior.quasar:
            return self._fit(cutout, bool(len(given)), random)
        likelier = shows_quasar(cutout)
        first = self._fit(cutout, likelier, random)
        # The network alone hardly judges the pixels, and so could not tell the two apart.
        if first.status == OK or self.method == "neural":
            return first
        second = self._fit(cutout, not likelier, random)
        if second.status == OK:
            return second
        nothing = (verdict.NO_QUASAR, verdict.NO_ARCS)
        found = [fit for fit in (first, second) if not fit.status.startswith(nothing)]
        neither = LensFit(f"{verdict.NO_QUASAR}, and no arcs", pictures=first.pictures)
        return min(found, key=lambda fit: fit.diagnostics.get("chi2", math.inf), default=neither)

    def _fit(self, cutout: Cutout, quasar: bool, random: Random) -> LensFit:
        fitter = replace(self, prior=self.prior.model_copy(update={"quasar": quasar}))
        try:
            with torch.inference_mode():
                return (fitter._fit_quasar if quasar else fitter._fit_arcs)(cutout, random)
        except Unfit as reason:
            return LensFit(
                str(reason), pictures={"data": (cutout.image / cutout.blank_noise).cpu()}
            )

    def _fit_quasar(self, cutout: Cutout, random: Random) -> LensFit:
        cutout, guide, peaks = self._look_at(cutout)
        if not (starts := starting_scenes(cutout, guide, peaks)):
            raise Unfit(verdict.NO_QUASAR)
        if self.method == "refined":
            return self._by_pixels(best_model(cutout, starts, self.prior, self.tolerances), random)
        start = _as_given(cutout, starts)
        images = _measured_images(cutout, peaks, point(start, "image")[0])
        return self._by_network(cutout, guide, start, *images, random)

    def _fit_arcs(self, cutout: Cutout, random: Random) -> LensFit:
        """Nothing but the network says how large the ring is, so it is shown several zooms."""
        network, centre = self.estimator(False), rough_centre(cutout)
        small, usual, large = network.usual("theta_e")
        guides = [
            consult(network, cutout, centre, size) for size in (usual, 0.99 * small, 1.01 * large)
        ]
        guide = guides[0]
        reach = max(_LEAST_REACH, _ARC_REACH * guide.best["theta_e"].item())
        cutout = cutout.around(point(guide.best, "center").item(), reach)
        if self.method == "neural":
            start = with_source_images(guide.best)
            anchors = point(start, "image")[0]
            return self._by_network(
                cutout, guide, start, anchors, torch.ones_like(anchors.real), random
            )
        starts = [guide.best, likeliest_draw(cutout, guide, random), *(g.best for g in guides[1:])]
        return self._by_pixels(best_arcs(cutout, starts, self.prior, self.tolerances), random)

    def _look_at(self, cutout: Cutout) -> tuple[Cutout, Guide, Peaks]:
        """The part of the cutout with the lens, and what the network and a filter see there."""
        given = cutout.positions[cutout.positions.isfinite()]
        centre = rough_centre(cutout)
        peaks = find_peaks(cutout, centre)
        if not len(peaks.positions):
            raise Unfit(verdict.NO_QUASAR)
        images = given if len(given) > 1 else peaks.away_from(centre, _NEAR_CENTRE).positions[:2]
        size = float((images - centre).abs().mean().nan_to_num(1.0))
        guide = consult(self.estimator(True), cutout, centre, size)
        reach = max(_LEAST_REACH, _REACH * max(size, guide.best["theta_e"].item()))
        return cutout.around(point(guide.best, "center").item(), reach), guide, peaks

    def _by_pixels(self, model: Model, random: Random) -> LensFit:
        cutout = model.target.cutout
        fault = verdict.pixel_fault(model, allowed_chi2(cutout, self.tolerances))
        return _with_pixels(
            self._finish(model.target, model.mode, fault, random), cutout, model.pulls
        )

    def _by_network(
        self,
        cutout: Cutout,
        guide: Guide,
        start: Columns,
        positions: Tensor,
        errors: Tensor,
        random: Random,
    ) -> LensFit:
        coordinates = Coordinates(self.prior, positions, NeuralTarget.COLUMNS)
        astrometry = self.tolerances.astrometry
        target = NeuralTarget(cutout, coordinates, astrometry, None, guide, positions, errors)
        fit = self._finish(target, target.mode_from(coordinates.point_of(start)), None, random)
        fit = replace(fit, best=with_amplitudes(cutout, fit.best, cutout.noise))
        pulls = (cutout.image - model_image(cutout, fit.best)[0]) / cutout.noise
        if fit.status == OK:
            fault = verdict.gross_fault(cutout, pulls, self.tolerances.max_chi2)
            fit = replace(fit, status=fault or OK)
        return _with_pixels(fit, cutout, pulls)

    def _finish(self, target: Target, mode: Mode, fault: str | None, random: Random) -> LensFit:
        """Adds the delays, and samples. A lens that fails keeps the Gaussian at its mode."""
        sampling, coordinates = self.sampling, target.coordinates
        normal, diagnostics = random.normal(sampling.draws, len(mode.point)).double(), {}
        points = mode.point + normal @ mode.axes.T
        best, scenes = coordinates.scenes(mode.point[None])[0], coordinates.scenes(points)[0]
        excess = float(missing_images(target.cutout, scenes).isfinite().any(1).double().mean())
        try:
            _stop_at(
                (None if target.quasar else verdict.arc_fault(target.cutout, best, scenes))
                or verdict.coverage_fault(target.cutout, best)
                or fault
                or verdict.prior_fault(self.prior, best, scenes)
                or verdict.constraint_fault(target, mode)
                or verdict.count_fault(excess)
            )
            delays = Delays.tie(target.cutout, point(best, "image")[0]) if target.quasar else None
            target = replace(target, delays=delays, near_caustic=excess > 0)
            if delays:
                timed = target.mode_from(mode.point, mode.axes)
                _stop_at(verdict.delay_fault(mode, timed))
                mode = timed
            wanted = sampling.effective_draws
            draws = sample_near(target, mode, wanted, sampling.draws, sampling.max_renders, random)
            diagnostics = {"efficiency": draws.effective / draws.calls, "ess": draws.effective}
            diagnostics["mcmc"] = draws.method == "mcmc"
            points, status = draws.points, verdict.sampling_fault(draws, wanted) or OK
        except Unfit as reason:
            status = str(reason)
        scenes = _in_order_of_arrival(target, torch.cat([mode.point[None], points]))
        return LensFit(
            status, take(scenes, slice(1)), take(scenes, slice(1, None)), {}, diagnostics
        )


def _as_given(cutout: Cutout, starts: list[Columns]) -> Columns:
    """With no pixels to judge by, the number of positions given is the best count of the images."""
    given = int(cutout.positions.isfinite().sum())
    return next((start for start in starts if start["image_x"].shape[1] == given), starts[0])


def _stop_at(fault: str | None) -> None:
    if fault:
        raise Unfit(fault)


def _in_order_of_arrival(target: Target, points: Tensor) -> Columns:
    """The scenes with their distances, and their images in the order of the first row."""
    scenes, rays = target.coordinates.scenes(points)
    fermat = fermat_potentials(scenes, rays)
    order = fermat[0].argsort()
    scenes = {k: v[:, order] if v.ndim == 2 else v for k, v in within_limits(scenes).items()}
    return scenes | (target.delays.distance(fermat) if target.delays else {})


def _measured_images(cutout: Cutout, peaks: Peaks, images: Tensor) -> tuple[Tensor, Tensor]:
    """Positions and their errors: those given if they are exact, or else those of peaks."""
    width = cutout.psf.core_sigma * cutout.pixel_scale
    apart = (images[:, None] - peaks.positions).abs()
    distance, nearest = apart.min(1)
    blended = (images[:, None] - images).abs().lt(3 * width).sum(1) > 1
    seen = (distance < width) & ~blended
    positions = torch.where(seen, peaks.positions[nearest], images)
    errors = width * torch.where(seen, _PEAK_ERROR, _UNSEEN_ERROR).double()
    if cutout.position_error:
        for label, image in match_labels(cutout, images).items():
            positions[image], errors[image] = cutout.positions[label], cutout.position_error
    return positions, errors


def _with_pixels(fit: LensFit, cutout: Cutout, pulls: Tensor) -> LensFit:
    pictures = {
        "data": cutout.image / cutout.blank_noise,
        "model": model_image(cutout, fit.best)[0] / cutout.blank_noise,
        "pulls": pulls.float(),
    }
    best = fit.best | {"sky_level": cutout.blank_noise * fit.best["background"]}
    chi2 = float(pulls[cutout.good].square().mean())
    return LensFit(
        fit.status,
        to_device(best, CPU),
        to_device(fit.draws, CPU),
        to_device(pictures, CPU),
        fit.diagnostics | {"chi2": chi2},
    )
