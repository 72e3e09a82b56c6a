"""The likelihood of lenses that have only an Einstein radius, with the slope integrated out.

At a node in the halo's share f of the mass within the ring (Eq. 36),

    log M* = log(1 - f) + log M*max,    log M_DM,5 = log f + g(gamma).

Over the slopes that the population allows at that node, g is nearly a straight line. The Gaussians
in gamma and in log M_DM,5 then multiply to one Gaussian, whose integral between the slope's limits
is an error function. So a lens needs one row of nodes, where `Grid` needs dozens. Where
the scatter in log M_DM,5 is too small to hide g's bend, the slopes' range is cut into pieces, each
with its own line.
"""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from sbi_lens.population.model import Slopes, mass_trend
from sbi_lens.population.nodes import LN10, Nodes
from sbi_lens.runtime.columns import Columns, batch_rows, concatenate, split, take

_STEP = 1.7  # in sigma, at which the midpoint rule integrates a Gaussian to 0.2% at worst
_GROUP_LENSES, _DEGREE = 256, 3
_FARTHEST = 7.8  # beyond which erfc is too small for single precision


def only_rings(nodes: Nodes) -> bool:
    lenses = nodes.lenses
    unused = nodes.lensing == "einstein-radius" or bool(lenses["asymmetry"].isnan().all())
    return unused and not nodes.lensing.startswith("pos") and bool(lenses["ratio"].isnan().all())


def ring_scale(hyper: Columns) -> Tensor:
    """The narrowest feature, in dex, that each row gives the integrand."""
    widths = [
        hyper["sigma_dm"] / mass_trend(hyper, "dm").abs().clamp(min=1),
        1 / torch.hypot(1 / hyper["sigma_mstar"], hyper["beta_reff"] / hyper["sigma_reff"]),
    ]
    return torch.minimum(*widths).detach()


