"""The posterior density of one lens, from its pixels or from the network's summary of them."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from sbi_lens.imaging.data.cutout import Cutout
from sbi_lens.imaging.fit.coordinates import Coordinates, within_limits
from sbi_lens.imaging.fit.delays import Delays
from sbi_lens.imaging.fit.guide import Guide
from sbi_lens.imaging.fit.likelihood import ImageLikelihood
from sbi_lens.imaging.model.scene import as_columns, fermat_potentials, point, quasar_rays, solve
from sbi_lens.inference.least_squares import Mode, minimise
from sbi_lens.physics.light.sersic import counts
from sbi_lens.physics.mass.power_law import Rays
from sbi_lens.runtime.columns import Columns

_UNSEEN = 20.0  # the signal to noise below which a predicted image may be absent


@dataclass(frozen=True)
class Target(ABC):
    """The log density is minus half the squared `residuals`, plus the cheap `correction`."""

    cutout: Cutout
    coordinates: Coordinates
    astrometry: float
    delays: Delays | None
    # Whether scenes that predict more images must be ruled out, which takes the solver.
    near_caustic: bool = field(default=False, kw_only=True)

    @property
    def quasar(self) -> bool:
        return self.coordinates.prior.quasar

    def residuals(self, points: Tensor) -> Tensor:
        return torch.cat(list(self.terms(points).values()), 1)

    def mode_from(self, start: Tensor, axes: Tensor | None = None, **options: Any) -> Mode:
        return minimise(self.residuals, start, self.coordinates.scales.to(start), axes, **options)

    def terms(self, points: Tensor) -> Columns:
        """The residuals by name, with those of the data first."""
        scene, rays = self.coordinates.scenes(points)
        terms = self._data(scene, rays)
        if self.quasar:
            terms["rays"] = _flat((rays.source - point(scene, "source")[:, None]) / self.astrometry)
        terms["prior"] = self.coordinates.prior_pulls(scene)
        if self.delays:
            terms["delays"] = self.delays.residuals(fermat_potentials(scene, rays))
        return terms

    def correction(self, points: Tensor) -> Tensor:
        """Puts the true prior in place of its Gaussian."""
        scene, rays = self.coordinates.scenes(points)
        stand_in = -self.coordinates.prior_pulls(scene).square().sum(1) / 2
        values = self.coordinates.log_prior(scene) - stand_in + self._log_factor(scene, rays)
        if self.near_caustic:
            values[missing_images(self.cutout, scene).isfinite().any(1)] = -math.inf
        return values

    @abstractmethod
    def _data(self, scene: Columns, rays: Rays) -> Columns: ...

    @abstractmethod
    def _log_factor(self, scene: Columns, rays: Rays) -> Tensor: ...


@dataclass(frozen=True)
class PixelTarget(Target):
    COLUMNS = ("image_x", "image_y", "image_mag")

    likelihood: ImageLikelihood
    parities: Tensor | None = None  # if given, an image of the other parity is led across

    def _data(self, scene: Columns, rays: Rays) -> Columns:
        pixels = self.likelihood.residuals(model_image(self.cutout, scene))
        if not self.quasar:
            return {"pixels": pixels}
        gain = 0.4 * math.log(10) * (scene["quasar_mag"][:, None] - scene["image_mag"])
        anomaly = gain - rays.magnification.abs().log()
        if self.parities is not None:  # the logarithm is a wall at the critical curve
            anomaly = self.parities * gain.exp() / rays.magnification - 1
        return {"pixels": pixels, "fluxes": anomaly / self.coordinates.prior.flux_scatter}

    def _log_factor(self, scene: Columns, rays: Rays) -> Tensor:
        """Rays miss in the source plane, and positions are in the image plane."""
        if not self.quasar:
            return torch.zeros_like(scene["gamma"])
        return -rays.magnification.abs().log().sum(1)


@dataclass(frozen=True)
class NeuralTarget(Target):
    COLUMNS = ("image_x", "image_y")

    guide: Guide
    positions: Tensor
    position_errors: Tensor

    def _data(self, scene: Columns, rays: Rays) -> Columns:
        miss = (point(scene, "image") - self.positions) / self.position_errors
        network = self.guide.residuals(within_limits(scene))
        return {"network": network, "positions": _flat(miss)}

    def _log_factor(self, scene: Columns, rays: Rays) -> Tensor:
        """The network has seen the images, so its density already holds their magnifications."""
        return self.guide.covers(scene).log()


def _flat(misses: Tensor) -> Tensor:
    return torch.cat([misses.real, misses.imag], 1)


def model_image(cutout: Cutout, scene: Columns) -> Tensor:
    sky = (cutout.blank_noise * scene["background"]).float()[:, None, None]
    return cutout.camera.render(within_limits(scene)).add_(sky)


def missing_images(cutout: Cutout, scene: Columns) -> Tensor:
    """Where each lens predicts images that should be seen but that its scene lacks; else NaN."""
    if "quasar_mag" not in scene:  # an arc is in the pixels, wherever it lies
        return math.nan * point(scene, "image")
    scene = within_limits(scene)
    images, own = solve(scene)[0], point(scene, "image")
    gain = quasar_rays(scene | as_columns("image", images)).magnification.abs()
    flux = gain * counts(scene["quasar_mag"], cutout.zero_point)[:, None]
    noise = cutout.blank_noise * math.sqrt(4 * math.pi) * cutout.psf.core_sigma
    nearest = (images[..., None] - own[:, None]).abs().nan_to_num(math.inf).argmin(1)
    missing = (flux > _UNSEEN * noise).scatter(1, nearest, False)
    missing &= (images.isfinite().sum(1) > own.shape[1])[:, None]
    return torch.where(missing, images, math.nan)
