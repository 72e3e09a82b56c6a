"""The lens equation for any sum of masses, by tiling the image plane with triangles.

A triangle whose corners land around the source holds an image. Tiles lie on a polar grid about
each mass, and so shrink towards its cusp. `lens_equation` is the fast case, for one power law.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

Landing = Callable[[Tensor], Tensor]  # complex positions of any shape, to the source plane

_RINGS, _SPOKES, _INNERMOST = 72, 72, 1e-3  # the last in arcsec
_OVERHANG = 0.35  # tiles also count where the source is just outside: folds bend their edges
_NEWTON_STEPS, _NUDGE = 16, 1e-6
_TOLERANCE, _SAME_IMAGE = 1e-8, 1e-5  # arcsec, in the source and the image plane


def images_of(
    landing: Landing, source: complex, centres: Tensor, reach: float
) -> tuple[Tensor, Tensor]:
    """Images within `reach` of a centre, from the outermost, and their signed magnifications.

    Maxima of the arrival time, the faint images at each mass's very centre, are left out.
    """
    even = torch.linspace(0, 1, _RINGS, dtype=torch.float64, device=centres.device)[:, None]
    angles = 2 * math.pi / _SPOKES * (torch.arange(_SPOKES + 1, device=centres.device) + 0.3)
    corners = centres[:, None, None] + (_INNERMOST + reach * even**2.5) * torch.exp(1j * angles)
    tiles, landed = _triangles(corners), _triangles(landing(corners) - source)
    areas = (landed.roll(1, 0).conj() * landed.roll(2, 0)).imag
    shares = areas / areas.sum(0)  # barycentric coordinates of the source
    position = (shares * tiles).sum(0)[shares.amin(0) > -_OVERHANG]
    for _ in range(_NEWTON_STEPS if len(position) else 0):
        miss, (along, across) = source - landing(position), derivatives(landing, position)
        step = (along.conj() * miss - across * miss.conj()) / _determinant(along, across)
        room = 0.5 * (position[:, None] - centres).abs().amin(1)
        position = position + step * (room / step.abs()).clamp(max=1).nan_to_num(0.0)
    along, across = derivatives(landing, position)
    magnification = 1 / _determinant(along, across)
    central = (magnification > 0) & (along.real < 0)
    found = ((landing(position) - source).abs() < _TOLERANCE) & ~central
    position, magnification = position[found], magnification[found]
    order = (position - centres[0]).abs().argsort(descending=True)
    repeated = ((position[order, None] - position[order]).abs() < _SAME_IMAGE).tril(-1).any(1)
    return position[order[~repeated]], magnification[order[~repeated]]


def derivatives(landing: Landing, position: Tensor) -> tuple[Tensor, Tensor]:
    """d beta / dz = 1 - convergence, and d beta / dz* = -shear, by central differences."""
    right, left, up, down = landing(torch.stack([position + _NUDGE * s for s in (1, -1, 1j, -1j)]))
    along_x, along_y = (right - left) / (4 * _NUDGE), (up - down) / (4 * _NUDGE)
    return along_x - 1j * along_y, along_x + 1j * along_y


def _determinant(along: Tensor, across: Tensor) -> Tensor:
    return along.abs() ** 2 - across.abs() ** 2


def _triangles(corners: Tensor) -> Tensor:
    """From (grids, rings, spokes) to (3, triangles)."""
    inner, outer = corners[:, :-1], corners[:, 1:]
    halves = [
        torch.stack([inner[..., :-1], other, outer[..., 1:]])
        for other in (inner[..., 1:], outer[..., :-1])
    ]
    return torch.cat(halves, 1).flatten(1)
