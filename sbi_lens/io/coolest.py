"""A fitted lens in the COOLEST standard (Galan et al. 2023): a JSON file, and FITS files beside it.

Its axes are those of the leading band's pixels, and its origin is the centre of mass, about which
COOLEST's shear acts. Angles are in degrees, anticlockwise from y.
"""

import cmath
import json
import math
from dataclasses import dataclass
from io import BytesIO
from typing import Any

import numpy as np
from astropy.coordinates import Angle
from astropy.io import fits
from scipy.ndimage import map_coordinates

from sbi_lens.imaging.data.picture import BandPicture
from sbi_lens.version import VERSION

Keywords = dict[str, Any]
ENDINGS = (".json", "-data.fits", "-source.fits")
_B_OF_A_GAUSSIAN = 1.9992 * 0.5 - 0.3271  # Sersic's b_n, as COOLEST approximates it


def to_coolest(model: Keywords, band: BandPicture, row: Keywords, stem: str) -> dict[str, bytes]:
    """Each file by its name. `model` is in lenstronomy's keywords, and `row` from lenses.csv."""
    names, values = model["kwargs_model"], model["kwargs_params"]
    masses = list(zip(names["lens_model_list"], values["kwargs_lens"], strict=True))
    centre = complex(masses[0][1]["center_x"], masses[0][1]["center_y"])
    frame, size = _Frame(centre, band.steps), abs(band.steps[0])
    data = np.where(band["used"], band["data"], 0) * band["unit"][0] / band.geometry["gain"]
    # COOLEST 0.1.11 reads only square images.
    rows, columns = (max(data.shape) - n for n in data.shape)
    data = np.pad(data, ((0, rows), (0, columns)))
    middle = band.middle + (columns * band.steps[0] + rows * band.steps[1]) / 2
    files = {f"{stem}-data.fits": _fits(data)}

    def light(kinds: str, keywords: str) -> list[Keywords]:
        return [frame.sersic(*pair) for pair in zip(names[kinds], values[keywords], strict=True)]

    if "GAUSSIAN_ELLIPSE" in names["source_light_model_list"]:  # some are negative
        pixels, step = _centred_source(band, frame)
        files[f"{stem}-source.fits"] = _fits(pixels * size**2 / band.geometry["gain"])
        grid = frame.grid(f"{stem}-source.fits", pixels, centre, step)
        source = [{"type": "PixelatedRegularGrid", "parameters": {"pixels": grid}}]
    else:
        source = light("source_light_model_list", "kwargs_source")
    source += map(frame.quasar, values["kwargs_ps"])
    z_lens, z_source = (row.get(name) for name in ("z_lens", "z_source"))
    galaxy = {
        "mass_model": [frame.power_law(given) for kind, given in masses if kind in ("EPL", "SIS")],
        "light_model": light("lens_light_model_list", "kwargs_lens_light"),
    }
    shear = {"mass_model": [frame.shear(given) for kind, given in masses if kind == "SHEAR"]}
    ra, dec = band.sky_position(centre) if band.on_sky else (0.0, 0.0)
    content = {
        "mode": "MAP",
        "coordinates_origin": {
            "ra": Angle(ra, "deg").to_string("hourangle"),
            "dec": Angle(dec, "deg").to_string("deg"),
        },
        "lensing_entities": [
            {"type": "Galaxy", "name": "lens", "redshift": z_lens} | galaxy,
            {"type": "MassField", "name": "shear", "redshift": z_lens} | shear,
            {"type": "Galaxy", "name": "source", "redshift": z_source}
            | {"mass_model": [], "light_model": source},
        ],
        "observation": {
            "pixels": frame.grid(f"{stem}-data.fits", data, middle, size),
            "noise": {"type": None},
            "mag_zero_point": band.geometry["zero_point"],
        },
        "instrument": {"pixel_size": size, "band": band.band, "psf": {"type": None}},
        "meta": {
            "code_name": f"sbi_lens {VERSION}",
            "name": row["name"],
            "status": row["status"],
            "axes_east_and_north": [[s.real / size, s.imag / size] for s in band.steps],
            "multipoles": [frame.multipole(given) for kind, given in masses if kind == "MULTIPOLE"],
        },
    }
    return files | {f"{stem}.json": json.dumps(content, indent=1).encode()}


