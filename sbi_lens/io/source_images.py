"""A user's own images of galaxies, as sources for mocks."""

import glob
import zlib
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from scipy.ndimage import gaussian_filter, map_coordinates
from torch import Tensor

from sbi_lens.errors import InputError
from sbi_lens.imaging.mocks.realism import REACH, TEXELS
from sbi_lens.io.fits_files import planes_of, playing

MAX_IMAGES = 50_000


def read_source_images(patterns: Sequence[str]) -> tuple[Tensor, int]:
    """Textures of unit flux and unit half-light radius, and their checksum."""
    paths = []
    for pattern in patterns:
        if not (found := sorted(glob.glob(pattern))):  # noqa: PTH207
            raise InputError(f"realism.source_images: there is no file {pattern}.")
        paths += [(Path(name), Path(name).stat().st_mtime_ns) for name in found]
    if len(paths) > MAX_IMAGES:
        raise InputError(
            f"realism.source_images has over {MAX_IMAGES:,} files, which is the limit."
        )
    return _read(tuple(paths))


@lru_cache(maxsize=1)
def _read(paths: tuple[tuple[Path, int], ...]) -> tuple[Tensor, int]:
    planes = [plane for path, _ in paths for plane in playing(planes_of(path), "image", True)]
    if not planes:
        raise InputError(f"{paths[0][0]} holds no image of a galaxy.")
    textures = np.stack([_texture(plane.read().pixels, plane.path) for plane in planes])
    return torch.from_numpy(textures).float(), zlib.crc32(textures.tobytes())


def _texture(pixels: np.ndarray, path: Path) -> np.ndarray:
    """Noise is cleared away first, since it would be lensed as light."""
    pixels = np.nan_to_num(pixels, posinf=0.0, neginf=0.0)
    rim = np.concatenate([pixels[[0, -1]].ravel(), pixels[:, [0, -1]].ravel()])
    pixels = pixels - np.median(rim)
    light = pixels.clip(0) * (gaussian_filter(pixels, 1.5) > 0.6 * rim.std())
    if not light.any():
        raise InputError(f"{path} shows no galaxy above the noise at its rim.")
    places = np.indices(light.shape).reshape(2, -1)
    centre = np.average(places, 1, light.ravel())
    distances = np.hypot(*(places - centre[:, None]))
    radius = max(np.quantile(distances, 0.5, weights=light.ravel(), method="inverted_cdf"), 1.0)
    step = 2 * REACH * radius / TEXELS
    along = step * (np.arange(TEXELS) - (TEXELS - 1) / 2)
    grid = np.meshgrid(centre[0] + along, centre[1] + along, indexing="ij")
    texture = map_coordinates(gaussian_filter(light, 0.4 * step), grid, order=1)
    return texture / texture.sum()
