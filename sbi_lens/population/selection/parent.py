"""The parent galaxies' redshifts, stellar masses and sizes: by a formula, or from a table."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.special import ndtr

from sbi_lens.inference.priors import normal_log_prob
from sbi_lens.physics.distances import Cosmology
from sbi_lens.population.nodes import LN10
from sbi_lens.population.selection.settings import ParentSettings
from sbi_lens.runtime.columns import Columns, in_batches, take

_POINTS, _WEIGHTS = np.polynomial.legendre.leggauss(32)
_REACH = 6.0  # errors from the measured mass
_GRID = 2001


class Parent(ABC):
    """Masses are log M*(sps), without their measurement errors, and sizes are log R_e in kpc."""

    size: Sequence[float]  # the mean size, as a polynomial in the mass
    size_scatter: float
    z_range: tuple[float, float]

    @abstractmethod
    def log_density(self, z: Tensor, mass: Tensor, size: Tensor) -> Tensor:
        """Normalised over all three."""

    @abstractmethod
    def mass_range(self, z: Tensor) -> tuple[Tensor, Tensor]: ...

    @abstractmethod
    def _drawn(self, scores: Tensor, above: float) -> tuple[Tensor, Tensor, Tensor]: ...

    def draw(self, scores: Tensor, above: float = 0.0) -> Columns:
        """A galaxy for each row of three unit normals, of which the first ranks it in mass."""
        z, mass, size = (x.to(scores) for x in self._drawn(scores.cpu().double(), above))
        return {
            "z_lens": z,
            "log_msps": mass,
            "log_reff": size,
            "size_excess": self.excess(mass, size),
        }

    def excess(self, mass: Tensor, size: Tensor) -> Tensor:
        return size - _polynomial(self.size, mass.double()).to(size)

    def stellar_mass(self, lenses: Columns) -> Columns:
        """The mean and width of a lens's mass given its light, and the density of that light."""
        return in_batches(self._stellar_mass, lenses)

    def _stellar_mass(self, lenses: Columns) -> Columns:
        z, size, measured, error = (
            lenses[name][:, None] for name in ("z_lens", "log_reff", "log_mstar", "log_mstar_err")
        )
        least, most = self.mass_range(z)
        nearest = measured.clamp(least, most)
        low, high = ((nearest + k * error).clamp(least, most) for k in (-_REACH, _REACH))
        mass = torch.lerp(low, high, z.new_tensor((_POINTS + 1) / 2))
        logs = self.log_density(z, mass, size) + normal_log_prob(measured, mass, error)
        logs = (logs + torch.log((high - low) * z.new_tensor(_WEIGHTS / 2))).clamp(min=-1e6)
        shares = logs.softmax(1)
        mean = (shares * mass).sum(1)
        excess, step = self.excess(mean, size[:, 0]), 0.1
        beyond = ((nearest - measured) / error)[:, 0]
        return {
            "log_msps": mean,
            "sigma_msps": (shares * (mass - mean[:, None]) ** 2).sum(1).sqrt().clamp(min=1e-3),
            "size_excess": excess,
            "size_trend": (self.excess(mean - step, 0 * mean) - self.excess(mean + step, 0 * mean))
            / (2 * step),
            "log_light": logs.logsumexp(1),
            "light_chi2": beyond**2 + (excess / self.size_scatter) ** 2,
        }


class SchechterParent(Parent):
    """Uniform in comoving volume, with Schechter's masses above a limit, and Gaussian sizes."""

    def __init__(self, settings: ParentSettings, cosmology: Cosmology) -> None:
        self._settings, self._cosmology = settings, cosmology
        self.size, self.size_scatter = settings.size, settings.size_scatter
        self.z_range = settings.z_range
        self._z = torch.linspace(*settings.z_range, _GRID, dtype=torch.float64)
        self._mass = torch.linspace(*settings.log_mstar_range, _GRID, dtype=torch.float64)
        above = _running_total(self._log_schechter(self._mass).exp().flip(0), -self._mass.flip(0))
        self._log_above = above.flip(0).clamp(min=1e-300).log()

    @cached_property
    def count(self) -> float:
        """Galaxies per steradian, for a Schechter density of 1 per cubic Mpc."""
        return float(self._nearer(0.0)[-1])

    def log_density(self, z: Tensor, mass: Tensor, size: Tensor) -> Tensor:
        inside = (z >= self.z_range[0] - 1e-6) & (z <= self.z_range[1] + 1e-6)
        volume = torch.log(self._volume(z) * inside / self.count)
        sizes = normal_log_prob(self.excess(mass, size), 0.0, z.new_tensor(self.size_scatter))
        return volume + self._log_schechter(mass) + sizes

    def mass_range(self, z: Tensor) -> tuple[Tensor, Tensor]:
        low, high = self._settings.log_mstar_range
        limit = _polynomial(self._settings.mass_limit, z.double().clamp(*self.z_range)).to(z)
        return limit.clamp(low, high - 1e-3), torch.full_like(z, high)

    def _drawn(self, scores: Tensor, above: float) -> tuple[Tensor, Tensor, Tensor]:
        nearer = self._nearer(above)
        z = _interpolate(ndtr(scores[:, 1]) * nearer[-1], nearer, self._z)
        heavier = self._log_count(z, above) + torch.special.log_ndtr(-scores[:, 0])
        mass = _interpolate(-heavier, -self._log_above, self._mass)
        return z, mass, _polynomial(self.size, mass) + self.size_scatter * scores[:, 2]

    def _nearer(self, above: float) -> Tensor:
        return _running_total(
            self._volume(self._z) * self._log_count(self._z, above).exp(), self._z
        )

    def _log_count(self, z: Tensor, above: float) -> Tensor:
        return _interpolate(self.mass_range(z)[0].clamp(min=above), self._mass, self._log_above)

    def _log_schechter(self, mass: Tensor) -> Tensor:
        x = LN10 * (mass - self._settings.knee)
        return math.log(LN10) + (self._settings.faint_slope + 1) * x - x.exp()

    def _volume(self, z: Tensor) -> Tensor:
        """dV / dz per steradian, in cubic Mpc."""
        distance, step = self._cosmology.comoving_distance, 1e-3
        depth = distance(z.double() - step, z.double() + step).to(z) / (2e3 * step)
        return (distance(torch.zeros_like(z), z) / 1000) ** 2 * depth


