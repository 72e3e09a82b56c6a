"""What real lenses have beyond two Sersic profiles, drawn for a batch of scenes.

Fine structure is painted on a small canvas for each galaxy, its *texture*, which rays then sample.
"""

import math
from functools import cache

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import interpolate

from sbi_lens.runtime.columns import Columns, n_rows
from sbi_lens.runtime.random import Random
from sbi_lens.runtime.settings import Settings

TEXELS, REACH = 48, 4.0  # along a texture's side; half-light radii from its middle to its edge
NEIGHBOURS = 4
_PITCHES = 8


class Realism(Settings):
    """The [realism] section. A number from 0 to 1 is the share of lenses with that feature."""

    clumps: int = Field(6, ge=0, le=30)  # at most, in a source
    spirals: float = Field(0.3, ge=0, le=1)
    second_sources: float = Field(0.25, ge=0, le=1)
    source_images: tuple[str, ...] = ()  # FITS files or patterns, in place of those three
    discs: float = Field(0.7, ge=0, le=1)  # a second, twisted part of the lens's light
    spiral_lenses: float = Field(0.1, ge=0, le=1)
    multipoles: float = Field(0.008, ge=0, le=0.05)  # each component, over the Einstein radius
    satellites: float = Field(0.15, ge=0, le=1)
    neighbours: float = Field(1.2, ge=0, le=NEIGHBOURS)  # their mean number
    masks: float = Field(0.4, ge=0, le=1)
    plain: float = Field(0.0, ge=0, le=1)  # lenses with none of the above
    mass_follows_light: float = Field(0.0, ge=0, le=1)  # in its shape, with a scatter
    scaled: bool = False  # whether the prior's lengths are in Einstein radii

    def scenes(self, drawn: Columns, random: Random) -> Columns:
        """A prior's scenes, with all that bends light. `rich` is 0 for a plain one."""
        n, ring, scene = n_rows(drawn), drawn["theta_e"], dict(drawn)
        scene["rich"] = rich = _chance(1 - self.plain, n, random)
        if self.scaled:
            scene |= {k: drawn[k] * ring for k in ("source_x", "source_y", "light_radius")}
            scene["host_radius"] = drawn["host_radius"] * ring.sqrt()
        follows = _chance(self.mass_follows_light, n, random) * rich
        for part in ("e1", "e2"):
            along = 0.85 * drawn[f"light_{part}"] + 0.45 * drawn[part]
            scene[part] = torch.lerp(drawn[part], along.clamp(-0.45, 0.45), follows)
        waves = self.multipoles * ring * rich * random.normal(4, n)
        scene |= dict(zip(("m3_cos", "m3_sin", "m4_cos", "m4_sin"), waves, strict=True))
        place = ring * _between(0.7, 2.2, random, n) * _direction(random, n)
        weight = _chance(self.satellites, n, random) * rich * _between(0.03, 0.2, random, n)
        return scene | {
            "satellite1_theta_e": weight * ring,
            "satellite1_x": drawn["center_x"] + place.real,
            "satellite1_y": drawn["center_y"] + place.imag,
        }

    def light(self, scene: Columns, images: Tensor | None, reach: float, random: Random) -> Columns:
        """The further columns of `RealisticCamera`, and a `mask`. `reach` is half a side."""
        n, rich = n_rows(scene), scene["rich"]
        disc = _chance(self.discs, n, random) * rich * _between(0.1, 0.6, random, n)
        shape = torch.complex(scene["light_e1"], scene["light_e2"]) * _between(0.6, 1.7, random, n)
        shape = shape + 0.05 * torch.complex(*random.normal(2, n))
        shape = shape / (shape.abs() / 0.65).clamp(min=1)
        found = {
            "disc_share": disc,
            "disc_radius": scene["light_radius"] * _between(0.4, 2.0, random, n),
            "disc_index": _between(0.6, 2.0, random, n),
            "disc_e1": shape.real,
            "disc_e2": shape.imag,
            "lens_texture": self._lens_texture(rich, random),
        }
        found |= self._source(rich, images, random) | self._neighbours(scene, reach, random)
        return found | {"mask": self._mask(scene, found["neighbours"], reach, random)}

    def _source(self, rich: Tensor, images: Tensor | None, random: Random) -> Columns:
        """A texture holds a share of the source's flux, and the Sersic profile has the rest."""
        n, turn = len(rich), _direction(random, len(rich))
        found = {"host_turn_x": turn.real, "host_turn_y": turn.imag}
        if images is not None:
            chosen = images.to(rich.device)[(len(images) * random.uniform(n)).long()]
            return found | {"host_texture": chosen * rich[:, None, None], "host_share": 1 - rich}
        count = self.clumps + 2  # the last two are the core and the halo of a second source
        flux = _between(0.01, 0.2, random, n, count) * (
            random.uniform(n, count) < random.uniform(n, 1)
        )
        width, places = _between(0.09, 0.3, random, n, count), 0.9 * random.normal(2, n, count)
        second = _chance(self.second_sources, n, random) * _between(0.05, 0.5, random, n)
        flux[:, -2:], width[:, -1] = second[:, None] / 2, 2.5 * width[:, -2]
        places[..., -2:] = (5 * random.uniform(2, n, 1) - 2.5).float()
        arms = _chance(self.spirals, n, random) * _between(0.3, 0.9, random, n)
        total = flux.sum(1) + arms
        scale = rich / (total / 0.9).clamp(min=1)
        along = _axis(rich.device) - places[..., None]
        x, y = torch.exp(-0.5 * (along / width[..., None]).square().clamp(max=40))
        weights = flux * scale[:, None] / (x.sum(2) * y.sum(2) + 1e-6)
        spirals = _patterns(rich.device)[0][(_PITCHES * random.uniform(n)).long()]
        texture = (spirals * (arms * scale)[:, None, None]).baddbmm_(y.mT * weights[:, None], x)
        return found | {"host_texture": texture, "host_share": 1 - total * scale}

    def _lens_texture(self, rich: Tensor, random: Random) -> Tensor:
        """The relative departure from smooth light: mottling, boxiness, and any arms."""
        n, (_, waves, boxy) = len(rich), _patterns(rich.device)
        mottled = interpolate(random.normal(n, 1, 12, 12), TEXELS, mode="bicubic")[:, 0]
        arms = _chance(self.spiral_lenses, n, random) * _between(0.1, 0.5, random, n)
        texture = mottled * (_between(0.003, 0.03, random, n) + arms / 4)[:, None, None]
        texture += waves[(_PITCHES * random.uniform(n)).long()] * arms[:, None, None]
        return texture.addcmul_(boxy, 0.015 * random.normal(n, 1, 1)).mul_(rich[:, None, None])

    def _neighbours(self, scene: Columns, reach: float, random: Random) -> Columns:
        """(scene, neighbour, 6): x, y, flux over the lens's, radius, e1 and e2. The first is the
        satellite's own light."""
        n, ring = n_rows(scene), scene["theta_e"][:, None]
        there = (
            _chance(self.neighbours / NEIGHBOURS, (n, NEIGHBOURS), random) * scene["rich"][:, None]
        )
        x, y = reach * (2 * random.uniform(2, n, NEIGHBOURS).float() - 1)
        flux = there * _between(3e-4, 0.1, random, n, NEIGHBOURS) * (torch.hypot(x, y) > 0.5 * ring)
        weight = scene["satellite1_theta_e"][:, None] / ring
        x, y, flux = (
            torch.cat(parts, 1)
            for parts in (
                (scene["satellite1_x"][:, None], x),
                (scene["satellite1_y"][:, None], y),
                (weight**2 * _between(0.3, 2.0, random, n, 1), flux),
            )
        )
        radius = _between(0.3, 1.3, random, n, NEIGHBOURS + 1) * flux.clamp(min=1e-3) ** 0.3
        shape = (0.17 * random.normal(2, n, NEIGHBOURS + 1)).clamp(-0.5, 0.5)
        return {"neighbours": torch.stack([x, y, flux, radius, *shape], 2)}

    def _mask(self, scene: Columns, neighbours: Tensor, reach: float, random: Random) -> Tensor:
        """(scene, circle, 3): x, y and a radius, which is negative to mask the outside."""
        n, ring = n_rows(scene), scene["theta_e"]
        masked = _chance(self.masks, n, random) * scene["rich"]
        x, y, flux, radius = neighbours[..., :4].unbind(2)
        holes = 2.5 * radius * (flux > 0) * _chance(0.8, tuple(flux.shape), random) + 0.15 * (
            flux > 0
        )
        arcs = ring + torch.hypot(scene["source_x"], scene["source_y"])
        outside = -(arcs * _between(1.15, 2.2, random, n) + 0.2).clamp(max=2 * reach)
        core = _chance(0.3, n, random) * ring * _between(0.08, 0.35, random, n)
        own = torch.stack([outside * _chance(0.7, n, random), core], 1)
        centre = [scene[f"center_{axis}"][:, None].expand(-1, 2) for axis in "xy"]
        circles = [torch.cat(parts, 1) for parts in zip((x, y, holes), (*centre, own), strict=True)]
        return torch.stack([*circles[:2], circles[2] * masked[:, None]], 2)


