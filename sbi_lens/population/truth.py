"""The "true" values of a mock survey, as Sonnenfeld & Cautun 2021 define them (sections 3.3, 5)."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from sbi_lens.inference.priors import Prior, bounds
from sbi_lens.physics.mass import haloes
from sbi_lens.physics.mass.profile import Profile
from sbi_lens.physics.mass.stars import de_vaucouleurs
from sbi_lens.population.lenses import physical
from sbi_lens.population.mocks import (
    Contraction,
    PopulationSimulator,
    contracted_halo,
    exp10,
    gnfw_halo,
)
from sbi_lens.population.model import TRENDS, Model, ModelName
from sbi_lens.runtime.columns import Columns, in_batches

_FITTED_RADII = torch.logspace(0, math.log10(30), 101)[:, None]  # kpc


def true_galaxies(simulator: PopulationSimulator, mocks: Columns) -> Columns:
    """The true structure of each mock, with gNFW fits to its halo if that is contracted."""
    model, contraction = simulator.model, simulator.contraction
    galaxies = {k.removeprefix("true_"): v for k, v in mocks.items() if k.startswith("true_")}
    galaxies |= {"z_lens": mocks["z_lens"], "log_reff": physical(mocks, model)["log_reff"]}
    hyper = Prior(dict(simulator.hyper)).complete(mocks)
    galaxies["size_excess"] = galaxies["log_reff"] - model.mean_log_size(
        hyper, galaxies["log_mstar_sps"]
    )
    if contraction is None:
        return galaxies
    return galaxies | in_batches(lambda part: fit_gnfw(model, contraction, part), galaxies)


def true_hyper(
    simulator: PopulationSimulator, galaxies: Columns, name: ModelName
) -> dict[str, float]:
    """The simulator's own values if the model can hold them; else a regression on true values."""
    truth = {key: bounds(value)[0] for key, value in simulator.hyper}
    if simulator.contraction is None and (name == "extended" or not any(truth[t] for t in TRENDS)):
        return truth
    mass = galaxies["log_mstar_sps"].double() - simulator.model.pivot
    terms = {"mu": torch.ones_like(mass), "beta": mass, "xi": galaxies["size_excess"].double()}
    design = torch.stack(list(terms.values())[: 3 if name == "extended" else 1], -1)
    for quantity, column in ("dm", "log_mdm5"), ("gamma", "gamma_dm"):
        known = galaxies[column].isfinite()
        values = galaxies[column][known].double()
        fitted = torch.linalg.pinv(design[known]) @ values
        truth |= {f"{term}_{quantity}": x for term, x in zip(terms, fitted.tolist(), strict=False)}
        truth[f"sigma_{quantity}"] = float((values - design[known] @ fitted).std(correction=0))
    return truth


def fit_gnfw(model: Model, contraction: Contraction, galaxies: Columns) -> Columns:
    """Two fits to each contracted halo's surface density between 1 and 30 kpc.

    `gamma_dm` holds M_DM,5 and the model's scale radius fixed. `gamma_gnfw` and `rs_gnfw` (kpc) are
    fitted together, holding M200 fixed.
    """
    halo = contracted_halo(model, contraction, galaxies)
    log_mdm5, m200 = haloes.aperture_mass(halo).log10(), exp10(galaxies["log_m200"])
    radius = halo.scale_radius * contraction.concentration
    start = torch.full_like(m200, 1.4)
    (gamma_dm,) = _fit(
        lambda g: gnfw_halo(model, {"gamma_dm": g, "log_mdm5": log_mdm5}), halo, start
    )
    gamma, log_rs = _fit(
        lambda g, x: _gnfw_of_mass(g, x.exp(), m200, radius), halo, start, (radius / 3).log()
    )
    return {"gamma_dm": gamma_dm, "gamma_gnfw": gamma, "rs_gnfw": log_rs.exp(), "r200": radius}


def example_profiles(model: Model, contraction: Contraction) -> Columns:
    """Surface densities in Msun / kpc^2 against `radius` in kpc, for the galaxy of Fig. 3."""
    values = {"log_m200": 13.0, "log_mstar": 11.5, "log_reff": math.log10(7), "z_lens": 0.4}
    galaxy = {name: torch.tensor([value]) for name, value in values.items()}
    fit, m200 = fit_gnfw(model, contraction, galaxy), exp10(galaxy["log_m200"])
    radius = model.cosmology.r200(m200, galaxy["z_lens"])
    profiles = {
        "stars": de_vaucouleurs(exp10(galaxy["log_reff"]), radius) * exp10(galaxy["log_mstar"]),
        "nfw": _gnfw_of_mass(torch.ones(1), radius / contraction.concentration, m200, radius),
        "contracted": contracted_halo(model, contraction, galaxy),
        "gnfw": _gnfw_of_mass(fit["gamma_gnfw"], fit["rs_gnfw"], m200, radius),
    }
    radii = torch.logspace(-0.5, 2, 200)[:, None]
    densities = {name: profile.surface_density(radii)[:, 0] for name, profile in profiles.items()}
    return densities | {"radius": radii[:, 0]}


def _gnfw_of_mass(slope: Tensor, scale_radius: Tensor, m200: Tensor, radius: Tensor) -> Profile:
    return haloes.gnfw(slope, scale_radius) * (
        m200 / haloes.gnfw_in_spheres(slope, scale_radius).at(radius)[0]
    )


def _fit(halo_of: Callable[..., Profile], target: Profile, *start: Tensor) -> Tensor:
    """Gauss-Newton on the relative error in surface density, for all haloes at once."""
    radii, parameters = _FITTED_RADII.to(target.scale_radius), torch.stack(start)
    wanted = target.surface_density(radii)
    nudges = 0.01 * torch.eye(len(start)).to(radii)[..., None]

    def errors(values: Tensor) -> Tensor:
        return (halo_of(*values).surface_density(radii) / wanted - 1).T.double()

    for _ in range(10):
        jacobian = (
            torch.stack([errors(parameters + d) - errors(parameters - d) for d in nudges], -1)
            / 0.02
        )
        step = torch.linalg.solve_ex(
            jacobian.mT @ jacobian, jacobian.mT @ errors(parameters)[..., None]
        )[0]
        step = step[..., 0].T.float()
        parameters = parameters - step / (step.norm(dim=0) / 0.4).clamp(min=1)
    return parameters
