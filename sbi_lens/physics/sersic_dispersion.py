"""The velocity dispersion of Sersic stars in any spherical mass, from that mass at five radii."""

import math
from functools import lru_cache

import torch
from torch import Tensor

from sbi_lens.physics.distances import GRAVITY
from sbi_lens.physics.jeans import LOG_ANGLES, Aperture, jeans_kernel
from sbi_lens.physics.mass.profile import Profile
from sbi_lens.physics.mass.stars import LOG_INDICES, stellar_shells
from sbi_lens.physics.tables import Axis, Table

POINTS = 5
_STEP = float(LOG_ANGLES[1] - LOG_ANGLES[0])
_LOG_SIZES = Axis(-24 * _STEP, 24 * _STEP, 49)  # ln(R_e / the aperture's width)
_LOG_INDICES = Axis(LOG_INDICES.low, LOG_INDICES.high, 16)
_ROUNDING = 0.03  # of ln of an aperture's proportions; it moves a dispersion by under 0.05%


def dispersion_rule(r_eff: Tensor, index: Tensor, apertures: Tensor, beta: float) -> Tensor:
    """(n, 2, POINTS): radii in arcsec, and weights of G M(<r) / r there.

    A row of `apertures` has an `Aperture`'s width, seeing, length (0 for a circle) and hole. The
    anisotropy `beta` is constant.
    """
    width = apertures[:, 0]
    shapes = torch.round(torch.log(apertures[:, 1:] / width[:, None] + 1e-30) / _ROUNDING)
    keys = (shapes.double() @ shapes.new_tensor([1e8, 1e4, 1], dtype=torch.float64)).long()
    size = torch.log(r_eff / width).clamp(_LOG_SIZES.low, _LOG_SIZES.high)
    rules = r_eff.new_empty(len(r_eff), 2, POINTS, dtype=torch.float32)
    for key in keys.unique().tolist():
        rows = (keys == key).nonzero()[:, 0]
        seeing, length, hole = (round(x, 9) for x in (_ROUNDING * shapes[rows[0]]).exp().tolist())
        table = _rules(Aperture(1.0, seeing, length or None, hole), beta, r_eff.device)
        rules[rows] = table(index[rows].log(), size[rows])
    return torch.stack([rules[:, 0].exp() * width[:, None].float(), rules[:, 1]], 1)


def aperture_dispersion(spherical: Profile, rule: Tensor, kpc_per_arcsec: Tensor) -> Tensor:
    """In km/s."""
    radii = rule[:, 0].T * kpc_per_arcsec
    return torch.sqrt(GRAVITY * (spherical.at(radii)[0] / radii * rule[:, 1].T).sum(0))


@lru_cache(maxsize=256)
def _rules(aperture: Aperture, beta: float, device: torch.device) -> Table:
    kernel = jeans_kernel(_light(), LOG_ANGLES.new_tensor([beta]), aperture.weights(), "constant")
    rule = _gauss_rule(LOG_ANGLES, kernel.clamp(min=0))
    return Table(rule, _LOG_INDICES, _LOG_SIZES, device=device)


@lru_cache(maxsize=1)
def _light() -> Tensor:
    """dL / d ln r, as (index, size, shell). Sizes step as shells do, and so only shift a row."""
    first = float(LOG_ANGLES[0]) - _LOG_SIZES.high
    span = first + _STEP * torch.arange(len(LOG_ANGLES) + _LOG_SIZES.size - 1).double()
    rows = [stellar_shells(span, math.exp(x)) for x in _LOG_INDICES.values().tolist()]
    return torch.stack(rows).clamp(min=1e-200).unfold(1, len(LOG_ANGLES), 1).flip(1)


def _gauss_rule(x: Tensor, weights: Tensor) -> Tensor:
    """POINTS places and weights with the same first 2 POINTS moments (Golub & Welsch 1969)."""
    total = weights.sum(-1, keepdim=True)
    vector, before, link = (weights / total).sqrt(), torch.zeros_like(weights), 0 * total
    diagonal, links = [], []
    for _ in range(POINTS):  # Lanczos's recurrence
        diagonal.append((x * vector**2).sum(-1, keepdim=True))
        rest = (x - diagonal[-1]) * vector - link * before
        links.append(link := rest.norm(dim=-1, keepdim=True))
        vector, before = rest / link, vector
    matrix = torch.cat(diagonal, -1).diag_embed() + torch.cat(links[:-1], -1).diag_embed(-1)
    places, vectors = torch.linalg.eigh(matrix)
    return torch.stack([places, total * vectors[..., 0, :] ** 2], -2)
