"""What the network sees of a lens.

A lens feels the hyper-parameters only through a few means and scatters at its own mass and size.
The network is conditioned on those, so one network serves both models and any redshifts. Its
targets are measured against the *typical lens*, which has those means, so little is left to learn.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import softplus

from sbi_lens.inference.priors import Prior
from sbi_lens.physics.circular import CircularLens, radial_eigenvalue
from sbi_lens.physics.mass.haloes import APERTURE
from sbi_lens.population import anchor
from sbi_lens.population.lenses import physical
from sbi_lens.population.mocks import PopulationSimulator, gnfw_halo, measured_ring, with_stars
from sbi_lens.population.model import Lensing, Model, beyond_the_grid
from sbi_lens.population.nodes import LN10
from sbi_lens.runtime.columns import Columns, in_batches, n_rows, take, to_device
from sbi_lens.runtime.random import Random
from sbi_lens.runtime.simulator import failed

# Each context column, with its meaning for a user whose lens lies outside the range trained on.
DESCRIPTIONS = {
    "log_ring": "Einstein radius in kpc",
    "log_ring_over_size": "Einstein radius over half-light radius",
    "halo_share": "dark matter fraction",
    "profile_slope": "total density slope",
    "halo_slope": "halo slope",
    "slope_overshoot": "mean halo slope",
    "log_spread": "scatter in Einstein radius",
    "mass_part": "stellar part of that scatter",
    "sigma_dm": "scatter in halo mass",
    "sigma_gamma": "scatter in halo slope",
    "sigma_mstar": "stellar mass uncertainty",
    "dm_trend": "trend of halo mass with stellar mass",
    "gamma_trend": "trend of halo slope with stellar mass",
}

_OF_ASYMMETRY = ("asymmetry", "typical_ratio", "typical_faintness")

# Chained in this order, the first three are the density of both images and the ratio.
CONTEXTS = {
    "asymmetry": [*DESCRIPTIONS],
    "separation": [*DESCRIPTIONS, *_OF_ASYMMETRY],
    "ratio": [*DESCRIPTIONS, *_OF_ASYMMETRY, "separation"],
    "ring": [*DESCRIPTIONS],
}
# Further contexts, for a model that the grid cannot fit.
BEYOND_THE_GRID = {
    "position_error": "position error over Einstein radius",
    "size_scatter": "size uncertainty",
    "size_trust": "size error over the scatter of sizes",
    "halo_covariance": "covariance of halo mass and slope",
    "log_rs_ratio": "halo scale radius",
}
# Each lens's own posterior: for each column of lenses.csv, its target, which is given the lensing.
OWN = {"log_mstar_true": "own_mstar", "log_mdm5": "own_mdm", "gamma_dm": "own_slope"}
_OF_IMAGES = (*_OF_ASYMMETRY, "separation")
_MEASURED = (
    *(f"measured_{name}" for name in _OF_IMAGES),
    "has_images",
    "ratio_trust",
    "trusted_ratio",
)
_HIDDEN_IMAGES, _HIDDEN_RATIOS = 0.15, 0.35  # the shares of examples, in training

_FARTHEST = 25.0  # widths of the anchor; rarer misses would swamp the gradient
_SCALE = 4.0  # brings the spreads of the asymmetry and the ratio to about one


def contexts_for(simulator: PopulationSimulator) -> dict[str, list[str]]:
    further = [*BEYOND_THE_GRID] if beyond_the_grid(simulator.model, simulator.hyper) else []
    own = {target: [*DESCRIPTIONS, *_MEASURED, *anchor.CONTEXT] for target in OWN.values()}
    return {target: names + further for target, names in (CONTEXTS | own).items()}


def features(model: Model, seen: Columns, lenses: Columns) -> Columns:
    """Contexts and targets, row by row. `seen` comes from `Model.given_noisy_light`."""
    low, high = model.slope_range
    softness = 0.9 * seen["sigma_gamma"]
    inside = softplus((seen["mu_gamma"] - low) / softness) - softplus(
        (seen["mu_gamma"] - high) / softness
    )
    slope = (low + softness * inside).clamp(low, high)  # close to the mean after truncation
    halo = gnfw_halo(
        model, {"gamma_dm": slope, "log_mdm5": seen["mu_dm"], "log_rs_ratio": seen["log_rs_ratio"]}
    )
    mass = with_stars(halo, {"log_reff": seen["log_reff"], "log_mstar": seen["mu_mstar"]})
    per_mass = 1 / (math.pi * lenses["sigma_crit"])

    with torch.no_grad():
        root = CircularLens(mass, lenses["sigma_crit"]).einstein_radius()
    # A Newton step from the root changes no value, and gives the root its gradient.
    enclosed, mass_slope = mass.at(root.nan_to_num(1.0))
    log_ring = root.log() + torch.log(enclosed * per_mass / root.nan_to_num(1.0) ** 2) / (
        2 - mass_slope
    )
    asymmetry = lenses["asymmetry"]
    radii = log_ring.exp() * torch.stack([torch.ones_like(root), 1 + asymmetry, 1 - asymmetry])
    enclosed, mass_slope = mass.at(radii)
    mean_convergence = enclosed * per_mass / radii**2
    radial = radial_eigenvalue(mean_convergence, mass_slope)
    typical_ratio = softplus(radial[2] / radial[1], beta=5)
    share = halo.at(radii[0])[0] / enclosed[0]

    # The scatter in log Einstein radius, to first order.
    from_mass = (1 - share + share * seen["trend_dm"]) * seen["sigma_mstar"] * LN10
    from_slope = share * seen["sigma_gamma"].clamp(max=0.3) * (log_ring - math.log(APERTURE))
    scatter = (
        from_mass**2 + (share * seen["sigma_dm"] * LN10) ** 2 + from_slope**2 + 0.01**2
    ).sqrt()
    misplacement = model.theta_err * lenses["kpc_per_arcsec"] / radii[0]
    spread = ((scatter / radial[0]) ** 2 + misplacement.clamp(max=1) ** 2 / 2).sqrt()
    return {
        "log_ring": log_ring,
        "log_ring_over_size": log_ring - LN10 * seen["log_reff"],
        "halo_share": share,
        "profile_slope": radial[0],
        "halo_slope": slope,
        "slope_overshoot": torch.asinh((seen["mu_gamma"] - slope) / seen["sigma_gamma"]),
        "log_spread": spread.log(),
        "mass_part": from_mass / scatter,
        "sigma_dm": _even(seen["sigma_dm"]),
        "sigma_gamma": _even(seen["sigma_gamma"]),
        "sigma_mstar": seen["sigma_mstar"],
        "dm_trend": seen["trend_dm"] * seen["sigma_mstar"],
        "gamma_trend": seen["trend_gamma"] * seen["sigma_mstar"],
        "position_error": torch.asinh(20 * misplacement),
        "size_scatter": seen["size_scatter"],
        "size_trust": seen["size_trust"],
        "halo_covariance": seen["halo_covariance"] / (seen["sigma_dm"] * seen["sigma_gamma"]),
        "log_rs_ratio": seen["log_rs_ratio"],
        "typical_ratio": torch.asinh((typical_ratio - 1) / asymmetry),
        "typical_faintness": torch.asinh((mean_convergence[2] - 1) * radial[2]),
        "asymmetry": _SCALE * (asymmetry - 0.4),
        "separation": (lenses["half_separation"].log() - log_ring) / spread,
        "ring": (lenses["ring"].log() - log_ring) / spread,
        "ratio": _SCALE * (lenses["ratio"] - typical_ratio) / asymmetry,
        "ratio_err": _SCALE * lenses["ratio_err"] / asymmetry,
    }


def log_jacobian(lenses: Columns, lensing: Lensing) -> Tensor:
    """What turns the targets' density into that of the images in kpc, but for `log_spread`."""
    paired = lenses["asymmetry"].isfinite() & (lensing != "einstein-radius")
    length = lenses["half_separation"].where(paired, lenses["ring"])
    ratio = torch.log(_SCALE / lenses["asymmetry"]).where(lenses["ratio"].isfinite(), 0.0)
    asymmetry = torch.log(_SCALE / (2 * length)) if lensing == "positions" else 0.0
    return ratio + asymmetry - length.log()