class RingGrid:
    """Evenly spaced nodes within each lens's window, which resolve features down to `scale` dex."""

    def __init__(self, nodes: Nodes, windows: Columns, scale: float, pieces: int) -> None:
        self._model, lenses = nodes.model, nodes.lenses
        low, span = windows["share_low"], windows["share_high"] - windows["share_low"]
        counts = span / (_STEP * LN10 * lenses["log_mstar_err"].clamp(max=scale))
        fixed = {k: lenses[k] for k in ("log_reff", "log_mstar", "log_mstar_err", "ring")}
        fixed |= _slope_polynomials(nodes) | {"lens": torch.arange(len(low), device=low.device)}
        self._middles = torch.arange(1 - pieces, pieces, 2).to(low)[:, None, None] / pieces
        self._groups = []
        for lens in counts.argsort().split(_GROUP_LENSES):
            n = max(math.ceil(counts[lens].max()), 1)
            places = (torch.arange(n, device=low.device) + 0.5) / n
            share = low[lens] + span[lens] * places[:, None]
            self._groups.append(
                {name: values[..., lens] for name, values in fixed.items()}
                | {
                    "step": span[lens] / n,
                    "share": share,
                    "log_share": logsigmoid(share) / LN10,
                    "log_stars": logsigmoid(-share) / LN10 + nodes.max_mstar[lens].log10(),
                    "halo_weight": share.sigmoid(),
                    "star_weight": 2 - (-share).sigmoid() * nodes.star_slopes[0, lens],
                }
            )

    def log_likelihoods(self, hyper: Columns) -> Iterator[tuple[Tensor, Tensor]]:
        """Parts of the catalogue: which lenses, and their log-likelihoods (hyper, lens)."""
        for group, seen, integrands in self._parts(hyper):
            sums = torch.cat([values.sum((1, 2)).log() + peak for values, peak in integrands])
            constant = torch.log(group["step"] / (2 * math.pi * LN10**2 * group["ring"]))
            rest = (seen["log_light"] - seen["sigma_mstar"].log())[:, 0, 0] + constant
            yield group["lens"], sums.double() + rest

    def windows(self, hyper: Columns, least_share: float) -> Columns:
        """Around the nodes that have this share of their lens's likelihood in any row."""
        found = []
        for group, _, integrands in self._parts(hyper):
            values = torch.cat([values.sum(1) for values, _ in integrands])
            idle = (values / values.sum(1, keepdim=True)).amax(0) < least_share
            low = group["share"].masked_fill(idle, torch.inf).amin(0) - group["step"] / 2
            high = group["share"].masked_fill(idle, -torch.inf).amax(0) + group["step"] / 2
            found.append({"lens": group["lens"], "share_low": low, "share_high": high})
        joined = concatenate(found)
        return take(joined, joined["lens"].argsort())

    def _parts(
        self, hyper: Columns
    ) -> Iterator[tuple[Columns, Columns, Iterator[tuple[Tensor, Tensor]]]]:
        """Each group, the population given its light, and its integrand by a few rows."""
        for group in self._groups:
            like = group["log_share"]
            rows = {name: values.to(like)[:, None, None, None] for name, values in hyper.items()}
            seen = self._model.given_light(rows, group)
            size = max(4 * batch_rows(like.device) // (like.numel() * len(self._middles)), 1)
            yield group, seen, map(partial(self._integrand, group), split(seen, size))

    def _integrand(self, nodes: Columns, seen: Columns) -> tuple[Tensor, Tensor]:
        """As (hyper, piece, node, lens), over its peak; and ln of that peak.

        Slopes count from the middle of their range, and `centre` from that of its piece.
        """
        low, high = self._model.slope_range
        half, sigma = (high - low) / 2, seen["sigma_gamma"]
        middles, reach = half * self._middles, half / len(self._middles)
        excess = nodes["log_stars"] - seen["mu_mstar"]
        mean = torch.addcmul(seen["mu_gamma"] - (low + high) / 2, seen["trend_gamma"], excess)
        mean = Slopes(mean, sigma, (-half, half)).mean - middles
        inside, centre, variance = _truncated(mean, sigma, reach)

        value, gradient = _expected(nodes["log_mdm"], centre + middles, variance)
        wanted = torch.addcmul(seen["mu_dm"] - nodes["log_share"], seen["trend_dm"], excess)
        miss = torch.addcmul(wanted - value, gradient, centre - mean)
        spread = gradient * sigma
        precision = torch.addcmul(seen["sigma_dm"] ** 2, spread, spread).rsqrt()
        pull = miss * precision
        kept, centre, variance = _truncated(
            torch.addcmul(mean, spread * pull, precision * sigma),
            precision * (sigma * seen["sigma_dm"]),
            reach,
        )
        mass_slope = _expected(nodes["mass_slope"], centre + middles, variance)[0]
        radial = torch.addcmul(nodes["star_weight"], nodes["halo_weight"], mass_slope, value=-1)
        chi2 = torch.addcmul((excess / seen["sigma_mstar"]).square(), pull, pull)
        terms = (kept / inside.sum(1, keepdim=True) * precision * radial).log().sub(chi2, alpha=0.5)
        peak = terms.detach().amax((1, 2), keepdim=True)
        return (terms - peak).clamp(min=-60).exp(), peak[:, 0, 0]


def _slope_polynomials(nodes: Nodes) -> Columns:
    """Coefficients (power, lens) of g, and of d ln M / d ln R of the halo at the ring."""
    low, high = nodes.model.slope_range
    slopes = (high - low) / 2 * np.polynomial.chebyshev.chebpts1(_DEGREE + 1)
    like = nodes.lenses["ring"]
    solve = like.new_tensor(np.linalg.inv(np.vander(slopes)))
    found = [nodes.halo_alone(torch.full_like(like, s + (low + high) / 2)) for s in slopes]
    return {name: solve @ torch.stack([at[name] for at in found]) for name in found[0]}


def _expected(cubic: Tensor, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
    """A cubic's mean over a distribution of little skew, and its gradient at the mean."""
    a, b, c, d = cubic
    bend = torch.addcmul(b, a, mean, value=3)
    value = torch.addcmul(d, torch.addcmul(c, torch.addcmul(b, a, mean), mean), mean)
    return torch.addcmul(value, bend, variance), torch.addcmul(c, bend + b, mean)


def _truncated(mean: Tensor, sigma: Tensor, limit: float) -> tuple[Tensor, Tensor, Tensor]:
    """Twice a Gaussian's share between -limit and limit, and its mean and variance there."""
    unit = math.sqrt(2) * sigma
    off_centre, edge = mean.abs() / unit, limit / unit
    near = (off_centre - edge).clamp(-_FARTHEST, _FARTHEST)
    far = torch.add(near, edge, alpha=2).maximum(edge).clamp(max=_FARTHEST + 1)
    share = near.erfc() - far.erfc()
    at_near, at_far = ((-z * z).exp() for z in (near, far))
    area = math.sqrt(math.pi) * share
    shift = (at_near - at_far) / area
    variance = 0.5 - shift * shift + (near * at_near - far * at_far) / area
    centre = torch.addcmul(mean, shift.copysign(mean), unit, value=-1)
    return share, centre.clamp(-limit, limit), variance * unit * unit
