"""The population's density at each node.

Given a lens's light, its log M*(sps) is Gaussian. The true stellar mass, the quantities of the mass
model and any dispersion of the scaling relation are linear in that one unknown, which Kalman's
update integrates out.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from sbi_lens.inference.kalman import Kalman
from sbi_lens.inference.priors import normal_log_prob
from sbi_lens.population.galaxies import Population, share_behind
from sbi_lens.population.model import Slopes
from sbi_lens.population.nodes import LN10
from sbi_lens.population.observables import cross_section
from sbi_lens.population.selection.finding import finding_logit, fitting_logit
from sbi_lens.population.weighted.nodes import at_shape
from sbi_lens.runtime.columns import Columns

_CLEAR = 4.2  # sigma from a limit, beyond which it cuts off under 0.002% of the slopes


def log_terms(population: Population, hyper: Columns, nodes: Columns) -> Tensor:
    """For `Hierarchy`."""
    return terms_and_chi2(population, hyper, nodes)[0]


def terms_and_chi2(
    population: Population, hyper: Columns, nodes: Columns
) -> tuple[Tensor, list[Tensor]]:
    """Also the parts of each node's squared distance, in sigma, from its data and population."""
    nodes = at_shape(nodes, hyper.get(population.mass.shape or ""))
    light = population.light(hyper, nodes)
    mass, terms = _structure(population, hyper, light, nodes)
    terms += [nodes["log_weight"], light["log_light"], *selection_terms(population, hyper, nodes)]
    if population.selection:
        terms.append(
            cross_section(nodes["source_limit"].clamp(min=1e-4), hyper["source_radius"]).log()
        )
    chi2 = [mass.chi2, nodes["chi2"], light["light_chi2"]]
    if "gamma_pull" in nodes:
        own, log_scale = _lens_model(hyper, nodes)
        terms, chi2 = [*terms, -0.5 * own, log_scale], [*chi2, own]
    terms.sort(key=Tensor.numel)
    return mass.added_to(sum(terms[1:], terms[0])), chi2


def _lens_model(hyper: Columns, nodes: Columns) -> tuple[Tensor, Tensor]:
    """The chi2 of a lens model's slope, and ln of that Gaussian's height.

    Image fits may share an offset in the slope, and a factor on its error and on the Einstein
    radius's. The node's weight has the latter as it was stated, which this undoes.
    """
    pull, precision = nodes["gamma_pull"], nodes["gamma_precision"]
    height = (precision / math.sqrt(2 * math.pi)).where(precision > 0, 1.0).log()
    if "error_scale" not in hyper:
        return pull.square(), height
    scale, radius = hyper["error_scale"], nodes["radius_chi2"]
    pull = (pull - hyper["gamma_offset"] * precision) / scale
    chi2 = pull.square().addcmul(radius, scale**-2 - 1)
    return chi2, height - 2 * (precision > 0) * scale.log()


def selection_terms(population: Population, hyper: Columns, nodes: Columns) -> list[Tensor]:
    """ln of the source redshift's density, and of the chances of being found and being fitted."""
    terms = []
    if "mu_z_source" in hyper:
        mean, sigma = hyper["mu_z_source"], hyper["sigma_z_source"]
        pull = torch.addcmul(-mean / sigma, nodes["z_source"], 1 / sigma)
        scale = normal_log_prob(mean, mean, sigma)
        if not population.selection:  # with one, sources in front count in the normaliser
            scale = scale - share_behind(hyper, nodes["z_lens"]).clamp(min=1e-6).log()
        terms.append(torch.addcmul(scale, pull, pull, value=-0.5))
    if population.finding != "all":
        terms.append(logsigmoid(finding_logit(hyper, nodes["finding_radius"])))
    if "mu_ok" in hyper:
        logit = fitting_logit(hyper, nodes["theta_e"], nodes["r_eff"])
        terms.append(logsigmoid(logit * (1 - 2 * nodes["failed"])))
    return terms


def _structure(
    population: Population, hyper: Columns, light: Columns, nodes: Columns
) -> tuple[Kalman, list[Tensor]]:
    model, galaxies = population.mass, nodes | light
    mass = Kalman([light["sigma_msps"].square()])
    terms = [light["sigma_msps"].new_tensor(-len(model.quantities) * math.log(2 * math.pi) / 2)]
    if model.has_stars:
        miss = nodes["log_mstar_true"] - (light["log_msps"] + hyper["log_alpha_sps"])
        mass.observe(miss, hyper["sigma_alpha"].square(), [miss.new_ones(())])
    related, misses = "mu_sigma_v" in hyper, []
    # The slope comes first, since its limits need its mean given the stars alone.
    for count, (name, end) in enumerate(reversed(model.relations.items()), 1):
        mean, trend = population.mean(hyper, end, galaxies), population.trend(hyper, end, light)
        variance = hyper[f"sigma_{end}"].square()
        if name == model.slope:
            expected = mean.addcmul(trend, mass.mean[0]) if mass.mean else mean
            width = torch.sqrt(variance + trend.square() * mass.covariance[0, 0].clamp(min=0))
            if _reaches_limits(expected, width, model.slope_range):
                slopes = Slopes(expected, width, model.slope_range)
                terms.append(-slopes.share_inside().log())
                mean = mean + (slopes.mean - expected)  # which is held within reach of the limits
        misses.append((nodes[name] - mean, trend))
        mass.observe(
            misses[-1][0], variance, [trend], count == len(model.relations) and not related
        )
    if related:
        (halo, halo_trend), has = misses[-1], nodes["sigma_v"].isfinite()
        value, error = nodes["sigma_v"].where(has, 1.0), nodes["sigma_v_err"].where(has, 0.0)
        miss = value.log10() - population.mean(hyper, "sigma_v", light) - hyper["nu_sigma_v"] * halo
        trend = population.trend(hyper, "sigma_v", light) - hyper["nu_sigma_v"] * halo_trend
        noise = hyper["sigma_sigma_v"].square() + (error / (LN10 * value)).square()
        mass.observe(miss * has, noise.where(has, 1.0), [trend * has], last=True)
        terms.append(-has.float() * torch.log(math.sqrt(2 * math.pi) * LN10 * value))
    return mass, terms


def _reaches_limits(mean: Tensor, sigma: Tensor, limits: tuple[float, float]) -> bool:
    if 2 * _CLEAR * sigma.max() >= limits[1] - limits[0]:
        return True
    low, high = mean.amin(-1, keepdim=True), mean.amax(-1, keepdim=True)
    return not (torch.minimum(low - limits[0], limits[1] - high) > _CLEAR * sigma).all()