def _chance(share: float, shape: int | tuple[int, ...], random: Random) -> Tensor:
    return (random.uniform(*([shape] if isinstance(shape, int) else shape)) < share).float()


def _between(low: float, high: float, random: Random, *shape: int) -> Tensor:
    """Uniform in the logarithm."""
    return low * torch.exp(math.log(high / low) * random.uniform(*shape)).float()


def _direction(random: Random, n: int) -> Tensor:
    angle = 2 * math.pi * random.uniform(n).float()
    return torch.complex(angle.cos(), angle.sin())


def _axis(device: torch.device) -> Tensor:
    """The texels' centres, in half-light radii."""
    return REACH * (2 * torch.arange(TEXELS, device=device) + 1 - TEXELS) / TEXELS


@cache
def _patterns(device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """For each pitch: an exponential disc of unit flux with two arms, and the arms alone. And a
    fourfold wave."""
    x, y = _axis(device), _axis(device)[:, None]
    radius, angle = torch.hypot(x, y), torch.atan2(y, x)
    winding = torch.linspace(-7, 7, _PITCHES, device=device)[:, None, None]
    waves = torch.cos(2 * angle - winding * radius.log()) * torch.tanh(2 * radius) ** 2
    discs = torch.exp(-1.678 * radius) * (1 + waves) ** 2
    return discs / discs.sum((1, 2), keepdim=True), waves, torch.cos(4 * angle)
