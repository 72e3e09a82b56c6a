"""One lens's bands to its posterior, with a verdict: chooses the source and the light to fit."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from sbi_lens.imaging.data.cutout import Cutout
from sbi_lens.imaging.data.defects import bad_pixels
from sbi_lens.imaging.data.observation import Observation
from sbi_lens.imaging.fit import verdict
from sbi_lens.imaging.fit.arcs import fit_arcs
from sbi_lens.imaging.fit.lens_fit import LensFit
from sbi_lens.imaging.fit.mass_prior import with_small_lenses
from sbi_lens.imaging.fit.peaks import shows_quasar, stars_in
from sbi_lens.imaging.fit.quasar.fit import fit_quasar
from sbi_lens.imaging.fit.settings import LensSampling, Method, Tolerances
from sbi_lens.imaging.model.scene import point
from sbi_lens.imaging.model.scene_prior import ScenePrior
from sbi_lens.inference.results import OK
from sbi_lens.runtime.random import Random

_SEARCHED, _LEAST_PIXELS = 10.0, 200  # arcsec; a count
_IMAGES_WITHIN = 2.5  # Einstein radii


@dataclass(frozen=True)
class LensFitter:
    estimator: Callable[[bool], Any]  # the network for lenses with a quasar, or without
    method: Method
    prior: ScenePrior
    tolerances: Tolerances
    sampling: LensSampling
    flexible: bool = False  # whether the light is, or else Sersic

    @torch.inference_mode()
    def __call__(self, observation: Observation, random: Random) -> LensFit:
        bands = tuple(_cleaned(b) for b in map(_middle, observation.bands) if _has_data(b))
        if not bands:
            return LensFit(f"no data: fewer than {_LEAST_PIXELS} pixels are usable. Check the mask")
        observation = replace(observation, bands=bands)
        # A quasar is led by one band: that of its positions, or else the sharpest.
        cutout = min(bands, key=lambda b: (not _placed(b), b.psf.core_sigma * b.pixel_scale))
        if cutout.quasar is not None or _placed(cutout) or not self.prior.quasar:
            quasar = _placed(cutout) if cutout.quasar is None else cutout.quasar
            return self._fit(observation, cutout, quasar, random)
        if not shows_quasar(cutout):
            return self._fit(observation, cutout, False, random)
        first = self._fit(observation, cutout, True, random)
        # The network alone hardly judges the pixels, and so could not tell the two apart.
        if first.status == OK or self.method == "neural":
            return first
        second = self._fit(observation, cutout, False, random)
        if first.status.startswith(verdict.NO_QUASAR):
            return second
        # Where both fail, the images looked like stars, so the quasar's fault is the one to tell.
        return second if second.status == OK and not _sets_images_aside(second) else first

    def _fit(self, whole: Observation, cutout: Cutout, quasar: bool, random: Random) -> LensFit:
        prior = self.prior.model_copy(update={"quasar": quasar})
        sersic_fit = partial(self._with_sersic_light, prior, whole.theta_e_guess, random)
        if not self.flexible:
            return sersic_fit(cutout)
        if not quasar:
            return fit_arcs(whole, prior, self.tolerances, self.sampling, random)
        bands = whole.led_by([band is cutout for band in whole.bands].index(True))
        return fit_quasar(bands, prior, self.tolerances, self.sampling, random, sersic_fit)

    def _with_sersic_light(
        self, prior: ScenePrior, guess: float | None, random: Random, cutout: Cutout
    ) -> LensFit:
        from sbi_lens.imaging.fit.sersic import SersicFitter  # sbi takes seconds to import

        prior = with_small_lenses(prior) if prior.quasar else prior
        network = self.estimator(prior.quasar)
        fitter = SersicFitter(network, self.method, prior, self.tolerances, self.sampling)
        return replace(fitter(cutout, guess, random), prior=prior)


def _sets_images_aside(galaxy: LensFit) -> bool:
    """A flexible model can take a quasar's images for neighbours, and fit its host alone."""
    band, pictures = galaxy.bands[0]
    centre, reach = point(galaxy.best, "center"), _IMAGES_WITHIN * galaxy.best["theta_e"]
    return stars_in(band, pictures["lens"] * pictures["unit"], centre.item(), reach.item()) > 1


def _placed(cutout: Cutout) -> bool:
    return bool(cutout.positions.isfinite().any())


def _middle(cutout: Cutout) -> Cutout:
    given = cutout.positions[cutout.positions.isfinite()]
    return cutout.around(complex(given.mean()) if len(given) else cutout.centre, _SEARCHED)


def _has_data(cutout: Cutout) -> bool:
    """Archives fill what they did not observe with zeros."""
    return int((cutout.good & (cutout.image != 0)).sum()) >= _LEAST_PIXELS


def _cleaned(cutout: Cutout) -> Cutout:
    return cutout if cutout.exact_psf else cutout.keeping(cutout.good & ~bad_pixels(cutout))
