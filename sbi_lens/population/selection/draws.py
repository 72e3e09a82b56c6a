"""Pairs of a parent galaxy and a source, which move smoothly with the hyper-parameters."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import geometric_mean

import torch
from torch import Tensor
from torch.special import ndtr, ndtri

from sbi_lens.physics.circular import CircularLens
from sbi_lens.physics.distances import ARCSEC, GRAVITY, SPEED_OF_LIGHT
from sbi_lens.physics.sersic_dispersion import aperture_dispersion, dispersion_rule
from sbi_lens.population.galaxies import PULLS, Population, share_behind, source_behind
from sbi_lens.population.mocks import exp10
from sbi_lens.population.observables import cross_section
from sbi_lens.population.selection.finding import finding_logit, isothermal_radius, mean_finding
from sbi_lens.runtime.columns import Columns, batch_rows, concatenate, n_rows, split
from sbi_lens.runtime.random import Random

_SCORES = 4 + PULLS  # unit normals for each pair: mass, redshift, size, source, and the structure's
_PILOT, _ROUNDS, _INFLATION = 2048, 3, 1.15
_INDICES, _INDEX_STEP = 64, 0.2  # quantiles; a difference in ln


@dataclass(frozen=True)
class Typical:
    """How the survey would have observed a galaxy that it did not find."""

    sersic_indices: tuple[float, ...] = (4.0,)  # equally common among the lenses
    aperture: tuple[float, ...] | None = None  # as in `dispersion_rule`
    sigma_v_err: float = 0.0

    @classmethod
    def of(cls, lenses: Columns) -> "Typical":
        rows, ranked = lenses["sigma_v"].isfinite(), lenses["sersic_index"].sort()[0]
        groups = ranked.repeat_interleave(_INDICES).view(_INDICES, -1)
        index = tuple(groups.double().log().mean(1).exp().tolist())
        index = index[:1] if ranked[0] == ranked[-1] else index
        if not rows.any():
            return cls(index)
        apertures = lenses["aperture"][rows]
        aperture = apertures[apertures[:, 0].median(0)[1]]
        return cls(index, tuple(aperture.tolist()), float(lenses["sigma_v_err"][rows].median()))

    @property
    def n_scores(self) -> int:
        """Where the Sersic index varies, a last one chooses it."""
        return _SCORES + (len(self.sersic_indices) > 1)

    def with_indices_times(self, factor: float) -> "Typical":
        return replace(self, sersic_indices=tuple(factor * n for n in self.sersic_indices))

    def index_at(self, scores: Tensor) -> Tensor:
        indices = scores.new_tensor(self.sersic_indices)
        return indices[(ndtr(scores[:, -1]) * len(indices)).long().clamp(max=len(indices) - 1)]

    def sobol_normals(self, count: int, random: Random) -> Tensor:
        shares = torch.quasirandom.SobolEngine(self.n_scores, True, random.integer()).draw(count)
        return ndtri(shares.clamp(1e-7, 1 - 1e-7)).to(random.device)


@dataclass(frozen=True)
class Draws:
    population: Population
    typical: Typical
    scores: Tensor  # (pair, typical.n_scores)
    weights: Tensor  # which add up to about 1
    above: float = 0.0  # the least log stellar mass

    def __len__(self) -> int:
        return len(self.scores)

    @cached_property
    def light(self) -> Columns:
        population, typical = self.population, self.typical
        assert population.parent
        light = population.parent.draw(self.scores[:, :3], self.above)
        kpc = population.model.cosmology.kpc_per_arcsec(light["z_lens"])
        light |= {"kpc": kpc, "sersic_index": typical.index_at(self.scores)}
        if self.needs_jeans:
            assert typical.aperture
            apertures = kpc.new_tensor(typical.aperture).expand(len(kpc), -1)
            sizes = exp10(light["log_reff"]) / kpc, light["sersic_index"]
            light["rule"] = dispersion_rule(*sizes, apertures, population.model.beta_ani)
        return light

    @property
    def needs_jeans(self) -> bool:
        selection = self.population.selection
        used = selection and (selection.finding == "dispersion" or selection.dispersion_plane)
        return bool(used) and self.population.model.dispersions == "jeans"

    def galaxies(self, hyper: Columns) -> Columns:
        """For hyper-parameters of shape (row, 1): columns that broadcast to (row, pair)."""
        light, pulls = self.light, self.scores.T[3:_SCORES].contiguous()
        z_source = source_behind(hyper, light["z_lens"], pulls[0])
        ratio = self.population.distance_ratio(light["z_lens"], z_source)
        sources = {"z_source": z_source, "distance_ratio": ratio}
        return self.population.structure(hyper, light, pulls[1:]) | sources

    def lensed(self, galaxies: Columns) -> Columns:
        """Their `theta_e`, `source_limit` and any `sigma_v`; the first two are 0 for no lens."""
        shape = galaxies["z_source"].shape
        flat = {k: v.expand(*shape, *v.shape[2:]) for k, v in galaxies.items()}
        flat |= {k: v.expand(shape[0], *v.shape) for k, v in self.light.items()}
        flat = {name: values.flatten(0, 1) for name, values in flat.items()}
        parts = map(self._lensed, split(flat, batch_rows(self.scores.device) // 4))
        return {name: values.view(shape) for name, values in concatenate(parts).items()}

    def chances(self, hyper: Columns, galaxies: Columns) -> Tensor:
        """Each pair's weight among the lenses found, per source in a square arcsec."""
        weights = self.weights * share_behind(hyper, self.light["z_lens"])
        weights = weights * cross_section(galaxies["source_limit"], hyper["source_radius"])
        finding = self.population.finding
        if finding == "all":
            return weights
        if finding == "einstein-radius":
            return weights * finding_logit(hyper, galaxies["theta_e"]).sigmoid()
        sigma_v, ratio = dispersions(galaxies), galaxies["distance_ratio"]
        radius = isothermal_radius(sigma_v, ratio)
        # The radius is no Gaussian. With this error, a sharp cut passes just the right share.
        error = (radius + torch.sqrt(radius * hyper["theta_0"] + 1e-12)) / sigma_v
        return weights * mean_finding(hyper, radius, error * self.typical.sigma_v_err)

    def evaluated(self, hyper: Columns) -> Columns:
        """All of those columns, and `chance`, for rows of hyper-parameters."""
        hyper = {name: values.to(self.weights)[:, None] for name, values in hyper.items()}
        galaxies = self.galaxies(hyper)
        galaxies |= self.lensed(galaxies)
        return galaxies | {"chance": self.chances(hyper, galaxies)}

    def total(self, hyper: Columns) -> Tensor:
        """The sum of the chances, for each row."""
        rows = max(16 * batch_rows(self.scores.device) // len(self), 1)
        return torch.cat([self.evaluated(p)["chance"].double().sum(1) for p in split(hyper, rows)])

    def _lensed(self, galaxies: Columns) -> Columns:
        mass, kpc = self.population.mass.mass(galaxies), galaxies["kpc"]
        lens = CircularLens(mass.projected, critical_density(kpc, galaxies["distance_ratio"]))
        ring = lens.einstein_radius()
        limit = self.population.source_limit(lens, ring, kpc)[0].clamp(min=0) + 0 * ring
        found = {"theta_e": ring / kpc, "source_limit": limit / kpc}
        if "rule" in galaxies:
            found["sigma_v"] = aperture_dispersion(mass.spherical, galaxies["rule"], kpc)
        return {name: values.nan_to_num(0.0, 0.0, 0.0) for name, values in found.items()}


def critical_density(kpc_per_arcsec: Tensor, distance_ratio: Tensor) -> Tensor:
    """In Msun / kpc^2, from D_ls / D_s."""
    return SPEED_OF_LIGHT**2 * ARCSEC / (4 * math.pi * GRAVITY) / (kpc_per_arcsec * distance_ratio)


def dispersions(galaxies: Columns) -> Tensor:
    """From Jeans's equation or from the scaling relation."""
    return exp10(galaxies["log_sigma_v"]) if "log_sigma_v" in galaxies else galaxies["sigma_v"]


@dataclass(frozen=True)
class PairProposal:
    """A Gaussian of the scores that favours the pairs which are found as lenses."""

    population: Population
    typical: Typical
    mean: Tensor
    factor: Tensor
    index_trend: float = 0.0  # d ln (chance) / d ln (Sersic index)

    @classmethod
    def towards(
        cls, population: Population, typical: Typical, hyper: Columns, random: Random
    ) -> "PairProposal":
        eye = torch.eye(typical.n_scores, device=random.device)
        proposal = cls(population, typical, 1.5 * eye[0], 1.3 * eye)
        for _ in range(_ROUNDS):
            draws = proposal.sobol(max(_PILOT, 2**13 // n_rows(hyper)), random)
            chances = draws.evaluated(hyper)["chance"].double() + 1e-300
            shares = (chances / chances.sum(1, keepdim=True)).mean(0).float()
            mean, doubt = shares @ draws.scores, (8 * shares.square().sum()).clamp(max=1)
            spread = (draws.scores - mean).T * shares @ (draws.scores - mean)
            # In a tail that is narrower than the parent's, a weight could be boundless.
            widths, axes = torch.linalg.eigh(spread.lerp(eye, doubt))
            covariance = axes * (_INFLATION**2 * widths).clamp(min=0.6) @ axes.T
            proposal = cls(population, typical, mean, torch.linalg.cholesky(covariance))
        if len(typical.sersic_indices) == 1:
            return proposal
        # The indices are those of the lenses, so the parent has more of those that lens less.
        lower, higher = (
            replace(draws, typical=typical.with_indices_times(math.exp(step))).total(hyper).log()
            for step in (-_INDEX_STEP / 2, _INDEX_STEP / 2)
        )
        return replace(
            proposal, index_trend=float((higher - lower).nan_to_num(0.0).mean()) / _INDEX_STEP
        )

    def draws(self, normals: Tensor) -> Draws:
        scores = self.mean + normals @ self.factor.T
        logs = (normals.square() - scores.square()).sum(1) / 2 + self.factor.diag().log().sum()
        index = self.typical.index_at(scores) / geometric_mean(self.typical.sersic_indices)
        weights = logs.exp() * index**-self.index_trend / len(scores)
        return Draws(self.population, self.typical, scores, weights)

    def sobol(self, count: int, random: Random) -> Draws:
        return self.draws(self.typical.sobol_normals(count, random))
