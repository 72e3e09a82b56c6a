"""From a population to lenses, and from lenses to what is measured of them."""

from functools import partial

import torch
from torch import Tensor

from sbi_lens.physics.circular import CircularLens
from sbi_lens.physics.sersic_dispersion import aperture_dispersion
from sbi_lens.population.galaxies import PULLS, Population, source_behind
from sbi_lens.population.lenses import image_shape
from sbi_lens.population.measurements import (
    as_they_are,
    light_at,
    mass_shift,
    unsure_sources,
    with_rules,
)
from sbi_lens.population.mocks import MIN_Z_LENS, draw_light, draw_sources, exp10
from sbi_lens.population.observables import power_law_slope
from sbi_lens.population.selection.draws import PairProposal, dispersions
from sbi_lens.population.selection.finding import finding_logit, isothermal_radius
from sbi_lens.runtime.columns import Columns, concatenate, in_batches, n_rows, split, take
from sbi_lens.runtime.random import Random

_NOISE_STEPS = torch.linspace(-6, 6, 97)  # sigma
_LIGHT = ("z_lens", "log_msps", "log_reff", "size_excess", "sersic_index")


def found_galaxies(
    proposal: PairProposal, hyper: Columns, n: int, pool: int, random: Random
) -> Columns:
    """n lenses for one row of hyper-parameters, chosen by their chances among `pool` times as many.

    The choice is systematic, so only a pair with over 1 / n of all the chance can come twice.
    """
    draws = proposal.draws(random.normal(pool * n, proposal.typical.n_scores))
    found = {k: v[0].expand(pool * n) for k, v in draws.evaluated(hyper).items()}
    below = found.pop("chance").double().cumsum(0)
    marks = (random.permutation(n) + random.uniform(1)) / n * below[-1]
    rows = torch.searchsorted(below, marks).clamp(max=len(below) - 1)
    return take(found | {name: draws.light[name] for name in _LIGHT}, rows)


def drawn_galaxies(
    population: Population, hyper: Columns, z_lens: Tensor, z_source: Tensor, random: Random
) -> Columns:
    """Without a selection: one for each row of hyper. Their sources follow it, if it has any."""
    log_msps, log_reff = draw_light(population.model, hyper, random)
    light = {"z_lens": z_lens, "log_msps": log_msps, "log_reff": log_reff}
    if "mu_z_source" in hyper:
        z_source = source_behind(hyper, z_lens, random.normal(len(z_lens)))
    return _with_structure(population, hyper, light | {"z_source": z_source}, random)


def galaxies_like(
    population: Population, hyper: Columns, lenses: Columns, random: Random
) -> Columns:
    """Without a selection: one that could have each lens's light, and its source if known."""
    seen = light_at(population, lenses, lenses["z_lens"])
    light = population.light(hyper, seen)
    mass_pull, source_pull = random.normal(2, n_rows(lenses))
    z_source = lenses["z_source"]
    if "mu_z_source" in hyper:
        behind = source_behind(hyper, lenses["z_lens"], source_pull)
        z_source = behind.where(unsure_sources(lenses), z_source)
    galaxies = {"z_lens": lenses["z_lens"], "z_source": z_source, "log_reff": seen["log_reff"]}
    galaxies["log_msps"] = light["log_msps"] + light["sigma_msps"] * mass_pull
    return _with_structure(population, hyper, galaxies, random)


def _with_structure(
    population: Population, hyper: Columns, light: Columns, random: Random
) -> Columns:
    excess = light["log_reff"] - population.model.mean_log_size(hyper, light["log_msps"])
    light = light | {"size_excess": excess}
    return light | population.structure(hyper, light, random.normal(PULLS, len(excess)))


