"""Coordinates of a scene in which its posterior is near to Gaussian.

A steeper slope acts like a sheet of mass, and so scales the source and the shear by gamma - 1.
Those are divided by it, which leaves what the pixels measure directly. Sizes are in the logarithm.
"""

from functools import lru_cache

import torch
from scipy.stats import qmc
from torch import Tensor
from torch.special import ndtri

from sbi_lens.imaging.model.scene import SHAPES
from sbi_lens.imaging.model.scene_prior import LIMITS, MOST_ELLIPTICAL, ScenePrior
from sbi_lens.runtime.columns import Columns

MASS = ["theta_e", "gamma", "e1", "e2", "gamma1", "gamma2", "center_x", "center_y"]
MASS += ["source_x", "source_y", "light_x", "light_y", "host_radius"]
_LIGHT = ["light_mag", "light_radius", "light_index", "light_e1", "light_e2"]
_LIGHT += ["host_mag", "host_index", "host_e1", "host_e2", "background"]
# What a fit's prior may know better than the training's did, under the key that sets it.
TRAITS = {"theta_e": "theta_e", "gamma": "gamma", "host_radius": "host_radius"}
TRAITS |= {part: key for key in ("mass_shape", "shear") for part in SHAPES[key]}
TRAITS |= {f"{key}_{axis}": key for key in ("source", "light") for axis in "xy"}
_LOGGED = ("theta_e", "host_radius", "light_radius", "light_index", "host_index")
_SHEETED = ("gamma1", "gamma2", "source_x", "source_y", "host_radius")


def names(quasar: bool) -> tuple[str, ...]:
    return (*MASS, *_LIGHT, *["quasar_mag"] * quasar)


def encoded(scene: Columns) -> Columns:
    scene = scene | {name: scene[name] / (scene["gamma"] - 1) for name in _SHEETED}
    return scene | {name: scene[name].log() for name in _LOGGED}


def decoded(latent: Columns) -> Columns:
    scene = latent | {name: latent[name].exp() for name in _LOGGED if name in latent}
    scene["gamma"] = scene["gamma"].clamp(*LIMITS["gamma"])
    for pair in (pair for pair in SHAPES.values() if pair[0] in scene):
        excess = (torch.hypot(*(scene[part] for part in pair)) / MOST_ELLIPTICAL).clamp(min=1)
        scene |= {part: scene[part] / excess for part in pair}
    return scene | {name: scene[name] * (scene["gamma"] - 1) for name in _SHEETED}


def traits(scene: Columns) -> Tensor:
    """Along a new last axis."""
    return torch.stack([scene[k].log() if k in _LOGGED else scene[k] for k in TRAITS], -1)


def zoomed(mean: Tensor, variance: Tensor, zoom: Tensor) -> tuple[Tensor, Tensor]:
    """(lens, trait): the moments of scenes whose lengths are each lens's `zoom` times as large."""
    shifts = torch.stack([zoom.log() * (name in _LOGGED) for name in TRAITS], 1)
    factors = torch.stack([zoom ** name.endswith(("_x", "_y")) for name in TRAITS], 1)
    return factors * mean + shifts, factors**2 * variance


@lru_cache(maxsize=8)
def moments(prior: ScenePrior) -> tuple[Tensor, Tensor]:
    """The mean and the variance of each trait."""
    normal = ndtri(torch.from_numpy(qmc.Sobol(len(prior.free), rng=0).random(2**13)))
    found = traits(prior.from_normal(normal))
    return found.mean(0).float(), found.var(0).float()
