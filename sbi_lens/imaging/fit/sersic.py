"""A lens with Sersic light, and perhaps a quasar, from one band to its draws and its verdict."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sbi_lens.imaging.data.cutout import Cutout, Unfit
from sbi_lens.imaging.fit import verdict
from sbi_lens.imaging.fit.coordinates import within_limits
from sbi_lens.imaging.fit.delays import Delays
from sbi_lens.imaging.fit.guide import Guide, guide_for
from sbi_lens.imaging.fit.lens_fit import LensFit
from sbi_lens.imaging.fit.peaks import Peaks, find_peaks, rough_centre
from sbi_lens.imaging.fit.pictures import band_pictures, curves, source_picture
from sbi_lens.imaging.fit.refine import Model, allowed_chi2, best_arcs, best_model, microlensed
from sbi_lens.imaging.fit.settings import LensSampling, Tolerances
from sbi_lens.imaging.fit.starts import (
    likeliest_draw,
    starting_scenes,
)
from sbi_lens.imaging.fit.target import PixelTarget, missing_images
from sbi_lens.imaging.model.scene import fermat_potentials, galaxy, point
from sbi_lens.imaging.model.scene_prior import ScenePrior
from sbi_lens.imaging.network.estimator import ImageEstimator
from sbi_lens.inference.importance import sample_near
from sbi_lens.inference.least_squares import Mode
from sbi_lens.inference.results import OK
from sbi_lens.runtime.columns import Columns, split, take, to_device
from sbi_lens.runtime.devices import CPU
from sbi_lens.runtime.random import Random

_LEAST_REACH, _REACH, _ARC_REACH = 3.6, 2.4, 1.9  # arcsec; Einstein radii, with and without one
_NEAR_CENTRE = 0.25  # arcsec


@dataclass(frozen=True)
class SersicFitter:
    network: ImageEstimator  # for lenses with a quasar if the prior has one, and else without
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
        if guess:
            guessed = guide_for(self.network, cutout, point(guide.best, "center").item(), guess)
            starts[1:1] = starting_scenes(cutout, guessed, peaks)[:1]
        model = best_model(cutout, starts, self.prior, self.tolerances)
        if "flux_scatter" not in self.prior.model_fields_set and verdict.odd_fluxes(model):
            model = microlensed(model, self.tolerances)
        return self._by_pixels(model, random)

    def _fit_arcs(self, cutout: Cutout, guess: float | None, random: Random) -> LensFit:
        guide = guide_for(self.network, cutout, rough_centre(cutout))
        best, ring = guide.best, guide.best["theta_e"]
        reach = max(_LEAST_REACH, _ARC_REACH * ring.item())
        cutout = cutout.around(point(best, "center").item(), reach)
        guessed = [best | {"theta_e": torch.full_like(ring, guess)}] if guess else []
        starts = [best, likeliest_draw(cutout, guide, random), *guessed, *split(guide.modes, 1)]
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
        guide = guide_for(self.network, cutout, centre, size)
        reach = max(_LEAST_REACH, _REACH * max(size, guide.best["theta_e"].item()))
        return cutout.around(point(guide.best, "center").item(), reach), guide, peaks

    def _by_pixels(self, model: Model, random: Random) -> LensFit:
        cutout = model.target.cutout
        fault = verdict.pixel_fault(model, allowed_chi2(cutout, self.tolerances))
        fit, grain = self._finish(model.target, model.mode, fault, random), model.grain
        noise = {"noise_scale": grain.scatter, "noise_correlation": grain.correlation}
        measured = fit.diagnostics | ({} if cutout.exact_psf else noise)
        return _with_pixels(replace(fit, diagnostics=measured), cutout, model.pulls)

    def _finish(
        self, target: PixelTarget, mode: Mode, fault: str | None, random: Random
    ) -> LensFit:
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


def _in_order_of_arrival(target: PixelTarget, rows: Tensor) -> Columns:
    """The scenes with their distances, and their images in the order of the first row."""
    scenes, rays = target.scenes(rows)
    fermat = fermat_potentials(scenes, rays)
    order = fermat[0].argsort()
    scenes = {k: v[:, order] if v.ndim == 2 else v for k, v in within_limits(scenes).items()}
    return scenes | (target.delays.distance(fermat) if target.delays else {})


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
