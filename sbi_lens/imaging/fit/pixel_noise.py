"""The covariance of a cutout's pixels about its model.

No PSF is exact, and no galaxy is a Sersic profile at its very centre. Both errors are coherent over
many bright pixels, so taken for independent noise they would bias the host, and with it the slope.
"""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.signal import fftconvolve
from torch import Tensor

from sbi_lens.imaging.data.cutout import Cutout
from sbi_lens.imaging.model.scene import DARK, galaxy, point
from sbi_lens.physics.light.sersic import counts
from sbi_lens.runtime.columns import Columns

_CORE_RADIUS, _CORE_ERROR = 0.04, 0.3  # arcsec, and the share of the light within it
_SHARED_WIDENING = 5.0  # a star from another time or place is off alike for all of a cutout
_RINGS = 14  # each wider than the last by the root of 2
_WINGS = 8.0  # core sigmas, beyond which a PSF's error grows with the radius


@dataclass(frozen=True)
class PixelNoise:
    """Independent errors, and a few patterns of unknown strength that are marginalised over."""

    sigma: Tensor
    patterns: Tensor | None = None  # orthogonal rows over the pixels, scaled for `whiten`

    @classmethod
    def around(cls, cutout: Cutout, scene: Columns, psf_error: float) -> "PixelNoise":
        """With the errors to expect of a model close to this scene."""
        images = point(scene, "image")[0]
        magnitudes = scene.get("image_mag", torch.full_like(scene["image_x"], DARK))
        flux = counts(magnitudes, cutout.zero_point).float()[0, :, None, None]
        rows, columns = cutout.image.shape
        middle = cutout.grid[(rows - 1) // 2, (columns - 1) // 2]
        places = torch.cat([images, middle[None]]).to(torch.complex64)
        stars = cutout.camera.stars(places[None])[0]
        offsets = (cutout.grid - places[:, None, None]) / cutout.pixel_scale
        wings = cutout.psf.missing_wings(offsets)
        errors = torch.cat(
            [psf_error * _rings(stars, offsets.abs() / cutout.psf.core_sigma), wings]
        )

        # An error of the PSF shows around every quasar image, and all over both galaxies.
        galaxies = cutout.camera.render({k: v for k, v in scene.items() if k != "image_mag"})
        blurred = [fftconvolve(galaxies[0].cpu(), kernel, "same") for kernel in errors[:, -1].cpu()]
        quasars = flux * stars[:-1]
        widening = psf_error * cutout.psf.core_sigma**2 / 2
        patterns = [
            (flux * errors[:, :-1]).sum(1) + stars.new_tensor(np.array(blurred)),
            widening * _second_differences(torch.cat([quasars, galaxies])),
            _SHARED_WIDENING * widening * _second_differences(galaxies + quasars.sum(0)),
            _CORE_ERROR * _core(cutout, scene, "light", "host"),
            _CORE_ERROR * _core(cutout, scene, "host", "light"),
        ]
        unknown = (flux * wings[:, :-1].abs().amax(0)).sum(0)
        sigma = (cutout.noise**2 + (psf_error * quasars.sum(0)) ** 2 + unknown**2).sqrt()
        pulls = (torch.cat(patterns) / sigma).flatten(1).double()
        _, strengths, directions = torch.linalg.svd(pulls, full_matrices=False)
        removed = 1 - (1 + strengths**2).rsqrt()
        return cls(sigma, (removed.sqrt()[:, None] * directions).float())

    def whiten(self, differences: Tensor) -> Tensor:
        """Images of differences to rows of independent unit normals."""
        pulls = (differences / self.sigma).flatten(1)
        return pulls if self.patterns is None else pulls - pulls @ self.patterns.T @ self.patterns


def _second_differences(stars: Tensor) -> Tensor:
    """What a change in the PSF's width or shape looks like."""
    edged = torch.nn.functional.pad(stars, (1, 1, 1, 1), mode="replicate")
    twist = (edged[:, 2:, 2:] + edged[:, :-2, :-2] - edged[:, 2:, :-2] - edged[:, :-2, 2:]) / 4
    return torch.cat([edged[:, 1:-1].diff(2, dim=2), edged[:, :, 1:-1].diff(2, dim=1), twist])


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
        f"{other}_mag": torch.full_like(share, DARK),
    }
    return cutout.camera.render({k: v for k, v in (scene | core).items() if k != "image_mag"})
