"""Each lens's posterior under the inferred population, and which lenses no population explains."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from sbi_lens.inference.posterior import PERCENTILES
from sbi_lens.inference.priors import Prior, bounds
from sbi_lens.population.exact import CoarseLikelihood, feature_scales
from sbi_lens.population.grid import Grid
from sbi_lens.population.model import Model
from sbi_lens.population.nodes import LN10
from sbi_lens.population.quadrature import PANEL_POINTS, PANEL_WEIGHTS, lay_panels
from sbi_lens.runtime.columns import Columns, concatenate, n_rows

MAX_TENSION = 6.0  # sigma: not reached by chance, even among 100,000 lenses
_FINENESS = 0.7  # quantiles need closer nodes than integrals do
_RATIO_SLACK = 0.03  # the coarse grid's nodes stop short of the extreme ratios


def impossible_lenses(coarse: CoarseLikelihood, prior: Prior) -> dict[int, str]:
    """Lenses that no halo and no stellar mass in the model can produce, each with the reason."""
    lenses, panels = coarse.nodes.lenses, coarse.panels
    allowed = panels["log_weight"] > -1e29

    def largest(values: Tensor) -> Tensor:
        of_panel = values.where(allowed, -torch.inf).amax(1)
        return torch.full_like(lenses["ring"], -torch.inf).scatter_reduce(
            0, panels["lens"], of_panel, "amax"
        )

    least_mstar = lenses["log_mstar"] + bounds(prior.variables["log_alpha_sps"])[0]
    most_mstar = coarse.nodes.max_mstar.log10()
    beyond_ratio = torch.maximum(
        lenses["ratio"] - largest(panels["ratio"]), -largest(-panels["ratio"]) - lenses["ratio"]
    )
    reasons = {
        "its radial magnification ratio is beyond what any stars and halo give": (
            beyond_ratio > MAX_TENSION * lenses["ratio_err"] + _RATIO_SLACK
        ),
        "its stellar mass is far above the total mass that its lensing allows": (
            least_mstar - most_mstar > MAX_TENSION * lenses["log_mstar_err"]
        ),
        "no stars and halo give a detectable second image at these positions": (
            largest(panels["log_weight"]).isinf()
        ),
    }
    return {i: reason for reason, found in reasons.items() for i in found.nonzero()[:, 0].tolist()}


def lens_posteriors(coarse: CoarseLikelihood, draws: Columns) -> Columns:
    """The median and half 68% interval (`_err`) of each lens's true masses and halo slope.

    A lens's posterior given the hyper-parameters is averaged over their draws.
    """
    nodes, lenses = coarse.nodes, coarse.nodes.lenses
    mass_scale, slope_scale = (
        (_FINENESS * feature_scales(draws).quantile(0.3, 1)).clamp(max=0.1).tolist()
    )
    parts = []
    for panels in lay_panels(nodes, lenses, coarse.windows(draws), mass_scale, slope_scale):
        shares = Grid(panels, lenses, nodes.model).node_shares(draws, "sum") / n_rows(draws)
        parts.append(_summarise(panels, shares, lenses))
    found = concatenate(parts)
    lens = found.pop("lens")
    found = {
        k: torch.full_like(lenses["ring"], torch.nan).index_copy(0, lens, v)
        for k, v in found.items()
    }
    found["tension"] = tension(found, lenses, nodes.model, draws)
    del found["ratio"]
    return found


def _summarise(panels: Columns, shares: Tensor, lenses: Columns) -> Columns:
    panel, node = (shares > 1e-6).nonzero().T
    lens, owner = panels["lens"][panel].unique_consecutive(return_inverse=True)
    shares, low, high = shares[panel, node], panels["low"][panel], panels["high"][panel]
    halo_share = torch.lerp(low, high, low.new_tensor(PANEL_POINTS)[node]).sigmoid()
    length = (high - low) * low.new_tensor(PANEL_WEIGHTS)[node] / LN10
    cells = {
        "log_mstar_true": (panels["log_mstar"][panel, node], length * halo_share),
        "log_mdm5": (panels["log_mdm"][panel, node], length * (1 - halo_share)),
        "gamma_dm": (panels["slope"][panel], panels["height"][panel]),
    }

    def total(values: Tensor) -> Tensor:
        return values.new_zeros(*values.shape[:-1], len(lens)).index_add_(
            -1, owner, values * shares
        )

    def below(centre: Tensor, width: Tensor, values: Tensor) -> Tensor:
        """Each node's share is spread over its cell, so that quantiles fall between nodes."""
        return total(((values[:, owner] - centre) / width.clamp(min=1e-9) + 0.5).clamp(0, 1))

    found = {"lens": lens, "ratio": total(panels["ratio"][panel, node])}
    for name, (centre, width) in cells.items():
        mean, truth = total(centre), lenses[k][lens] if (k := f"true_{name}") in lenses else None
        spread = total((centre - mean[owner]) ** 2 + width**2 / 12).sqrt()
        found |= describe(name, partial(below, centre, width), mean, spread, truth)
    return found


def describe(
    name: str, below: Callable[[Tensor], Tensor], mean: Tensor, spread: Tensor, truth: Tensor | None
) -> Columns:
    """The median and half 68% interval, by bisection of the share `below` each lens's value."""
    targets = mean.new_tensor(PERCENTILES)[:, None] / 100
    quantiles, step = mean.expand(3, -1), 1.5 * spread
    for _ in range(11):
        quantiles, step = quantiles + step * (targets - below(quantiles)).sign(), step / 2
    found = {name: quantiles[1], f"{name}_err": (quantiles[2] - quantiles[0]) / 2}
    return found if truth is None else found | {f"{name}_rank": below(truth[None])[0]}


def tension(found: Columns, lenses: Columns, model: Model, draws: Columns) -> Tensor:
    """In sigma, how far each lens lies from its own measurements and from the population."""
    hyper = {name: values.median().to(lenses["ring"]) for name, values in draws.items()}
    seen = model.given_noisy_light(hyper, lenses)
    excess = found["log_mstar_true"] - seen["mu_mstar"]
    mean_slope = (seen["mu_gamma"] + seen["trend_gamma"] * excess).clamp(*model.slope_range)
    pulls = [
        seen["light_chi2"].sqrt(),
        excess / seen["sigma_mstar"],
        (found["log_mdm5"] - seen["mu_dm"] - seen["trend_dm"] * excess) / seen["sigma_dm"],
        (found["gamma_dm"] - mean_slope) / seen["sigma_gamma"],
        ((found.get("ratio", lenses["ratio"]) - lenses["ratio"]) / lenses["ratio_err"]).nan_to_num(
            0.0
        ),
    ]
    return torch.stack(pulls).norm(dim=0)
