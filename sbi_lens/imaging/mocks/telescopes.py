"""Named instruments: their pixels, PSFs and depths."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from sbi_lens.imaging.data.psf import Mirror, diffraction

Name = Literal["hst", "jwst", "euclid", "lsst"]
_MOFFAT_POWER, _REACH = 3.0, 3.0  # the latter in FWHM


@dataclass(frozen=True)
class Telescope:
    settings: dict[str, Any]  # of `Instrument`. Each zero point is set to give the survey's depth
    optics: Mirror | float  # or from the ground, the seeing's FWHM in arcsec

    def psf(self, step: float) -> np.ndarray:
        if isinstance(self.optics, Mirror):
            return diffraction(self.optics, step)
        half, fine = math.ceil(_REACH * self.optics / step), 3
        along = step / fine * (np.arange(fine * (2 * half + 1)) - fine * half - 1)
        core = self.optics / (2 * math.sqrt(2 ** (1 / _MOFFAT_POWER) - 1))
        light = (1 + (along**2 + along[:, None] ** 2) / core**2) ** -_MOFFAT_POWER
        pixels = light.reshape(-1, fine, 2 * half + 1, fine).sum((1, 3))
        return (pixels / pixels.sum()).round(10)


def _settings(*values: float) -> dict[str, Any]:
    keys = ("pixels", "pixel_scale", "zero_point", "exposure", "sky", "seeing", "noise_correlation")
    return dict(zip(keys, values, strict=True))


TELESCOPES: dict[Name, Telescope] = {
    # ACS in F814W for one orbit, drizzled, as for SLACS.
    "hst": Telescope(
        _settings(128, 0.05, 25.95, 2100, 21.8, 0.06, 0.2), Mirror(2.4, 0.33, 2, 0.72, 0.92, 1.2)
    ),
    # NIRCam in F150W, as in COSMOS-Web.
    "jwst": Telescope(
        _settings(200, 0.03, 26.9, 1030, 22.0, 0.02, 0.3), Mirror(6.5, 0.2, 3, 1.33, 1.67, 0.9)
    ),
    # VIS, in the wide survey.
    "euclid": Telescope(
        _settings(72, 0.1, 23.5, 2260, 22.3, 0.09, 0.15), Mirror(1.2, 0.33, 3, 0.55, 0.9, 2.0)
    ),
    # The i band after ten years.
    "lsst": Telescope(_settings(48, 0.2, 27.85, 5520, 20.5, 0.0, 0.0), 0.75),
}
