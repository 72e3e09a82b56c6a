"""What the networks see of one lens: its data, against the population's typical galaxy.

That galaxy has the lens's light, and the median of everything else. The targets are chained: the
Einstein radius, then the dispersion, then the slope, and last the reach of the cross-section.
"""

import math

import torch
from torch import Tensor

from sbi_lens.physics.circular import CircularLens
from sbi_lens.physics.mass.profile import Profile
from sbi_lens.physics.sersic_dispersion import aperture_dispersion
from sbi_lens.population.galaxies import PULLS, Population, source_behind
from sbi_lens.population.measurements import light_at
from sbi_lens.population.mocks import exp10
from sbi_lens.population.nodes import LN10
from sbi_lens.population.observables import power_law_slope
from sbi_lens.population.selection.draws import critical_density
from sbi_lens.runtime.columns import Columns

# The contexts that a fit checks against the range trained on.
DESCRIPTIONS = {
    "log_ring": "Einstein radius in kpc",
    "log_ring_over_size": "Einstein radius over half-light radius",
    "profile_slope": "total density slope",
    "log_index": "Sersic index",
    "sigma_msps": "stellar mass uncertainty",
    "log_spread": "scatter in Einstein radius",
    "lens_doubt": "error of the lens's redshift",
}
_SOURCE_PULLS = (-1.3, 0.0, 1.3)
_OF_RADIUS = ("radius_seen", "radius_doubt")
_OF_APERTURE = ("aperture_place", "aperture_depth")
OF_DISPERSION = ("dispersion_trust", "dispersion_seen", "dispersion_place")
OF_SLOPE = ("slope_trust", "slope_seen")
_OF_RELATION = ("sigma_sigma_v", "nu_sigma_v", "trend_sigma_v")
_DISPERSION_UNIT, _SLOPE_UNIT = 0.05, 0.15
_HALO_RESPONSE = {"m200": 0.45, "gamma": 0.25, "slope": 0.25}  # of ln deflection, roughly


def contexts(population: Population) -> dict[str, list[str]]:
    mass = population.mass
    usual = [*DESCRIPTIONS, "log_ring_angle", "nearer", "farther", "gap_doubt", "asymmetry"]
    usual += [
        f"{part}_{end}" for end in mass.relations.values() for part in ("level", "sigma", "trend")
    ]
    usual += ["star_share", "sigma_alpha"] * mass.has_stars + ["shape"] * bool(mass.shape)
    usual += ["overshoot"] * bool(mass.slope)
    usual += [f"steer_{end}" for end in mass.relations.values() if mass.has_stars]
    usual += [*_OF_RELATION] * (population.model.dispersions == "relation")
    everything = [*usual, *_OF_RADIUS, *OF_DISPERSION, *OF_SLOPE, "has_ratio"]
    return {
        "radius": usual,
        "dispersion": [*usual, *_OF_RADIUS, *_OF_APERTURE],
        "slope": [*usual, *_OF_RADIUS, *OF_DISPERSION, "has_ratio"],
        "reach": everything,
    } | {f"own_{name}": everything for name in own_quantities(population)}


def own_quantities(population: Population) -> tuple[str, ...]:
    return (*population.mass.quantities, "z_source")


def prepared(population: Population, lenses: Columns) -> Columns:
    """With all that does not depend on the hyper-parameters, and no NaN to spoil a gradient."""
    z_lens = lenses["z_lens"]
    inside = z_lens.clamp(*population.parent.z_range) if population.parent else z_lens
    has = {f"has_{k}": lenses[k].isfinite() for k in ("z_source", "sigma_v", "ratio", "gamma")}
    rule = lenses["rule"] if "rule" in lenses else z_lens.new_ones(len(z_lens), 2, 1)
    shares, logs = rule[:, 1] / rule[:, 1].sum(1, keepdim=True), rule[:, 0].log()
    place = (shares * logs).sum(1)
    found = {name: values.nan_to_num(1.0) for name, values in lenses.items() if name != "aperture"}
    return (found | has | light_at(population, lenses, inside)) | {
        "kpc": population.model.cosmology.kpc_per_arcsec(z_lens),
        "log_aperture": place,
        "aperture_depth": (shares * (logs - place[:, None]) ** 2).sum(1).sqrt(),
    }


def source_given_data(hyper: Columns, lenses: Columns) -> Columns:
    """The population's Gaussian of source redshifts, times any measurement of this one's."""
    if "mu_z_source" not in hyper:
        return {"mu_z_source": lenses["z_source"], "sigma_z_source": 0 * lenses["z_source"] + 1e-4}
    variance = hyper["sigma_z_source"].square()
    noise = lenses["z_source_err"].square() + 1e-8
    kept = (noise / (variance + noise)).where(lenses["has_z_source"], 1.0)
    return {
        "mu_z_source": torch.lerp(lenses["z_source"], hyper["mu_z_source"], kept),
        "sigma_z_source": (kept * variance).sqrt(),
    }


