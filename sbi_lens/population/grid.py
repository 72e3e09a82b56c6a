"""Sums the population's density over the nodes of each lens (Eqs. 31 and 36).

Away from the limits of the slope, its logarithm is a quadratic in a node's two masses and slope.
One matrix product then serves every node and every row of hyper-parameters.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from sbi_lens.population.model import MAX_OVERSHOOT, Model, Slopes
from sbi_lens.runtime.columns import Columns, batch_rows, n_rows, split, take

_GROUP_LENSES = 128
_DEPTHS, _MOST_PADDED = (8, 5, 3, 1), 1.2
_PLACE = ("log_mstar", "log_mdm", "slope")
_BITS = 1 / math.log(2)  # on a CPU, exp2 is several times quicker than exp
_CLEAR = 4.2  # sigma from a limit, beyond which it cuts off under 0.002% of the slopes


class Grid:
    """Panels packed densely: lenses with about as many panels share a group, and are padded."""

    def __init__(self, panels: Columns, lenses: Columns, model: Model) -> None:
        self._model, self._shape = model, panels["log_weight"].shape
        self._like = panels["slope"].new_empty(0)
        bundles = _bundles(panels)
        self._depth = bundles.shape[1]
        counts = panels["lens"][bundles[:, 0]].bincount(minlength=n_rows(lenses))
        starts = counts.cumsum(0) - counts
        order = counts.argsort(stable=True)
        self._order = order[counts[order] > 0]
        size = min(_GROUP_LENSES, max(20, len(self._order) // 8))
        groups = self._order.split(size) if len(self._order) else ()
        self._groups = [_pack(panels, bundles, starts[lens], counts[lens]) for lens in groups]
        self._light = {k: lenses[k][:, None] for k in ("log_reff", "log_mstar", "log_mstar_err")}

    def log_likelihoods(self, hyper: Columns) -> Iterator[tuple[Tensor, Tensor]]:
        """Parts of the catalogue: which lenses, and their log-likelihoods (hyper, lens)."""
        for lens, groups, seen in self._parts(hyper):
            pieces = [(values.sum(2), peak) for _, values, peak in self._integrands(groups, seen)]
            sums, peaks = (torch.cat(piece) for piece in zip(*pieces, strict=True))
            sigmas = seen["sigma_mstar"] * seen["sigma_dm"] * seen["sigma_gamma"]
            rest = seen["log_light"] + sums.log() - torch.log((2 * math.pi) ** 1.5 * sigmas)
            yield lens, (peaks.double() / _BITS + rest).T

    def node_shares(self, hyper: Columns, reduce: str) -> Tensor:
        """Each node's share of its lens's likelihood (panel, node): the "amax" or "sum" of rows."""
        shares = self._like.new_zeros(self._shape)
        for _, groups, seen in self._parts(hyper):
            for nodes, values, _ in self._integrands(groups, seen):
                share = getattr(torch, reduce)(values.div_(values.sum(2, keepdim=True)), 1)
                shares.index_add_(0, nodes["panel"].flatten(), share.view(-1, self._shape[1]))
        return shares

    def _parts(self, hyper: Columns) -> Iterator[tuple[Tensor, list[Columns], Columns]]:
        """A few groups at a time: their lenses, their nodes, and the population (lens, hyper)."""
        hyper = {name: values.to(self._like) for name, values in hyper.items()}
        # A gradient keeps every piece of a part in memory, so a part's size is bounded.
        largest = max((group["log2_weight"].numel() for group in self._groups), default=1)
        start, count = 0, max(1, 256 * batch_rows(self._like.device) // (n_rows(hyper) * largest))
        for first in range(0, len(self._groups), count):
            groups = self._groups[first : first + count]
            lens = self._order[start : start + sum(map(n_rows, groups))]
            start += len(lens)
            seen = self._model.given_light(hyper, take(self._light, lens))
            yield lens, groups, {k: v.expand(len(lens), n_rows(hyper)) for k, v in seen.items()}

    def _integrands(
        self, groups: list[Columns], seen: Columns
    ) -> Iterator[tuple[Columns, Tensor, Tensor]]:
        """In pieces that fit a cache: nodes, the integrand over its peak, and the peak's log2."""
        centres, reach = (torch.cat([g[name] for g in groups]) for name in ("centre", "reach"))
        terms = _terms(seen, centres, reach, self._model.slope_range)
        budget = 32 * batch_rows(self._like.device) // max(terms["room"].shape[1], 8)
        pieces = [p for g in groups for p in split(g, max(1, budget // g["place"].shape[2]))]
        sizes = [n_rows(nodes) for nodes in pieces]
        for nodes, *own in zip(pieces, *(v.split(sizes) for v in terms.values()), strict=True):
            yield nodes, *self._integrand(nodes, dict(zip(terms, own, strict=True)))

    def _integrand(self, nodes: Columns, terms: Columns) -> tuple[Tensor, Tensor]:
        place, shape = nodes["place"], terms["room"].shape
        powers = [nodes["log2_weight"], place, place.square(), place[:, :1] * place[:, 1:]]
        exponent = (terms["quadratic"] @ torch.cat(powers, 1)).flatten(0, 1)

        layers = self._depth, place.shape[2] // self._depth  # each has the same stellar masses

        def slopes_of(pairs: Tensor) -> tuple[Tensor, Slopes]:
            """For these pairs of a lens and a row: one layer's mean slopes, and their spread."""
            middle, trend, sigma = terms["slopes"].flatten(0, 1)[pairs].T[..., None, None]
            masses = place[:, :1, : layers[1]].index_select(0, pairs // shape[1])
            mean = (trend * masses).add_(middle)
            return mean, Slopes(mean, sigma, self._model.slope_range)

        room = terms["room"].flatten()
        if len(pairs := (room < -MAX_OVERSHOOT).nonzero()[:, 0]):
            mean, slopes = slopes_of(pairs)
            slope = (place[:, 2] + nodes["centre"][:, 2:]).index_select(0, pairs // shape[1])
            change = (slopes.mean - mean) * (2 * slope.unflatten(1, layers) - mean - slopes.mean)
            exponent.index_add_(0, pairs, (change * (0.5 * _BITS / slopes.sigma**2)).flatten(1))
        peak = exponent.detach().amax(1, keepdim=True)
        # The clamp keeps the powers above the numbers whose arithmetic is slow.
        values = exponent.sub_(peak).clamp_(min=-86).exp2_()
        if len(pairs := (room < _CLEAR).nonzero()[:, 0]):
            factor = slopes_of(pairs)[1].share_inside().reciprocal()
            cut = (values.index_select(0, pairs).unflatten(1, layers) * factor).flatten(1)
            values = (values.clone() if values.requires_grad else values).index_copy_(0, pairs, cut)
        return values.unflatten(0, shape), peak.view(shape) + terms["constant"]


def _bundles(panels: Columns) -> Tensor:
    """Rows of panels that differ only in their slope, lens by lens, and padded with -1.

    The share of slopes within their limits is costly, and depends on a node's stellar mass alone.
    """
    order = torch.arange(n_rows(panels), device=panels["lens"].device)
    keys = [panels[name] for name in ("high", "low", "lens")]
    for key in keys:
        order = order[key[order].argsort(stable=True)]
    new = torch.stack([key[order] != key[order].roll(1) for key in keys]).any(0)
    new[:1] = True
    starts = new.nonzero()[:, 0]
    place = torch.arange(len(order), device=order.device) - starts[new.cumsum(0) - 1]
    for depth in _DEPTHS:
        first = place % depth == 0
        if depth * int(first.sum()) <= _MOST_PADDED * len(order):
            break
    bundles = order.new_full((int(first.sum()), depth), -1)
    bundles[first.cumsum(0) - 1, place % depth] = order
    return bundles


def _pack(panels: Columns, bundles: Tensor, starts: Tensor, counts: Tensor) -> Columns:
    """A row of nodes for each lens, about their own centre so that their squares keep precision."""
    column = torch.arange(int(counts.max()), device=counts.device)
    beyond = column >= counts[:, None]
    panel = bundles[starts[:, None] + column * ~beyond].mT  # (lens, layer, bundle)
    padding = ((panel < 0) | beyond[:, None]).flatten(1)
    panel = panel.where(panel >= 0, panel[:, :1]).flatten(1)
    log2_weight = (_BITS * panels["log_weight"][panel]).masked_fill_(padding[..., None], -1e30)
    parts = (panels[name][panel].view(*panel.shape, -1).expand_as(log2_weight) for name in _PLACE)
    place = torch.stack(list(parts), 1).flatten(2)
    centre = place.mean(2)
    place -= centre[..., None]
    return {
        "panel": panel,
        "log2_weight": log2_weight.flatten(1)[:, None],
        "place": place,
        "centre": centre,
        "reach": torch.stack(place[:, 0].aminmax(dim=1), 1),  # in stellar mass
    }


def _terms(seen: Columns, centres: Tensor, reach: Tensor, limits: tuple[float, float]) -> Columns:
    """For each lens and row: the quadratic, and the sigmas from mean slope to limit."""
    mass, halo, slope = centres.T[..., None]
    to_halo, to_slope = seen["trend_dm"], seen["trend_gamma"]
    mass = mass - seen["mu_mstar"]
    halo, mean = halo - seen["mu_dm"] - to_halo * mass, seen["mu_gamma"] + to_slope * mass
    slope = slope - mean
    a, b, c = (-0.5 * _BITS / seen[f"sigma_{name}"] ** 2 for name in ("mstar", "dm", "gamma"))
    linear = [
        2 * (a * mass - b * to_halo * halo - c * to_slope * slope),
        2 * b * halo,
        2 * c * slope,
    ]
    squares = [a + b * to_halo**2 + c * to_slope**2, b, c]
    mixed = [-2 * b * to_halo, -2 * c * to_slope]
    ends = mean + to_slope * reach.T[..., None] - sum(limits) / 2
    room = (limits[1] - limits[0]) / 2 - ends.abs().amax(0)
    return {
        "constant": a * mass**2 + b * halo**2 + c * slope**2,
        "quadratic": torch.stack([torch.ones_like(a), *linear, *squares, *mixed], -1),
        "room": (room / seen["sigma_gamma"]).detach(),
        "slopes": torch.stack([mean, to_slope, seen["sigma_gamma"]], -1),
    }
