"""Lenses whose posteriors a network gave, each kept as one Gaussian. They are handled in bulk."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from sbi_lens.imaging.model.scene import SHAPES
from sbi_lens.imaging.model.scene_prior import ScenePrior
from sbi_lens.inference.ensemble import balanced_normals
from sbi_lens.runtime.columns import Columns
from sbi_lens.runtime.devices import CPU

_JOINT = ["gamma", "lag", "theta_e", *SHAPES["mass_shape"], *SHAPES["shear"]]
_JOINT += ["center_x", "center_y", "source_x", "source_y"]
_DRAWS = 512


def as_gaussians(draws: Columns, delay: Tensor) -> Columns:
    """From (lens, draw). The mass and `lag` keep their covariance, and the light its variances."""
    joint = torch.stack([draws[name] for name in _JOINT], 1)
    joint = joint - joint.mean(2, keepdim=True)
    found = {"covariance": joint @ joint.mT / joint.shape[2], "distance.delay": delay}
    found |= {f"mean.{name}": values.mean(1) for name, values in draws.items()}
    return found | {f"sigma.{k}": v.std(1) for k, v in draws.items() if k not in _JOINT}


@dataclass(frozen=True, eq=False)
class GaussianLenses:
    """In units of their errors, a lens's delays have the length `delay`: distance times `lag`."""

    arrays: Columns  # of `as_gaussians`
    prior: ScenePrior  # that they are under

    @cached_property
    def distances(self) -> list["GaussianDistance | None"]:
        delay, lag = self.arrays["distance.delay"].double(), self.arrays["mean.lag"]
        errors = torch.sqrt(self.arrays["covariance"][:, 1, 1] / lag**2 + delay**-2)
        pairs = zip((delay / lag).tolist(), errors.tolist(), strict=True)
        return [GaussianDistance(*pair) if pair[0] > 0 else None for pair in pairs]

    def moments(self, rows: Tensor) -> Columns:
        """Of the slope and `lag`. The latter's variance is that at a given slope."""
        (variance, shared), (_, own) = self.arrays["covariance"][rows, :2, :2].permute(1, 2, 0)
        trend = shared / variance.clamp(min=1e-12)
        return {
            "slope": self.arrays["mean.gamma"][rows],
            "kernel_variance": variance,
            "delay": self.arrays["distance.delay"][rows],
            "lag": self.arrays["mean.lag"][rows],
            "lag_trend": trend,
            "lag_variance": (own - trend * shared).clamp(min=0),
        }

    def ring_and_slope(self) -> tuple[Tensor, Tensor]:
        """Their means and covariances."""
        means = torch.stack([self.arrays["mean.theta_e"], self.arrays["mean.gamma"]], 1)
        return means.double(), self.arrays["covariance"][:, [2, 0]][:, :, [2, 0]].double()

    def means(self, row: int) -> Columns:
        pairs = (name.partition(".") for name in self.arrays)
        return {k: self.arrays[f"mean.{k}"][row, None] for group, _, k in pairs if group == "mean"}

    def draws(self, row: int) -> Columns:
        means = self.means(row)
        rest = [name for name in means if name not in _JOINT]
        normal = balanced_normals(_DRAWS, len(means), CPU)[0].T
        variances, axes = torch.linalg.eigh(self.arrays["covariance"][row].double())
        joint = axes * variances.clamp(min=0).sqrt() @ normal[: len(_JOINT)].double()
        offsets = dict(zip(_JOINT, joint.float(), strict=True))
        offsets |= {
            k: self.arrays[f"sigma.{k}"][row] * z
            for k, z in zip(rest, normal[len(_JOINT) :], strict=True)
        }
        draws = {name: mean + offsets[name] for name, mean in means.items()}
        lag = draws.pop("lag")
        if "distance.delay" in self.arrays and self.distances[row]:
            lag = lag.clamp(min=0.02 * means["lag"])
            draws |= {
                "ddt_model": self.arrays["distance.delay"][row] / lag,
                "ddt_model_err": 1 / lag,
            }
        return draws


class GaussianDistance(NamedTuple):
    """For no kappa_ext. Its inverse is Gaussian."""

    mpc: float
    error: float  # relative


class GaussianLens(NamedTuple):
    among: GaussianLenses
    row: int
