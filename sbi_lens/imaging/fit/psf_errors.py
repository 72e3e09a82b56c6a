"""What an imperfect PSF and imperfect cores add to the noise, for Sersic light.

No PSF is exact, and no galaxy is a Sersic profile at its very centre. Both errors are coherent over
many bright pixels, so taken for independent noise they would bias the host, and with it the slope.
"""

import math

import numpy as np
import torch
from scipy.signal import fftconvolve
from torch import Tensor

from sbi_lens.imaging.data.cutout import Cutout
from sbi_lens.imaging.data.filters import bends
from sbi_lens.imaging.data.noise import PixelNoise
from sbi_lens.imaging.data.psf import SHARED_WIDENING
from sbi_lens.imaging.model.scene import DARK, galaxy, point
from sbi_lens.physics.light.sersic import counts
from sbi_lens.runtime.columns import Columns

_CORE_RADIUS, _CORE_ERROR = 0.04, 0.3  # arcsec, and the share of the light within it
_RINGS = 14  # each wider than the last by the root of 2
_WINGS = 8.0  # core sigmas, beyond which a PSF's error grows with the radius


def noise_around(cutout: Cutout, scene: Columns, psf_error: float, scale: float) -> PixelNoise:
    """The errors to expect of a model close to this scene, with the noise `scale` times over."""
    psf_error = math.hypot(psf_error, cutout.psf.aliasing)
    images = point(scene, "image")[0]
    magnitudes = scene.get("image_mag", torch.full_like(scene["image_x"], DARK))
    flux = counts(magnitudes, cutout.zero_point).float()[0, :, None, None]
    rows, columns = cutout.image.shape
    middle = cutout.grid[(rows - 1) // 2, (columns - 1) // 2]
    places = torch.cat([images, middle[None]]).to(torch.complex64)
    stars = cutout.camera.stars(places[None])[0]
    offsets = (cutout.grid - places[:, None, None]) / cutout.pixel_scale
    wings = cutout.psf.missing_wings(offsets)
    errors = torch.cat([psf_error * _rings(stars, offsets.abs() / cutout.psf.core_sigma), wings])

    # An error of the PSF shows around every quasar image, and all over both galaxies.
    galaxies = cutout.camera.render({k: v for k, v in scene.items() if k != "image_mag"})
    blurred = [fftconvolve(galaxies[0].cpu(), kernel, "same") for kernel in errors[:, -1].cpu()]
    quasars = flux * stars[:-1]
    widening = psf_error * cutout.psf.core_sigma**2 / 2
    patterns = [
        (flux * errors[:, :-1]).sum(1) + stars.new_tensor(np.array(blurred)),
        widening * bends(torch.cat([quasars, galaxies])),
        SHARED_WIDENING * widening * bends(galaxies + quasars.sum(0)),
        _CORE_ERROR * _core(cutout, scene, "light", "host"),
        _CORE_ERROR * _core(cutout, scene, "host", "light"),
    ]
    unknown = (flux * wings[:, :-1].abs().amax(0)).sum(0)
    own = (psf_error * quasars.sum(0)) ** 2 + cutout.psf_variance(images, flux.flatten())
    sigma = ((scale * cutout.noise) ** 2 + own + unknown**2).sqrt()
    return PixelNoise(sigma, torch.cat(patterns))


def _rings(stars: Tensor, radius: Tensor) -> Tensor:
    """What a change in the PSF's radial profile, ring by ring, looks like."""
    ring, weighted = 2 * torch.log2(1 + radius), stars * (radius / _WINGS).clamp(min=1)
    return torch.stack([weighted * (1 - (ring - n).abs()).clamp(min=0) for n in range(_RINGS)])


def _core(cutout: Cutout, scene: Columns, name: str, other: str) -> Tensor:
    """The image of the light in one galaxy's core."""
    share = galaxy(scene, name, cutout.zero_point).share_within(_CORE_RADIUS)
    core = {
        f"{name}_index": torch.full_like(share, 0.5),
        f"{name}_radius": torch.full_like(share, 0.7 * _CORE_RADIUS),
        f"{name}_mag": scene[f"{name}_mag"] - 2.5 * share.log10(),
    }
    others = ("image_mag", f"{other}_mag")
    alone = {k: v.float() for k, v in (scene | core).items() if k not in others}
    return cutout.camera.parts(alone)[0]
