"""Each lens's weighted nodes: galaxies that give its data, and how well they do.

A node has five coordinates: up to two of the mass model's, ln of the Einstein radius, ln of the
gap between lens and source, and ln of the lens's redshift. A lens uses those that it is unsure of.
The lens equation gives the rest of the galaxy, so no node misses the Einstein radius.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from sbi_lens.inference.hierarchy import NO_WEIGHT
from sbi_lens.inference.lattice import Proposals
from sbi_lens.physics.circular import CircularLens
from sbi_lens.physics.sersic_dispersion import aperture_dispersion
from sbi_lens.population.galaxies import Population
from sbi_lens.population.mass_models import Images
from sbi_lens.population.measurements import light_at, unsure_sources
from sbi_lens.population.mocks import MIN_Z_GAP
from sbi_lens.population.model import Lensing
from sbi_lens.population.observables import power_law_slope
from sbi_lens.population.selection.finding import isothermal_radius
from sbi_lens.runtime.columns import Columns, batch_rows, concatenate, n_rows, take
from sbi_lens.runtime.random import Random

_FARTHEST_SOURCE = 20.0
_DIMMEST = 15.0  # how far ln of a node's weight may fall, over the values of the profile's shape
_SHAPED = ("log_weight", "log_mstar_true", "log_mdm5", "source_limit", "gamma_pull")


@dataclass(frozen=True)
class LensNodes:
    population: Population
    lenses: Columns  # from `measurements`
    lensing: Lensing
    proposals: Proposals

    @classmethod
    def of(cls, population: Population, lenses: Columns, lensing: Lensing) -> "LensNodes":
        return cls(population, lenses, lensing, _first_proposals(population, lenses))

    def __len__(self) -> int:
        return n_rows(self.lenses)

    def __getitem__(self, rows: Tensor | slice) -> "LensNodes":
        return LensNodes(
            self.population, take(self.lenses, rows), self.lensing, self.proposals[rows]
        )

    def lay(self, count: int, focus: Columns, random: Random) -> Iterator[tuple[Tensor, Columns]]:
        """For some lenses at a time: the coordinates, and columns of shape (lens, count or 1).

        They serve the shapes of the profile that the rows of `focus` span.
        """
        shapes = _shapes(focus[name] if (name := self.population.mass.shape) else torch.zeros(1))
        size = max(batch_rows(random.device) // (4 * count), 1)
        moving = bool(self.proposals.active[:, 4].any())
        wanted = {k for k in ("ratio", "gamma") if self.lenses[k].isfinite().any()}
        wanted |= {"images"} if self.lenses["asymmetry"].any() else set()
        for start in range(0, len(self), size):
            some = self[start : start + size]
            points, log_weight = some.proposals.points(count, random)
            yield points, some._nodes(points, log_weight, shapes, moving, wanted)

    def _nodes(
        self, points: Tensor, log_weight: Tensor, shapes: list[float], moving: bool, wanted: set
    ) -> Columns:
        population, active = self.population, self.proposals.active[:, None]
        lenses = {name: values[:, None] for name, values in self.lenses.items()}
        z_lens = points[..., 4].exp().where(active[..., 4], lenses["z_lens"])
        z_lens = z_lens if moving else lenses["z_lens"]
        z_source = (z_lens + MIN_Z_GAP + points[..., 3].exp()).clamp(max=_FARTHEST_SOURCE)
        z_source = z_source.where(active[..., 3], lenses["z_source"])
        radius = points[..., 2].exp().where(active[..., 2], lenses["radius"])
        cosmology = population.model.cosmology
        kpc, sigma_crit = cosmology.lensing_scales(z_lens, z_source)
        light = light_at(population, lenses, z_lens)

        data = _Data(log_weight + (points[..., 3:] * active[..., 3:]).sum(-1))
        data.add(lenses["z_lens"], z_lens, lenses["z_lens_err"])
        data.add(lenses["z_source"], z_source, lenses["z_source_err"])
        data.add(lenses["radius"], radius, lenses["radius_err"])
        data.log_weight = data.log_weight - radius.log() * ~active[..., 2]

        given = {"z_lens": z_lens, "kpc": kpc, "sigma_crit": sigma_crit, "true_radius": radius}
        given |= {"log_reff": light["log_reff"], "coordinates": points[..., :2]}
        flat = {
            name: values.expand(*log_weight.shape, *values.shape[2:]).flatten(0, 1)
            for name, values in (lenses | given).items()
        }
        found = [self._solved(flat, shape, wanted) for shape in shapes]
        solved = {k: torch.stack([f[k] for f in found]).view(-1, *radius.shape) for k in found[0]}
        solved["log_weight"] = solved["log_weight"] + data.log_weight
        solved["chi2"] = solved["chi2"] + data.chi2
        nodes = _polynomials(solved, shapes, z_source > z_lens)
        nodes |= light | {"z_lens": z_lens, "z_source": z_source, "r_eff": lenses["r_eff"]}
        nodes |= {"failed": lenses["radius"].isnan(), "finding_radius": nodes["theta_e"]}
        if "gamma" in wanted:
            has = lenses["gamma"].isfinite()
            nodes["gamma_precision"] = (1 / lenses["gamma_err"]).where(has, 0.0)
            chi2 = ((lenses["radius"] - radius) / lenses["radius_err"]).square()
            nodes["radius_chi2"] = chi2.where(has & active[..., 2], 0.0)
        if population.finding == "dispersion":
            ratio = 1 / cosmology.source_distance_ratio(z_lens, z_source)
            nodes["finding_radius"] = isothermal_radius(lenses["sigma_v"], ratio).nan_to_num(0.0)
        return nodes | {name: lenses[name] for name in ("sigma_v", "sigma_v_err")}

    def _solved(self, nodes: Columns, shape: float, wanted: set) -> Columns:
        """The galaxy at each node, and ln of its data's density times the Jacobian."""
        population, kpc, asymmetry = self.population, nodes["kpc"], nodes["asymmetry"]
        if name := population.mass.shape:
            nodes = nodes | {name: torch.full_like(kpc, shape)}
        radii = kpc * nodes["true_radius"] * torch.stack([1 + asymmetry, 1 - asymmetry])
        images = Images(radii, nodes["sigma_crit"])
        solution = population.mass.solve(nodes, nodes["coordinates"].T, images)
        lens = CircularLens(solution.mass.projected, nodes["sigma_crit"])
        ring = lens.einstein_radius() if "images" in wanted else radii[0]
        log_lensing, limit = self._lensing(lens, ring, radii, kpc)
        data = _Data(solution.log_jacobian + log_lensing)
        if "ratio" in wanted:
            outer, inner = lens.at(kpc * torch.stack([nodes["outer"], nodes["inner"]]))[1]
            data.add(nodes["ratio"], inner / outer, nodes["ratio_err"])
        found = {"theta_e": ring / kpc}
        if "gamma" in wanted:
            missed = (nodes["radius"] - nodes["true_radius"]) * nodes["gamma_link"]
            pull = (nodes["gamma"] - power_law_slope(lens, ring) - missed) / nodes["gamma_err"]
            found["gamma_pull"] = pull.where(nodes["gamma"].isfinite(), 0.0)
        if "rule" in nodes:
            sigma_v = aperture_dispersion(solution.mass.spherical, nodes["rule"], kpc)
            data.add(nodes["sigma_v"], sigma_v, nodes["sigma_v_err"])
        found |= {"log_weight": data.log_weight, "chi2": data.chi2}
        return (
            solution.structure | found | ({"source_limit": limit} if population.selection else {})
        )

    def _lensing(
        self, lens: CircularLens, ring: Tensor, radii: Tensor, kpc: Tensor
    ) -> tuple[Tensor, Tensor]:
        """ln of d ln D / d ln (separation), and the largest source offset in arcsec.

        Where the asymmetry a is data too, the first includes its density, which is 2 beta /
        beta_max^2 times d beta / da (Eq. 31, in other variables).
        """
        mean, radial = lens.at(radii)
        stretch = (radii * radial).sum(0) / radii.sum(0)
        found = stretch.where(radial[1] > 0, 0.0).log()  # or the inner image would be the third
        limit = kpc
        if self.population.selection or self.lensing == "positions":
            limit, faint = self.population.source_limit(lens, ring, kpc)
        if self.lensing.startswith("positions"):
            beta = radii[0] * (1 - mean[0])
            density = beta * radii.sum(0) * radial[0] * radial[1] / (stretch * limit**2)
            if self.lensing == "positions":
                density = density.where((radii[1] > faint.inner_limit) & (beta < limit), 0.0)
            found = found + density.log().where(radii[0] > radii[1], 0.0)
        return found, limit / kpc


