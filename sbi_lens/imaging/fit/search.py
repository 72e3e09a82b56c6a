"""A global search for the lens, which needs no guess.

Thousands of isothermal lenses trace what the foreground leaves back to the source plane. There a
matched filter scores one round source at every place at once.
"""

import math

import torch
from torch import Tensor

from sbi_lens.imaging.data.cutout import Cutout
from sbi_lens.imaging.data.noise import PixelNoise
from sbi_lens.imaging.model.mass import Mass
from sbi_lens.physics.light.gaussians import along_axis
from sbi_lens.runtime.columns import Columns, take

_RADIUS_STEP, _CELL = 0.6, 0.7  # pixels, in the Einstein radius and in the source plane
_SIZES = (0.7, 1.4, 2.8)  # of the sources, in pixels
_FARTHEST = 0.85  # Einstein radii; beyond 1 a source has one image
_SHAPE_STEP, _SHAPE_RINGS = 0.075, 3


def _shapes(light: complex) -> list[tuple[complex, complex]]:
    """Ellipticities and shears, in rings about the light's own shape. Shear takes half the step."""
    steps = [0j]
    for ring in range(1, _SHAPE_RINGS + 1):
        count = min(6 * ring, 14)
        turns = (2 * math.pi * (n + ring / 2) / count for n in range(count))
        steps += [_SHAPE_STEP * ring * complex(math.cos(a), math.sin(a)) for a in turns]
    return [(0.75 * light + step / 2, -step / 4) for step in steps]


def search(
    cutout: Cutout,
    noise: PixelNoise,
    centre: complex,
    light_shape: complex,
    radii: tuple[float, float],
    guess: float | None,
    most: int,
) -> Columns:
    """The best lenses and sources that differ from each other, and the best for any guess."""
    pixel, device = cutout.pixel_scale, cutout.image.device
    weighted = noise.weigh(noise.whiten(cutout.image)).flatten()[noise.used]
    values = torch.stack([weighted, noise.sigma.flatten()[noise.used] ** -2])
    position = cutout.registration.to_shared({}, cutout.grid.flatten()[noise.used]) - centre
    x, y = position.real[None], position.imag[None]

    shape, shear = torch.tensor(_shapes(light_shape), device=device).T
    zero = torch.zeros_like(shape.real)
    lenses = {"e1": shape.real, "e2": shape.imag, "gamma1": shear.real, "gamma2": shear.imag}
    lenses |= {"gamma": zero + 2, "center_x": zero, "center_y": zero}
    # An isothermal lens deflects in proportion to its Einstein radius.
    once, twice = (torch.stack(Mass().shoot(lenses | {"theta_e": zero + n}, x, y)) for n in (1, 2))
    unbent, bend = 2 * once - twice, twice - once
    unlikely = (shape - shape[0]).abs() / (_SHAPE_STEP * _SHAPE_RINGS / 2)

    found, edge = [], float(position.abs().quantile(0.98))
    tried = [radii[0]]
    while tried[-1] < min(radii[1], edge):
        tried.append(tried[-1] + max(_RADIUS_STEP * pixel, 0.04 * tried[-1]))
    for theta_e in (*tried, *[guess or 0.0] * bool(guess)):
        landed = unbent.add(bend, alpha=theta_e)
        # A source further out would have its outer image beyond the pixels.
        farthest = min(_FARTHEST * theta_e, max(edge - theta_e, pixel))
        score, source, size = _best_sources(landed, values, farthest, pixel)
        found.append(
            lenses
            | {"theta_e": zero + theta_e, "score": score * (1 - 0.06 * unlikely**2)}
            | {"source_x": source.real, "source_y": source.imag, "source_size": 1.8 * size}
        )
    every = {name: torch.cat([part[name] for part in found]) for name in found[0]}
    every |= {
        "center_x": every["center_x"] + centre.real,
        "center_y": every["center_y"] + centre.imag,
    }
    guessed = [len(tried) * len(zero) + int(found[-1]["score"].argmax())] * bool(guess)
    return take(every, torch.tensor(_distinct(every, most) + guessed, device=device))


def _best_sources(
    landed: Tensor, values: Tensor, farthest: float, pixel: float
) -> tuple[Tensor, Tensor, Tensor]:
    """For each lens, the squared signal to noise of its best source, and that one's place and size.

    `landed` is (2, lenses, pixels), and `values` holds each pixel's C^-1 d and its 1 / sigma^2.
    """
    cell = max(_CELL * pixel, farthest / 20)
    half = math.ceil((farthest + 2 * pixel) / cell) + 1
    side = 2 * half + 1
    column, row = (landed / cell + (half + 0.5)).clamp_(0, side - 1).long()
    cells = (row * side + column).expand(2, -1, -1)
    sums = values.new_zeros(2, landed.shape[1], side**2)
    sums.scatter_add_(2, cells, values[:, None].expand_as(cells))
    match, information = sums.unflatten(2, (side, side))[..., 1:-1, 1:-1]  # the rim has the rest
    nodes = cell * torch.arange(1 - half, half).to(values)
    places = nodes + 1j * nodes[:, None]
    scores = []
    for size in _SIZES:
        blur = along_axis(nodes, nodes, size * pixel)
        signal, square = (blur @ match @ blur).clamp_(min=0), blur.square()
        scores.append(signal.square_() / (square @ information @ square).add_(values[1].median()))
    score, best = (torch.stack(scores, 1) * (places.abs() < farthest)).flatten(1).max(1)
    sizes = values.new_tensor(_SIZES)[best // places.numel()] * pixel
    return score, places.flatten()[best % places.numel()], sizes


def _distinct(lenses: Columns, most: int) -> list[int]:
    score, chosen = lenses["score"].clone(), list[int]()
    source, shape = (
        torch.complex(lenses[a], lenses[b]) for a, b in (("source_x", "source_y"), ("e1", "e2"))
    )
    while len(chosen) < most and score.max() >= 0:
        chosen.append(best := int(score.argmax()))
        radius = lenses["theta_e"][best]
        apart = ((lenses["theta_e"] / radius).log() / 0.09) ** 2
        apart += ((source - source[best]).abs() / (0.3 * radius)) ** 2
        apart += ((shape - shape[best]).abs() / 0.2) ** 2
        score[apart < 1] = -1
    return chosen
