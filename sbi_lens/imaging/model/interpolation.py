"""Moves light by fractions of a sample."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

_SINC_REACH = 6  # samples


def shares(places: Tensor, size: int, accurate: bool) -> Tensor:
    """How a point at each place is shared among `size` nodes: by a windowed sinc, or linearly."""
    reach, places = _SINC_REACH if accurate else 1, places[..., None]
    nodes = places.floor() + torch.arange(1 - reach, reach + 1, device=places.device)
    distance = nodes - places
    if accurate:
        weights = distance.sinc() * torch.cos(math.pi / (2 * reach) * distance) ** 2
        weights /= weights.sum(-1, keepdim=True)
    else:
        weights = 1 - distance.abs()
    on_grid = nodes.nan_to_num(-1.0).clamp(0, size - 1)
    spread = places.new_zeros(*places.shape[:-1], size)
    return spread.scatter_add_(-1, on_grid.long(), weights * (on_grid == nodes))


def stars(kernel: Tensor, rows: Tensor, columns: Tensor, shape: tuple[int, int]) -> Tensor:
    """Copies of a kernel of unit sum, centred at places of shape (scenes, points), on a grid.

    Its square root is what is interpolated. Interpolating a barely sampled PSF itself makes its
    core ring far into its wings, at many times their noise.
    """
    floor = (-kernel.amin((-2, -1), keepdim=True)).clamp(min=0).sqrt()
    root = (kernel + floor**2).clamp(min=0).sqrt() - floor
    size = kernel.shape[-1]
    moved = _shift(rows, size) @ root[:, None] @ _shift(columns, size).mT
    moved = moved * (moved + 2 * floor[:, None])
    moved /= moved.sum((-2, -1), keepdim=True)

    # One node on every side takes all that falls off the grid.
    offsets = torch.arange(size, device=rows.device) - size // 2 + 1
    along_y, along_x = (
        (places.round()[..., None] + offsets).clamp(0, n + 1).long()
        for places, n in zip((rows, columns), shape, strict=True)
    )
    nodes = along_y[..., None] * (shape[1] + 2) + along_x[..., None, :]
    grid = moved.new_zeros(*rows.shape, (shape[0] + 2) * (shape[1] + 2))
    grid.scatter_(-1, nodes.flatten(-2), moved.flatten(-2))
    return grid.unflatten(-1, (shape[0] + 2, -1))[..., 1:-1, 1:-1]


def coarse_stars(kernel: Tensor, rows: Tensor, columns: Tensor, shape: tuple[int, int]) -> Tensor:
    """As `stars`, for one kernel that is interpolated linearly."""
    height, width = shape[0] + 1, shape[1] + 1
    padded = pad(kernel[0], (width, width, height, height))
    windows = padded.unfold(0, height, 1).unfold(1, width, 1)
    top, left = (
        (n + kernel.shape[-1] // 2 - 1 - places.floor()).clamp(0, most - 1).long()
        for places, n, most in zip((rows, columns), (height, width), windows.shape, strict=False)
    )
    moved = windows[top, left]
    moved = moved[..., 1:, :].lerp(moved[..., :-1, :], (rows % 1)[..., None, None])
    return moved[..., 1:].lerp(moved[..., :-1], (columns % 1)[..., None, None])


def _shift(places: Tensor, size: int) -> Tensor:
    """The matrices that move `size` samples by each place's fraction of a sample."""
    taps = shares(size - 1 + places - places.round(), 2 * size - 1, accurate=True)
    return taps.unfold(-1, size, 1).flip(-1)
