"""A catalogue's columns, with every gap filled, for the fits that take any lenses."""

import torch
from torch import Tensor

from sbi_lens.physics.sersic_dispersion import POINTS, dispersion_rule
from sbi_lens.population.galaxies import Population
from sbi_lens.population.lenses import image_shape
from sbi_lens.population.model import Lensing, Model
from sbi_lens.runtime.columns import Columns

_PLAIN = ("z_lens", "z_source", "r_eff", "log_mstar", "log_mstar_err", "gamma", "gamma_err")
_DE_VAUCOULEURS = 4.0


def measurements(catalogue: Columns, model: Model, lensing: Lensing) -> Columns:
    """Angles stay in arcsec. NaN marks a value that a lens lacks, and 0 an error.

    `radius` is the Einstein radius, or half the separation of two images with this `asymmetry`.
    `gamma_link` is the trend of the slope's error with that of the Einstein radius.
    """
    absent = torch.full_like(catalogue["z_lens"], torch.nan)

    def given(name: str) -> Tensor:
        return catalogue.get(name, absent)

    outer, inner, ring = given("theta_1"), given("theta_2").abs(), given("theta_e")
    images = image_shape(outer, inner)
    paired = outer.isfinite() & (lensing != "einstein-radius")
    uses_ring = ring.isfinite() & ~paired
    error = given("theta_e_err").where(
        given("theta_e_err").isfinite(), model.relative_theta_e_err * ring
    )
    lenses = {name: given(name) for name in _PLAIN} | {
        "z_lens_err": given("z_lens_err").nan_to_num(0.0),
        "z_source_err": given("z_source_err").nan_to_num(0.0),
        "sersic_index": given("sersic_index").nan_to_num(_DE_VAUCOULEURS),
        "radius": ring.where(uses_ring, images["half_separation"]),
        "radius_err": error.where(uses_ring, 0.0),
        "asymmetry": images["asymmetry"].where(paired, 0.0),
        "outer": outer,
        "inner": inner,
        "ratio": given("radial_mag_ratio").where(outer.isfinite(), absent),
        "ratio_err": given("radial_mag_ratio_err"),
        "gamma_link": given("gamma_link").nan_to_num(0.0),
        "sigma_v": absent if model.dispersions == "unused" else given("sigma_v"),
        "sigma_v_err": given("sigma_v_err"),
    }
    slit = given("aperture_radius").isnan()
    aperture = [
        given("aperture_width").where(slit, 2 * given("aperture_radius")),
        given("sigma_v_seeing"),
        given("aperture_length").where(slit, 0.0),
        2 * given("aperture_inner_radius").nan_to_num(0.0),
    ]
    lenses["aperture"] = torch.stack(aperture, 1)
    return {name: values.float() for name, values in lenses.items()}


def with_rules(lenses: Columns, model: Model) -> Columns:
    """Adds each dispersion's `rule`, if Jeans's equation is to give any."""
    rows = lenses["sigma_v"].isfinite()
    if model.dispersions != "jeans" or not rows.any():
        return lenses
    rule = lenses["r_eff"].new_ones(len(rows), 2, POINTS)
    size, index, aperture = (lenses[name][rows] for name in ("r_eff", "sersic_index", "aperture"))
    rule[rows] = dispersion_rule(size, index, aperture, model.beta_ani)
    return lenses | {"rule": rule}


def light_at(population: Population, lenses: Columns, z_lens: Tensor) -> Columns:
    """What `Population.light` needs, if the lenses lay at these redshifts."""
    model = population.model
    light = {
        "log_reff": torch.log10(lenses["r_eff"] * model.cosmology.kpc_per_arcsec(z_lens)),
        "log_mstar": lenses["log_mstar"] + mass_shift(model, lenses["z_lens"], z_lens),
        "log_mstar_err": lenses["log_mstar_err"],
    }
    if not population.parent:
        return light
    flat = {k: v.expand_as(z_lens).flatten() for k, v in (light | {"z_lens": z_lens}).items()}
    found = population.parent.stellar_mass(flat)
    return {k: v.view_as(z_lens) for k, v in found.items()} | {"log_reff": light["log_reff"]}


def mass_shift(model: Model, z_before: Tensor, z_after: Tensor) -> Tensor:
    """In dex. A measured stellar mass goes as the square of the luminosity distance."""
    before, after = (
        model.cosmology.angular_distance(z) * (1 + z) ** 2 for z in (z_before, z_after)
    )
    return 2 * torch.log10(after / before)


def as_they_are(hyper: Columns, lenses: Columns) -> Columns:
    """Without the offset that image fits share, and with their errors rescaled."""
    if "error_scale" not in hyper:
        return lenses
    offset, scale = (hyper[name].to(lenses["gamma"]) for name in ("gamma_offset", "error_scale"))
    errors = {name: lenses[name] * scale for name in ("gamma_err", "radius_err")}
    return lenses | errors | {"gamma": lenses["gamma"] - offset}


def unsure_sources(lenses: Columns) -> Tensor:
    return lenses["z_source"].isnan() | (lenses["z_source_err"] > 0)


def what_lenses_have(lenses: Columns) -> set[str]:
    """Whatever any has that the paper's lenses do not."""
    found = {
        "sigma_v": lenses["sigma_v"].isfinite(),
        "gamma": lenses["gamma"].isfinite(),
        "theta_e_err": lenses["radius_err"] > 0,
        "z_lens_err": lenses["z_lens_err"] > 0,
        "unsure_sources": unsure_sources(lenses),
        "sersic_index": lenses["sersic_index"] != _DE_VAUCOULEURS,
        "image_fits": lenses["gamma_link"] != 0,
        "failures": lenses["radius"].isnan(),
    }
    return {name for name, rows in found.items() if rows.any()}
