"""How a network looks at a lens: from where, how closely, and which way up.

Lensing has no scale or direction of its own, so each lens is shown in whichever are simplest.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from sbi_lens.imaging.model.scene import SHAPES, as_columns, point
from sbi_lens.runtime.columns import Columns

_SIZES = ("theta_e", "light_radius", "host_radius")
_SPINS = {(f"{name}_x", f"{name}_y"): 1 for name in ("center", "source", "light")}
_SPINS |= dict.fromkeys(SHAPES.values(), 2)


class View(NamedTuple):
    """A position z in the view is at origin + zoom turn z, with z mirrored first if `hand` is -1.

    Each field has the shape (lens, 1), and scenes have the shape (lens, draw).
    """

    origin: Tensor
    zoom: Tensor
    turn: Tensor
    hand: Tensor
    dimming: Tensor  # magnitudes added for the network

    def to_network(self, scene: Columns) -> Columns:
        centre = as_columns("center", point(scene, "center") - self.origin)
        turn = torch.complex(self.turn.real, -self.hand * self.turn.imag)
        return _changed(scene | centre, 1 / self.zoom, turn, self.hand, self.dimming)

    def from_network(self, scene: Columns) -> Columns:
        scene = _changed(scene, self.zoom, self.turn, self.hand, -self.dimming)
        return scene | as_columns("center", point(scene, "center") + self.origin)


def _changed(scene: Columns, zoom: Tensor, turn: Tensor, hand: Tensor, dimming: Tensor) -> Columns:
    found = {name: zoom * scene[name] for name in _SIZES if name in scene}
    found |= {name: values + dimming for name, values in scene.items() if name.endswith("_mag")}
    factors = {1: zoom * turn, 2: turn * turn}
    for (first, second), spin in (entry for entry in _SPINS.items() if entry[0][0] in scene):
        a, b, x, y = factors[spin].real, factors[spin].imag, scene[first], hand * scene[second]
        found |= {first: a * x - b * y, second: a * y + b * x}
    return scene | found
