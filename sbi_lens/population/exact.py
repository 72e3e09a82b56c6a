"""The exact likelihood of a catalogue, on grids that are only as fine and wide as needed."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from sbi_lens.population.grid import Grid
from sbi_lens.population.model import mass_trend, widen
from sbi_lens.population.nodes import Nodes
from sbi_lens.population.quadrature import lay_panels, windows_around
from sbi_lens.population.rings import RingGrid, only_rings, ring_scale
from sbi_lens.runtime.columns import Columns, concatenate, n_rows, take

# Level k resolves scatters above _COARSEST / _LEVEL_RATIO^k.
_COARSEST, _LEVEL_RATIO = 0.13, 1.6
_COARSE_SCALE = 1.5 * _COARSEST
_SHARE_RANGE = (-12.0, 8.0)
_LEAST_SHARE = 3e-5
_STRAIGHT_LEVELS = 2  # of a `RingGrid`, beyond which it halves the range of slopes


class CoarseLikelihood:
    """One coarse grid over all that the lenses could be, with errors and scatters blurred to fit.

    It finds the neighbourhood of the answer, and tells the fine grids where to look.
    """

    def __init__(self, nodes: Nodes) -> None:
        self.nodes, lenses = nodes, nodes.lenses
        blurred = lenses | {
            "log_mstar_err": lenses["log_mstar_err"].clamp(min=_COARSE_SCALE),
            "ratio_err": lenses["ratio_err"].maximum(3 * _COARSE_SCALE * lenses["asymmetry"]),
        }
        names = ("share_low", "share_high", "slope_low", "slope_high")
        limits = zip(names, (*_SHARE_RANGE, *nodes.model.slope_range), strict=True)
        windows = {name: torch.full_like(lenses["ring"], limit) for name, limit in limits}
        self.panels = concatenate(lay_panels(nodes, blurred, windows, _COARSE_SCALE, _COARSE_SCALE))
        self._grid = Grid(self.panels, blurred, nodes.model)

    def __call__(self, hyper: Columns) -> Iterator[Tensor]:
        for _, values in self._grid.log_likelihoods(widen(hyper, _COARSEST)):
            yield values.sum(1)

    def windows(self, hyper: Columns, least_share: float = _LEAST_SHARE) -> Columns:
        shares = self._grid.node_shares(widen(hyper, _COARSEST), "amax")
        return windows_around(self.panels, shares > least_share, n_rows(self.nodes.lenses))


class ExactLikelihood:
    """The log-likelihood for hyper-parameters in the region that the rows of `focus` span.

    Each row of a call is evaluated on the coarsest grid that resolves its scatters, made finer by
    `refinement` levels, or rougher if that is negative. Grids are built when first needed, each
    around the nodes that mattered on the one before, and none resolves less than `least_scale`. Far
    outside the focus, the value is too low. Einstein radii alone take the quicker `RingGrid`.
    """

    def __init__(
        self, coarse: CoarseLikelihood, focus: Columns, least_scale: float, refinement: int = 0
    ) -> None:
        self._nodes, self.refinement = coarse.nodes, refinement
        self._rings = only_rings(coarse.nodes)
        self._focus, self._needed = focus, feature_scales(focus).amin(1)
        self._least_scale = max(least_scale, float(self._needed.min()))
        self._focus_levels = self._levels(focus)
        # What is pruned is lost from every lens alike, so more lenses must each lose less.
        many = max(n_rows(coarse.nodes.lenses) / 1000, 1.0)
        self._least_share = _LEAST_SHARE / (many**2 * 10**refinement)
        self._panels = coarse.panels  # of the last grid built
        self._windows = coarse.windows(self._probes(0), self._least_share)
        self._grids: list[Grid | RingGrid] = []

    def __call__(self, hyper: Columns) -> Iterator[Tensor]:
        for rows, _, values in self._pieces(hyper):
            yield values.new_zeros(n_rows(hyper)).index_add(0, rows, values.sum(1))

    def per_lens(self, hyper: Columns) -> Tensor:
        """Log densities (hyper, lens) in kpc, the ratio, log M* and log R_e."""
        ring = self._nodes.lenses["ring"]
        table = ring.new_full((n_rows(hyper), len(ring)), -torch.inf, dtype=torch.float64)
        for rows, lens, values in self._pieces(hyper):
            table[rows[:, None], lens] = values
        return table

    def _levels(self, hyper: Columns) -> Tensor:
        """The grid that each row needs."""
        scale = ring_scale(hyper) if self._rings else feature_scales(hyper).amin(0)
        scale = scale.clamp(self._least_scale).clamp(max=_COARSEST)
        levels = torch.log(_COARSEST / scale) / math.log(_LEVEL_RATIO)
        return (levels.ceil().long() + self.refinement).clamp(min=0)

    def _pieces(self, hyper: Columns) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        levels = self._levels(hyper)
        for level in levels.unique().tolist():
            while len(self._grids) <= level:
                self._grids.append(self._next_grid())
            rows = (levels == level).nonzero()[:, 0]
            for lens, values in self._grids[level].log_likelihoods(take(hyper, rows)):
                yield rows.to(lens.device), lens, values

    def _next_grid(self) -> Grid | RingGrid:
        level, lenses, model = len(self._grids), self._nodes.lenses, self._nodes.model
        scale = _COARSEST / _LEVEL_RATIO**level
        probes = widen(self._probes(level), 0.7 * scale)
        if self._rings:
            wide = RingGrid(self._nodes, self._windows, scale, 1)
            self._windows = wide.windows(probes, self._least_share)
            pieces = 1 + (level - self.refinement > _STRAIGHT_LEVELS) + max(self.refinement, 0)
            return RingGrid(self._nodes, self._windows, scale, pieces)
        # Neither direction gets finer than anything in the focus needs.
        needed = self._needed.clamp(max=_COARSE_SCALE) / _LEVEL_RATIO**self.refinement
        mass_scale, slope_scale = needed.clamp(min=scale).tolist()
        kept, mattered = [], []
        for panels in lay_panels(self._nodes, lenses, self._windows, mass_scale, slope_scale):
            shares = Grid(panels, lenses, model).node_shares(probes, "amax")
            matter = shares > self._least_share
            kept.append(take(panels, matter.any(1)))
            mattered.append(matter[matter.any(1)])
        # New rows can miss a lens that has only a sliver of solutions. It keeps its old nodes.
        missed = ~torch.isin(self._panels["lens"], torch.cat([part["lens"] for part in kept]))
        kept.append(take(self._panels, missed))
        panels = concatenate(kept)
        matter = torch.cat([*mattered, kept[-1]["log_weight"].isfinite()])
        self._windows = windows_around(panels, matter, n_rows(lenses))
        self._panels = take(panels, panels["lens"].argsort(stable=True))
        return Grid(self._panels, lenses, model)

    def _probes(self, level: int) -> Columns:
        """Rows that span the part of the focus which will use this level or a finer one."""
        # Few lenses give a broad posterior, which takes more rows to span.
        count = min(max(8000 // n_rows(self._nodes.lenses), 24), 64)
        finest_first = self._focus_levels.argsort(descending=True, stable=True)
        users = finest_first[: max(2 * count, int((self._focus_levels >= level).sum()))]
        values = torch.stack([column[users] for column in self._focus.values()])
        spread = torch.arange(0, len(users), math.ceil(len(users) / count))
        chosen = torch.cat([values.argmin(1), values.argmax(1), spread]).unique()
        return take(self._focus, users[chosen])


def feature_scales(hyper: Columns) -> Tensor:
    """The narrowest features that each row gives the integrand, (2, rows): in dex, and in slope."""
    sigma_dm, sigma_gamma = hyper["sigma_dm"], hyper["sigma_gamma"]
    in_mass = [
        mass_trend(hyper, "dm").abs().clamp(min=1) / sigma_dm,
        mass_trend(hyper, "gamma").abs() / sigma_gamma,
        torch.hypot(1 / hyper["sigma_mstar"], hyper["beta_reff"] / hyper["sigma_reff"]),
    ]
    in_slope = torch.maximum(1 / sigma_gamma, 0.7 / sigma_dm)
    return 1 / torch.stack([torch.stack(in_mass).amax(0), in_slope]).detach()
