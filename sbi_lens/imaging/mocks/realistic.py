"""Mock lenses with the structure, the company and the masks of real ones."""

from typing import ClassVar

import torch
from pydantic import ConfigDict, Field
from torch import Tensor

from sbi_lens.imaging.mocks.realism import Realism
from sbi_lens.imaging.mocks.realistic_camera import RealisticCamera
from sbi_lens.imaging.mocks.simulator import ImageSimulator
from sbi_lens.imaging.model.mass import Mass
from sbi_lens.imaging.model.scene import as_columns, point
from sbi_lens.runtime.columns import Columns
from sbi_lens.runtime.random import Random
from sbi_lens.runtime.settings import off_by_default

_NEWTON_STEPS, _NUDGE, _LONGEST, _TOLERANCE = 6, 1e-5, 0.15, 1e-5  # a count; arcsec


class RealisticSimulator(ImageSimulator):
    model_config = ConfigDict(arbitrary_types_allowed=True)
    axes: ClassVar[dict[str, tuple[str, ...]]] = ImageSimulator.axes | {"mask": ("circle", "xyr")}
    camera_kind: ClassVar = RealisticCamera

    realism: Realism
    images_crc32: int = off_by_default(0)
    images: Tensor | None = Field(None, exclude=True)  # textures of `realism.source_images`

    def _sample(self, random: Random, n: int) -> Columns:
        return self.realism.scenes(self.scenes.sample(random, n), random)

    def _dressed(self, scene: Columns, random: Random) -> tuple[Columns, Columns]:
        reach = self.instrument.pixel_scale * max(self.instrument.shape) / 2
        light = self.realism.light(scene, self.images, reach, random)
        return light, {"mask": light.pop("mask")}

    def _timed(self, scene: Columns) -> Columns:
        """Newton's method moves a quasar's images from the power law's to the whole mass's.

        If one gets lost on the way, as near a satellite, its scene has no magnification.
        """
        if not self.scenes.quasar:
            return super()._timed(scene)
        mass, source, images = Mass.of(scene), point(scene, "source"), point(scene, "image")
        nudges = images.new_tensor([0, _NUDGE, 1j * _NUDGE])
        for _ in range(_NEWTON_STEPS + 1):
            at = images[..., None] + nudges
            landed = torch.complex(*mass.shoot(scene, at.real, at.imag))
            miss = source[:, None] - landed[..., 0]
            along_x, along_y = ((landed[..., 1:] - landed[..., :1]) / _NUDGE).unbind(-1)
            area = (along_x.conj() * along_y).imag
            step = torch.complex((miss.conj() * along_y).imag, (along_x.conj() * miss).imag) / area
            images = images + step / (step.abs() / _LONGEST).clamp(min=1)
        apart = (images[..., None] - images[:, None]).abs() < _TOLERANCE**0.5
        lost = ((miss.abs() > _TOLERANCE) | (apart.sum(2) > 1)).any(1, keepdim=True)
        arrival, order = mass.fermat_potential(scene, images, source).sort(1)
        found = {"magnification": ~lost / area.gather(1, order), "lag": arrival - arrival[:, :1]}
        return as_columns("image", images.gather(1, order)) | found
