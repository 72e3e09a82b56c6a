"""Renders scenes that have the further light of `Realism`."""

import math

import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from sbi_lens.imaging.mocks.realism import REACH, TEXELS
from sbi_lens.imaging.model.camera import Camera
from sbi_lens.imaging.model.mass import Mass
from sbi_lens.imaging.model.scene import galaxy, point
from sbi_lens.physics.light.sersic import Sersic, counts
from sbi_lens.physics.mass.power_law import linear, per_row
from sbi_lens.runtime.columns import Columns

_CORE = 0.3  # of the rays' spacing: a coarse rendering takes a cusp to be flat within this


class RealisticCamera(Camera):
    def _lens_light(self, scene: Columns, x: Tensor, y: Tensor) -> Tensor:
        flux, share = counts(scene["light_mag"], self.zero_point), scene["disc_share"]
        centre = per_row(point(scene, "center") + point(scene, "light"), x)
        u, v = x - centre.real, y - centre.imag
        light = self._profile(scene, "light", flux * (1 - share)).brightness(u, v)
        light += self._profile(scene, "disc", flux * share + 1e-20).brightness(u, v)
        turn = point(scene, "host_turn").conj()
        light.addcmul_(light, _painted(scene, "lens_texture", "light", turn, u, v))
        for at_x, at_y, relative, radius, e1, e2 in scene["neighbours"].permute(1, 2, 0):
            # Plummer's profile, (1 + r^2)^-2, has a galaxy's wings and needs no exponential.
            radius = torch.sqrt(radius**2 + self.spacing**2 / 4)
            scale = 1 / (radius**2 * (1 - e1**2 - e2**2))
            a, b, c = (
                per_row(scale * k, x)
                for k in ((1 - e1) ** 2 + e2**2, -4 * e2, (1 + e1) ** 2 + e2**2)
            )
            u, v = x - per_row(at_x, x), y - per_row(at_y, y)
            fall = torch.addcmul(1 + a * u * u, b * u, v).add_(c * v * v)
            light.addcdiv_(per_row(flux * relative / (math.pi * radius**2), x), fall.mul_(fall))
        return light

    def _host_light(self, scene: Columns, x: Tensor, y: Tensor) -> Tensor:
        source, flux = (
            per_row(point(scene, "source"), x),
            counts(scene["host_mag"], self.zero_point),
        )
        x, y = Mass.of(scene).shoot(scene, x, y)
        x, y = x.sub_(source.real), y.sub_(source.imag)
        texture = _painted(scene, "host_texture", "host", point(scene, "host_turn"), x, y)
        per_area = flux / (2 * REACH * scene["host_radius"] / TEXELS) ** 2
        smooth = self._profile(scene, "host", flux * scene["host_share"] + 1e-20)
        return smooth.brightness(x, y).addcmul_(texture, per_row(per_area, x))

    def _profile(self, scene: Columns, name: str, flux: Tensor) -> Sersic:
        shape = galaxy(scene | {f"{name}_mag": flux}, name, self.zero_point)
        return Sersic(flux, shape.radius, shape.index, shape.e1, shape.e2, core=self._core)

    @property
    def _core(self) -> float:
        return 1e-4 if self._accurate else _CORE * self.spacing


def _painted(scene: Columns, texture: str, name: str, turn: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """A texture at offsets from its galaxy's centre: turned, then stretched as that galaxy is."""
    e1, e2, radius = (scene[f"{name}_{part}"] for part in ("e1", "e2", "radius"))
    turn = turn / (REACH * radius * torch.sqrt(1 - e1**2 - e2**2))
    along_x, along_y = (
        per_row(turn * step, x) for step in (torch.complex(1 - e1, -e2), torch.complex(-e2, 1 + e1))
    )
    places = [linear(x, y, along_x.real, along_y.real), linear(x, y, along_x.imag, along_y.imag)]
    grid = torch.stack(places, -1).view(len(x := places[0]), 1, -1, 2)
    return grid_sample(scene[texture][:, None], grid, align_corners=False).view_as(x)
