"""The light that is not lensed: the lens galaxy, its neighbours and the sky.

Each galaxy is a sum of Gaussians. What those miss becomes patterns of the noise, so that it is
solved for together with the source.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from sbi_lens.imaging.data.cutout import Cutout
from sbi_lens.imaging.data.filters import average, bends, peaks, significance, smooth
from sbi_lens.imaging.data.noise import PixelNoise
from sbi_lens.imaging.fit.likelihood import ImageLikelihood, Solution, best_fit
from sbi_lens.imaging.fit.quasar.point_images import PointImages
from sbi_lens.imaging.model.light import Galaxy
from sbi_lens.imaging.model.parameters import Space
from sbi_lens.physics.light.gaussians import concentric, rounded
from sbi_lens.runtime.columns import Columns

_WIDTH_RATIO, _RAY_SPACING, _MARGIN = 1.6, 0.11, 0.3
_WIDEST = 0.7  # Gaussian, as a share of the radius that is fitted
# Of each pixel, as shares of the galaxy's light. Spiral arms and dust are fainter than the first,
# but coherent over many pixels. Taken for arcs, they would pull the mass with them.
_LIGHT_ERROR, _CORE_ERROR, _PIXEL_ERROR = 0.015, 0.04, 0.005
_EXCESS, _DEFICIT = 2.5, 5.0  # sigma, at which a smoothed residual halves its pixels' weight
# How far real galaxies depart from their Gaussians, as a share of the light, by harmonic order.
_DEPARTURES = {0: 0.08, 1: 0.02, 2: 0.06, 3: 0.01, 4: 0.03, 6: 0.012, 8: 0.006}
_SKY_ORDER, _SKY = 3, 1.0  # the second is in units of the noise
_RING_RATIO, _RESHAPING = 2.0, 0.15  # of radii; the share by which each Gaussian may change
_CORE = 0.12  # arcsec; dust, nuclei and the PSF's errors make departures larger within it


@dataclass(frozen=True)
class FittedGalaxy:
    galaxy: Galaxy
    scene: Columns
    amplitudes: Tensor
    sky: float  # per square arcsec

    @property
    def centre(self) -> complex:
        name = self.galaxy.name
        return complex(self.scene[f"{name}_x"].item(), self.scene[f"{name}_y"].item())

    @property
    def reach(self) -> float:
        return float(self.galaxy.widths[-1]) / _WIDEST

    @property
    def gaussians(self) -> tuple[Tensor, Tensor, Tensor]:
        """The flux, the width and the complex ellipticity of each."""
        galaxy = self.galaxy
        widths = galaxy.widths.repeat(galaxy.sets)
        flux = 2 * math.pi * widths**2 * galaxy.peaks.repeat(galaxy.sets) * self.amplitudes
        return flux, widths, galaxy.shapes(self.scene)[0].repeat_interleave(len(galaxy.widths))

    def flux_within(self, radius: float) -> Tensor:
        flux, widths, _ = self.gaussians
        return flux * -torch.expm1(-0.5 * (radius / widths) ** 2)

    def shape(self, radius: float = 1.2) -> complex:
        """The mean ellipticity of the light within this radius, less that of its very core."""
        weights = self.flux_within(radius) - self.flux_within(0.2 * radius)
        return complex((weights * self.gaussians[2]).sum() / weights.sum().clamp(min=1e-30))


def fit_galaxy(
    cutout: Cutout, name: str, start: FittedGalaxy | complex, reach: float, rounds: int, sets: int
) -> FittedGalaxy:
    """Pixels lose weight where smoothed residuals stand out, which keeps the arcs out."""
    camera = cutout.camera_with(spacing=_RAY_SPACING, margin=_MARGIN)
    position = start.centre if isinstance(start, FittedGalaxy) else start
    count = math.ceil(math.log(reach / camera.spacing) / math.log(_WIDTH_RATIO)) + 1
    widths = torch.logspace(math.log10(0.5 * camera.spacing), math.log10(_WIDEST * reach), count)
    widths = widths.to(cutout.image)
    near = (cutout.grid - position).abs() < 0.3 * reach  # its very centre may be masked
    top = max(float((cutout.image * near).max()), 5 * cutout.blank_noise) / cutout.pixel_scale**2
    # A faint galaxy must not wander off to a bright image; but a masked centre is only guessed.
    core = (cutout.grid - position).abs() < 1.5 * cutout.pixel_scale
    wander = 0.05 + cutout.pixel_scale if cutout.good[core].all() else 0.5
    galaxy = Galaxy(name, position, wander, widths, 3 * top * camera.blur / widths, sets)
    space, sky = Space(galaxy.parameters, widths.device), sky_patterns(cutout)
    scene = start.scene if isinstance(start, FittedGalaxy) else {}
    sigma = torch.hypot(cutout.noise, 0.03 * cutout.image)
    for turn in range(rounds):
        likelihood = ImageLikelihood(cutout, camera, PixelNoise(sigma, sky), galaxy)
        if scene or sets == 1:
            scene = best_fit([likelihood], space, scene, 4 if turn else 2, 3.0)[0]
        else:
            scene = _bulge_and_disc(likelihood, galaxy)
        solution = likelihood.solve(scene)
        sigma = _robust_noise(likelihood, solution, position)
    noise = PixelNoise(sigma, sky)
    solution = replace(likelihood, noise=noise).solve(scene)
    level = noise.amplitudes(cutout.image - solution.image[0])[0][0] * sky[0, 0, 0]
    return FittedGalaxy(galaxy, scene, solution.amplitudes[0], float(level) / cutout.pixel_scale**2)


def _bulge_and_disc(likelihood: ImageLikelihood, galaxy: Galaxy) -> Columns:
    """One set is fitted, and then split into a rounder and a flatter one."""
    one = replace(galaxy, sets=1)
    space = Space(one.parameters, galaxy.widths.device)
    scene = best_fit([likelihood.with_light(one)], space, {}, 6, 10.0)[0]
    for part in ("e1", "e2"):
        shape = scene[f"{galaxy.name}0_{part}"]
        scene |= {f"{galaxy.name}0_{part}": 0.65 * shape, f"{galaxy.name}1_{part}": 1.3 * shape}
    return scene


def _robust_noise(likelihood: ImageLikelihood, solution: Solution, centre: complex) -> Tensor:
    cutout, light = likelihood.cutout, solution.image[0]
    left = cutout.image - light
    sigma = torch.hypot(cutout.noise, light * (_PIXEL_ERROR + core_error(cutout, centre)))
    found = significance(left - likelihood.noise.explained(left), sigma, blob_width(cutout))
    return sigma * (1 + (found / torch.where(found > 0, _EXCESS, _DEFICIT)) ** 2).sqrt()


def blob_width(cutout: Cutout) -> float:
    """In pixels: that of the smallest thing worth looking for."""
    return math.hypot(cutout.psf.core_sigma, 0.06 / cutout.pixel_scale)


def core_error(cutout: Cutout, centre: complex) -> Tensor:
    """The share of a galaxy's light by which pixels at its centre may be off."""
    core = 1.5 * math.hypot(cutout.psf.core_sigma, 0.7) * cutout.pixel_scale
    return _CORE_ERROR / (1 + ((cutout.grid - centre).abs() / core) ** 4)


