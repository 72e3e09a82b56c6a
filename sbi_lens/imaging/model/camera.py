"""Renders scenes into pixels. The simulator and the likelihood both call it.

Light is laid on the PSF's own grid, and convolved with it there.

- Coarse rendering is lenstronomy's default: one ray through the centre of each sample, no light
  from outside the cutout, and point sources shared bilinearly.
- Accurate rendering treats each of many rays as a point source, spread by a windowed sinc. That
  interpolates the PSF, whose samples already hold the response of a pixel; averaging subpixels
  would apply that response twice. The cusps of both galaxies get rays of their own.
"""

import math
from collections.abc import Sequence
from functools import cached_property, reduce
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, pad

from sbi_lens.imaging.data.psf import Psf, blur
from sbi_lens.imaging.model.interpolation import coarse_stars, shares, stars
from sbi_lens.imaging.model.mass import Mass
from sbi_lens.imaging.model.scene import galaxy, point
from sbi_lens.physics.light.sersic import counts
from sbi_lens.physics.mass.power_law import per_row
from sbi_lens.runtime.columns import Columns, batch_pixels, n_rows, split
from sbi_lens.runtime.devices import CPU

Rendering = Literal["accurate", "coarse"]

_RAY_SPACING, _MARGIN = 0.04, 0.6  # arcsec
_BAND = 24  # nodes
_GALAXIES = ("light", "host")
_RINGS, _SPOKES, _CUSP_REACH = 10, 12, 4.5
# The lengths for which FFTs are quick.
_FFT_SIZES = sorted(odd * 2**n for odd in (1, 3, 5, 7, 9) for n in range(3, 14))


