"""The ways in which the true PSF may differ from the one given, as patterns that all of a quasar's
images share. Each has a unit normal amplitude, before its group's strength is tuned."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from sbi_lens.imaging.data.filters import bends, smooth
from sbi_lens.imaging.data.psf import SHARED_WIDENING
from sbi_lens.physics.light.gaussians import along_axis

GROUPS = ("width", "core", "profile", "wings", "spikes")
_NODES, _BUMP = 7.5, 0.55  # in steps between the core's bumps: their reach, and the width of each
_CORE_ERROR = 3.0  # times `psf_error`
_WINGS, _WING_SHARE = 8.0, 0.02  # core sigmas; the light beyond them that a PSF may lack
_RING_RATIO, _RINGS, _HARMONICS = 1.5, 10, (1, 2, 3, 4, 6)
_SPIKE_START, _SPIKE_WIDTH, _SPIKE_LINES = 6.0, 1.2, (-2.0, 0.0, 2.0)  # core sigmas


@dataclass(frozen=True)
class Stars:
    """Images of the given PSF on a grid of samples, as (stars, rows, columns)."""

    images: Tensor
    x: Tensor  # of the columns from each star, in image pixels, as (stars, columns)
    y: Tensor
    core_sigma: float  # in image pixels
    supersampling: int = 1

    @cached_property
    def offsets(self) -> Tensor:
        """In core sigmas."""
        return (self.x[:, None] + 1j * self.y[..., None]) / self.core_sigma

    @cached_property
    def radius(self) -> Tensor:
        return self.offsets.abs()

    @cached_property
    def envelope(self) -> Tensor:
        """The light that errors are a share of. It has no dark rings, and wings beyond the stamp
        that fall as the radius cubed."""
        width = self.core_sigma * self.supersampling
        wings = _WING_SHARE * _WINGS / (2 * math.pi * width**2 * self.radius.clamp(min=3) ** 3)
        return (self.images**2 / 2 + smooth(self.images, 0.8 * width) ** 2 / 2 + wings**2).sqrt()

    def departures(self, fluxes: Tensor, psf_error: float, spikes: Tensor) -> list[Tensor]:
        """For each of GROUPS, its patterns summed over the stars."""
        fluxes = fluxes[:, None, None]
        widening = SHARED_WIDENING * psf_error * (self.core_sigma * self.supersampling) ** 2 / 2
        light = _CORE_ERROR * psf_error * fluxes * self.envelope
        return [
            widening * bends((fluxes * self.images).sum(0)),
            self._bumps(light),
            *self._rings(light),
            (fluxes * self._spikes(spikes)).sum(1),
        ]

    def _bumps(self, light: Tensor) -> Tensor:
        step = max(0.75 * self.core_sigma, 1.0)
        nodes = torch.arange(-int(_NODES), int(_NODES) + 1).to(light)
        total = light.new_zeros(len(nodes), len(nodes), *light.shape[1:])
        for own, x, y in zip(light, self.x / step, self.y / step, strict=True):
            down, along = (along_axis(places, nodes, _BUMP) for places in (y, x))
            total.addcmul_((down[..., None] * own)[:, None], along[:, None])
        return total[torch.hypot(nodes, nodes[:, None]) < _NODES]

    def _rings(self, light: Tensor) -> tuple[Tensor, Tensor]:
        """Round rings; and in the wings, rings times harmonics. Errors grow with the radius."""
        place = (torch.log(self.radius.clamp(min=1e-3) / 2) / math.log(_RING_RATIO)).clamp(
            max=_RINGS - 1
        )
        numbers = torch.arange(_RINGS).to(light)[:, None, None, None]
        rings = (
            (1 - (place - numbers).abs()).clamp(min=0) * light * (self.radius / _WINGS).clamp(1, 4)
        )
        angle = self.offsets.angle()
        waves = torch.stack(
            [wave(m * angle) for m in _HARMONICS for wave in (torch.cos, torch.sin)]
        )
        return rings.sum(1), torch.einsum("rsyx,wsyx->rwyx", rings[3:8], waves).flatten(0, 1) / 2

    def spike(self, directions: Tensor, aside: float = 0.0) -> Tensor:
        """Light that a vane diffracts along each unit number, as (directions, stars, ...)."""
        place = self.offsets * directions.conj()[:, None, None, None]
        across = torch.exp(-0.5 * ((place.imag - aside) / _SPIKE_WIDTH).square().clamp(max=50))
        along = place.real.clamp(min=0) / _SPIKE_START
        return across * along**2 / (1 + along**4) / self.supersampling**2

    def _spikes(self, spikes: Tensor) -> Tensor:
        """Each complex number is a spike's direction, and the height that it may have."""
        heights, outer = spikes.abs()[:, None, None, None], (self.radius / 40).clamp(max=1.5)
        lines = torch.cat([heights * self.spike(spikes.sgn(), aside) for aside in _SPIKE_LINES])
        return torch.cat([lines * (1 - outer), lines * outer])
