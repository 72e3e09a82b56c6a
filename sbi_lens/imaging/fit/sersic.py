"""A lens with Sersic light, and perhaps a quasar, from one band to its draws and its verdict."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sbi_lens.imaging.data.cutout import Cutout, Unfit
from sbi_lens.imaging.fit import verdict
from sbi_lens.imaging.fit.coordinates import Coordinates, within_limits
from sbi_lens.imaging.fit.delays import Delays, match_labels
from sbi_lens.imaging.fit.guide import Guide, consult
from sbi_lens.imaging.fit.lens_fit import LensFit
from sbi_lens.imaging.fit.network import ImageEstimator
from sbi_lens.imaging.fit.peaks import Peaks, find_peaks, rough_centre
from sbi_lens.imaging.fit.pictures import band_pictures, curves, source_picture
from sbi_lens.imaging.fit.refine import Model, allowed_chi2, best_arcs, best_model, microlensed
from sbi_lens.imaging.fit.settings import LensSampling, Method, Tolerances
from sbi_lens.imaging.fit.starts import (
    likeliest_draw,
    starting_scenes,
    with_amplitudes,
    with_source_images,
)
from sbi_lens.imaging.fit.target import NeuralTarget, Target, missing_images, model_image
from sbi_lens.imaging.model.scene import fermat_potentials, galaxy, point
from sbi_lens.imaging.model.scene_prior import ScenePrior
from sbi_lens.inference.importance import sample_near
from sbi_lens.inference.least_squares import Mode
from sbi_lens.inference.results import OK
from sbi_lens.runtime.columns import Columns, take, to_device
from sbi_lens.runtime.devices import CPU
from sbi_lens.runtime.random import Random

_LEAST_REACH, _REACH, _ARC_REACH = 3.6, 2.4, 1.9  # arcsec; Einstein radii, with and without one
_NEAR_CENTRE = 0.25  # arcsec
_PEAK_ERROR, _UNSEEN_ERROR = 0.15, 2.0  # of an image's position, in sigmas of the PSF's core


@dataclass(frozen=True)
class SersicFitter:
    network: ImageEstimator  # for lenses with a quasar if the prior has one, and else without
    method: Method
    prior: ScenePrior
    tolerances: Tolerances
    sampling: LensSampling

    def __call__(self, cutout: Cutout, guess: float | None, random: Random) -> LensFit:
        """`guess` is an Einstein radius to start from as well."""
        try:
            return (self._fit_quasar if self.prior.quasar else self._fit_arcs)(
                cutout, guess, random
            )
        except Unfit as reason:
            return LensFit.of_data(str(reason), cutout)

    def _fit_quasar(self, cutout: Cutout, guess: float | None, random: Random) -> LensFit:
        cutout, guide, peaks = self._look_at(cutout)
        if not (starts := starting_scenes(cutout, guide, peaks)):
            raise Unfit(verdict.NO_QUASAR_FOUND)
        if self.method == "refined":
            if guess:
                guessed = consult(self.network, cutout, point(guide.best, "center").item(), guess)
                starts[1:1] = starting_scenes(cutout, guessed, peaks)[:1]
            model = best_model(cutout, starts, self.prior, self.tolerances)
            if "flux_scatter" not in self.prior.model_fields_set and verdict.odd_fluxes(model):
                model = microlensed(model, self.tolerances)
            return self._by_pixels(model, random)
        start = _as_given(cutout, starts)
        images = _measured_images(cutout, peaks, point(start, "image")[0])
        return self._by_network(cutout, guide, start, *images, random)

    def _fit_arcs(self, cutout: Cutout, guess: float | None, random: Random) -> LensFit:
        """Nothing but the network says how large the ring is, so it is shown several zooms."""
        network, centre = self.network, rough_centre(cutout)
        small, usual, large = network.usual("theta_e")
        sizes = (usual, *[guess or 0.0] * bool(guess), 0.99 * small, 1.01 * large)
        guides = [consult(network, cutout, centre, size) for size in sizes]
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
            raise Unfit(verdict.NO_QUASAR_FOUND)
        images = given if len(given) > 1 else peaks.away_from(centre, _NEAR_CENTRE).positions[:2]
        size = float((images - centre).abs().mean().nan_to_num(1.0))
        guide = consult(self.network, cutout, centre, size)
        reach = max(_LEAST_REACH, _REACH * max(size, guide.best["theta_e"].item()))
        return cutout.around(point(guide.best, "center").item(), reach), guide, peaks

    def _by_pixels(self, model: Model, random: Random) -> LensFit:
        cutout = model.target.cutout
        fault = verdict.pixel_fault(model, allowed_chi2(cutout, self.tolerances))
        fit, grain = self._finish(model.target, model.mode, fault, random), model.grain
        noise = {"noise_scale": grain.scatter, "noise_correlation": grain.correlation}
        measured = fit.diagnostics | ({} if cutout.exact_psf else noise)
        return _with_pixels(replace(fit, diagnostics=measured), cutout, model.pulls)

    def _by_network(
        self,
        cutout: Cutout,
        guide: Guide,
        start: Columns,
        positions: Tensor,
        errors: Tensor,
        random: Random,
    ) -> LensFit:
        coordinates = Coordinates(self.prior, positions)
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
        sampling = self.sampling
        normal, diagnostics = random.normal(sampling.draws, len(mode.point)).double(), {}
        rows = target.around(mode, normal, random)
        best, scenes = target.scenes(rows[:1])[0], target.scenes(rows[1:])[0]
        excess = float(missing_images(target.cutout, scenes).isfinite().any(1).double().mean())
        try:
            verdict.stop_at(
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
                verdict.stop_at(verdict.delay_fault(mode, timed))
                mode, rows = timed, target.around(timed, normal, random)
            wanted = sampling.effective_draws
            draws = sample_near(target, mode, wanted, sampling.draws, sampling.max_renders, random)
            diagnostics = draws.diagnostics
            verdict.stop_at(verdict.sampling_fault(draws.effective, wanted))
            rows, status = torch.cat([rows[:1], draws.points]), OK
        except Unfit as reason:
            status = str(reason)
        scenes = _in_order_of_arrival(target, rows)
        return LensFit(
            status, take(scenes, slice(1)), take(scenes, slice(1, None)), [], diagnostics
        )


def _as_given(cutout: Cutout, starts: list[Columns]) -> Columns:
    """With no pixels to judge by, the number of positions given is the best count of the images."""
    given = int(cutout.positions.isfinite().sum())
    return next((start for start in starts if start["image_x"].shape[1] == given), starts[0])


def _in_order_of_arrival(target: Target, rows: Tensor) -> Columns:
    """The scenes with their distances, and their images in the order of the first row."""
    scenes, rays = target.scenes(rows)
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
    scene, sky = fit.best, cutout.blank_noise * fit.best["background"]
    lens, *lensed = cutout.camera.parts({k: v.float() for k, v in scene.items()})[0]
    arcs, source = torch.stack(lensed).sum(0), point(scene, "source").item()
    host = galaxy({k: v.float() for k, v in scene.items()}, "host", cutout.zero_point)
    reach = max(0.5 * abs(source) + 2 * scene["host_radius"].item(), 0.3 * scene["theta_e"].item())
    pictures = band_pictures(cutout, lens + sky.item(), arcs, pulls.float()) | curves(scene)
    pictures |= source_picture(
        lambda x, y: host.brightness(x - source.real, y - source.imag), source / 2, reach, scene
    )
    diagnostics = {"chi2": float(pulls[cutout.good].square().mean()), "n_satellites": 0}
    diagnostics["arc_snr"] = float((lensed[0] / cutout.noise).norm())
    best, draws = to_device(scene | {"sky_level": sky}, CPU), to_device(fit.draws, CPU)
    return LensFit(fit.status, best, draws, [(cutout, pictures)], fit.diagnostics | diagnostics)