def observed(
    population: Population, hyper: Columns, galaxies: Columns, like: Columns, random: Random
) -> tuple[Columns, Columns]:
    """Each galaxy measured as its row of `like` was, in the form of `measurements`; and the truth.

    A galaxy that is no lens gets no `radius`.
    """
    model, n, stated = population.model, n_rows(like), like
    like = as_they_are(hyper, like)
    kpc, sigma_crit = model.cosmology.lensing_scales(galaxies["z_lens"], galaxies["z_source"])
    index = galaxies.get("sersic_index", like["sersic_index"])  # a selection depends on it
    light = {"r_eff": exp10(galaxies["log_reff"]) / kpc, "sersic_index": index}
    lenses = with_rules(stated | light, model)
    true = galaxies | {"kpc": kpc, "sigma_crit": sigma_crit}
    true |= {name: lenses[name] for name in ("sersic_index", "rule") if name in lenses}
    paired = like["outer"].isfinite()
    true |= {"source": draw_sources(random, n)} if paired.any() else {}
    true |= in_batches(partial(_lensed, population), true)

    def noisy(name: str, values: Tensor) -> Tensor:
        measured = values + like[f"{name}_err"] * random.normal(n)
        return measured.where(like[name].isfinite(), torch.nan)

    z_lens = noisy("z_lens", true["z_lens"]).clamp(min=MIN_Z_LENS / 2)
    shift = mass_shift(model, true["z_lens"], z_lens)
    lenses |= {"z_lens": z_lens, "log_mstar": noisy("log_mstar", true["log_msps"]) + shift}
    lenses["z_source"] = noisy("z_source", true["z_source"]).clamp(min=MIN_Z_LENS)
    lenses["radius"] = (true["theta_e"] + like["radius_err"] * random.normal(n)).abs()
    missed = like["gamma_link"] * (lenses["radius"] - true["theta_e"])
    lenses["gamma"] = noisy("gamma", true["gamma"]) + missed + (stated["gamma"] - like["gamma"])
    if paired.any():
        lenses |= {name: true[name].where(paired, torch.nan) for name in ("outer", "inner")}
        images, used = image_shape(true["outer"], true["inner"]), like["asymmetry"] > 0
        lenses["radius"] = images["half_separation"].where(used, lenses["radius"])
        lenses["asymmetry"] = images["asymmetry"].where(used, 0.0)
        lenses["ratio"] = noisy("ratio", true["ratio"])
    if like["sigma_v"].isfinite().any():
        true["sigma_v"] = dispersions(true)
        lenses["sigma_v"] = noisy("sigma_v", true["sigma_v"])
        if population.parent and population.finding == "dispersion":
            lenses["sigma_v"] = _found_dispersion(hyper, true, like["sigma_v_err"], random)
    return lenses, true


def _lensed(population: Population, galaxies: Columns) -> Columns:
    mass, kpc = population.mass.mass(galaxies), galaxies["kpc"]
    lens = CircularLens(mass.projected, galaxies["sigma_crit"])
    ring = lens.einstein_radius()
    found = {"theta_e": ring / kpc, "gamma": power_law_slope(lens, ring)}
    if "rule" in galaxies:
        found["sigma_v"] = aperture_dispersion(mass.spherical, galaxies["rule"], kpc)
    if "source" in galaxies:
        limit, faint = population.source_limit(lens, ring, kpc)
        images = torch.stack(lens.images(galaxies["source"] * limit, ring, faint))
        outer, inner = lens.at(images)[1]
        found |= {"outer": images[0] / kpc, "inner": images[1] / kpc, "ratio": inner / outer}
        found["source_limit"] = limit / kpc
    return found


def _found_dispersion(hyper: Columns, true: Columns, error: Tensor, random: Random) -> Tensor:
    """A measured dispersion, given that it led to the lens's being found."""
    steps, n = _NOISE_STEPS.to(error), len(error)
    pulls = steps + (steps[1] - steps[0]) * random.uniform(n, 1).float()
    values = true["sigma_v"][:, None] + error[:, None] * pulls
    radius = isothermal_radius(values, true["distance_ratio"][:, None])
    logit = finding_logit({k: v.to(error)[:, None] for k, v in hyper.items()}, radius)
    below = (torch.nn.functional.logsigmoid(logit) - pulls**2 / 2).softmax(1).cumsum(1)
    chosen = (below < random.uniform(n, 1)).sum(1, keepdim=True).clamp(max=len(steps) - 1)
    return values.gather(1, chosen)[:, 0]


def replicas(
    population: Population,
    hyper: Columns,
    like: Columns,
    proposal: PairProposal | None,
    random: Random,
    same_light: bool = False,
) -> Columns:
    """A mock of each lens in `like`, with its errors and its gaps.

    The rows of `hyper` take equal parts of `like` in turn. With a selection, whose `proposal` this
    takes, a mock has nothing else of its lens.
    """
    n = n_rows(like) // n_rows(hyper)
    each = {name: value.to(like["z_lens"]).repeat_interleave(n) for name, value in hyper.items()}
    if proposal:
        galaxies = concatenate(
            found_galaxies(proposal, row, n, 3, random) for row in split(hyper, 1)
        )
    elif same_light:
        galaxies = galaxies_like(population, each, like, random)
    else:
        galaxies = drawn_galaxies(population, each, like["z_lens"], like["z_source"], random)
    mocks = observed(population, each, galaxies, like, random)[0]
    kept = ("z_lens", "log_mstar") if same_light and not proposal else ()
    return mocks | {name: like[name] for name in kept}