def as_measured(columns: Columns, has_images: Tensor, has_ratio: Tensor) -> Columns:
    """The contexts of a lens's own posterior. A missing ratio is one with an endless error."""
    trust = (1 / (1 + (2 * columns["ratio_err"]) ** 2)).where(has_ratio, 0.0)
    without = dict.fromkeys(_OF_ASYMMETRY, 0.0) | {"separation": columns["ring"]}
    measured = {f"measured_{k}": columns[k].where(has_images, without[k]) for k in _OF_IMAGES}
    return measured | {
        "has_images": has_images.float(),
        "ratio_trust": trust,
        "trusted_ratio": torch.asinh(trust * columns["ratio"]),
    }


def own_scales(seen: Columns, columns: Columns) -> dict[str, tuple[Tensor, Tensor]]:
    """For each of a lens's true values, the centre and the unit of its target.

    They are the anchor's, or for an estimator that was trained without one, the population's.
    """
    if anchor.CONTEXT[0] in columns:
        return {name: (columns[f"{name}_centre"], columns[f"{name}_width"]) for name in OWN}
    unit_dm = torch.hypot(seen["sigma_dm"], seen["trend_dm"] * seen["sigma_mstar"])
    unit_slope = torch.hypot(seen["sigma_gamma"], seen["trend_gamma"] * seen["sigma_mstar"])
    unit_slope = unit_slope / torch.hypot(columns["slope_overshoot"].cosh().sqrt(), 3 * unit_slope)
    return {
        "log_mstar_true": (seen["mu_mstar"], seen["sigma_mstar"]),
        "log_mdm5": (seen["mu_dm"], unit_dm),
        "gamma_dm": (columns["halo_slope"], unit_slope),
    }


