"""One band of a fitted lens, as it is kept for looking at."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class BandPicture:
    """Positions are arcsec in the frame of the results, as x + iy."""

    arrays: dict[str, np.ndarray]  # those of `fit/pictures.py`; before 0.4, only the first three
    geometry: dict[str, Any]  # this band's, as in a lens's receipt; empty before 0.4
    lead: dict[str, Any]  # that of the band along whose pixels the source and the curves lie

    def __getitem__(self, name: str) -> np.ndarray:
        return self.arrays[name]

    @property
    def band(self) -> str:
        return self.geometry.get("band", "")

    @property
    def on_sky(self) -> bool:
        """Whether x is east and y north. Without a WCS they are along the pixels."""
        return bool(self.geometry.get("middle"))

    @property
    def steps(self) -> tuple[complex, complex]:
        """From a pixel to the next in its row, and to the next in its column."""
        return _steps(self.geometry, self.geometry.get("pixel_scale", 1.0))

    @property
    def middle(self) -> complex:
        """Of the pixels."""
        own = _turned(self.geometry, complex(*self.geometry.get("centre", (0, 0))))
        return own + _turned(self.lead, complex(*self.geometry.get("shift", (0, 0))))

    @property
    def source_steps(self) -> tuple[complex, complex]:
        return _steps(self.lead, float(self["source_box"][2]))

    @property
    def source_middle(self) -> complex:
        return _turned(self.lead, complex(*self["source_box"][:2].tolist()))

    def curves(self, name: str) -> list[np.ndarray]:
        """`critical` or `caustics`, each as complex positions."""
        points = _turned(self.lead, self.arrays.get(name, np.zeros((0, 2))) @ np.array([1, 1j]))
        lines = np.split(points, np.flatnonzero(np.isnan(points)))
        return [line[1:] for line in lines if len(line) > 2]

    def sky_position(self, position: complex) -> tuple[float, float]:
        """Right ascension and declination, in degrees."""
        ra, dec = self.lead["middle"]
        return ra + position.real / 3600 / math.cos(math.radians(dec)), dec + position.imag / 3600


def _turned(geometry: dict[str, Any], position: Any) -> Any:
    mirrored, turn = geometry.get("mirrored"), complex(*geometry.get("turn", (1, 0)))
    return turn * (position.conjugate() if mirrored else position)


def _steps(geometry: dict[str, Any], size: float) -> tuple[complex, complex]:
    return _turned(geometry, size + 0j), _turned(geometry, size * 1j)
