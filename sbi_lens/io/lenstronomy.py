"""A fitted scene as lenstronomy's keyword arguments."""

from typing import Any

import numpy as np
import torch

from sbi_lens.imaging.model.scene import galaxy, point
from sbi_lens.physics.light.sersic import counts
from sbi_lens.runtime.columns import Columns


def to_lenstronomy(
    scene: Columns, zero_point: float, to_sky: np.ndarray, shape: tuple[int, ...]
) -> dict[str, Any]:
    """`scene` is one row, in the frame that `to_sky` leads to from an image of this shape."""
    value = {name: values[0].tolist() for name, values in scene.items()}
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

    galaxy_mass = {name: value[name] for name in ("gamma", "e1", "e2", "center_x", "center_y")}
    shear = {name: value[name] for name in ("gamma1", "gamma2")}
    quasars = [
        {"ra_image": value["image_x"], "dec_image": value["image_y"], "point_amp": flux.tolist()}
        for flux in counts(scene.get("image_mag", torch.empty(0)), zero_point)
    ]
    corner = to_sky @ (1 - np.array(shape[::-1])) / 2
    return {
        "kwargs_model": {
            "lens_model_list": ["EPL", "SHEAR"],
            "lens_light_model_list": ["SERSIC_ELLIPSE"],
            "source_light_model_list": ["SERSIC_ELLIPSE"],
            "point_source_model_list": ["LENSED_POSITION"] * len(quasars),
        },
        "kwargs_params": {
            "kwargs_lens": [
                {"theta_E": value["theta_e"]} | galaxy_mass,
                shear | {"ra_0": centre.real, "dec_0": centre.imag},
            ],
            "kwargs_lens_light": [sersic("light", "light")],
            "kwargs_source": [sersic("host", "source")],
            "kwargs_ps": quasars,
        },
        "kwargs_pixel_grid": {
            "transform_pix2angle": to_sky.tolist(),
            "ra_at_xy_0": corner[0],
            "dec_at_xy_0": corner[1],
        },
        "sky_level": value["sky_level"],
    }
