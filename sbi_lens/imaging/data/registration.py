"""Where a band lies in the frame that a lens's bands share."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from sbi_lens.physics.mass.power_law import per_row
from sbi_lens.runtime.columns import Columns


@dataclass(frozen=True)
class Registration:
    """shared = turn * (position, or its conjugate if mirrored) + shift."""

    turn: complex = 1 + 0j
    mirrored: bool = False
    shift: complex = 0j
    name: str = ""  # a scene's NAME_x and NAME_y add to the shift; the leading band has none

    def to_shared(self, scene: Columns, positions: Tensor) -> Tensor:
        place = self.turn * (positions.conj() if self.mirrored else positions) + self.shift
        if f"{self.name}_x" not in scene:
            return place
        offset = torch.complex(scene[f"{self.name}_x"], scene[f"{self.name}_y"])
        return place + per_row(offset.to(place), place)

    def turned(self, value: complex, spin: int = 1) -> complex:
        """An offset in the shared frame; or with a spin of 2, an ellipticity."""
        return self.turn**spin * (value.conjugate() if self.mirrored else value)

    def to_band(self, shared: complex) -> complex:
        position = (shared - self.shift) / self.turn
        return position.conjugate() if self.mirrored else position

    def within(self, lead: "Registration", number: int) -> "Registration":
        """To the pixels of the leading band, whose number is 0."""
        if not number:
            return Registration()
        shift = lead.to_band(self.shift)
        turn = lead.to_band(self.turn + self.shift) - shift
        return Registration(turn, self.mirrored != lead.mirrored, shift, f"band{number}")


@dataclass(frozen=True)
class Origin:
    """What the results need of the whole image that a cutout came from."""

    to_sky: list[list[float]]  # from a step in columns and rows to arcsec in the results' frame
    shape: tuple[int, int]
    middle: tuple[float, float] | None = None  # right ascension and declination, with a WCS
    band: str = ""
    noise_kind: str = "sigma"
    other_bands: tuple[str, ...] = ()  # in the same file
    gain: float = 1.0  # by which its pixels were multiplied

    @property
    def turn(self) -> complex:
        step = complex(self.to_sky[0][0], self.to_sky[1][0])
        return step / abs(step)

    @property
    def mirrored(self) -> bool:
        (xx, xy), (yx, yy) = self.to_sky
        return xx * yy < xy * yx

    def offset_of(self, ra: float, dec: float) -> complex:
        """In arcsec east and north of the middle."""
        assert self.middle
        east = ((ra - self.middle[0] + 180) % 360 - 180) * math.cos(math.radians(dec))
        return 3600 * complex(east, dec - self.middle[1])
