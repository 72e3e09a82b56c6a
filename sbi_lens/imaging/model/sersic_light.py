"""The simplest light: Sersic profiles, and a quasar's images."""

from dataclasses import dataclass

import torch
from torch import Tensor

from sbi_lens.imaging.model.light import Light, Sight
from sbi_lens.imaging.model.parameters import Parameter, pair
from sbi_lens.imaging.model.scene import as_columns, point
from sbi_lens.runtime.columns import Columns


class CuspyLight(Light):
    """Cusps need rays of their own, so the camera makes its basis images in one step."""

    def seen(self, sight: Sight, basis: Tensor) -> Tensor:
        return basis


class SersicScene(CuspyLight):
    """A blank pixel's noise of sky; then the lens's light, the source and each quasar image, at
    the magnitudes that a scene has."""

    def basis(self, sight: Sight) -> Tensor:
        parts = sight.camera.parts(sight.single)
        return torch.cat([torch.full_like(parts[:, :1], sight.cutout.blank_noise), parts], 1)


@dataclass(frozen=True)
class SersicGalaxy(CuspyLight):
    """One unlensed galaxy at a known place, whose flux has a prior this wide.

    Its index is at most de Vaucouleurs's 4. Above that, its size and the sky trade off freely.
    """

    position: complex
    shape: complex
    flux: float
    positive = True

    @property
    def parameters(self) -> tuple[Parameter, ...]:
        return (
            Parameter("log_radius", 0.0, 1.0, 0.4, -3.0, 2.5),
            Parameter("light_index", 4.0, 0.5, 0.8, 0.5, 4.0),
            *pair("light_e1", "light_e2", self.shape, 0.2, 0.15, -0.6, 0.6),
        )

    def described(self, scene: Columns, mass: Columns) -> Columns:
        """In a scene's usual columns, which place it from the centre of this mass."""
        offset = as_columns("light", self.position - point(mass, "center"))
        own = {name: scene[name] for name in ("light_index", "light_e1", "light_e2")}
        return own | offset | {"light_radius": scene["log_radius"].exp()}

    def basis(self, sight: Sight) -> Tensor:
        zero = torch.zeros_like(sight.single["log_radius"])
        origin = {"center_x": zero, "center_y": zero}
        scene = origin | self.described(sight.single, origin)
        return self.flux * sight.camera.parts(scene | {"light_mag": zero + sight.camera.zero_point})
