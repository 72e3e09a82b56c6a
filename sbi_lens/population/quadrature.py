"""Lays integration nodes over the halo's slope and share, for every lens.

Each row has one slope. It is cut into panels of Gauss-Legendre nodes in the share, and a panel
that straddles a jump of the selection is split exactly there.
"""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, softplus

from sbi_lens.inference.priors import normal_log_prob
from sbi_lens.population.nodes import LN10, Nodes
from sbi_lens.runtime.columns import Columns, concatenate, take

_POINTS, _WEIGHTS = np.polynomial.legendre.leggauss(8)
PANEL_POINTS, PANEL_WEIGHTS = (_POINTS + 1) / 2, _WEIGHTS / 2  # on [0, 1]

# Spacings, in units of a Gaussian's sigma, that integrate it to better than 0.1%.
_ROW_STEP, _PANEL_WIDTH = 1.3, 6.0
_BISECTIONS = 8
_PANELS_AT_ONCE = 2**17


def lay_panels(
    nodes: Nodes, lenses: Columns, windows: Columns, mass_scale: float, slope_scale: float
) -> Iterator[Columns]:
    """Panels that resolve the lenses' errors, and population scatters down to the two scales.

    `windows` bounds the share and slope of each lens. Each batch holds whole lenses, in order.
    """
    # Per dex of mass or unit of slope, the ratio changes by up to about three asymmetries.
    ratio_scale = (lenses["ratio_err"] / (3 * lenses["asymmetry"])).nan_to_num(1.0)
    width = _PANEL_WIDTH * LN10 * lenses["log_mstar_err"].minimum(ratio_scale).clamp(max=mass_scale)
    span = windows["share_high"] - windows["share_low"]
    columns = (span / width).ceil().long()
    # Integrating along a row smooths a sharp ratio by the scatter in mass.
    step = _ROW_STEP * ratio_scale.clamp(min=mass_scale).clamp(max=slope_scale)
    spacing = _RowSpacing(step, nodes.model.slope_range)
    first_row, last_row = spacing.row(windows["slope_low"]), spacing.row(windows["slope_high"])
    # Staggering the rows from lens to lens makes their small errors cancel instead of adding up.
    first_row = first_row - torch.frac(997 * lenses["ring"])
    rows = (last_row - first_row).ceil().long()

    batch = (rows * columns).cumsum(0) // _PANELS_AT_ONCE
    limits = [0, *batch.unique_consecutive(return_counts=True)[1].cumsum(0).tolist()]
    for first, last in pairwise(limits):
        owner, row = _enumerate(rows[first:last])
        lens, row = first + owner, first_row[first + owner] + row + 0.5
        slope, height = spacing.slope(lens, row)
        panels = {"lens": lens, "slope": slope, "height": height}
        panels["slope_low"], panels["slope_high"] = (
            spacing.slope(lens, row + k)[0] for k in (-1, 1)
        )
        owner, column = _enumerate(columns[lens] + 1)
        panels, lens = take(panels, owner), lens[owner]
        share = windows["share_low"][lens] + column * (span / columns.clamp(min=1))[lens]
        state = nodes(lens, share, panels["slope"])["state"]
        low = (column[1:] > 0).nonzero()[:, 0]
        panels = take(panels, low) | {"low": share[low], "high": share[low + 1]}
        yield _fill(nodes, lenses, _split_at_jumps(nodes, panels, state[low], state[low + 1]))


def windows_around(panels: Columns, matter: Tensor, n_lenses: int) -> Columns:
    """For each lens, the box that reaches the neighbours of all nodes that matter."""
    points = pad(panels["low"].new_tensor(PANEL_POINTS), (1, 1))
    points[0], points[-1] = -0.1, 1.1
    shares = torch.lerp(panels["low"][:, None], panels["high"][:, None], points)
    edges = {
        "share_low": shares[:, :-2].where(matter, torch.inf).amin(1),
        "share_high": shares[:, 2:].where(matter, -torch.inf).amax(1),
        "slope_low": panels["slope_low"],
        "slope_high": panels["slope_high"],
    }
    used = matter.any(1)
    return {
        name: edge.new_zeros(n_lenses).scatter_reduce(
            0,
            panels["lens"][used],
            edge[used],
            "amin" if "low" in name else "amax",
            include_self=False,
        )
        for name, edge in edges.items()
    }