def sky_patterns(cutout: Cutout) -> Tensor:
    """Any level, and a low polynomial for the wings of what lies outside."""
    place = (cutout.grid - cutout.centre) / (cutout.pixel_scale * max(cutout.image.shape) / 2)
    x, y = place.real, place.imag
    level = cutout.blank_noise * 30 + float(cutout.image[cutout.good].median().abs())
    terms = [
        x**n * y ** (order - n) for order in range(1, _SKY_ORDER + 1) for n in range(order + 1)
    ]
    tilts = torch.stack(terms) * _SKY * cutout.blank_noise
    return torch.cat([torch.full_like(x, level)[None], tilts])


@dataclass(frozen=True)
class Foreground:
    """Fitted galaxies, and any quasar's images, as one cutout shows them."""

    cutout: Cutout
    lens: FittedGalaxy
    neighbours: tuple[FittedGalaxy, ...] = ()
    quasar: PointImages | None = None  # in the same pixels
    roughness: float = 1.0  # the lens galaxy's, over that which most need

    @cached_property
    def _blank(self) -> ImageLikelihood:
        spacing = min(2.01 * float(self.lens.galaxy.widths[0]), _RAY_SPACING)
        camera = self.cutout.camera_with(spacing=spacing, margin=_MARGIN)
        return ImageLikelihood(self.cutout, camera, PixelNoise(self.cutout.noise), self.lens.galaxy)

    def _brightness(self, fitted: FittedGalaxy) -> Tensor:
        basis = fitted.galaxy.basis(self._blank.sight(fitted.scene))
        return torch.tensordot(fitted.amplitudes, basis[0], 1)

    @cached_property
    def lens_image(self) -> Tensor:
        return self._blank.camera.expose(self._brightness(self.lens))

    @cached_property
    def neighbour_images(self) -> list[Tensor]:
        return [self._blank.camera.expose(self._brightness(each)) for each in self.neighbours]

    @cached_property
    def image(self) -> Tensor:
        return sum(self.neighbour_images, self.lens_image)

    @property
    def sky(self) -> float:
        return self.lens.sky * self.cutout.pixel_scale**2

    @cached_property
    def subtracted(self) -> Cutout:
        cutout, points = self.cutout, self.quasar.image if self.quasar else 0.0
        return replace(cutout, image=(cutout.image - self.image - self.sky - points) * cutout.good)

    @cached_property
    def sigma(self) -> Tensor:
        """The noise that a fit assumes, with each pixel's own share of the galaxies' errors."""
        return self._sigma(_LIGHT_ERROR)

    @property
    def pixel_sigma(self) -> Tensor:
        """The same for judging single pixels."""
        return self._sigma(_PIXEL_ERROR)

    def _sigma(self, floor: float) -> Tensor:
        own = self.lens_image * (self.roughness * floor + core_error(self.cutout, self.lens.centre))
        others = (0.1 * (self.image - self.lens_image)) ** 2
        points = self.quasar.variance if self.quasar else 0.0
        return (self.cutout.noise**2 + own**2 + others + points).sqrt()

    @cached_property
    def patterns(self) -> tuple[Tensor, Tensor]:
        """The galaxy times rings times harmonics, and the rest; and each one's harmonic order.

        That is -1 for patterns whose strength is not to be tuned. A quasar's come first.
        """
        cutout, camera, shape = self.cutout, self._blank.camera, self.lens.shape()
        x, y = self._blank.sight(self.lens.scene).offsets(self.lens.galaxy.name)
        u, v = rounded(x, y, x.new_tensor([shape.real]), x.new_tensor([shape.imag]))
        radius, angle = torch.hypot(u, v)[0], torch.atan2(v, u)[0]
        brightness, innermost = self._brightness(self.lens), max(camera.blur, camera.spacing)
        outermost = cutout.pixel_scale * max(cutout.image.shape) / 2
        count = math.ceil(math.log(outermost / innermost, _RING_RATIO))
        place = (torch.log(radius.clamp(min=1e-4) / innermost) / math.log(_RING_RATIO)).clamp(
            0, count
        )
        waves = {
            m: (torch.cos(m * angle), torch.sin(m * angle))[: 1 + (m > 0)] for m in _DEPARTURES
        }
        found, orders = [], []
        for ring in range(count + 1):
            at = innermost * _RING_RATIO**ring
            light = brightness * torch.cos(math.pi / 2 * (place - ring).clamp(-1, 1)) ** 2
            for order, size in _DEPARTURES.items():
                if order <= 1 + 2.5 * at / innermost:  # the PSF blurs finer ones away
                    size *= 1 + 3 * _CORE / (_CORE + at**2 / _CORE)
                    found += [size * light * wave for wave in waves[order]]
                    orders += [order] * len(waves[order])
        # Each Gaussian may also change, even one that the fit left dark, by a share of the light.
        gaussians = concentric(u, v, x.new_zeros(1), x.new_zeros(1), self.lens.galaxy.widths)[0]
        levels = (gaussians * brightness).sum((1, 2)) / gaussians.square().sum((1, 2))
        found += list(_RESHAPING * levels[:, None, None] * gaussians)
        others = [sky_patterns(cutout), *map(_misfits, self.neighbour_images)]
        points = [self.quasar.patterns] if self.quasar else []
        patterns = torch.cat([*points, camera.expose(torch.stack(found)), *others])
        orders = [-1] * sum(map(len, points)) + orders
        orders += [-1] * (len(patterns) - len(orders))
        return patterns, torch.tensor(orders, device=patterns.device)

    def neighbours_as_fitted(self, amplitudes: Tensor) -> list[Tensor]:
        """Their images, given the amplitudes of a noise whose first patterns are these."""
        end, found = len(self.patterns[0]), list[Tensor]()
        for image in reversed(self.neighbour_images):
            misfits = _misfits(image)
            found.insert(
                0, image + torch.tensordot(amplitudes[end - len(misfits) : end], misfits, 1)
            )
            end -= len(misfits)
        return found


