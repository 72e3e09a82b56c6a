"""A lens in rings around its centre, where its own light is smooth and its arcs stand out."""

import math
from functools import cache

import torch
from torch import Tensor, nn

from sbi_lens.imaging.network.stamps import compressed, sampled
from sbi_lens.runtime.columns import Columns

RINGS, ANGLES = 40, 96
_EVEN_WITHIN, _REACH = 9.0, 43.0  # pixels; beyond the first, rings are spaced in the logarithm
_OVERLAP, _SEAM = 8, -28  # angles that are shown twice, and the first one
_SOFTENING, _CLIPS = 2.0, (0.5, 0.25, 0.2)  # in the noise; in compressed light
_PLANES, CONDITIONS = 5, 2


def radii(device: torch.device) -> Tensor:
    steps = (torch.arange(RINGS, device=device) + 0.5) / RINGS
    return _EVEN_WITHIN * torch.sinh(steps * math.asinh(_REACH / _EVEN_WITHIN))


def ring_place(radius: Tensor) -> Tensor:
    """From 0 at the centre to 1 at the last ring's outer edge."""
    return torch.asinh(radius / _EVEN_WITHIN) / math.asinh(_REACH / _EVEN_WITHIN)


def in_rings(stamps: Columns, origin: Tensor, unit: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """As (lens, ring, angle): compressed light, its smooth part, and where it is known.

    The smooth part has the harmonics 0, 2 and 4 of each ring, fitted without what lies above them.
    """
    waves, projection = _harmonics(origin.device)
    reach = unit[:, None, None] * radii(origin.device)[:, None]
    x, y = (torch.addcmul(at[:, None, None], reach, waves[0, k]) for k, at in _parts(origin))
    light, known = sampled(stamps, x, y)
    light = compressed(light.div_(_SOFTENING))
    smooth = (light * known).sum(2, keepdim=True) / known.sum(2, keepdim=True).clamp(min=1)
    for clip in _CLIPS:
        kept = torch.addcmul(smooth, (light - smooth).clamp_(max=clip), known)
        smooth = kept @ projection.T @ projection
    return torch.lerp(smooth, light, known), smooth, known


def expanded(light: Tensor) -> Tensor:
    """From compressed light back to units of the noise."""
    grown = light.exp()
    return (grown - grown.reciprocal()).mul_(_SOFTENING / 2)


def planes_of(light: Tensor, smooth: Tensor, known: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """What the network sees, turned and mirrored to a standard pose; that turn, and that hand.

    The pose has the excess light's dipole along x, and its quadrupole leaning to positive angles.
    """
    waves, device = _harmonics(light.device)[0], light.device
    excess = light - smooth
    profile = (excess.clamp(min=0).square() * radii(device).clamp(max=15)[:, None]).sum(1)
    dipole, quadrupole = torch.view_as_complex((profile @ waves.flatten(0, 1).T).view(-1, 2, 2)).T
    steps = (dipole.angle() * (ANGLES / (2 * math.pi))).round()
    turn = torch.exp(2j * math.pi / ANGLES * steps)
    hand = 1 - 2 * ((quadrupole * turn.conj() ** 2).imag < 0).float()
    shown = steps[:, None] + hand[:, None] * (
        torch.arange(ANGLES + _OVERLAP, device=device) + _SEAM
    )
    order = shown.long().remainder(ANGLES)[:, None].expand(-1, RINGS, -1)
    across = (light - light.roll(ANGLES // 2, 2)).mul_(known).mul_(known.roll(ANGLES // 2, 2))
    planes = (
        light / 2 - 0.8,
        _tamed(3 * excess),
        compressed((expanded(light) - expanded(smooth)).div_(_SOFTENING)).mul_(0.7),
        _tamed(2 * across),
        known - 1,
    )
    stacked = torch.stack([plane.gather(2, order) for plane in planes], -1)
    return stacked.permute(0, 3, 1, 2), turn, hand


class PolarEmbedding(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        unit = 8 * max(round(width / 85), 1)
        self.first = nn.Conv2d(_PLANES, unit, 4, 2, padding=1, bias=False)
        self.rings = nn.Parameter(torch.zeros(unit, RINGS // 2, 1))
        self.conditions = nn.Linear(CONDITIONS, unit + width)
        self.near = nn.Sequential(
            nn.SiLU(), *_layer(unit, 2 * unit, 3, 2), *_layer(2 * unit, 2 * unit, 3, 1)
        )
        self.far = nn.Sequential(
            *_layer(2 * unit, 3 * unit, 3, 2), *_layer(3 * unit, unit + 8, 1, 1)
        )
        cells = RINGS // 8 * (ANGLES + _OVERLAP) // 8
        self.whole = nn.Linear((unit + 8) * cells + 2 * unit * RINGS // 4, width)

    def forward(self, planes: Tensor, conditions: Tensor) -> Tensor:
        early, late = self.conditions(conditions).tensor_split([len(self.rings)], 1)
        with torch.autocast("cuda", torch.bfloat16, enabled=planes.is_cuda):
            near = self.near(self.first(planes) + (self.rings + early[..., None, None]))
            features = torch.cat(
                [self.far(near).flatten(1), near.permute(0, 2, 3, 1).mean(2).flatten(1)], 1
            )
        return self.whole(features.float()) + late


def _layer(inputs: int, outputs: int, size: int, stride: int) -> list[nn.Module]:
    convolution = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)
    return [convolution, nn.BatchNorm2d(outputs), nn.SiLU()]


def _tamed(values: Tensor) -> Tensor:
    return values.div_(values.abs().add_(1).sqrt_())


def _parts(positions: Tensor) -> enumerate[Tensor]:
    return enumerate((positions.real, positions.imag))


@cache
def _harmonics(device: torch.device) -> tuple[Tensor, Tensor]:
    """The cosine and sine of the orders 1 and 2; and orthonormal rows for the orders 0, 2 and 4."""
    angles = 2 * math.pi / ANGLES * torch.arange(ANGLES, device=device)
    waves = torch.stack([torch.stack([(m * angles).cos(), (m * angles).sin()]) for m in (1, 2, 4)])
    even = torch.cat([torch.ones_like(angles)[None], math.sqrt(2) * waves[1:].flatten(0, 1)])
    return waves[:2], even / math.sqrt(ANGLES)