class _Data:
    """Adds up the Gaussian densities of whichever measurements each lens has."""

    def __init__(self, log_weight: Tensor) -> None:
        self.log_weight, self.chi2 = log_weight, torch.zeros_like(log_weight)

    def add(self, measured: Tensor, predicted: Tensor, error: Tensor) -> None:
        has = measured.isfinite() & (error > 0)
        chi2 = ((measured - predicted) / error).square().where(has, 0.0)
        self.chi2 = self.chi2 + chi2
        self.log_weight = (
            self.log_weight - (chi2 + (2 * math.pi * error**2).where(has, 1).log()) / 2
        )


def _first_proposals(population: Population, lenses: Columns) -> Proposals:
    """As wide as any population could need."""
    like, start = lenses["z_lens"], population.mass.start
    failed, missing = lenses["radius"].isnan(), lenses["z_source"].isnan()
    gap = (lenses["z_source"] - like - MIN_Z_GAP).maximum(lenses["z_source_err"] / 2)
    pairs = [(like * 0 + mean, like * 0 + width) for mean, width in (*start, (0.0, 0.0))[:2]]
    for value, error, unknown in (
        (lenses["radius"], lenses["radius_err"], failed),
        (gap, lenses["z_source_err"], missing),
        (like, lenses["z_lens_err"], like < 0),
    ):
        pairs.append((value.log().where(~unknown, 0.0), (error / value).where(~unknown, 1.0)))
    mean, width = (
        torch.stack(part, 1).nan_to_num(0.0, 0.0, 0.0) for part in zip(*pairs, strict=True)
    )
    width[:, 2:].clamp_(max=1.0)
    active = width > 0
    active[:, 3] = unsure_sources(lenses)
    return Proposals(mean, width.square().diag_embed(), active)


