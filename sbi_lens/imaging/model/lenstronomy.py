"""A fitted scene as lenstronomy's keyword arguments."""

from typing import Any

import numpy as np
import torch

from sbi_lens.imaging.data.cutout import Cutout
from sbi_lens.imaging.data.registration import Origin
from sbi_lens.imaging.model.mass import Mass
from sbi_lens.imaging.model.scene import galaxy, point
from sbi_lens.physics.light.sersic import counts
from sbi_lens.runtime.columns import Columns

_KEYWORDS = {"flux": "amp", "width": "sigma", "x": "center_x", "y": "center_y"}


def to_lenstronomy(scene: Columns, origin: Origin, zero_point: float) -> dict[str, Any]:
    """`scene` is one row, in the frame of the results. Flexible light is left to `as_keywords`."""
    value: dict[str, Any] = {name: values[0].tolist() for name, values in scene.items()}
    centre = point(scene, "center").item()

    def sersic(name: str, offset: str) -> dict[str, Any]:
        place = centre + point(scene, offset).item()
        return {
            "amp": galaxy(scene, name, zero_point).log_amplitude.exp().item(),
            "R_sersic": value[f"{name}_radius"],
            "n_sersic": value[f"{name}_index"],
            "e1": value[f"{name}_e1"],
            "e2": value[f"{name}_e2"],
            "center_x": place.real,
            "center_y": place.imag,
        }

    names, masses = zip(*(part.profile(value) for part in Mass.of(scene).components), strict=True)
    simple = "host_mag" in scene
    quasars = [
        {"ra_image": value["image_x"], "dec_image": value["image_y"], "point_amp": flux.tolist()}
        for flux in counts(scene.get("image_mag", torch.empty(0)), zero_point)
    ]
    corner = np.array(origin.to_sky) @ (1 - np.array(origin.shape[::-1])) / 2
    return {
        "kwargs_model": {
            "lens_model_list": list(names),
            "lens_light_model_list": ["SERSIC_ELLIPSE"] * simple,
            "source_light_model_list": ["SERSIC_ELLIPSE"] * simple,
            "point_source_model_list": ["LENSED_POSITION"] * len(quasars),
        },
        "kwargs_params": {
            "kwargs_lens": list(masses),
            "kwargs_lens_light": [sersic("light", "light")] if simple else [],
            "kwargs_source": [sersic("host", "source")] if simple else [],
            "kwargs_ps": quasars,
        },
        "kwargs_pixel_grid": {
            "transform_pix2angle": origin.to_sky,
            "ra_at_xy_0": corner[0],
            "dec_at_xy_0": corner[1],
        },
        "sky_level": value["sky_level"] / origin.gain,
    }


def as_keywords(gaussians: Columns, cutout: Cutout) -> Columns:
    """Gaussians along a band's pixels, as columns of GAUSSIAN_ELLIPSE's keywords on the sky."""
    origin, turned = cutout.origin, {"flux": gaussians["flux"] / cutout.origin.gain}
    for first, second, spin in (("x", "y", 1), ("e1", "e2", 2)):
        value = torch.complex(gaussians[first], gaussians[second] * (-1 if origin.mirrored else 1))
        value = value * origin.turn**spin
        turned |= {first: value.real, second: value.imag}
    return {_KEYWORDS.get(name, name): values for name, values in (gaussians | turned).items()}