def features(population: Population, hyper: Columns, light: Columns, lenses: Columns) -> Columns:
    """Contexts and targets, row by row. For each of `own_quantities`, also its target's `_centre`
    and `_unit`."""
    model, kpc, z_lens = population.mass, lenses["kpc"], lenses["z_lens"]
    source = source_given_data(hyper, lenses)
    z_source = source_behind(source, z_lens, z_lens.new_tensor(_SOURCE_PULLS)[:, None])
    exact = lenses["has_z_source"] & (lenses["z_source_err"] == 0) & (lenses["z_source"] > z_lens)
    z_source = z_source.where(~exact, lenses["z_source"])
    log_ratio = population.distance_ratio(z_lens, z_source).clamp(min=1e-3).log()
    typical = population.structure(hyper, light, z_lens.new_zeros(PULLS, len(z_lens)))
    mass = model.mass(lenses | typical)
    lens = CircularLens(mass.projected, critical_density(kpc, log_ratio[1].exp()))
    with torch.no_grad():
        root = lens.einstein_radius().nan_to_num(0.01).clamp(min=0.01)
    # A Newton step from the root changes no value, and gives the root its gradient.
    mean, radial = lens.at(root)
    log_ring = root.log() + (mean.log() / (1 - (1 - radial) / mean)).clamp(-1, 1)
    ring = log_ring.exp()
    mean, radial = lens.at(ring)
    stiffness = (1 - (1 - radial) / mean).clamp(min=0.15)  # -d ln mean convergence / d ln R

    found = _scatters(population, hyper, light, lenses | typical, ring, mass.projected.at(ring)[0])
    nearer, farther = log_ratio[1] - log_ratio[0], log_ratio[2] - log_ratio[1]
    lens_doubt, gap = lenses["z_lens_err"] / z_lens, (z_source[1] - z_lens).clamp(min=0.01)
    gap_doubt = (lenses["z_lens_err"] / gap).clamp(max=1)
    variance = (
        found.pop("variance") + (nearer + farther) ** 2 / 7 + lens_doubt**2 + gap_doubt**2 / 4
    )
    spread, radius = variance.sqrt() / stiffness, lenses["radius"]
    excess = torch.log(kpc * radius) - log_ring
    found |= {
        "log_ring": log_ring,
        "log_ring_angle": log_ring - kpc.log(),
        "log_ring_over_size": log_ring - LN10 * lenses["log_reff"],
        "profile_slope": stiffness,
        "log_index": lenses["sersic_index"].log(),
        "sigma_msps": light["sigma_msps"],
        "log_spread": spread.log(),
        "nearer": torch.log1p(10 * nearer),
        "farther": torch.log1p(10 * farther),
        "lens_doubt": lens_doubt,
        "gap_doubt": gap_doubt,
        "asymmetry": lenses["asymmetry"],
        "radius": excess / spread,
        "radius_err": lenses["radius_err"] / (radius * spread),
        "distance_ratio": log_ratio[1].exp(),
    }
    found["radius_doubt"] = 1 - 1 / (1 + found["radius_err"].square())
    found["radius_seen"] = 3 * torch.asinh(found["radius"] * (1 - found["radius_doubt"]) / 3)
    # The mass that this radius calls for, beyond the typical galaxy's, in ln.
    heavier = stiffness * excess * (1 - found["radius_doubt"])
    found |= _dispersion(typical, mass.spherical, lenses, heavier, log_ring)
    found |= _slope(lens, ring, lenses)
    for name in model.quantities:
        end = model.relations.get(name, "")
        width = (
            hyper[f"sigma_{end}"] if end else torch.hypot(light["sigma_msps"], hyper["sigma_alpha"])
        )
        found |= {f"{name}_centre": typical[name], f"{name}_unit": width + 0.02}
    if not model.has_stars:
        found["log_m5_centre"] = typical["log_m5"] + heavier / LN10
    unit = (z_source[2] - z_source[0]) / 2 + 1e-3
    return found | {"z_source_centre": z_source[1], "z_source_unit": unit}


