"""The likelihood of one band's pixels, with every amplitude solved for and marginalised.

For whitened data d and basis images A, whose amplitudes a have a unit normal prior,

    -2 ln L = |d - A^T a|^2 + |a|^2 + ln det H,    H = A A^T + 1,    a = H^-1 A d.

Slopes follow by variable projection (Kaufman 1975): the change of the image at fixed amplitudes,
less what other amplitudes would absorb.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from scipy.optimize import nnls
from torch import Tensor

from sbi_lens.imaging.data.cutout import Cutout
from sbi_lens.imaging.data.noise import PixelNoise
from sbi_lens.imaging.model.camera import Camera
from sbi_lens.imaging.model.light import Light, Sight
from sbi_lens.imaging.model.mass import Mass
from sbi_lens.imaging.model.parameters import Space
from sbi_lens.imaging.model.source import FlexibleSource
from sbi_lens.inference.gauss_newton import Quadratic, descend
from sbi_lens.runtime.columns import Columns
from sbi_lens.runtime.random import Random

_FEW = 48  # amplitudes, up to which H is summed in double precision
_ROUNDING = 2e-6  # added to H's diagonal, as a share of it, where it is not
_PROBES = 12


@dataclass(frozen=True)
class Solution:
    """For some scenes, along every first axis."""

    light: Light
    sight: Sight
    basis: Tensor  # on the rays
    design: Tensor  # A, as (scenes, amplitudes, pixels)
    root: Tensor  # H's Cholesky factor
    amplitudes: Tensor
    residuals: Tensor  # A^T a - d

    @property
    def chi2(self) -> Tensor:
        return self.residuals.double().square().sum(1) + self.amplitudes.double().square().sum(1)

    @property
    def log_det(self) -> Tensor:
        return 2 * self.root.diagonal(dim1=1, dim2=2).log().sum(1)

    @cached_property
    def brightness(self) -> Tensor:
        return torch.einsum("sk,skyx->syx", self.amplitudes, self.basis)

    @cached_property
    def image(self) -> Tensor:
        return self.light.seen(self.sight, self.brightness)


@dataclass(frozen=True)
class ImageLikelihood:
    """`cutout` holds what this light, the noise and its patterns must account for together."""

    cutout: Cutout
    camera: Camera
    noise: PixelNoise
    light: Light
    mass: Mass = Mass()
    _last: list[Solution] = field(default_factory=list, init=False, repr=False)

    @cached_property
    def data(self) -> Tensor:
        return self.noise.whiten(self.cutout.image)

    def sight(self, scene: Columns) -> Sight:
        return Sight(scene, self.mass, self.cutout, self.camera)

    def residuals(self, images: Tensor) -> Tensor:
        """Of models whose amplitudes are already set."""
        return self.noise.whiten(images - self.cutout.image)

    def solve(self, scene: Columns) -> Solution:
        """The last solution is kept, since a fit ends on the scene that is then looked at."""
        last = self._last[0].sight.scene if self._last else {}
        if last.keys() != scene.keys() or not all(torch.equal(last[k], scene[k]) for k in scene):
            self._last.clear()
            sight = self.sight(scene)
            basis = self.light.basis(sight)
            design = self.noise.whiten(self.light.seen(sight, basis))
            self._last.append(self._solved(sight, basis, design))
        return self._last[0]

    def tuned(self, scene: Columns) -> "ImageLikelihood":
        """With a flexible source's priors as wide as the evidence at this scene says."""
        source, solution = self.light, self.solve(scene)
        assert isinstance(source, FlexibleSource)
        tuned = source.tuned(solution.root[0], solution.amplitudes[0])
        other, gain = self.with_light(tuned), (tuned.strengths / source.strengths)[source.levels]
        self._last.clear()  # its images are only rescaled, in place
        basis, design = (
            solution.basis.mul_(gain[:, None, None]),
            solution.design.mul_(gain[:, None]),
        )
        other._last.append(other._solved(solution.sight, basis, design))
        return other

    def _solved(self, sight: Sight, basis: Tensor, design: Tensor) -> Solution:
        few = design.shape[1] <= _FEW
        rows = design.double() if few else design
        normal, match = (rows @ rows.mT).double(), (rows @ self.data.to(rows)).double()
        normal.diagonal(dim1=1, dim2=2).mul_(1 if few else 1 + _ROUNDING).add_(1)
        if self.light.positive:
            free = _above_zero(normal.nan_to_num_(0.0), match.nan_to_num_(0.0))
            eye = torch.eye(free.shape[1]).to(normal)
            normal, match = normal.where(free[:, None] & free[..., None], eye), match * free
            design *= free[..., None]
        root = torch.linalg.cholesky_ex(normal).L
        amplitudes = torch.cholesky_solve(match[..., None], root)[..., 0].float()
        residuals = (amplitudes[:, None] @ design)[:, 0] - self.data
        return Solution(self.light, sight, basis, design, root, amplitudes, residuals)

    def expand(self, space: Space, points: Tensor) -> Quadratic:
        """Minus twice the log likelihood, to second order about each point."""
        solution = self.solve(space.scenes(points.clone()))
        nudged = self.sight(space.scenes((points[:, None] + space.nudges.diag()).flatten(0, 1)))
        changes = self.light.changes(solution.sight, nudged, solution.basis, solution.amplitudes)
        slopes = self.noise.whiten(self.light.seen(nudged, changes))
        slopes /= space.nudges.float()[:, None]
        overlap = (solution.design @ slopes.mT).double()
        absorbed = torch.cholesky_solve(overlap, solution.root).mT
        slopes = slopes.baddbmm_(absorbed.float(), solution.design, alpha=-1).double()
        gradient = slopes @ solution.residuals.double()[..., None]
        gradient -= absorbed @ solution.amplitudes.double()[..., None]
        cost, gradient = solution.chi2, gradient[..., 0]
        if isinstance(self.light, FlexibleSource):  # with few amplitudes, ln det H hardly varies
            cost = cost + solution.log_det
            gradient = gradient + self._occam_changes(self.light, solution, nudged) / space.nudges
        return Quadratic(cost, gradient, slopes @ slopes.mT + absorbed @ absorbed.mT)

    def _occam_changes(self, source: FlexibleSource, solution: Solution, nudged: Sight) -> Tensor:
        """Half the change of ln det H is tr(H^-1 A dA^T): the mean of (A^T z) . (dA^T z), over
        amplitudes z drawn from N(0, H^-1)."""
        root, sight = solution.root[0], solution.sight
        signs = Random(0, "probes", device=root.device).normal(len(root), _PROBES).sign().double()
        probes = torch.linalg.solve_triangular(root.T, signs, upper=True).T.float()
        weights = self.camera.gather(self.noise.weigh(probes @ solution.design[0]))
        pairs = zip(
            source.gradients(sight, solution.basis, probes),
            source.shifts(sight, nudged),
            strict=True,
        )
        along_x, along_y = (
            shift.flatten(1) @ (weights * g).mean(0).flatten() for g, shift in pairs
        )
        return along_x + along_y

    def with_light(self, light: Light) -> "ImageLikelihood":
        return replace(self, light=light)


def best_fit(
    bands: Sequence[ImageLikelihood], space: Space, starts: Columns, calls: int, tolerance: float
) -> tuple[Columns, Quadratic]:
    """From each start, the scene at the posterior's mode for all these bands together."""

    def expand(points: Tensor) -> Quadratic:
        total = space.prior(points)
        for band in bands:
            total = total.plus(band.expand(space, points))
        return total

    points = space.points(starts)
    points, quadratic = descend(expand, points, space.scales, space.confine, calls, tolerance)
    return space.scenes(points), quadratic


def _above_zero(normal: Tensor, match: Tensor) -> Tensor:
    """Which amplitudes the best non-negative solution uses."""
    if match.shape[1] == 1:
        return match > 0
    root = torch.linalg.cholesky_ex(normal).L
    targets = torch.linalg.solve_triangular(root, match[..., None], upper=False)[..., 0]
    pairs = zip(root.mT.cpu().numpy(), targets.cpu().numpy(), strict=True)
    return torch.stack([match.new_tensor(nnls(*pair, maxiter=1000)[0]) > 0 for pair in pairs])
