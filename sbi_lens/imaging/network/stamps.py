"""Cutouts of any telescope as networks see them: in pixels of about 0.1", and in units of noise.

Stamps are columns, with a row for each lens:
    pixels              (lens, row, column), over the noise of a blank pixel; NaN where masked
    pixel_scale         arcsec
    depth               the magnitude of one unit of `pixels`
    psf_width           the root of the PSF's effective area, in pixels
    middle_x, middle_y  where the middle of `pixels` is, in arcsec
"""

import math
from functools import lru_cache

import numpy as np
import torch
from scipy.ndimage import label
from torch import Tensor
from torch.nn.functional import avg_pool2d, grid_sample, max_pool2d, pad

from sbi_lens.imaging.data.cutout import Cutout
from sbi_lens.imaging.data.psf import blur
from sbi_lens.imaging.mocks.simulator import ImageSimulator
from sbi_lens.imaging.model.scene import as_columns, point
from sbi_lens.runtime.columns import Columns

SIDE = 112  # pixels that are kept
USUAL_RING = 1.1  # arcsec; the first guess at an Einstein radius
_FINEST = 0.07  # arcsec; smaller pixels are summed in squares
_BLANK, _IGNORED = 0.2, 30.0  # the quantile of the noise; its excess that stands for a mask
_PIXEL_AREA = 1.05  # what summing over a pixel adds to a PSF's effective area
_BLURS, _OFF_CENTRE = {False: 0.6, True: 1.0}, 3.0  # arcsec; without and with a quasar
_POINT = 9  # pixels across
_BRIGHT, _STEEP, _STARLIKE = 15.0, 0.6, 0.35  # in the noise; shares of a peak that are left
_SEEINGS = np.linspace(0, 16, 65)  # FWHM in pixels


