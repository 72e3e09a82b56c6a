"""Shows any cutout to the network, and reads its posterior back in the cutout's own units.

Lensing has no scale of its own, so a lens that is larger, smaller, brighter or fainter than those
trained on is zoomed and rescaled until it is like them.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from scipy.ndimage import gaussian_filter, map_coordinates
from torch import Tensor

from sbi_lens.imaging.data.cutout import Cutout
from sbi_lens.imaging.fit.network import ImageEstimator
from sbi_lens.imaging.model.scene_prior import ScenePrior
from sbi_lens.runtime.columns import Columns

_LENGTHS = ("theta_e", "light_radius", "host_radius", "source_x", "source_y", "light_x", "light_y")
_LEAST_PRECISION = 0.02
_RECENTRINGS = 3


@dataclass(frozen=True)
class View:
    centre: complex
    zoom: float  # the cutout's arcsec in one of the network's
    dimming: float  # magnitudes added for the network

    def to_network(self, scene: Columns) -> Columns:
        moved = {
            "center_x": (scene["center_x"] - self.centre.real) / self.zoom,
            "center_y": (scene["center_y"] - self.centre.imag) / self.zoom,
        }
        moved |= {name: scene[name] / self.zoom for name in _LENGTHS}
        return scene | moved | {k: v + self.dimming for k, v in scene.items() if k.endswith("_mag")}

    def from_network(self, scene: Columns) -> Columns:
        return View(-self.centre / self.zoom, 1 / self.zoom, -self.dimming).to_network(scene)


@dataclass(frozen=True)
class Guide:
    """The network's posterior for one cutout: a Gaussian in the latent space of its prior."""

    prior: ScenePrior
    view: View
    mean: Tensor
    covariance: Tensor

    def scenes(self, normal: Tensor) -> Columns:
        """The draws that rows of unit normals stand for."""
        latent = self.mean + normal @ torch.linalg.cholesky(self.covariance).T
        return self.view.from_network(self.prior.from_normal(latent))

    @property
    def best(self) -> Columns:
        return self.scenes(torch.zeros_like(self.mean)[None])

    def residuals(self, scene: Columns) -> Tensor:
        """Those of the likelihood that is left when the training prior is divided out."""
        precisions, directions = torch.linalg.eigh(self.covariance.inverse())
        left = (precisions - 1).clamp(min=_LEAST_PRECISION)
        latent = self.prior.to_normal(self.view.to_network(scene))
        return left.sqrt() * (latent @ directions - self.mean @ directions * precisions / left)

    def covers(self, scene: Columns) -> Tensor:
        return self.prior.log_prob(self.view.to_network(scene)).isfinite()


def consult(estimator: ImageEstimator, cutout: Cutout, centre: complex, size: float) -> Guide:
    """`centre` and `size` are rough guesses at the lens's centre and Einstein radius."""
    instrument = estimator.instrument
    small, usual, large = estimator.usual("theta_e")
    zoom = 1.0 if small <= size <= large else size / usual
    noise = cutout.blank_noise * zoom * instrument.pixel_scale / cutout.pixel_scale
    gain = 10 ** (0.4 * (instrument.zero_point - cutout.zero_point))
    deep, shallow = estimator.usual_noise
    gain = min(max(gain, deep / noise), shallow / noise)
    dimming = instrument.zero_point - cutout.zero_point - 2.5 * math.log10(gain)
    step, reach = zoom * instrument.pixel_scale, zoom * estimator.usual("center_x")[-1]
    centre = cutout.centre if abs(centre - cutout.centre) < 1.5 * reach else centre
    for _ in range(_RECENTRINGS):
        pixels, centre = _resample(cutout, centre, step, instrument.shape)
        mean, covariance = estimator.gaussians(gain * pixels[None])
        guide = Guide(estimator.scenes, View(centre, zoom, dimming), mean[0], covariance[0])
        found = complex(guide.best["center_x"].item(), guide.best["center_y"].item())
        if abs(found - centre) < 1.2 * reach:
            break
        centre = found
    return guide


def _resample(
    cutout: Cutout, centre: complex, step: float, shape: tuple[int, int]
) -> tuple[Tensor, complex]:
    """Flux-conserving pixels of another size, and their centre.

    That is moved by under half a pixel, so that pixels of the same size are copied as they are.
    """
    ratio, places = step / cutout.pixel_scale, []
    for middle, n in zip(cutout.place_of(centre), shape, strict=True):
        along = middle + ratio * (np.arange(n) - (n - 1) / 2)
        places.append(along + round(along[0]) - along[0])
    smooth = gaussian_filter(cutout.filled, 0.45 * math.sqrt(max(ratio**2 - 1, 0)))
    pixels = map_coordinates(smooth, np.meshgrid(*places, indexing="ij"), mode="nearest")
    centre = complex(cutout.grid[0, 0]) + cutout.pixel_scale * (
        places[1].mean() + 1j * places[0].mean()
    )
    return cutout.image.new_tensor(pixels * ratio**2), complex(centre)
