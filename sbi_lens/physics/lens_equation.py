"""Every image of a point source behind a power law with shear.

Along each direction from the centre, one radius satisfies the radial part of the lens equation.
What is left is a smooth function of the angle alone, whose roots can all be bracketed.
"""

import math

import torch
from torch import Tensor

from sbi_lens.physics.mass.power_law import MASS, Lens, Rays, galaxy_deflection, power, squared

MAX_IMAGES = 4

_FIRST_CELLS, _FINER_CELLS, _LEVELS = 32, 8, 6
_FIRST_ANGLE = 0.1234  # off the axes, where symmetric lenses put their images
_RADIAL_STEPS, _NEWTON_STEPS = 4, 6
_FLAT = 1e-13  # arcsec; a bend below this is rounding
_TOLERANCE, _SAME_IMAGE = 1e-8, 1e-7  # arcsec, in the source and the image plane


def find_images(lens: Lens, source: Tensor) -> tuple[Tensor, Tensor]:
    """Complex positions in order of arrival, padded with NaN, and how many images there are.

    The central image of a slope below 2 is left out. The positions have at least four columns, and
    more if a lens in the batch has more images.
    """
    lens, source = {name: lens[name].double() for name in MASS}, source.to(torch.complex128)
    rows, angle = _bracket(lens, source)
    lens, target = {name: values[rows] for name, values in lens.items()}, source[rows, None]
    position = torch.polar(_tangential_miss(lens, target, angle)[1], angle)
    for _ in range(_NEWTON_STEPS):
        step = Rays(lens, position).step_to(target)
        position = position + step * (0.25 * squared(position) / squared(step)).sqrt().clamp(max=1)
    rays = Rays(lens, position)
    central = (rays.magnification > 0) & (rays.convergence > 1)
    found = ((squared(rays.source - target) < _TOLERANCE**2) & ~central)[:, 0]
    arrival = rays.fermat_potential(target)
    return _collect(rows[found], position[found, 0], arrival[found, 0], len(source))


def _tangential_miss(lens: Lens, source: Tensor, angle: Tensor) -> tuple[Tensor, Tensor]:
    """How far a ray misses sideways at the radius where it has no radial miss; and that radius.

    With the shear moved to the other side, the equation is source = r u - r^(2 - gamma) a(u).
    """
    direction = torch.complex(angle.cos(), angle.sin())
    alpha = torch.complex(*galaxy_deflection(lens, direction.real, direction.imag)[:2])
    shear = torch.complex(lens["gamma1"], lens["gamma2"])[:, None]
    frame = direction.conj() / (1 - squared(shear))
    alpha, source = ((z + shear * z.conj()) * frame for z in (alpha, source))
    pull, offset, t = alpha.real.contiguous(), source.real.contiguous(), lens["gamma"][:, None] - 1

    # In units of the ring's radius, u - u^(1 - t) = offset. Below a slope of 2 the left side turns
    # back, and the floor keeps to its outer branch.
    zero = torch.zeros_like(t)
    ring = power(pull, 1 / t, zero)
    offset, floor = offset / ring, ((1 - t).clamp(min=0) ** (1 / t) * 1.001).clamp(min=1e-6)
    u = (1 + offset / t).clamp(min=0.3).maximum(floor)
    for _ in range(_RADIAL_STEPS):
        bent = power(u, 1 - t, zero)
        newton = u - (u - bent - offset) / (1 - (1 - t) * bent / u)
        u = newton.maximum(u / 5).maximum(floor)
    radius = u * ring
    return source.imag + power(radius, 1 - t, zero) * alpha.imag, radius


def _bracket(lens: Lens, source: Tensor) -> tuple[Tensor, Tensor]:
    """The row and the approximate angle of every root.

    A cell is divided until the function's bend shows that it holds either one root or none.
    """
    rows = torch.arange(len(source), device=source.device)
    start = torch.full_like(source.real, _FIRST_ANGLE)
    width, cells = 2 * math.pi, _FIRST_CELLS
    found_rows, found_angles = [], []
    for level in range(_LEVELS):
        width /= cells
        edges = start[:, None] + width * torch.arange(-1, cells + 2, device=start.device).double()
        part = {name: values[rows] for name, values in lens.items()}
        miss = _tangential_miss(part, source[rows, None], edges)[0]
        bends = miss.diff(2).abs()
        bend = 2 * torch.maximum(bends[:, :-1], bends[:, 1:])
        left, right = miss[:, 1:-2], miss[:, 2:-1]
        crosses = (left < 0) != (right < 0)
        clearance = torch.where(crosses, (right - left).abs() / 4, left.abs().minimum(right.abs()))
        unsure = (clearance < bend / 4) & (bend > _FLAT) & (level < _LEVELS - 1)
        at, cell = (crosses & ~unsure).nonzero(as_tuple=True)
        found_rows.append(rows[at])
        share = left[at, cell] / (left[at, cell] - right[at, cell])
        found_angles.append(edges[at, cell + 1] + width * share)
        at, cell = unsure.nonzero(as_tuple=True)
        rows, start, cells = rows[at], edges[at, cell + 1], _FINER_CELLS
        if not len(rows):
            break
    return torch.cat(found_rows), torch.cat(found_angles)[:, None]


def _collect(rows: Tensor, position: Tensor, arrival: Tensor, n: int) -> tuple[Tensor, Tensor]:
    order = arrival.argsort()
    order = order[rows[order].argsort(stable=True)]
    rows, position = rows[order], position[order]
    new = torch.ones_like(rows, dtype=torch.bool)
    new[1:] = (rows.diff() != 0) | (squared(position.diff()) > _SAME_IMAGE**2)
    rows, position = rows[new], position[new]
    counts = torch.bincount(rows, minlength=n)
    slot = torch.arange(len(rows), device=rows.device) - (counts.cumsum(0) - counts)[rows]
    images = position.new_full((n, max(MAX_IMAGES, int(counts.max()))), complex(math.nan, math.nan))
    images[rows, slot] = position
    return images, counts
