"""The vector in which one lens is fitted, chosen to make its posterior nearly Gaussian.

Each image's position is a parameter of its own, so no solver runs inside a fit. The
source is placed relative to where the images' rays land, a shift that leaves volumes unchanged.
Without a quasar the images are fixed `anchors`, near those of the source's centre.
"""

import math
from copy import copy

import torch
from torch import Tensor

from sbi_lens.imaging.model.scene import as_columns, point, quasar_rays
from sbi_lens.imaging.model.scene_prior import LIMITS, MOST_ELLIPTICAL, SHAPES, ScenePrior
from sbi_lens.physics.mass.power_law import Rays
from sbi_lens.runtime.columns import Columns
from sbi_lens.runtime.random import Random

_LOGARITHMIC = ("light_radius", "light_index", "host_radius", "host_index")
# How far a parameter moves before pixels stop following it linearly, by the end of its name.
_SCALES = {"_x": 0.05, "_y": 0.05, "_mag": 0.5, "_radius": 0.3, "_index": 0.3, "background": 10.0}
_OTHER_SCALE = 0.1


class Coordinates:
    def __init__(self, prior: ScenePrior, anchors: Tensor, solved: Columns | None = None) -> None:
        """`solved` is one row of what the likelihood solves for, and so the vector leaves out."""
        self.prior, self._anchors, self._solved = prior, anchors, solved or {}
        self._independent = prior.independent
        self.names = [name for name in prior.free if name not in self._solved]
        self._image_columns = ("image_x", "image_y") * prior.quasar
        draws = prior.sample(Random(0, "moments"), 2000)
        self.moments = {k: (float(v.mean()), float(v.std())) for k, v in draws.items()}
        self._mean, self._spread = self._plain(draws).mean(0), self._plain(draws).std(0)
        every = self.names + [name for name in self._image_columns for _ in anchors]
        self.scales = torch.tensor([_scale(name) for name in every], dtype=torch.float64)

    def about(self, scene: Columns) -> "Coordinates":
        """The same vector, with this scene's values of what is solved for."""
        other = copy(self)
        other._solved = {name: scene[name] for name in self._solved}
        return other

    def point_of(self, scene: Columns) -> Tensor:
        offset = 0 * point(scene, "source")
        if not self.prior.quasar:
            rays = quasar_rays(scene | as_columns("image", self._anchors[None]))
            offset = point(scene, "source") - rays.source.mean(1)
        plain = self._plain(scene | as_columns("source", offset))
        return torch.cat([plain, *(scene[name] for name in self._image_columns)], 1)[0]

    def scenes(self, points: Tensor) -> tuple[Columns, Rays]:
        """Scenes, which may lie outside the prior, and the rays through their images."""
        plain, images = points[:, : len(self.names)], points[:, len(self.names) :]
        scene = dict(zip(self.names, plain.T.contiguous(), strict=True))
        scene |= {name: scene[name].exp() for name in _LOGARITHMIC if name in scene}
        scene |= {
            k: v.to(points).expand(len(points), *v.shape[1:]) for k, v in self._solved.items()
        }
        scene = self._independent.complete(scene)
        if self.prior.quasar:
            scene |= dict(zip(self._image_columns, images.chunk(2, 1), strict=True))
        else:
            scene |= as_columns("image", self._anchors.repeat(len(points), 1))
        rays = quasar_rays(within_limits(scene))
        return scene | as_columns("source", point(scene, "source") + rays.source.mean(1)), rays

    def prior_pulls(self, scene: Columns) -> Tensor:
        """Residuals of the Gaussian with the prior's mean and spread, which stands in for it."""
        plain = self._plain(scene)
        return (plain - self._mean.to(plain)) / self._spread.to(plain)

    def log_prior(self, scene: Columns) -> Tensor:
        """The true prior's density in these coordinates, to within a constant."""
        usual = (name for name in self._solved if name in self.moments)
        scene = scene | {k: torch.full_like(scene[k], self.moments[k][0]) for k in usual}
        stretch = sum(scene[name].log() for name in _LOGARITHMIC if name in self.names)
        return (self.prior.log_prob(scene) + stretch).nan_to_num(-math.inf, neginf=-math.inf)

    def _plain(self, scene: Columns) -> Tensor:
        columns = [scene[k].log() if k in _LOGARITHMIC else scene[k] for k in self.names]
        return torch.stack(columns, 1).double()


def within_limits(scene: Columns) -> Columns:
    """The nearest scene that can be rendered."""
    held = {name: scene[name].clamp(*limits) for name, limits in LIMITS.items() if name in scene}
    for first, second in (pair for pair in SHAPES.values() if pair[0] in scene):
        shrink = (MOST_ELLIPTICAL / torch.hypot(scene[first], scene[second])).clamp(max=1)
        held |= {first: shrink * scene[first], second: shrink * scene[second]}
    return scene | held


def _scale(name: str) -> float:
    return next((scale for end, scale in _SCALES.items() if name.endswith(end)), _OTHER_SCALE)
