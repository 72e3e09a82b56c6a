"""The joint fit, on lenses whose posteriors are written down around their true values."""

import numpy as np
import pandas as pd
import pytest
import torch
from astropy.cosmology import FlatLambdaCDM
from scipy.stats import norm

import sbi_lens
from sbi_lens.cosmography.constraints import LensConstraints
from sbi_lens.cosmography.distances import Distance
from sbi_lens.cosmography.hyper import JointPrior
from sbi_lens.cosmography.joint_fit import TooFewDraws, fit_jointly
from sbi_lens.cosmography.published import Published
from sbi_lens.imaging.mocks.cutouts import mock_values
from sbi_lens.imaging.model.scene_prior import ScenePrior
from sbi_lens.inference.priors import Normal
from sbi_lens.runtime.random import Random
from sbi_lens.runtime.simulator import simulate_rows

STEEP = {"gamma": {"truncated_normal": (2.15, 0.05, 1.4, 2.6)}}
NARROW = ScenePrior(gamma={"truncated_normal": (2.0, 0.1, 1.4, 2.6)})
FLAT = ScenePrior()


def survey(n, prior=FLAT, slope_error=0.08, seed=0, timed=True, **universe):
    """Returns each lens's constraints, and its measured slope. A steeper model is a nearer lens."""
    values = dict(sbi_lens.load_config("park2021")) | {"survey": universe}
    config = sbi_lens.ImageConfig(**values | {"instrument": {"pixels": 32, "rendering": "coarse"}})
    mocks = simulate_rows(config.simulator("survey"), seed, 0, n)
    rows = pd.DataFrame(mock_values(config.survey, mocks)).to_dict("records")
    noise = np.random.default_rng(seed)
    measured = mocks["true_gamma"].numpy() + slope_error * noise.normal(size=n)
    mean, sigma = getattr(prior.gamma, "truncated_normal", (2, 1e3))[:2]
    gain = sigma**2 / (sigma**2 + slope_error**2)
    lenses = []
    for index, row in enumerate(rows):
        true = {k[5:]: v[index].double() for k, v in mocks.items() if k.startswith("true_")}
        draws = {name: true[name].expand(500) for name in LensConstraints.USES[:7]}
        pulls = torch.from_numpy(noise.normal(size=500))
        draws["gamma"] = mean + gain * (measured[index] - mean) + gain**0.5 * slope_error * pulls
        if timed:
            sheet = (1 - true["kappa_ext"]) * true.get("lambda", 1.0)
            model = true["ddt"] * sheet * (true["gamma"] - 1) / (draws["gamma"] - 1)
            draws["ddt_model"] = model * (1 + 0.01 * noise.normal())
            draws["ddt_model_err"] = 0.01 * model
        distance = Distance.of_lens(row, draws) if timed else None
        lenses.append(LensConstraints(row | {"name": str(index)}, distance, draws, prior))
    return lenses, measured


def fit(lenses, slope=FLAT.gamma, **settings):
    return fit_jointly(lenses, JointPrior(**settings), slope, Random(0, "test"), 400)


def pull(posterior, name, truth):
    return (posterior.summary[name]["median"] - truth) / posterior.sigma(name)


@pytest.mark.parametrize("prior", [FLAT, NARROW])
def test_the_slopes_population_is_the_analytic_one_whatever_prior_the_lenses_had(prior):
    lenses, measured = survey(100, prior, timed=False, truth=STEEP)
    posterior = fit(lenses)
    mean, scatter = np.meshgrid(np.linspace(2.0, 2.3, 300), np.linspace(0, 0.2, 200))
    density = norm.logpdf(measured, mean[..., None], np.hypot(scatter, 0.08)[..., None]).sum(-1)
    for name, grid in (("mu_slope", mean), ("sigma_slope", scatter)):
        shares, weights = [0.16, 0.5, 0.84], np.exp(density - density.max())
        low, median, high = np.quantile(grid, shares, weights=weights, method="inverted_cdf")
        assert abs(pull(posterior, name, median)) < 0.35
        assert posterior.sigma(name) == pytest.approx((high - low) / 2, rel=0.2)