def _misfits(image: Tensor) -> Tensor:
    """What a neighbour's flux, place, wings and shape may be off by."""
    spread = [image, smooth(image, 3.0), smooth(image, 8.0), *torch.gradient(image)]
    return 0.4 * torch.cat([torch.stack(spread), bends(image)])


def prominence(cutout: Cutout, position: complex) -> float:
    """The signal to noise by which the light here stands above that around it."""
    part = cutout.around(position, 1.0 + 6 * cutout.psf.core_sigma * cutout.pixel_scale)
    width, filled = 1.5 * blob_width(part), part.image.new_tensor(part.filled)
    noise = torch.full_like(filled, part.blank_noise)
    found = significance(filled - filled.median(), noise, width)
    return float(found.flatten()[(part.grid - position).abs().argmin()])


def likely_centres(cutout: Cutout, expected: complex, within: float) -> list[complex]:
    """Where the lens galaxy may be, likeliest first: bright peaks near where it is expected."""
    width = math.hypot(cutout.psf.core_sigma, 0.1 / cutout.pixel_scale)
    filled = cutout.image.new_tensor(cutout.filled)
    light = average(filled, torch.ones_like(cutout.good), width)
    wide = average(filled, torch.ones_like(cutout.good), 2.5 * width)
    sky = cutout.image[cutout.good].quantile(0.2)
    nearness = 1 / (1 + ((cutout.grid - expected).abs() / within) ** 2) ** 1.5
    score = (
        ((light - sky).clamp(min=0) * (wide - sky).clamp(min=0)).sqrt() * nearness * peaks(light)
    )
    best = score.flatten().topk(3)
    return cutout.grid.flatten()[best.indices[best.values >= 0.2 * best.values[0]]].tolist()