def _scatters(
    population: Population,
    hyper: Columns,
    light: Columns,
    typical: Columns,
    ring: Tensor,
    total: Tensor,
) -> Columns:
    """The population's widths as this lens feels them, and roughly the `variance` of ln mass."""
    model, width, found = population.mass, light["sigma_msps"], Columns()
    share = variance = torch.zeros_like(ring)
    if model.has_stars:
        stars = model.stars(typical).projected.at(ring)[0] * exp10(typical["log_mstar_true"])
        share = found["star_share"] = (stars / total).clamp(max=1)
        found["sigma_alpha"] = _even(hyper["sigma_alpha"])
        variance = (share * hyper["sigma_alpha"]) ** 2
    along = share * width
    for name, end in model.relations.items():
        trend, sigma = population.trend(hyper, end, light) * width, hyper[f"sigma_{end}"]
        found |= {f"level_{end}": typical[name], f"sigma_{end}": _even(sigma)}
        if model.has_stars:  # where the halo follows the true mass, that scatter moves it too
            follows = population.model.halo_follows == "true"
            found[f"steer_{end}"] = hyper[f"beta_{end}"] * hyper["sigma_alpha"] * follows
            trend = trend + hyper[f"beta_{end}"] * width * follows
        found[f"trend_{end}"] = trend
        response = (1 - share) * _HALO_RESPONSE.get(end, 1.0)
        variance = variance + (response * sigma) ** 2
        if name == model.slope:
            beyond = population.mean(hyper, end, light | typical) - typical[name]
            found["overshoot"] = torch.asinh(beyond / sigma)
        else:
            along = along + response * trend
    if "mu_sigma_v" in hyper:
        found |= {name: hyper[name] for name in _OF_RELATION[:2]}
        found["trend_sigma_v"] = population.trend(hyper, "sigma_v", light) * width
    elif population.model.dispersions == "relation":
        found |= dict.fromkeys(_OF_RELATION, 0 * ring)
    found |= {"shape": hyper[model.shape]} if model.shape else {}
    return found | {"variance": LN10**2 * (variance + along**2) + 0.02**2}


def _dispersion(
    typical: Columns, spherical: Profile, lenses: Columns, heavier: Tensor, log_ring: Tensor
) -> Columns:
    has, value = lenses["has_sigma_v"], lenses["sigma_v"]
    expected = exp10(typical["log_sigma_v"]) if "log_sigma_v" in typical else value
    if "rule" in lenses:
        expected = aperture_dispersion(spherical, lenses["rule"], lenses["kpc"])
    target = (torch.log(value / expected) - heavier / 2) / _DISPERSION_UNIT
    error = lenses["sigma_v_err"] / (value * _DISPERSION_UNIT)
    trust, place = has / (1 + error**2), lenses["log_aperture"] + lenses["kpc"].log() - log_ring
    return {
        "dispersion": target,
        "dispersion_err": error,
        "dispersion_trust": trust,
        "dispersion_seen": 3 * torch.asinh(trust * target / 3),
        "dispersion_place": trust * place,
        "aperture_place": place,
        "aperture_depth": lenses["aperture_depth"],
    }


def _slope(lens: CircularLens, ring: Tensor, lenses: Columns) -> Columns:
    """A ratio of radial magnifications takes the place of a power law's slope."""
    has_ratio = lenses["has_ratio"]
    miss, error = lenses["gamma"] - power_law_slope(lens, ring), lenses["gamma_err"]
    asymmetry = ((lenses["outer"] - lenses["inner"]) / (lenses["outer"] + lenses["inner"])).clamp(
        min=0.02
    )
    if has_ratio.any():
        outer, inner = lens.at(ring * torch.stack([1 + asymmetry, 1 - asymmetry]))[1]
        ratio = torch.nn.functional.softplus(inner / outer, beta=5).clamp(max=4)
        miss = ((lenses["ratio"] - ratio) / (2 * asymmetry)).where(has_ratio, miss)
        error = (lenses["ratio_err"] / (2 * asymmetry)).where(has_ratio, error)
    target, error = miss / _SLOPE_UNIT, error / _SLOPE_UNIT
    trust = (has_ratio | lenses["has_gamma"]) / (1 + error**2)
    return {
        "slope": target,
        "slope_err": error,
        "slope_trust": trust,
        "slope_seen": 3 * torch.asinh(trust * target / 3),
        "has_ratio": has_ratio * (0.5 + asymmetry),
        "log_slope_unit": torch.log(_SLOPE_UNIT * (2 * asymmetry).where(has_ratio, 1.0)),
    }


def measured_targets(lenses: Columns) -> Columns:
    """Which lenses have each of the targets that some lack."""
    return {"dispersion": lenses["has_sigma_v"], "slope": lenses["has_ratio"] | lenses["has_gamma"]}


def log_jacobians(columns: Columns, lenses: Columns) -> Columns:
    """For each measured target, ln of its derivative in the catalogue's value."""
    return {
        "radius": -columns["log_spread"] - lenses["radius"].log(),
        "dispersion": -math.log(_DISPERSION_UNIT) - lenses["sigma_v"].log(),
        "slope": -columns["log_slope_unit"],
    }


def _even(sigma: Tensor) -> Tensor:
    """A scatter as the data feel it: through its square while it is small."""
    return torch.log1p((sigma / 0.1) ** 2)
