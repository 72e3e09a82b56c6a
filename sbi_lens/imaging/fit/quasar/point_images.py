"""A quasar's images in one band, and the PSF that they show.

The images are subtracted as the given PSF draws them. Changes of each one's flux, place and width,
and of the PSF itself, are patterns of the noise, and so are solved for with the host. What is left
around each image is noise of its own, as large as the residuals say.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from sbi_lens.imaging.data.cutout import Cutout
from sbi_lens.imaging.data.filters import bends
from sbi_lens.imaging.data.noise import PixelNoise
from sbi_lens.imaging.data.psf import Psf
from sbi_lens.imaging.fit.quasar.psf_departures import GROUPS, Stars
from sbi_lens.imaging.model.source import evidence_update

_FLUX, _PLACE = 0.5, 0.7  # by which an image may change in a step: a share, and core sigmas
_ZONES = (2.0, 6.0, 18.0)  # core sigmas from an image, at which its own errors are measured
_FIRST_ERRORS, _LEAST_ERROR, _MOST_ERROR = (1.0, 2.0, 4.0), 0.01, 0.5  # the first in `psf_error`
_CAUTION = 1.5  # on the variance of an image's own errors, which are not quite independent
_DIRECTIONS, _MOST_SPIKES, _SPIKE_SHOWS = 180, 6, 5.0  # counts; sigma
_REBUILT = 24.0  # core sigmas, within which the PSF of the galaxies is rebuilt too


@dataclass(frozen=True)
class PointImages:
    cutout: Cutout  # with the PSF as given
    positions: Tensor
    fluxes: Tensor
    psf_error: float
    errors: Tensor  # of the positions
    own: Tensor  # (zones, images): the error of each pixel, as a share of that image's light
    strengths: Tensor  # of each group of the PSF's departures
    spikes: Tensor  # complex: their directions and heights
    amplitudes: Tensor | None = None  # of the departures, each times its strength

    @classmethod
    def at(
        cls, cutout: Cutout, positions: Tensor, fluxes: Tensor, psf_error: float
    ) -> "PointImages":
        error = math.hypot(psf_error, cutout.psf.aliasing)
        own = (error * fluxes.new_tensor(_FIRST_ERRORS)[:, None]).expand(-1, len(fluxes))
        errors = torch.full_like(fluxes, 0.1 * cutout.psf.core_sigma * cutout.pixel_scale)
        own = own.clamp(_LEAST_ERROR, _MOST_ERROR)
        strengths = fluxes.new_ones(len(GROUPS))
        return cls(cutout, positions, fluxes, psf_error, errors, own, strengths, positions[:0])

    @cached_property
    def stars(self) -> Stars:
        cutout = self.cutout
        offsets = (cutout.grid - self.positions[:, None, None]) / cutout.pixel_scale
        images = cutout.camera.stars(self.positions[None])[0]
        return Stars(images, offsets[:, 0].real, offsets[..., 0].imag, cutout.psf.core_sigma)

    @cached_property
    def image(self) -> Tensor:
        return torch.tensordot(self.fluxes, self.stars.images, 1)

    @cached_property
    def envelope(self) -> Tensor:
        return torch.tensordot(self.fluxes, self.stars.envelope, 1)

    @property
    def core(self) -> float:
        """The sigma of the PSF's core, in arcsec."""
        return self.cutout.psf.core_sigma * self.cutout.pixel_scale

    def flux_errors(self, variances: Tensor) -> Tensor:
        return _FLUX * self.fluxes * variances[: len(self.fluxes)].sqrt()

    @cached_property
    def variance(self) -> Tensor:
        """Of each pixel, from the images' own errors, and from those stated for the PSF."""
        stated = self.cutout.psf_variance(self.positions, self.fluxes)
        return (self.own[..., None, None] ** 2 * self._zones).sum((0, 1)) + stated

    @cached_property
    def _zones(self) -> Tensor:
        """The images' squared light, as (zones, images, rows, columns)."""
        place = torch.log(self.stars.radius.clamp(_ZONES[0], _ZONES[-1]) / _ZONES[0]) / math.log(3)
        numbers = torch.arange(len(_ZONES)).to(place)[:, None, None, None]
        light = self.fluxes[:, None, None] * self.stars.envelope
        return (1 - (place - numbers).abs()).clamp(min=0) * light**2

    @cached_property
    def moves(self) -> Tensor:
        """Each image's change of flux, then of x, then of y."""
        cutout, images, step = self.cutout, self.stars.images, 0.02 * self.core
        moved = cutout.camera.stars(
            torch.stack([self.positions + step, self.positions + 1j * step])
        )
        changes = torch.cat([_FLUX * images[None], (moved - images) * _PLACE / 0.02])
        return (changes * self.fluxes[:, None, None]).flatten(0, 1)

    def moved(self, means: Tensor, variances: Tensor) -> "PointImages":
        """Given the posterior of the amplitudes of `moves`, which come first."""
        n, unit = len(self.fluxes), _PLACE * self.core
        (flux, x, y), spread = means[: 3 * n].reshape(3, n), variances[n : 3 * n].reshape(2, n)
        step = torch.complex(x, y) / (1 + _FLUX * flux).clamp(min=1)
        return replace(
            self,
            positions=self.positions + unit * step / step.abs().clamp(min=1),
            fluxes=self.fluxes * (1 + _FLUX * flux).clamp(min=0.2),
            errors=unit * spread.mean(0).sqrt(),
        )

    @cached_property
    def _departures(self) -> tuple[Tensor, Tensor]:
        """At a strength of 1, and each one's group."""
        groups = self.stars.departures(self.fluxes, self.psf_error, self.spikes)
        sizes = torch.tensor(list(map(len, groups)), device=self.fluxes.device)
        return torch.cat(groups), torch.repeat_interleave(sizes)

    @cached_property
    def patterns(self) -> Tensor:
        (departures, groups), psf = self._departures, self.cutout.psf
        images = self.fluxes[:, None, None] * self.stars.images
        widths = bends(images) * self.psf_error * psf.core_sigma**2 / 2
        beyond = psf.missing_wings(self.stars.offsets * psf.core_sigma)
        beyond = (beyond * self.fluxes[:, None, None]).sum(1)
        return torch.cat(
            [self.moves, departures * self.strengths[groups, None, None], widths, beyond]
        )

    def as_fitted(self, amplitudes: Tensor) -> Tensor:
        """The images, given the amplitudes of a noise whose first patterns are these."""
        return self.image + torch.tensordot(amplitudes[: len(self.patterns)], self.patterns, 1)

    def refitted(self, noise: PixelNoise, left: Tensor) -> "PointImages":
        """`left` is the data less `image` and all other light. `noise` starts with `patterns`."""
        means, variances = noise.amplitudes(left)
        groups, residuals = (
            self._departures[1],
            (left - noise.explained(left)) * noise.sigma.isfinite(),
        )
        shared = slice(len(self.moves), len(self.moves) + len(groups))
        change = evidence_update(groups, len(GROUPS), means[shared], variances[shared])
        return replace(
            self.moved(means, variances),
            own=self._own_errors(noise, residuals),
            strengths=(self.strengths * change).clamp(0.1, 5),
            spikes=self.spikes if len(self.spikes) else self._spikes_in(residuals, noise.sigma),
            amplitudes=(means[shared] * self.strengths[groups])[groups < GROUPS.index("spikes")],
        )

    def _own_errors(self, noise: PixelNoise, residuals: Tensor) -> Tensor:
        """A step of restricted maximum likelihood: each variance grows by the ratio of the squared
        residuals to their expected value, in the pixels that it rules. Cores are judged one by one,
        since one may be saturated."""
        seen, expected = (
            (self._zones * values / noise.sigma**2).sum((2, 3))
            for values in ((residuals / noise.sigma) ** 2, 1 - noise.leverage)
        )
        together = seen.sum(1, keepdim=True) / expected.sum(1, keepdim=True)
        ratios = together.expand_as(seen).clone()
        ratios[0] = (seen[0] / expected[0]).nan_to_num(1.0)
        return (self.own * (_CAUTION * ratios.nan_to_num(1.0)).sqrt()).clamp(
            _LEAST_ERROR, _MOST_ERROR
        )

    def _spikes_in(self, residuals: Tensor, sigma: Tensor) -> Tensor:
        """The directions in which a line of light leaves every image."""
        angles = 2 * math.pi / _DIRECTIONS * torch.arange(_DIRECTIONS).to(sigma)
        directions = torch.exp(1j * angles)
        templates = torch.cat(
            [
                (self.stars.spike(some) * self.fluxes[:, None, None]).sum(1)
                for some in directions.split(10)
            ]
        )
        templates = (templates / sigma).flatten(1)
        lengths = templates.norm(dim=1).clamp(min=1e-10)
        shows = templates @ (residuals / sigma).flatten() / lengths
        peak = (shows > shows.roll(1)) & (shows > shows.roll(-1)) & (shows > _SPIKE_SHOWS)
        best = (shows * peak).topk(min(int(peak.sum()), _MOST_SPIKES)).indices
        return (2 * directions * shows / lengths)[best]

    @cached_property
    def rebuilt_psf(self) -> Psf:
        psf = self.cutout.psf
        if self.amplitudes is None:
            return psf
        core = psf.within(_REBUILT * psf.core_sigma).kernel.to(self.fluxes)
        places = torch.arange(len(core)).to(core)[None] - len(core) // 2
        x, y = ((places - offset) / psf.supersampling for offset in psf.offset)
        star = Stars(core[None], x, y, psf.core_sigma, psf.supersampling)
        departures = torch.cat(star.departures(core.new_ones(1), self.psf_error, self.spikes[:0]))
        change = torch.tensordot(self.amplitudes, departures, 1).cpu()
        kernel = psf.kernel + torch.nn.functional.pad(
            change, [(len(psf.kernel) - len(core)) // 2] * 4
        )
        return replace(psf, kernel=kernel / kernel.sum())
