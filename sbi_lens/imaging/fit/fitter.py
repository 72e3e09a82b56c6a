"""One lens's bands to its posterior, with a verdict: chooses the source and the light to fit."""

from collections.abc import Callable, Sequence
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
from sbi_lens.imaging.fit.settings import LensSampling, Tolerances
from sbi_lens.imaging.model.scene import point
from sbi_lens.imaging.model.scene_prior import ScenePrior
from sbi_lens.inference.results import OK
from sbi_lens.runtime.random import Random

_SEARCHED, _LEAST_PIXELS = 10.0, 200  # arcsec; a count
_IMAGES_WITHIN = 2.5  # Einstein radii


@dataclass(frozen=True)
class LensFitter:
    estimator: Callable[[bool], Any]  # the network for lenses with a quasar, or without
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
        cutout = leading_band(bands)
        if (quasar := stated_quasar(cutout, self.prior)) is not None:
            return self._fit(observation, cutout, quasar, random)
        if not shows_quasar(cutout):
            return self._fit(observation, cutout, False, random)
        first = self._fit(observation, cutout, True, random)
        if first.status == OK:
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
        fitter = SersicFitter(network, prior, self.tolerances, self.sampling)
        return replace(fitter(cutout, guess, random), prior=prior)


def leading_band(bands: Sequence[Cutout]) -> Cutout:
    """That of a quasar's positions, or else the sharpest."""
    if len(bands) == 1:
        return bands[0]
    return min(bands, key=lambda b: (not _placed(b), b.psf.core_sigma * b.pixel_scale))


def stated_quasar(cutout: Cutout, prior: ScenePrior) -> bool | None:
    """None if only its pixels can tell."""
    if cutout.quasar is not None:
        return cutout.quasar
    return None if prior.quasar and not _placed(cutout) else _placed(cutout)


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