class Camera:
    def __init__(
        self,
        shape: tuple[int, int],
        pixel_scale: float,
        zero_point: float,
        psf: Psf,
        rendering: Rendering,
        centre: complex = 0j,
        device: torch.device = CPU,
        spacing: float = _RAY_SPACING,
        margin: float = _MARGIN,
    ) -> None:
        """`shape` is rows and columns, and `centre` the position of their middle.

        Accurate rendering has rays at most `spacing` apart, as far as `margin` beyond the pixels.
        """
        self.shape, self.zero_point, self.psf = shape, zero_point, psf
        self._accurate, self._step = rendering == "accurate", pixel_scale / psf.supersampling
        self._margin = math.ceil(margin / self._step) if self._accurate else 0
        self._samples = (shape[0] * psf.supersampling, shape[1] * psf.supersampling)
        self._nodes = [n + 2 * self._margin for n in self._samples]
        # The grid moves to meet an off-centre PSF, which so is never resampled.
        offset = np.array(psf.offset) if self._accurate else np.round(2 * np.array(psf.offset)) / 2
        first = offset[::-1] - (np.array(self._nodes) - 1) / 2
        self._origin = (first * self._step + (centre.imag, centre.real)).tolist()

        fine = math.ceil(self._step / spacing - 1e-3) if self._accurate else 1
        self.spacing, self.blur = self._step / fine, psf.core_sigma * pixel_scale
        self._y, self._x = (
            origin + self.spacing * (torch.arange(n * fine, device=device) - (fine - 1) / 2)
            for origin, n in zip(self._origin, self._nodes, strict=True)
        )
        self._spread_y, self._spread_x = self._spread(self._y, 0), self._spread(self._x, 1)
        self.batch_size = max(batch_pixels(device) // (len(self._x) * len(self._y)), 2)

        unused = max(len(psf.kernel) // 2 - max(self._nodes), 0)
        self._kernel = psf.kernel[unused : -unused or None, unused : -unused or None].to(device)
        half = len(self._kernel) // 2
        needed = [max(n - self._margin + half, n, 2 * half + 1) for n in self._nodes]
        self._canvas = [next(size for size in _FFT_SIZES if size >= n) for n in needed]
        self._transfer = torch.fft.rfft2(self._kernel, self._canvas)

    @property
    def rays(self) -> tuple[Tensor, Tensor]:
        """Their x as a row and their y as a column, behind an axis for scenes."""
        return self._x[None, None], self._y[None, :, None]

    def expose(self, brightness: Tensor) -> Tensor:
        """From smooth light per square arcsec on the rays, as (..., rows, columns), to pixels."""
        flat = brightness.flatten(0, -3) if brightness.ndim > 2 else brightness[None]
        pixels = flat.new_empty(len(flat), *self.shape)
        transfer = self._transfer * self.spacing**2
        size = max(batch_pixels(flat.device) // math.prod(self._canvas), 1)
        for light, part in zip(flat.split(size), pixels.split(size), strict=True):
            if self.spacing < self._step:
                light = self._to_nodes(light)
            part.copy_(self._bin(self._convolve(light, transfer)))
        return pixels.reshape(*brightness.shape[:-2], *self.shape)

    def _to_nodes(self, light: Tensor) -> Tensor:
        """Each node takes light from the rays near it alone, so the products go band by band."""
        rows = light.new_empty(len(light), self._nodes[0], light.shape[2])
        for rays, nodes, block in self._bands[0]:
            rows[:, nodes] = block.mT @ light[:, rays]
        flat = rows.flatten(0, 1)
        columns = [flat[:, rays] @ block for rays, _, block in self._bands[1]]
        return torch.cat(columns, 1).unflatten(0, rows.shape[:2])

    @cached_property
    def _bands(self) -> list[list[tuple[slice, slice, Tensor]]]:
        """For each axis, the blocks of its spread that are not zero."""

        def block(spread: Tensor, start: int) -> tuple[slice, slice, Tensor]:
            nodes = slice(start, start + _BAND)
            reached = spread[:, nodes].any(1).nonzero()[:, 0].tolist()
            rays = slice(reached[0], reached[-1] + 1)
            return rays, nodes, spread[rays, nodes].contiguous()

        spreads = self._spread_y, self._spread_x
        return [[block(s, start) for start in range(0, s.shape[1], _BAND)] for s in spreads]

    def gather(self, pixels: Tensor) -> Tensor:
        """The transpose of `expose`: what each ray adds to a weighted sum of the pixels."""
        factor, start = self.psf.supersampling, self._margin + len(self._kernel) // 2
        samples = pixels.repeat_interleave(factor, -1).repeat_interleave(factor, -2)
        spectrum = torch.fft.rfft2(pad(samples, (start, 0, start, 0)), self._canvas)
        light = torch.fft.irfft2(spectrum * self._transfer.conj(), self._canvas)
        light = light[..., : self._nodes[0], : self._nodes[1]] * self.spacing**2
        return self._spread_y @ light @ self._spread_x.mT if self.spacing < self._step else light

    def on_rays(self, pixels: Tensor) -> Tensor:
        """The value of the pixel that each ray is in, or of the nearest."""
        rows, columns = (
            ((self._place(rays, axis) - self._margin + 0.5) / self.psf.supersampling)
            .floor()
            .clamp(0, self.shape[axis] - 1)
            .long()
            for axis, rays in enumerate((self._y, self._x))
        )
        return pixels[..., rows[:, None], columns]

    @cached_property
    def _cusps(self) -> list[Tensor]:
        return [values.to(self._x.device) for values in _cusp_rays(self.spacing)]

    def render(self, scenes: Columns) -> Tensor:
        """Counts per second in each pixel. A column `seeing` blurs the PSF by that FWHM."""
        pixels = self._x.new_empty(n_rows(scenes), *self.shape)
        # Rounder lenses need fewer terms of the deflection's series.
        order = torch.hypot(scenes["e1"], scenes["e2"]).argsort()
        scenes = {name: values[order].float() for name, values in scenes.items()}
        batches = zip(order.split(self.batch_size), split(scenes, self.batch_size), strict=True)
        with torch.inference_mode():
            for rows, scene in batches:
                pixels[rows] = self._bin(self._render(scene))
        return pixels

    def stars(self, positions: Tensor) -> Tensor:
        """Accurate images of unit flux, one for each complex position of shape (scenes, points)."""
        return self._bin(self._stars(positions.to(torch.complex64), self._kernel[None]))

    def parts(self, scenes: Columns) -> Tensor:
        """The lens's light, the source and each quasar image apart, as (scenes, parts, pixels).

        Each is there if the scenes have its magnitude.
        """
        galaxies = [name for name in _GALAXIES if f"{name}_mag" in scenes]
        number = len(galaxies) + (scenes["image_mag"].shape[1] if "image_mag" in scenes else 0)
        pixels = self._x.new_empty(n_rows(scenes), number, *self.shape)
        batches = zip(pixels.split(self.batch_size), split(scenes, self.batch_size), strict=True)
        for parts, scene in batches:
            for n, name in enumerate(galaxies):
                parts[:, n] = self._bin(self._convolve(self._light(scene, [name]), self._transfer))
            if "image_mag" in scene:
                images, flux = self._quasar(scene)
                stars = self._bin(self._stars(images, self._kernel[None], self._accurate))
                torch.mul(stars, flux[..., None, None], out=parts[:, len(galaxies) :])
        return pixels

    def _render(self, scene: Columns) -> Tensor:
        kernel, transfer = self._kernel[None], self._transfer
        if "seeing" in scene:
            kernel = blur(self._kernel, scene["seeing"] / self._step)
            transfer = torch.fft.rfft2(kernel, self._canvas)
        light = self._light(scene, _GALAXIES)
        if "image_mag" not in scene:
            return self._convolve(light, transfer)
        images, flux = self._quasar(scene)
        if not self._accurate:
            return self._convolve(self._add_points(light, images, flux), transfer)
        quasars = (self._stars(images, kernel) * flux[..., None, None]).sum(1)
        return quasars.add_(self._convolve(light, transfer))

    def _quasar(self, scene: Columns) -> tuple[Tensor, Tensor]:
        flux = counts(scene["image_mag"], self.zero_point)
        return point(scene, "image").nan_to_num(0.0), flux.nan_to_num(0.0)

    def _lens_light(self, scene: Columns, x: Tensor, y: Tensor) -> Tensor:
        centre = per_row(_light_centre(scene), x)
        return galaxy(scene, "light", self.zero_point).brightness(x - centre.real, y - centre.imag)

    def _host_light(self, scene: Columns, x: Tensor, y: Tensor) -> Tensor:
        source = per_row(point(scene, "source"), x)
        x, y = Mass.of(scene).shoot(scene, x, y)
        host = galaxy(scene, "host", self.zero_point)
        return host.brightness(x.sub_(source.real), y.sub_(source.imag))

    def _light(self, scene: Columns, galaxies: Sequence[str]) -> Tensor:
        """When accurate, a Gaussian window hands the light at each cusp from the grid to rays that
        follow it."""
        grid, shines = self.rays, {"light": self._lens_light, "host": self._host_light}
        if not self._accurate:
            light = reduce(Tensor.add_, (shines[name](scene, *grid) for name in galaxies))
            return light.mul_(self.spacing**2)
        on_grid, positions, fluxes = [], [], []
        for name in galaxies:
            brightness, lensed = shines[name], name == "host"
            cusps = (
                point(scene, "image").nan_to_num(1e3) if lensed else _light_centre(scene)[:, None]
            )
            window_x, window_y = (
                torch.exp(-0.5 * ((rays - at[..., None]) / self.spacing).square().clamp(max=40))
                for rays, at in ((self._x, cusps.real), (self._y, cusps.imag))
            )
            light = brightness(scene, *grid)
            on_grid.append(light.addcmul_(light, window_y.mT @ window_x, value=-1))
            around = cusps[..., None] + self._cusps[0]
            positions.append(around.flatten(1))
            fluxes.append((brightness(scene, around.real, around.imag) * self._cusps[1]).flatten(1))
        light = (
            self._spread_y.mT @ (reduce(Tensor.add_, on_grid) @ self._spread_x) * self.spacing**2
        )
        return self._add_points(light, torch.cat(positions, 1), torch.cat(fluxes, 1))

    def _add_points(self, light: Tensor, positions: Tensor, flux: Tensor) -> Tensor:
        along_y = self._spread(positions.imag, 0).mul_(flux[..., None])
        return light.baddbmm_(along_y.mT, self._spread(positions.real, 1))

    def _spread(self, positions: Tensor, axis: int) -> Tensor:
        return shares(self._place(positions, axis), self._nodes[axis], self._accurate)

    def _place(self, positions: Tensor, axis: int) -> Tensor:
        return (positions - self._origin[axis]) / self._step

    def _stars(self, positions: Tensor, kernel: Tensor, accurate: bool = True) -> Tensor:
        copies = stars if accurate else coarse_stars
        rows, columns = (self._place(positions.imag, 0), self._place(positions.real, 1))
        return copies(kernel, rows - self._margin, columns - self._margin, self._samples)

    def _convolve(self, light: Tensor, transfer: Tensor) -> Tensor:
        spectrum = torch.fft.rfft2(light, self._canvas).mul_(transfer)
        start = self._margin + len(self._kernel) // 2
        # One axis at a time, so that rows outside the cutout are never transformed.
        rows = torch.fft.ifft(spectrum, dim=1)[:, start : start + self._samples[0]]
        return torch.fft.irfft(rows, self._canvas[1])[..., start : start + self._samples[1]]

    def _bin(self, samples: Tensor) -> Tensor:
        factor = self.psf.supersampling
        return avg_pool2d(samples, factor, divisor_override=1) if factor > 1 else samples


def _light_centre(scene: Columns) -> Tensor:
    return point(scene, "center") + point(scene, "light")


def _cusp_rays(sigma: float) -> tuple[Tensor, Tensor]:
    """Complex offsets that crowd towards a cusp, and their areas under a Gaussian window."""
    u, du = np.polynomial.legendre.leggauss(_RINGS)
    u, du = (u[:, None] + 1) / 2, du[:, None] / 2
    radius = _CUSP_REACH * u**2
    turns = (np.arange(_SPOKES) + np.arange(_RINGS)[:, None] / 2 + 0.25) / _SPOKES
    area = 2 * np.pi / _SPOKES * radius * 2 * _CUSP_REACH * u * du * np.exp(-0.5 * radius**2)
    offsets = torch.from_numpy(sigma * radius * np.exp(2j * np.pi * turns)).flatten()
    return offsets.to(torch.complex64), torch.from_numpy(sigma**2 * area.repeat(_SPOKES)).float()
