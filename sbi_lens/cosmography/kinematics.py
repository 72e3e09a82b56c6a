"""A lens's measured velocity dispersions, and what a power law predicts for them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from sbi_lens.physics.jeans import Anisotropy, Aperture, dispersion
from sbi_lens.runtime.columns import Columns

# Where dispersions are tabulated: log10(r_ani / r_eff), and beta. Each has 0 in its middle.
ANISOTROPIES: dict[Anisotropy, Tensor] = {
    "osipkov-merritt": torch.linspace(-2.5, 2.5, 41),
    "constant": torch.linspace(-0.8, 0.8, 41),
}


@dataclass(frozen=True)
class Kinematics:
    """One value for each aperture or radial bin, in km/s."""

    sigma_v: np.ndarray
    covariance: np.ndarray
    apertures: tuple[Aperture, ...]

    @classmethod
    def of_rows(cls, rows: Sequence[Mapping[str, Any]]) -> Self | None:
        """From the columns of a table, and for several rows any `covariance` with the others."""
        if not math.isfinite(rows[0].get("sigma_v", math.nan)):
            return None
        independent = np.diag([row["sigma_v_err"] ** 2 for row in rows])
        covariance = [
            row.get("covariance", own) for row, own in zip(rows, independent, strict=True)
        ]
        values = np.array([row["sigma_v"] for row in rows])
        return cls(values, np.array(covariance), tuple(map(_aperture, rows)))

    def predicted(self, lens: Columns, at: Tensor, anisotropy: Anisotropy) -> Tensor:
        """(rows, apertures), for D_s / D_ls = 1 and no sheet. `at` is as in ANISOTROPIES."""
        theta_e, gamma, radius, at = torch.broadcast_tensors(
            *(lens[name].float() for name in ("theta_e", "gamma", "light_radius")), at
        )
        value = at if anisotropy == "constant" else 10**at
        found = [dispersion(theta_e, gamma, radius, value, w, anisotropy) for w in self._weights]
        return torch.stack(found, -1).double()

    def columns(self, usual: Columns, anisotropy: Anisotropy) -> Columns:
        """For the hierarchy. `usual` is one typical model of the lens."""
        curves = self.predicted(usual, ANISOTROPIES[anisotropy], anisotropy)
        whitening = np.linalg.inv(np.linalg.cholesky(self.covariance))
        return {
            "anisotropy_curve": (curves / curves[len(curves) // 2]).T[None],
            "whitening": torch.from_numpy(whitening)[None],
            "white_sigma_v": torch.from_numpy(whitening @ self.sigma_v)[None],
        }

    @cached_property
    def _weights(self) -> list[Tensor]:
        return [aperture.weights() for aperture in self.apertures]


def _aperture(row: Mapping[str, Any]) -> Aperture:
    if math.isfinite(radius := row.get("aperture_radius", math.nan)):
        hole = 2 * np.nan_to_num(row.get("aperture_inner_radius", 0.0))
        return Aperture(2 * radius, row["sigma_v_seeing"], hole=float(hole))
    return Aperture(row["aperture_width"], row["sigma_v_seeing"], row["aperture_length"])
