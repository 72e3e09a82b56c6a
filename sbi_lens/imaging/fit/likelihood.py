"""The likelihood of one band's pixels, with every amplitude solved for and marginalised.

For whitened data d and basis images A, whose amplitudes a have a unit normal prior,

    -2 ln L = |d - A^T a|^2 + |a|^2 + ln det H,    H = A A^T + 1,    a = H^-1 A d.

Slopes follow by variable projection (Kaufman 1975): the change of the image at fixed amplitudes,
less what other amplitudes would absorb.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Protocol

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
_NO_LIMIT = 1e3  # of the prior's widths


class AmplitudePrior(NamedTuple):
    """For light whose basis is not already in units of its prior. Each is (scenes, amplitudes)."""

    mean: Tensor
    width: Tensor  # 0 holds one at its mean
    least: Tensor | None = None  # the solution's limits

    def values(self, amplitudes: Tensor) -> Tensor:
        return self.mean + self.width * amplitudes

    def units(self, values: Tensor) -> Tensor:
        return (values - self.mean) / self.width


@dataclass(frozen=True)
class Solution:
    """For some scenes, along every first axis."""

    light: Light
    sight: Sight
    basis: Tensor  # on the rays
    design: Tensor  # A, as (scenes, amplitudes, pixels)
    root: Tensor  # H's Cholesky factor
    amplitudes: Tensor  # a, in units of their prior
    residuals: Tensor  # A^T a - d
    factors: Tensor  # of the basis images

    @property
    def chi2(self) -> Tensor:
        return self.residuals.double().square().sum(1) + self.amplitudes.double().square().sum(1)

    @property
    def log_det(self) -> Tensor:
        return 2 * self.root.diagonal(dim1=1, dim2=2).log().sum(1)

    @property
    def covariance(self) -> Tensor:
        return torch.cholesky_inverse(self.root)

    @cached_property
    def brightness(self) -> Tensor:
        return torch.einsum("sk,skyx->syx", self.factors.float(), self.basis)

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

    def solve(self, scene: Columns) -> Solution:
        """The last solution is kept, since a fit ends on the scene that is then looked at."""
        last = self._last[0].sight.scene if self._last else {}
        if last.keys() != scene.keys() or not all(torch.equal(last[k], scene[k]) for k in scene):
            self.forget()
            self._last.append(self.solve_under(scene, None))
        return self._last[0]

    def forget(self) -> None:
        self._last.clear()

    def solve_under(self, scene: Columns, prior: AmplitudePrior | None) -> Solution:
        sight = self.sight(scene)
        basis = self.light.basis(sight)
        return self._solved(sight, basis, self.noise.whiten(self.light.seen(sight, basis)), prior)

    def tuned(self, scene: Columns) -> "ImageLikelihood":
        """With a flexible source's priors as wide as the evidence at this scene says."""
        source, solution = self.light, self.solve(scene)
        assert isinstance(source, FlexibleSource)
        tuned = source.tuned(solution.root[0], solution.amplitudes[0])
        other, gain = self.with_light(tuned), source.gains(tuned.strengths)
        self.forget()  # its images are only rescaled, in place
        basis, design = (
            solution.basis.mul_(gain[:, None, None]),
            solution.design.mul_(gain[:, None]),
        )
        other._last.append(other._solved(solution.sight, basis, design))
        return other

    def _solved(
        self, sight: Sight, basis: Tensor, design: Tensor, prior: AmplitudePrior | None = None
    ) -> Solution:
        data, start = self.data, design.new_zeros(design.shape[:2], dtype=torch.float64)
        floor = start if self.light.positive else None
        if prior:  # solved about factors of 1, which are close, so that single precision will do
            start = prior.units(torch.ones_like(start)).where(prior.width > 0, 0.0)
            data = data - (prior.values(start).float()[:, None] @ design)[:, 0]
            design *= prior.width.float()[..., None]
            if prior.least is not None:
                floor = prior.units(prior.least).where(prior.width > 0, -1.0).clamp(min=-_NO_LIMIT)
        few = design.shape[1] <= _FEW and not prior
        rows = design.double() if few else design
        normal, match = (rows @ rows.mT).double(), (data.to(rows)[..., None, :] @ rows.mT).double()
        diagonal = normal.diagonal(dim1=1, dim2=2).mul_(1 if few else 1 + _ROUNDING)
        match = (match + start[:, None] @ normal)[:, 0]
        diagonal.add_(1)
        amplitudes, root, free = _least_squares(normal, match, floor)
        residuals = ((amplitudes - start).float()[:, None] @ design)[:, 0] - data
        if free is not None:
            design *= free[..., None]
        factors = prior.values(amplitudes) if prior else amplitudes
        return Solution(
            self.light, sight, basis, design, root, amplitudes.float(), residuals, factors
        )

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


class Likelihood(Protocol):
    def expand(self, space: Space, points: Tensor) -> Quadratic: ...


def best_fit(
    terms: Sequence[Likelihood], space: Space, starts: Columns, calls: int, tolerance: float
) -> tuple[Columns, Quadratic]:
    """From each start, the scene at the posterior's mode for all these likelihoods together."""

    def expand(points: Tensor, _: Tensor) -> Quadratic:
        total = space.prior(points)
        for term in terms:
            total = total.plus(term.expand(space, points))
        return total

    points = space.points(starts)
    points, quadratic = descend(expand, points, space.scales, space.confine, calls, tolerance)
    return space.scenes(points), quadratic


def _least_squares(
    normal: Tensor, match: Tensor, floor: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The a >= floor that minimises a H a - 2 match a; the Cholesky factor of H for those above
    the floor; and which they are, unless all are."""
    root = torch.linalg.cholesky_ex(normal).L
    amplitudes = torch.cholesky_solve(match[..., None], root)[..., 0]
    if floor is None or (free := amplitudes > floor).all():
        return amplitudes, root, None
    match = match - (normal @ floor[..., None])[..., 0]
    targets = torch.linalg.solve_triangular(root, match[..., None], upper=False)[..., 0]
    for row in (~free.all(1) & free.any(1) & targets.isfinite().all(1)).nonzero()[:, 0]:
        found = nnls(root[row].T.cpu().numpy(), targets[row].cpu().numpy(), maxiter=1000)[0]
        free[row] = match.new_tensor(found) > 0
    eye = torch.eye(free.shape[1]).to(normal)
    root = torch.linalg.cholesky_ex(normal.where(free[:, None] & free[..., None], eye)).L
    return floor + torch.cholesky_solve(match.where(free, 0.0)[..., None], root)[..., 0], root, free
