"""The parameters of a lensed quasar and its galaxies, and what follows from them.

Angles are in arcsec and magnitudes AB. Ellipticities and shear follow lenstronomy. The source and
the lens light are placed relative to the centre of mass.
"""

import torch
from torch import Tensor

from sbi_lens.imaging.model.mass import Mass
from sbi_lens.physics.lens_equation import find_images
from sbi_lens.physics.light.sersic import Sersic, counts
from sbi_lens.physics.mass.power_law import Rays
from sbi_lens.runtime.columns import Columns

SHAPES = {
    "mass_shape": ("e1", "e2"),
    "shear": ("gamma1", "gamma2"),
    "light_shape": ("light_e1", "light_e2"),
    "host_shape": ("host_e1", "host_e2"),
}
POINTS = ("center", "source", "light")
DARK = 99.0  # the magnitude of what is not there


def point(scene: Columns, name: str) -> Tensor:
    """The columns NAME_x and NAME_y as x + iy."""
    return torch.complex(scene[f"{name}_x"], scene[f"{name}_y"])


def as_columns(name: str, position: Tensor) -> Columns:
    return {f"{name}_x": position.real, f"{name}_y": position.imag}


def galaxy(scene: Columns, name: str, zero_point: float) -> Sersic:
    """The lens's `light`, or the quasar's `host`."""
    shape = (scene[f"{name}_{part}"] for part in ("radius", "index", "e1", "e2"))
    return Sersic(counts(scene[f"{name}_mag"], zero_point), *shape)


def quasar_rays(scene: Columns) -> Rays:
    """At the scene's own image positions, `image_x` and `image_y`."""
    return Rays(scene, point(scene, "image") - point(scene, "center")[:, None])


def fermat_potentials(scene: Columns, rays: Rays) -> Tensor:
    return rays.fermat_potential(point(scene, "source")[:, None])


def solve(scene: Columns) -> tuple[Tensor, Tensor]:
    """The source's images from the cutout's centre, padded with NaN, and their number."""
    images, number = find_images(scene, point(scene, "source"))
    return images + point(scene, "center")[:, None], number


def with_images(scene: Columns) -> Columns:
    """With the images of the source's centre, and their magnitudes if that has a quasar."""
    images, number = solve(scene)
    scene = scene | as_columns("image", images[:, : int(number.median())].to(torch.complex64))
    if "quasar_mag" not in scene:
        return scene
    gain = 2.5 * quasar_rays(scene).magnification.abs().log10()
    return scene | {"image_mag": scene["quasar_mag"][:, None] - gain}


def turned(scene: Columns, rotation: complex | Tensor, mirrored: bool | Tensor) -> Columns:
    """The scene after y changes sign, if it is mirrored, and then a turn by a unit number."""
    spins = {(f"{name}_x", f"{name}_y"): 1 for name in (*POINTS, "image")}
    spins |= dict.fromkeys(SHAPES.values(), 2)
    spins |= {pair: n for part in Mass.of(scene).components for pair, n in part.spins.items()}
    scene = dict(scene)
    for (first, second), spin in (entry for entry in spins.items() if entry[0][0] in scene):
        moved = torch.complex(scene[first], (1 - 2 * mirrored) * scene[second])
        moved = moved * rotation**spin
        scene |= {first: moved.real.contiguous(), second: moved.imag.contiguous()}
    return scene