@dataclass(frozen=True)
class _Frame:
    origin: complex
    steps: tuple[complex, complex]  # along its x and its y, in the frame of the results

    def power_law(self, given: Keywords) -> Keywords:
        slope = {"gamma": given.get("gamma", 2.0), "theta_E": given["theta_E"]}
        return _profile("PEMD", slope | self._ellipse(given))

    def shear(self, given: Keywords) -> Keywords:
        shear = self._turned(complex(given["gamma1"], given["gamma2"]), 2)
        return _profile("ExternalShear", {"gamma_ext": abs(shear), "phi_ext": _angle(shear)})

    def multipole(self, given: Keywords) -> Keywords:
        """COOLEST has none. These are lenstronomy's keywords, in this frame."""
        order = given["m"]
        turned = self._turned(cmath.rect(1, order * given["phi_m"]), order)
        return {"m": order, "a_m": given["a_m"], "phi_m": cmath.phase(turned) / order}

    def sersic(self, kind: str, given: Keywords) -> Keywords:
        if kind == "GAUSSIAN_ELLIPSE":
            peak = given["amp"] / (2 * math.pi * given["sigma"] ** 2)
            radius = given["sigma"] * math.sqrt(2 * _B_OF_A_GAUSSIAN)
            sizes = peak * math.exp(-_B_OF_A_GAUSSIAN), radius, 0.5
        else:
            sizes = given["amp"], given["R_sersic"], given["n_sersic"]
        named = dict(zip(("I_eff", "theta_eff", "n"), sizes, strict=True))
        return _profile("Sersic", named | self._ellipse(given))

    def quasar(self, given: Keywords) -> Keywords:
        places = list(map(self.place, map(complex, given["ra_image"], given["dec_image"])))
        columns = {"ra_list": [p.real for p in places], "dec_list": [p.imag for p in places]}
        return _profile("LensedPS", columns | {"amps": given["point_amp"]})

    def grid(self, file: str, pixels: np.ndarray, middle: complex, step: float) -> Keywords:
        found: Keywords = {"fits_file": {"path": file}}
        middle = self.place(middle)
        for axis, at, n in zip("xy", (middle.real, middle.imag), pixels.shape[::-1], strict=True):
            edges = [at - n * step / 2, at + n * step / 2]
            found |= {f"field_of_view_{axis}": edges, f"num_pix_{axis}": n}
        return found

    def _ellipse(self, given: Keywords) -> Keywords:
        e = self._turned(complex(given.get("e1", 0), given.get("e2", 0)), 2)
        centre = self.place(complex(given["center_x"], given["center_y"]))
        shape = {"q": (1 - abs(e)) / (1 + abs(e)), "phi": _angle(e)}
        return shape | {"center_x": centre.real, "center_y": centre.imag}

    def place(self, position: complex) -> complex:
        return self._turned(position - self.origin, 1)

    def _turned(self, value: complex, spin: int) -> complex:
        along, across = self.steps
        value /= (along / abs(along)) ** spin
        return value.conjugate() if (across / along).imag < 0 else value


def _centred_source(band: BandPicture, frame: _Frame) -> tuple[np.ndarray, float]:
    """About the origin, since COOLEST 0.1.11 swaps a grid's offsets in x and y; and its step."""
    step, half = abs(band.source_steps[0]), (len(band["source"]) - 1) / 2
    middle = frame.place(band.source_middle) / step
    reach = math.ceil(half + max(abs(middle.real), abs(middle.imag)))
    rows, columns = np.mgrid[-reach : reach + 1, -reach : reach + 1] + half
    return map_coordinates(band["source"], [rows - middle.imag, columns - middle.real]), step


def _angle(spin_two: complex) -> float:
    return math.degrees(cmath.phase(-spin_two)) / 2


def _profile(kind: str, values: Keywords) -> Keywords:
    parameters = {name: {"point_estimate": {"value": value}} for name, value in values.items()}
    return {"type": kind, "parameters": parameters}


def _fits(pixels: np.ndarray) -> bytes:
    fits.writeto(buffer := BytesIO(), pixels.astype(np.float32))
    return buffer.getvalue()