def _even(sigma: Tensor) -> Tensor:
    """A scatter as the data feel it: through its square while it is small."""
    return torch.log1p((sigma / 0.1) ** 2)


def training_examples(simulator: PopulationSimulator, random: Random, mocks: Columns) -> Columns:
    """Mocks as the network sees them, with fresh noise, and without those that are no lenses."""
    mocks = to_device(mocks, random.device)
    mass_pull, ratio_pull = random.normal(2, n_rows(mocks))
    mocks |= {
        "log_mstar": mocks["true_log_mstar_sps"] + mocks["log_mstar_err"] * mass_pull,
        "radial_mag_ratio": mocks["true_radial_mag_ratio"]
        + mocks["radial_mag_ratio_err"] * ratio_pull,
        "theta_e": measured_ring(mocks["true_theta_e"], simulator.model.theta_err, random),
    }
    model = simulator.model

    def convert(part: Columns) -> Columns:
        lenses = physical(part, model)
        seen = model.given_noisy_light(part, lenses)
        columns = features(model, seen, lenses)
        chance = random.uniform(n_rows(part))
        shown = chance > _HIDDEN_IMAGES, chance > _HIDDEN_RATIOS
        columns |= as_measured(columns, *shown) | anchor.anchor(model, seen, lenses, *shown)
        for name, (centre, unit) in own_scales(seen, columns).items():
            true = part[f"true_{name.removesuffix('_true')}"]
            columns[OWN[name]] = ((true - centre) / unit).clamp(-_FARTHEST, _FARTHEST)
        return columns

    examples = in_batches(convert, Prior(dict(simulator.hyper)).complete(mocks))
    return take(examples, ~failed(examples))