def cutout_stamp(cutout: Cutout, centre: complex | None = None) -> Columns:
    """One row, of the full side, so that those of any cutouts can be joined."""
    if centre is not None:
        cutout = cutout.around(centre, SIDE / 2 * binning(cutout.pixel_scale) * cutout.pixel_scale)
    area = cutout.psf.kernel.square().sum().reciprocal()[None].to(cutout.image)
    stamp = _stamps(
        cutout.image[None], cutout.noise[None], cutout.pixel_scale, cutout.zero_point, cutout.centre
    )
    stamp["psf_width"] = _width(area, cutout.psf.supersampling * binning(cutout.pixel_scale))
    spare_y, spare_x = (SIDE - n for n in stamp["pixels"].shape[1:])
    margins = (spare_x // 2, -(-spare_x // 2), spare_y // 2, -(-spare_y // 2))
    middle = point(stamp, "middle") + stamp["pixel_scale"] * complex(spare_x % 2, spare_y % 2) / 2
    stamp["pixels"] = pad(stamp["pixels"], margins, value=math.nan)
    return stamp | as_columns("middle", middle)


def mock_stamps(simulator: ImageSimulator, mocks: Columns) -> Columns:
    instrument, seen = simulator.instrument, simulator.instrument.observe(mocks)
    stamps = _stamps(seen["image"], seen["noise"], instrument.pixel_scale, instrument.zero_point)
    place = mocks["seeing"] / instrument.pixel_scale / _SEEINGS[1]
    cell = place.long().clamp(max=len(_SEEINGS) - 2)
    areas = _areas(simulator.psf, instrument.psf_supersampling, place.device)
    samples = instrument.psf_supersampling * binning(instrument.pixel_scale)
    return stamps | {"psf_width": _width(areas[cell].lerp(areas[cell + 1], place - cell), samples)}


def rough_centres(stamps: Columns, quasar: bool) -> Tensor:
    """Where compressed, blurred light peaks near each stamp's middle. A quasar's images would
    outshine its lens, so they are eroded first."""
    pixels, scale = stamps["pixels"], stamps["pixel_scale"][:, None, None]
    if quasar:
        least = -pixels.nan_to_num(math.inf)
        for window in ((1, _POINT), (_POINT, 1)):
            least = max_pool2d(least, window, 1, [n // 2 for n in window])
        pixels = pixels.minimum(-least)
    planes = torch.stack([compressed(pixels.nan_to_num(0.0) / 3), 1.0 - pixels.isnan().float()])
    light, weight = avg_pool2d(planes, 2)
    y, x = (
        scale * (2 * torch.arange(n // 2, device=pixels.device) + 1 - n / 2)
        for n in pixels.shape[1:]
    )
    along_y, along_x = (
        torch.exp(-0.5 * ((at - at.mT) / _BLURS[quasar]).square().clamp(max=40)) for at in (y, x)
    )
    light, weight = along_y @ light @ along_x, along_y @ weight @ along_x
    places = (x + 1j * y.mT).flatten(1)
    smooth = (light / (weight + 0.1 * weight.amax((1, 2), keepdim=True))).flatten(1)
    best = (smooth * torch.exp(-0.5 * (places.abs() / _OFF_CENTRE) ** 2)).argmax(1, keepdim=True)
    return point(stamps, "middle") + places.gather(1, best)[:, 0]


def has_points(stamp: Columns) -> bool:
    """Whether it could show a quasar, by a test far quicker than a search for one: two bright
    peaks that fall steeply every way, or one that falls as no galaxy's centre does."""
    step = max(round(0.7 * stamp["psf_width"].item()), 1)
    pixels = stamp["pixels"][0].cpu().numpy()
    y, x = (at + step for at in (pixels[step:-step, step:-step] > _BRIGHT).nonzero())
    ways = ((0, step), (step, 0), (step, step), (step, -step))
    around = np.max([pixels[y + a, x + b] + pixels[y - a, x - b] for a, b in ways], 0)
    left, steep = around / (2 * pixels[y, x]), np.zeros(pixels.shape, bool)
    steep[y, x] = left < _STEEP
    return bool((left < _STARLIKE).any() or (steep.any() and label(steep, np.ones((3, 3)))[1] > 1))


def sampled(stamps: Columns, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """The pixels at (lens, ...) positions in arcsec, and 1 where they are known or else 0."""
    pixels, places = stamps["pixels"], []
    for name, at, n in zip("xy", (x, y), pixels.shape[:0:-1], strict=True):
        factor = (2 / (n * stamps["pixel_scale"]))[:, None, None]
        places.append(torch.addcmul(-factor * stamps[f"middle_{name}"][:, None, None], at, factor))
    planes = torch.stack([pixels.nan_to_num(0.0), 1.0 - pixels.isnan().float()], 1)
    light, weight = grid_sample(planes, torch.stack(places, -1), align_corners=False).unbind(1)
    return light / weight.clamp(min=0.1), weight.round()


def compressed(values: Tensor) -> Tensor:
    """A quick asinh."""
    size = values.abs()
    return size.add_((size * size).add_(1).sqrt_()).log_().copysign_(values)


def _stamps(
    image: Tensor, noise: Tensor, pixel_scale: float, zero_point: float, centre: complex = 0j
) -> Columns:
    factor, sizes = binning(pixel_scale), image.shape[1:]
    kept = [factor * min(n // factor, SIDE) for n in sizes]
    first = [(n - length) // 2 for n, length in zip(sizes, kept, strict=True)]
    window = (slice(None), *(slice(a, a + length) for a, length in zip(first, kept, strict=True)))
    off_y, off_x = (a + (length - n) / 2 for a, length, n in zip(first, kept, sizes, strict=True))
    image, noise = image[window], noise[window]
    blank = _blank(noise)[:, None, None]
    pixels = image / blank
    # Some maps mask with a huge noise, far beyond what any light's own could be.
    good = noise < pixels.abs().sqrt_().add_(1).mul_(_IGNORED * blank)
    if factor == 1:
        pixels = pixels.where(good, math.nan)
    else:
        light, share = avg_pool2d(torch.stack([pixels.where(good, 0.0), good.float()]), factor)
        pixels = (factor * light / share).where(share >= 0.5, math.nan)
    each, middle = torch.ones_like(blank[:, 0, 0]), centre + pixel_scale * complex(off_x, off_y)
    return {
        "pixels": pixels,
        "pixel_scale": each * factor * pixel_scale,
        "depth": zero_point - 2.5 * torch.log10(factor * blank[:, 0, 0]),
        "middle_x": each * middle.real,
        "middle_y": each * middle.imag,
    }


def _blank(noise: Tensor) -> Tensor:
    step = max(min(noise.shape[1:]) // 16, 1)
    some = noise[:, ::step, ::step].flatten(1).sort(1).values
    rank = (_BLANK * some.isfinite().sum(1, keepdim=True)).long()
    return some.gather(1, rank)[:, 0].nan_to_num(posinf=1.0)


def binning(pixel_scale: float) -> int:
    return math.ceil(_FINEST / pixel_scale)


def _width(area: Tensor, samples: int) -> Tensor:
    """From an effective area in samples, of which a stamp's pixel has `samples` along a side."""
    return torch.sqrt(area / samples**2 + _PIXEL_AREA * (1 - 1 / samples**2))


@lru_cache(maxsize=4)
def _areas(psf: tuple, supersampling: int, device: torch.device) -> Tensor:
    kernel = pad(torch.tensor(psf), [16 * supersampling] * 4)
    kernels = blur(kernel / kernel.sum(), supersampling * torch.tensor(_SEEINGS).float())
    return kernels.square().sum((1, 2)).reciprocal().to(device)
