"""A quasar's images, as a likelihood of the mass: their rays must meet at the quasar.

A ray through an image that was measured to s misses by the covariance s^2 A A + a^2, for the
lens's Jacobian A there. Substructure adds a, the `astrometry`. Fluxes count only loosely, since
stars in the lens and the quasar's own changes move them.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sbi_lens.imaging.fit.quasar.point_images import PointImages
from sbi_lens.imaging.model.mass import Mass
from sbi_lens.imaging.model.parameters import Space, pair
from sbi_lens.imaging.model.scene import point
from sbi_lens.inference.gauss_newton import Quadratic
from sbi_lens.physics.tiling import derivatives
from sbi_lens.runtime.columns import Columns, n_rows

QUASAR = pair("source_x", "source_y", 0j, 2.0, 0.1)
_LEAST_ERROR = 0.002  # arcsec; a detector's distortion is known no better
_MOST_MAGNIFIED = 100.0  # beyond it, two images have merged into one


@dataclass(frozen=True)
class Ties:
    """Its tensors are (lenses, images), with NaN for no image. Each lens has as many scenes."""

    mass: Mass
    positions: Tensor  # complex, in double precision
    errors: Tensor
    fluxes: Tensor
    astrometry: float
    flux_scatter: float

    @classmethod
    def of(
        cls, quasar: PointImages | None, mass: Mass, astrometry: float, scatter: float
    ) -> "Ties":
        assert quasar
        errors = (quasar.errors.double() ** 2 + _LEAST_ERROR**2).sqrt()
        positions, fluxes = quasar.positions.to(torch.complex128), quasar.fluxes.double()
        return cls(mass, positions[None], errors[None], fluxes[None], astrometry, scatter)

    def terms(self, scene: Columns) -> Columns:
        """The residuals of the `rays` and the `fluxes`, with a row for each scene."""
        positions, errors, fluxes = (
            values.repeat_interleave(n_rows(scene) // len(values), 0)
            for values in (self.positions, self.errors, self.fluxes)
        )
        present = positions.isfinite()
        miss, along, across = self._rays(scene, positions.nan_to_num(1.0))
        stretches = along + across.abs(), along - across.abs()  # A's eigenvalues
        first, second = (((errors * s) ** 2 + self.astrometry**2).rsqrt() for s in stretches)
        rays = ((first + second) * miss + (first - second) * across.sgn() * miss.conj()) / 2
        unlensed = (fluxes / _magnifications(along, across)).log().where(present, 0.0)
        anomalies = unlensed - unlensed.sum(1, keepdim=True) / present.sum(-1, keepdim=True)
        return {
            "rays": torch.view_as_real(rays.where(present, 0.0)).flatten(1),
            "fluxes": anomalies * present / self.flux_scatter,
        }

    def _rays(self, scene: Columns, positions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """How far each misses the quasar; and there, 1 - convergence and -shear."""

        def landing(at: Tensor) -> Tensor:
            at = at.movedim(-2, 0)
            return torch.complex(*self.mass.shoot(scene, at.real, at.imag)).movedim(0, -2)

        along, across = derivatives(landing, positions)
        return landing(positions) - point(scene, "source")[:, None], along.real, across

    def magnifications(self, scene: Columns) -> Tensor:
        return _magnifications(*self._rays(scene, self.positions.expand(n_rows(scene), -1))[1:])

    def widened_for(self, scene: Columns) -> "Ties":
        """With errors as large as this scene's misses, which small masses in the lens can cause."""
        excess = self.terms(scene)["rays"].square().mean().clamp(min=1).sqrt().item()
        return replace(self, errors=excess * self.errors, astrometry=excess * self.astrometry)

    def residuals(self, scene: Columns) -> Tensor:
        return torch.cat(list(self.terms(scene).values()), 1)

    def fermat_potentials(self, scene: Columns) -> Tensor:
        return self.mass.fermat_potential(scene, self.positions, point(scene, "source"))

    def expand(self, space: Space, points: Tensor) -> Quadratic:
        nudges = space.nudges / 100  # this is in double precision
        rows = points[:, None] + torch.cat([0 * nudges[None], nudges.diag()])
        found = self.residuals(space.scenes(rows.flatten(0, 1))).unflatten(0, rows.shape[:2])
        own, slopes = found[:, 0], (found[:, 1:] - found[:, :1]) / nudges[:, None]
        return Quadratic(own.square().sum(1), (slopes @ own[..., None])[..., 0], slopes @ slopes.mT)


def _magnifications(along: Tensor, across: Tensor) -> Tensor:
    return ((along**2 - across.abs() ** 2) ** 2 + _MOST_MAGNIFIED**-2).rsqrt()