class _RowSpacing:
    """Rows that are evenly spaced in the slope, but crowd geometrically towards its limits.

    The integrand then fades smoothly at both ends, even where slopes pile up against a limit, and
    so the midpoint rule converges exponentially.
    """

    _SOFTNESS, _REACH = 0.6, 7.5  # in rows; and in e-foldings towards a limit

    def __init__(self, step: Tensor, limits: tuple[float, float]) -> None:
        self._low, self._unit = limits[0], self._SOFTNESS * step
        self._span = (limits[1] - limits[0]) / self._unit

    def slope(self, lens: Tensor, row: Tensor) -> tuple[Tensor, Tensor]:
        """The slope at a row, and its derivative."""
        x, unit, span = row / self._SOFTNESS, self._unit[lens], self._span[lens]
        height = unit / self._SOFTNESS * (x.sigmoid() - (x - span).sigmoid())
        return self._low + unit * (softplus(x) - softplus(x - span)), height

    def row(self, slope: Tensor) -> Tensor:
        inside = ((slope - self._low) / self._unit).clamp(min=0).minimum(self._span)
        x = inside + torch.log(torch.expm1(-inside).abs() / torch.expm1(inside - self._span).abs())
        return self._SOFTNESS * x.clamp(min=-self._REACH).minimum(self._span + self._REACH)


def _enumerate(counts: Tensor) -> tuple[Tensor, Tensor]:
    """For items that come in groups of these sizes: each one's group, and its place in it."""
    group = torch.repeat_interleave(counts)
    starts = counts.cumsum(0) - counts
    return group, torch.arange(len(group), device=counts.device) - starts[group]


def _split_at_jumps(nodes: Nodes, panels: Columns, at_low: Tensor, at_high: Tensor) -> Columns:
    """Cut panels, from their low end, until each piece has one state; keep those with images."""
    pieces = []
    for _ in range(5):
        jumps = at_low != at_high
        pieces.append(take(panels, ~jumps & (at_low % 2 == 1)))
        panels, at_low, at_high = take(panels, jumps), at_low[jumps], at_high[jumps]
        before, after, at_after = panels["low"], panels["high"], at_high
        for _ in range(_BISECTIONS if len(before) else 0):
            middle = (before + after) / 2
            state = nodes(panels["lens"], middle, panels["slope"])["state"]
            same = state == at_low
            before, after = middle.where(same, before), after.where(same, middle)
            at_after = at_after.where(same, state)
        edge = (before + after) / 2
        pieces.append(take(panels | {"high": edge}, at_low % 2 == 1))
        panels, at_low = panels | {"low": edge}, at_after
    joined = concatenate(pieces)
    return take(joined, joined["lens"].argsort(stable=True))


def _fill(nodes: Nodes, lenses: Columns, panels: Columns) -> Columns:
    """Adds `log_mstar`, `log_mdm`, `ratio` and `log_weight` for each node of each panel."""
    lens, width = panels["lens"][:, None], (panels["high"] - panels["low"])[:, None]
    share = panels["low"][:, None] + width * width.new_tensor(PANEL_POINTS)
    solved = nodes(lens, share, panels["slope"][:, None])
    del solved["state"]
    area = panels["height"][:, None] * width * width.new_tensor(PANEL_WEIGHTS)
    ratio_term = normal_log_prob(solved["ratio"], lenses["ratio"][lens], lenses["ratio_err"][lens])
    log_weight = solved["log_weight"] + area.log() + ratio_term.nan_to_num(0.0)
    return panels | solved | {"log_weight": log_weight.clamp(min=-1e30)}
