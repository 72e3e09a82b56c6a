"""The posterior density of one lens, from its pixels."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from sbi_lens.imaging.data.cutout import Cutout
from sbi_lens.imaging.fit.coordinates import Coordinates, within_limits
from sbi_lens.imaging.fit.delays import Delays
from sbi_lens.imaging.fit.likelihood import AmplitudePrior, ImageLikelihood
from sbi_lens.imaging.fit.magnitudes import (
    SHARED,
    MagnitudePrior,
    detected,
    flux_anomalies,
    rescaled,
)
from sbi_lens.imaging.model.scene import as_columns, fermat_potentials, point, quasar_rays, solve
from sbi_lens.inference.least_squares import Mode, minimise
from sbi_lens.physics.light.sersic import counts
from sbi_lens.physics.mass.power_law import Rays
from sbi_lens.runtime.columns import Columns, take
from sbi_lens.runtime.random import Random

_UNSEEN = 20.0  # the signal to noise below which a predicted image may be absent


@dataclass(frozen=True)
class PixelTarget:
    """The log density is minus half the squared `residuals`, plus the cheap `correction`.

    The sky and the fluxes are solved for. A whole row is a point, and then their factors.
    """

    cutout: Cutout
    coordinates: Coordinates
    astrometry: float
    delays: Delays | None
    likelihood: ImageLikelihood
    parities: Tensor | None = None  # if given, an image of the other parity is led across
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
        return self._data(scene, rays) | self._constraints(scene, rays)

    def _constraints(self, scene: Columns, rays: Rays) -> Columns:
        terms = Columns()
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

    @cached_property
    def _magnitudes(self) -> MagnitudePrior:
        return MagnitudePrior(self.coordinates.prior, self.coordinates.moments)

    def _linearised(self, scene: Columns, rays: Rays) -> tuple[AmplitudePrior, Tensor]:
        anomalies = scene["image_x"][:, :0]
        if self.quasar:
            anomalies = flux_anomalies(scene, rays.magnification, self.parities)
        return self._magnitudes.linearised(scene, anomalies), anomalies

    def _data(self, scene: Columns, rays: Rays) -> Columns:
        prior = self._linearised(scene, rays)[0]
        solution = self.likelihood.solve_under(within_limits(scene), prior)
        shared, images = solution.amplitudes.tensor_split([len(SHARED)], 1)
        fluxes = {"fluxes": images} if self.quasar else {}
        return {"pixels": solution.residuals, "magnitudes": shared} | fluxes

    def marginal(self, points: Tensor, random: Random) -> tuple[Tensor, Tensor]:
        """The log density less `correction`, and whole rows, which `scenes` takes."""
        scene, rays = self.coordinates.scenes(points)
        prior, anomalies = self._linearised(scene, rays)
        solution = self.likelihood.solve_under(within_limits(scene), prior._replace(least=None))
        factors, log_weight = self._magnitudes.weighted_draw(solution, prior, anomalies, random)
        others = torch.cat(list(self._constraints(scene, rays).values()), 1).square().sum(1)
        cost = solution.chi2 + solution.log_det + others
        return log_weight - cost / 2, torch.cat([points, factors], 1)

    def around(self, mode: Mode, normal: Tensor, random: Random) -> Tensor:
        """Whole rows: the mode's, and then its Gaussian's for each row of unit normals."""
        points = torch.cat([mode.point[None], mode.point + normal @ mode.axes.T])
        scene, rays = self.coordinates.scenes(points)
        prior = self._linearised(scene, rays)[0]
        first = AmplitudePrior(*(part[:1] for part in prior if part is not None))
        solution = self.likelihood.solve_under(within_limits(take(scene, slice(1))), first)
        start, size = len(self.likelihood.noise.used), solution.amplitudes.shape[1]
        own = random.normal(size, len(normal)).double()
        own = torch.linalg.solve_triangular(solution.root[0].T, own, upper=True).T
        amplitudes = solution.amplitudes + normal @ mode.slopes[:, start : start + size] + own
        drawn = prior.mean[1:] + prior.width[1:] * amplitudes
        return torch.cat([points, torch.cat([detected(solution, first), drawn])], 1)

    def best(self, at: Tensor) -> Columns:
        """The scene at one point, with the magnitudes that fit it."""
        scene, rays = self.coordinates.scenes(at[None])
        prior, scene = self._linearised(scene, rays)[0], within_limits(scene)
        return rescaled(scene, detected(self.likelihood.solve_under(scene, prior), prior))

    def scenes(self, rows: Tensor) -> tuple[Columns, Rays]:
        points, factors = rows.tensor_split([len(self.coordinates.scales)], 1)
        scene, rays = self.coordinates.scenes(points)
        return rescaled(scene, factors), rays

    def _log_factor(self, scene: Columns, rays: Rays) -> Tensor:
        """Rays miss in the source plane, and positions are in the image plane."""
        if not self.quasar:
            return torch.zeros_like(scene["gamma"])
        return -rays.magnification.abs().log().sum(1)


def _flat(misses: Tensor) -> Tensor:
    return torch.cat([misses.real, misses.imag], 1)


def model_image(cutout: Cutout, scene: Columns) -> Tensor:
    sky = (cutout.blank_noise * scene["background"]).float()[:, None, None]
    return cutout.camera.render(within_limits(scene)).add_(sky)


def visible(cutout: Cutout, scene: Columns) -> Tensor:
    """Which of the scenes' images the lens makes bright enough that they cannot be absent."""
    gain = quasar_rays(scene).magnification.abs()
    flux = gain * counts(scene["quasar_mag"], cutout.zero_point)[:, None]
    return flux > _UNSEEN * cutout.blank_noise * math.sqrt(4 * math.pi) * cutout.psf.core_sigma


def missing_images(cutout: Cutout, scene: Columns) -> Tensor:
    """Where each lens predicts images that should be seen but that its scene lacks; else NaN."""
    if "quasar_mag" not in scene:  # an arc is in the pixels, wherever it lies
        return math.nan * point(scene, "image")
    scene = within_limits(scene)
    images, own = solve(scene)[0], point(scene, "image")
    nearest = (images[..., None] - own[:, None]).abs().nan_to_num(math.inf).argmin(1)
    missing = visible(cutout, scene | as_columns("image", images)).scatter(1, nearest, False)
    missing &= (images.isfinite().sum(1) > own.shape[1])[:, None]
    return torch.where(missing, images, math.nan)