def test_inferring_the_slopes_removes_the_bias_of_a_wrong_prior():
    lenses = survey(200, NARROW, truth=STEEP)[0]
    assert pull(fit(lenses, NARROW.gamma, population=()), "h0", 70) < -4
    assert abs(pull(fit(lenses), "h0", 70)) < 2.5


def test_a_fixed_population_replaces_the_prior_that_lenses_were_fitted_with():
    lenses = survey(100, NARROW, truth=STEEP)[0]
    assert abs(pull(fit(lenses, Normal(normal=(2.15, 0.05)), population=()), "h0", 70)) < 2.5


def test_dispersions_show_a_mass_sheet_and_lenses_without_delays_help():
    universe = {"mu_lambda": 0.9, "sigma_v_err": 0.05, "slope_error": 0.03}
    quasars, galaxies = survey(40, **universe)[0], survey(200, seed=1, timed=False, **universe)[0]
    known = {"mu_anisotropy": 0.0, "sigma_anisotropy": 0.0}
    alone, helped = fit(quasars, **known), fit(quasars + galaxies, **known)
    assert alone.summary["h0_power_law"]["median"] == pytest.approx(70 / 0.9, rel=0.02)
    for posterior in (alone, helped):
        assert abs(pull(posterior, "h0", 70)) < 2.5
        assert abs(pull(posterior, "mu_lambda", 0.9)) < 2.5
    assert alone.sigma("mu_lambda") == pytest.approx(0.9 * 2 * 0.05 / 40**0.5, rel=0.3)
    assert helped.sigma("h0") < 0.65 * alone.sigma("h0")


def test_a_wide_scatter_of_sheets_is_recovered_from_precise_lenses():
    """A dispersion is then far from linear in the sheet."""
    universe = {"mu_lambda": 0.8, "sigma_lambda": 0.25, "sigma_v_err": 0.02, "slope_error": 0.01}
    known = {"mu_anisotropy": 0.0, "sigma_anisotropy": 0.0, "population": ()}
    posterior = fit(survey(100, **universe)[0], **known)
    assert posterior.sigma("h0") < 0.5
    for name, truth in (("h0", 70), ("mu_lambda", 0.8), ("sigma_lambda", 0.25)):
        assert abs(pull(posterior, name, truth)) < 2.5


def test_the_optional_populations_are_those_of_the_mocks():
    lenses = survey(150, timed=False)[0]
    posterior = fit(lenses, population=("theta_e", "ellipticity", "shear"))
    assert abs(pull(posterior, "mu_theta_e", 1.1)) < 3
    assert abs(pull(posterior, "sigma_theta_e", 0.1)) < 3
    assert posterior.summary["mu_shear"]["median"] == pytest.approx(0.023, abs=0.006)
    assert posterior.summary["mu_ellipticity"]["median"] == pytest.approx(0.18, abs=0.035)


def test_a_published_distance_joins_fitted_lenses():
    lenses = survey(5)[0]
    near, far = FlatLambdaCDM(70, 0.3).comoving_distance([0.6, 2.0]).value
    at_70 = near * far / (far - near)
    values = {"name": "published", "z_lens": 0.6, "z_source": 2.0}
    distance = Distance.from_percentiles(0.6, 2.0, at_70, 20, 20)
    published = LensConstraints(values, distance, published=Published(distance))
    posterior = fit([*lenses, published])
    assert posterior.summary["h0"]["median"] == pytest.approx(70, abs=0.6)
    assert posterior.sigma("h0") == pytest.approx(70 * 20 / at_70, rel=0.2)


def test_a_population_far_from_the_draws_is_refused():
    with pytest.raises(TooFewDraws) as error:
        fit(survey(30, slope_error=0.03)[0], mu_slope=2.45, sigma_slope=0.005)
    assert len(error.value.lenses) > 15
