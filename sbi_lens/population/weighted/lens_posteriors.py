"""Each lens's posterior under the inferred population, from its weighted nodes."""

import torch
from torch import Tensor

from sbi_lens.inference.hierarchy import NO_WEIGHT
from sbi_lens.inference.posterior import PERCENTILES
from sbi_lens.population.weighted.density import terms_and_chi2
from sbi_lens.population.weighted.nodes import LensNodes, at_shape
from sbi_lens.runtime.columns import Columns, concatenate, n_rows, take
from sbi_lens.runtime.random import Random

_UNSURE = {"theta_e": 2, "z_source": 3, "z_lens": 4}  # each one's coordinate


def lens_posteriors(nodes: LensNodes, draws: Columns, count: int, random: Random) -> Columns:
    """Medians and half 68% intervals (`_err`), averaged over the draws; and the `tension`.

    That is how far, in sigma, the lens's best node lies from its data and the population together.
    """
    population, parts, done = nodes.population, [], 0
    hyper = {k: v.to(random.device, torch.float32)[:, None, None] for k, v in draws.items()}
    unsure = [name for name, axis in _UNSURE.items() if nodes.proposals.active[:, axis].any()]
    for _, part in nodes.lay(count, draws, random):
        lenses, done = take(nodes.lenses, slice(done, done + n_rows(part))), done + n_rows(part)
        terms, chi2 = terms_and_chi2(population, hyper, part)
        shares, values = terms.softmax(-1), at_shape(part, hyper.get(population.mass.shape or ""))
        misfit = sum(chi2, 0 * terms).where(terms > NO_WEIGHT / 2, torch.inf)
        found = {"tension": misfit.amin(-1).median(0)[0].clamp(min=0).sqrt()}
        for name in (*population.mass.quantities, *unsure):
            found |= _described(name, values[name], shares, lenses.get(f"true_{name}"))
        parts.append(found)
    return concatenate(parts)


def _described(name: str, values: Tensor, shares: Tensor, truth: Tensor | None) -> Columns:
    """`shares` are (draw, lens, node), and `values` may differ from draw to draw."""
    if values.ndim == 3:
        values, shares = (x.transpose(0, 1).flatten(1) for x in (values, shares / len(shares)))
    else:
        shares = shares.mean(0)
    values, order = values.expand_as(shares).sort(1)
    shares = shares.gather(1, order)
    wanted = values.new_tensor(PERCENTILES).expand(len(values), -1) / 100
    places = torch.searchsorted(shares.cumsum(1), wanted).clamp(max=values.shape[1] - 1)
    lower, median, upper = values.gather(1, places).T
    found = {name: median, f"{name}_err": (upper - lower) / 2}
    if truth is not None:
        found[f"{name}_rank"] = (shares * (values < truth[:, None])).sum(1)
    return found
