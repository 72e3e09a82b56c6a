"""A lens's likelihood as the keywords of hierArc's LensLikelihood, version 1.2."""

from typing import Any

import numpy as np
import torch
from scipy.special import ndtr

from sbi_lens.cosmography.constraints import LensConstraints
from sbi_lens.cosmography.distances import Distance
from sbi_lens.cosmography.kinematics import ANISOTROPIES
from sbi_lens.cosmography.published import Published, Quantiles
from sbi_lens.errors import InputError
from sbi_lens.physics.distances import SPEED_OF_LIGHT
from sbi_lens.physics.jeans import Anisotropy
from sbi_lens.runtime.columns import Columns

_BINS, _REACH = 400, 5.0  # sigma
_KINDS = {(True, False): "DdtHistKDE", (True, True): "DdtHistKin", (False, True): "IFUKinCov"}


def to_hierarc(lens: LensConstraints, anisotropy: Anisotropy) -> dict[str, Any] | None:
    """Distance, convergence and dispersions are given apart, as hierArc takes them."""
    if not (lens.distance or lens.kinematics):
        return None
    lens = lens.with_draws()
    parts = lens.published or _as_published(lens)
    if parts.lens_distance:
        raise InputError(
            f"The chain of {lens.values['name']} has the lens's own distance. Give that chain to "
            "hierArc as it is, as a DdtDdKDE likelihood, and export the others without it."
        )
    found = {name: lens.values[name] for name in ("name", "z_lens", "z_source")}
    found["likelihood_type"] = _KINDS[bool(lens.distance), lens.has_dispersion]
    found |= _distance(parts.model_distance) if parts.model_distance else {}
    found |= _convergence(parts.kappa_ext) if parts.kappa_ext else {}
    return found | (_dispersions(lens, anisotropy) if lens.kinematics else {})


def _as_published(lens: LensConstraints) -> Published:
    """For images, 1 / (1 - kappa_ext) is Gaussian."""
    assert lens.draws
    row, mean = lens.values, 1 / (1 - lens.values["kappa_ext"])
    without = row | {"kappa_ext": 0.0, "kappa_ext_err": 0.0}
    return Published(
        Distance.of_lens(without, lens.draws) if lens.distance else None,
        lambda z: 1 - 1 / (mean * (1 + mean * row["kappa_ext_err"] * z)).clip(min=0.3),
    )


def _distance(distance: Distance) -> dict[str, Any]:
    low, high = distance.percentiles(ndtr([-_REACH, _REACH]))
    edges = np.linspace(low, high, _BINS + 1)
    weights = _shares(lambda z: distance.percentiles(ndtr(z)), edges)
    # hierArc bins these again between their extremes, which so must be the outer edges.
    places = np.concatenate([edges[:1], (edges[1:-2] + edges[2:-1]) / 2, edges[-1:]])
    return {
        "ddt_samples": places.tolist(),
        "ddt_weights": weights.tolist(),
        "nbins_hist": _BINS,
        "bandwidth": 2 * (edges[1] - edges[0]),
    }


def _convergence(kappa_ext: Quantiles) -> dict[str, Any]:
    low, high = kappa_ext(np.array([-4.0, 4.0])).clip(max=0.9)
    edges = np.linspace(low - 1e-6, high + 1e-6, _BINS + 1)
    histogram = {"bin_edges": edges.tolist(), "pdf_array": _shares(kappa_ext, edges).tolist()}
    return {"los_distribution_individual": "PDF", "kwargs_los_individual": histogram}


def _shares(quantiles: Quantiles, edges: np.ndarray) -> np.ndarray:
    z = np.linspace(-_REACH, _REACH, 4 * _BINS)
    return np.diff(np.interp(edges, quantiles(z), ndtr(z)))


def _dispersions(lens: LensConstraints, anisotropy: Anisotropy) -> dict[str, Any]:
    """J is (sigma_v / c)^2 for D_s / D_ls = 1, at an anisotropy radius of r_eff or a beta of 0."""
    assert lens.kinematics
    measured, grid = lens.kinematics, ANISOTROPIES[anisotropy].double()
    models = lens.draws or _models(lens.values)
    roots = measured.predicted(models, torch.zeros(()), anisotropy).numpy() / SPEED_OF_LIGHT
    usual = {name: values.median() for name, values in models.items()}
    curves = measured.columns(usual, anisotropy)["anisotropy_curve"][0]
    return {
        "sigma_v_measurement": measured.sigma_v.tolist(),
        "error_cov_measurement": measured.covariance.tolist(),
        "j_model": (roots.mean(0) ** 2).tolist(),
        "error_cov_j_sqrt": np.atleast_2d(np.cov(roots.T, bias=True)).tolist(),
        "kin_scaling_param_list": ["a_ani"],
        "j_kin_scaling_param_axes": [(grid if anisotropy == "constant" else 10**grid).tolist()],
        "j_kin_scaling_grid_list": curves.square().tolist(),
    }


def _models(row: dict[str, float]) -> Columns:
    """Three with the slope's mean and variance."""
    slopes = row["gamma"] + 1.5**0.5 * row["gamma_err"] * torch.tensor([-1.0, 0.0, 1.0])
    fixed = {"theta_e": row["theta_e"], "light_radius": row["r_eff"]}
    return {name: torch.tensor(value) for name, value in fixed.items()} | {"gamma": slopes}
