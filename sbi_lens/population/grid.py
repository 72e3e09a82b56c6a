"""Sums the population's density over the nodes of each lens (Eqs. 31 and 36)."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from sbi_lens.engine.columns import Columns, batch_rows, n_rows, split, take
from sbi_lens.population.model import Model, Slopes

_GROUP_LENSES = 128


class Grid:
    """Panels packed densely: lenses with about as many panels share a group, and are padded."""

    def __init__(self, panels: Columns, lenses: Columns, model: Model) -> None:
        self._model, self._shape = model, panels["log_weight"].shape
        self._like = panels["slope"].new_empty(0)
        counts = panels["lens"].bincount(minlength=n_rows(lenses))
        starts = counts.cumsum(0) - counts
        order = counts.argsort(stable=True)
        order = order[counts[order] > 0]
        values = {name: panels[name] for name in ("log_mstar", "log_mdm", "log_weight")}
        values["slope"] = panels["slope"][:, None].expand(self._shape)
        self._groups = []
        size = min(_GROUP_LENSES, max(20, len(order) // 8))
        for lens in order.split(size) if len(order) else ():
            place = torch.arange(int(counts[lens].max()), device=lens.device)
            padding = place >= counts[lens, None]
            panel = (starts[lens, None] + place).where(~padding, starts[lens, None])
            group = take(values, panel)
            group["log_weight"][padding] = -1e30
            self._groups.append(
                {k: nodes.flatten(1) for k, nodes in group.items()} | {"panel": panel}
            )
        self._order = order
        self._light = {k: lenses[k][:, None] for k in ("log_reff", "log_mstar", "log_mstar_err")}

    def log_likelihoods(self, hyper: Columns) -> Iterator[tuple[Tensor, Tensor]]:
        """Parts of the catalogue: which lenses, and their log-likelihoods (hyper, lens)."""
        for lens, groups, seen in self._parts(hyper):
            pieces = [
                (v.sum(2, keepdim=True), peak) for _, v, peak in self._integrands(groups, seen)
            ]
            sums, peaks = (torch.cat(piece, 1) for piece in zip(*pieces, strict=True))
            sigmas = (
                (2 * math.pi) ** 1.5 * seen["sigma_mstar"] * seen["sigma_dm"] * seen["sigma_gamma"]
            )
            yield lens, (peaks.double() + (seen["log_light"] + sums.log() - sigmas.log()))[..., 0]

    def node_shares(self, hyper: Columns, reduce: str) -> Tensor:
        """Each node's share of its lens's likelihood (panel, node): the "amax" or "sum" of rows."""
        shares = self._like.new_zeros(self._shape)
        for _, groups, seen in self._parts(hyper):
            for nodes, values, _ in self._integrands(groups, seen):
                share = getattr(torch, reduce)(values / values.sum(2, keepdim=True), 0)
                shares.index_add_(0, nodes["panel"].flatten(), share.view(-1, self._shape[1]))
        return shares

    def _parts(self, hyper: Columns) -> Iterator[tuple[Tensor, list[Columns], Columns]]:
        """A few groups at a time: their lenses, their nodes, and the population that they see."""
        hyper = {name: values.to(self._like)[:, None, None] for name, values in hyper.items()}
        # A gradient keeps every piece of a part in memory, so a part's size is bounded.
        largest = max((group["slope"].numel() for group in self._groups), default=1)
        start, count = 0, max(1, 256 * batch_rows(self._like.device) // (n_rows(hyper) * largest))
        for first in range(0, len(self._groups), count):
            groups = self._groups[first : first + count]
            lens = self._order[start : start + sum(map(n_rows, groups))]
            start += len(lens)
            yield lens, groups, self._model.given_light(hyper, take(self._light, lens))

    def _integrands(
        self, groups: list[Columns], seen: Columns
    ) -> Iterator[tuple[Columns, Tensor, Tensor]]:
        """In pieces that fit a cache: nodes, the integrand over its peak, and the peak's log."""
        budget = 32 * batch_rows(self._like.device) // n_rows(seen)
        factors = {name: -0.5 / seen[f"sigma_{name}"] ** 2 for name in ("mstar", "dm", "gamma")}
        rows = slice(0, 0)
        for nodes in (p for g in groups for p in split(g, max(1, budget // g["slope"].shape[1]))):
            rows = slice(rows.stop, rows.stop + n_rows(nodes))
            excess = nodes["log_mstar"] - seen["mu_mstar"][:, rows]
            mean_slope = (seen["trend_gamma"] * excess).add_(seen["mu_gamma"][:, rows])
            slopes = Slopes(mean_slope, seen["sigma_gamma"], self._model.slope_range)
            mdm_excess = nodes["log_mdm"] - seen["mu_dm"][:, rows]
            mdm_excess.addcmul_(seen["trend_dm"], excess, value=-1)
            exponent = mdm_excess.square_().mul_(factors["dm"]).add_(nodes["log_weight"])
            exponent.addcmul_(excess.square(), factors["mstar"][:, rows])
            exponent.addcmul_((nodes["slope"] - slopes.mean).square_(), factors["gamma"])
            peak = exponent.detach().amax(2, keepdim=True)
            # The clamp keeps exp out of its slow path for underflow.
            yield nodes, exponent.sub_(peak).clamp_(min=-60).exp_() / slopes.share_inside(), peak