def _shapes(values: Tensor) -> list[float]:
    """Chebyshev's points over the range of a hyper-parameter that changes the profile."""
    low, high = float(values.min()), float(values.max())
    if high - low < 1e-4:
        return [low]
    points = np.polynomial.chebyshev.chebpts2(3 if high - low < 0.25 else 5)
    return ((low + high) / 2 + (high - low) / 2 * points).tolist()


def _polynomials(solved: Columns, shapes: list[float], possible: Tensor) -> Columns:
    """From values (shape, lens, node) to the coefficients `NAME`, `NAME.1`, ... of `at_shape`."""
    log_weight = solved["log_weight"].nan_to_num(-torch.inf, -torch.inf, -torch.inf)
    best, which = log_weight.max(0)
    others = torch.stack([v.sum(0) for k, v in solved.items() if k != "log_weight"]).sum(0)
    possible = possible & (best + others).isfinite()
    solved = solved | {"log_weight": log_weight.maximum(best - _DIMMEST)}
    solved = {name: values.where(possible, 1.0) for name, values in solved.items()}
    nodes = {name: values.gather(0, which[None])[0] for name, values in solved.items()}
    if len(shapes) > 1:
        middle, reach = (shapes[-1] + shapes[0]) / 2, (shapes[-1] - shapes[0]) / 2
        solve = np.linalg.inv(np.vander((np.array(shapes) - middle) / reach, increasing=True))
        for name in (name for name in _SHAPED if name in solved):
            powers = torch.einsum("ps,slk->plk", best.new_tensor(solve), solved[name] - nodes[name])
            nodes |= {f"{name}.{p}": powers[p] for p in range(1, len(shapes))}
            nodes[name] = nodes[name] + powers[0]
        nodes["log_weight.most"] = best.where(possible, NO_WEIGHT) + 0.5
        nodes["shape_range"] = best.new_tensor([middle, reach]).expand(len(best), 2)
    return nodes | {"log_weight": nodes["log_weight"].where(possible, NO_WEIGHT)}


def at_shape(nodes: Columns, shape: Tensor | None) -> Columns:
    """The nodes as they are for these values of the hyper-parameter that changes the profile."""
    if shape is None or "shape_range" not in nodes:
        return nodes
    x, found = (shape - nodes["shape_range"][:, :1]) / nodes["shape_range"][:, 1:], dict(nodes)
    for name in (name for name in _SHAPED if name in nodes):
        *powers, value = [
            nodes[name],
            *(nodes[k] for p in range(9) if (k := f"{name}.{p}") in nodes),
        ]
        for coefficient in reversed(powers):
            value = coefficient.addcmul(value, x)
        found[name] = value
    return found | {"log_weight": found["log_weight"].minimum(nodes["log_weight.most"])}


def laid(nodes: LensNodes, count: int, focus: Columns, random: Random) -> Columns:
    return concatenate(part for _, part in nodes.lay(count, focus, random))