class TableParent(Parent):
    """Draws are the table's own rows. Its density, which only corrects masses for their errors, is
    a mixture of Gaussians fitted to it, less the errors' mean variance."""

    _COMPONENTS, _MOST_FITTED = 12, 20_000

    def __init__(self, galaxies: Columns) -> None:
        """Columns `z_lens`, `log_mstar`, `log_mstar_err` and `log_reff`."""
        from sklearn.mixture import GaussianMixture

        points = torch.stack([galaxies[k] for k in ("z_lens", "log_mstar", "log_reff")], 1).double()
        variance = float(galaxies["log_mstar_err"].square().mean())
        some = points[:: math.ceil(len(points) / self._MOST_FITTED)].numpy()
        mixture = GaussianMixture(self._COMPONENTS, reg_covar=1e-4, random_state=0).fit(some)
        spreads, axes = np.linalg.eigh(mixture.covariances_ - np.diag([0, variance, 0]))
        self._whitening = torch.from_numpy(axes / np.sqrt(spreads.clip(min=4e-4))[:, None])
        self._means = torch.from_numpy(mixture.means_)
        log_scale = self._whitening.det().abs().log() - 1.5 * math.log(2 * math.pi)
        self._log_peaks = torch.from_numpy(mixture.weights_).log() + log_scale
        self.z_range = float(points[:, 0].min()), float(points[:, 0].max())
        self._masses = float(points[:, 1].min()), float(points[:, 1].max()) + 0.5

        self.size, self.size_scatter = (0.0,), 1.0
        errors = galaxies["log_mstar_err"].clamp(min=1e-3)
        rows = galaxies | self.stellar_mass(galaxies | {"log_mstar_err": errors})
        self._rows = take({k: v.double() for k, v in rows.items()}, rows["log_msps"].argsort())
        _, mass, size = self._at(torch.arange(len(points)), _even_normals(len(points)))
        self.size = np.polynomial.polynomial.polyfit(mass, size, 2).tolist()
        self.size_scatter = float(self.excess(mass, size).std())

    def log_density(self, z: Tensor, mass: Tensor, size: Tensor) -> Tensor:
        points = torch.stack(torch.broadcast_tensors(z, mass, size), -1)
        parts = zip(self._means.to(z), self._whitening.to(z), self._log_peaks.to(z), strict=True)
        logs = [peak - ((points - at) @ axes).square().sum(-1) / 2 for at, axes, peak in parts]
        return torch.stack(logs).logsumexp(0)

    def mass_range(self, z: Tensor) -> tuple[Tensor, Tensor]:
        return torch.full_like(z, self._masses[0]), torch.full_like(z, self._masses[1])

    def _drawn(self, scores: Tensor, above: float) -> tuple[Tensor, Tensor, Tensor]:
        total = len(self._rows["log_msps"])
        heavy = max(int((self._rows["log_msps"] > above).sum()), 1)
        rank = (heavy * ndtr(-scores[:, 0])).long().clamp(max=heavy - 1)
        return self._at(total - 1 - rank, scores[:, 1])

    def _at(self, rank: Tensor, pull: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        rows = take(self._rows, rank)
        return rows["z_lens"], rows["log_msps"] + rows["sigma_msps"] * pull, rows["log_reff"]


def _even_normals(n: int) -> Tensor:
    return torch.special.ndtri(torch.frac((torch.arange(n).double() + 0.5) * 0.6180339887498949))


def _polynomial(coefficients: Sequence[float], x: Tensor) -> Tensor:
    value = torch.zeros_like(x)
    for coefficient in reversed(coefficients):
        value = value * x + coefficient
    return value


def _running_total(density: Tensor, x: Tensor) -> Tensor:
    return torch.cat([x.new_zeros(1), torch.cumulative_trapezoid(density, x)])


def _interpolate(x: Tensor, known: Tensor, values: Tensor) -> Tensor:
    return torch.from_numpy(np.interp(x, known, values))
