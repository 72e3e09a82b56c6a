"""A first look at one band around a likely lens: its light, its noise, and what is left."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch

from sbi_lens.imaging.data.cutout import Cutout
from sbi_lens.imaging.data.defects import Grain, grain_of
from sbi_lens.imaging.data.filters import average, significance
from sbi_lens.imaging.data.noise import PixelNoise
from sbi_lens.imaging.fit.blobs import Blob, find_blobs
from sbi_lens.imaging.fit.foreground import FittedGalaxy, Foreground, blob_width, fit_galaxy

_ACROSS = 34  # pixels from the centre to the edge, once binned
_CAP = 0.2  # of what stands out, added to its noise


@dataclass(frozen=True)
class Field:
    cutout: Cutout  # within `reach` of the lens, with its noise scaled by `grain`
    reach: float
    grain: Grain
    lens: FittedGalaxy

    @classmethod
    def around(cls, cutout: Cutout, centre: complex, reach: float) -> "Field":
        cutout = cutout.circle(centre, reach)
        grain = grain_of(cutout.image / cutout.blank_noise, _faint(cutout), cutout.psf.core_sigma)
        rough = _binned(replace(cutout, noise=cutout.noise * grain.scale), reach)
        lens = fit_galaxy(rough, "light", centre, reach, rounds=4, sets=2)
        left = Foreground(cutout, lens).subtracted.image
        found = significance(left, cutout.noise * grain.scale, blob_width(cutout)).abs() > 3.5
        blank = average(found.float(), cutout.good, blob_width(cutout)) < 0.2
        blank &= cutout.good & ((cutout.grid - centre).abs() > 0.4)
        grain = grain_of(left / cutout.noise, blank, cutout.psf.core_sigma, grain)
        return cls(replace(cutout, noise=cutout.noise * grain.scale), reach, grain, lens)

    @cached_property
    def coarse(self) -> Foreground:
        return Foreground(_binned(self.cutout, self.reach), self.lens)

    @cached_property
    def capped_noise(self) -> PixelNoise:
        """No pixel stands out by over 5 sigma in it, so that long arcs outweigh bright blobs."""
        foreground = self.coarse
        cutout, sigma, patterns = foreground.subtracted, foreground.sigma, foreground.patterns[0]
        for _ in range(2):
            left = cutout.image - PixelNoise(sigma, patterns).explained(cutout.image)
            sigma = torch.hypot(foreground.sigma, _CAP * average(left, cutout.good, 0.8))
        return PixelNoise(sigma, patterns)

    @cached_property
    def blobs(self) -> list[Blob]:
        cutout = self.coarse.subtracted
        left = cutout.image - self.capped_noise.explained(cutout.image)
        return find_blobs(cutout, left, self.coarse.sigma, self.lens.centre)

    @property
    def centre(self) -> complex:
        """Of the lens's light, in the frame that the bands share."""
        registration = self.cutout.registration
        return registration.turned(self.lens.centre) + registration.shift

    @property
    def shape(self) -> complex:
        return self.cutout.registration.turned(self.lens.shape(), spin=2)

    @property
    def clarity(self) -> float:
        """The signal to noise of the lens's core."""
        foreground = self.coarse
        core = (
            foreground.cutout.grid - self.lens.centre
        ).abs() < 0.3 + foreground.cutout.pixel_scale
        return float((foreground.lens_image / foreground.cutout.noise)[core].norm())

    def centred_on(self, centre: complex) -> "Field":
        """Registered so that its lens lies at this shared position."""
        registration = self.cutout.registration
        moved = replace(registration, shift=registration.shift + centre - self.centre)
        return replace(self, cutout=replace(self.cutout, registration=moved))


def _faint(cutout: Cutout) -> torch.Tensor:
    level = average(cutout.image, cutout.good, 2.0)
    return cutout.good & (level <= level[cutout.good].median())


def _binned(cutout: Cutout, reach: float) -> Cutout:
    return cutout.binned(max(round(reach / _ACROSS / cutout.pixel_scale), 1))
