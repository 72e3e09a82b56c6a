"""The picture of a lens that only a network has seen."""

import math

import torch
from torch.nn.functional import grid_sample

from sbi_lens.imaging.fit.pictures import curves
from sbi_lens.imaging.model.scene import point
from sbi_lens.imaging.network.polar import ANGLES, expanded, in_rings, ring_place
from sbi_lens.runtime.columns import Columns, to_device
from sbi_lens.runtime.devices import CPU

_REACH, _LEAST_HALF, _MOST_HALF = 2.2, 20, 42  # Einstein radii; pixels


def network_picture(stamp: Columns, scene: Columns) -> tuple[Columns, complex]:
    """For one row: `data` around the lens, its smooth part as `lens`, and the model's curves. And
    the position of their middle."""
    scale, pixels = stamp["pixel_scale"].item(), stamp["pixels"][0]
    centre, middle = (
        (point(scene, "center") + point(scene, "light")).to(torch.complex64),
        point(stamp, "middle"),
    )
    y, x = (scale * (torch.arange(n).to(pixels) - (n - 1) / 2) for n in pixels.shape)
    grid = middle + x + 1j * y[:, None]
    half = min(max(_REACH * scene["theta_e"].item() / scale, _LEAST_HALF), _MOST_HALF)
    near = (torch.view_as_real(grid - centre).abs() <= half * scale).unbind(-1)
    window = (near[1][:, 0] | ~near[1].any()).nonzero(), (near[0][0] | ~near[0].any()).nonzero().T
    grid, pixels = grid[window], pixels[window]
    smooth = in_rings(stamp, centre, stamp["pixel_scale"])[1]
    smooth = torch.cat([smooth, smooth[..., :1]], 2)[None]
    turns = (grid - centre).angle().remainder(2 * math.pi) / (2 * math.pi)
    places = torch.stack(
        [(turns * ANGLES + 0.5) / (ANGLES + 1), ring_place((grid - centre).abs() / scale)], -1
    )
    lens = grid_sample(smooth, 2 * places[None] - 1, padding_mode="border", align_corners=False)
    arrays = {"data": pixels.nan_to_num(0.0), "lens": expanded(lens[0, 0]), "used": ~pixels.isnan()}
    return to_device(arrays, CPU) | curves(scene), complex(grid.mean())
