import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from sbi_lens.analyses.catalogues.config import Config
from sbi_lens.inference.laplace import with_gradient
from sbi_lens.inference.priors import Prior
from sbi_lens.io.catalogue import read_catalogue
from sbi_lens.population.exact import CoarseLikelihood, ExactLikelihood
from sbi_lens.population.individual import lens_posteriors
from sbi_lens.population.lenses import physical
from sbi_lens.population.mocks import replicate
from sbi_lens.population.model import HyperPrior, Model
from sbi_lens.population.nodes import Nodes
from sbi_lens.runtime.columns import take
from sbi_lens.runtime.devices import CPU
from sbi_lens.runtime.random import Random
from sbi_lens.runtime.simulator import simulate_rows

NAMES = list(HyperPrior().model_dump())
LIGHT = (11.4, 0.3, 1.0, 0.8, 0.15)
POINTS = {
    "point_a": (11.05, 0.57, -0.13, 0.065, 1.46, -0.25, -0.3, 0.055, 0.1, *LIGHT),
    "point_b": (10.95, 0, 0, 0.2, 1.35, 0, 0, 0.03, 0.13, *LIGHT),
}


def rows(values):
    named = dict(zip(NAMES, torch.tensor(np.atleast_2d(values)).T, strict=True))
    return Prior({"sigma_alpha": 0.0, "log_rs_ratio": 0.0}).complete(named)


def per_lens(lenses, model, lensing, hyper, refinement=0):
    coarse = CoarseLikelihood(Nodes(lenses, model, lensing))
    return ExactLikelihood(coarse, hyper, 0.005, refinement).per_lens(hyper).numpy()


def score_pulls(lenses, simulator, lensing):
    """The mean gradient at the truth, over its error, for each hyper-parameter."""
    truth, steps = np.array(list(simulator.hyper.model_dump().values())), 0.002 * np.eye(len(NAMES))
    values = per_lens(
        lenses, simulator.model, lensing, rows(np.vstack([truth + steps, truth - steps]))
    )
    scores = np.subtract(*np.split(values, 2))
    return scores.mean(1) / scores.std(1) * np.sqrt(scores.shape[1])


@pytest.mark.parametrize("point", POINTS)
def test_each_lens_matches_the_reference(reference, paper, point):
    catalogue = read_catalogue(reference / "sonnenfeld2021/catalogue.csv").columns(CPU)
    found = per_lens(
        physical(catalogue, paper.model), paper.model, "positions", rows(POINTS[point])
    )
    errors = np.abs(found[0] - pd.read_csv(reference / "sonnenfeld2021/log_likelihoods.csv")[point])
    assert np.percentile(errors, 90) < 0.001
    assert np.percentile(errors, 99) < 0.005
    assert errors.max() < 0.02


@pytest.mark.slow
def test_it_matches_the_spline_method(quick, survey):
    baseline = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/spline_baseline.py"))
    halos = [baseline["halo_splines"](slope) for slope in baseline["SLOPES"]]
    mocks, hyper = survey(2), dict(zip(NAMES, POINTS["point_a"], strict=True))
    table = pd.DataFrame({name: values.double().numpy() for name, values in mocks.items()})
    expected = [
        baseline["log_likelihood"](baseline["lens_grid"](row, halos), hyper)
        for row in table.itertuples()
    ]
    found = per_lens(
        physical(mocks, quick.model), quick.model, "positions", rows(POINTS["point_a"])
    )
    assert found[0] == pytest.approx(expected, abs=0.02)  # its search for beta_max is coarse


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"min_magnification": 3.0, "log_mstar_err": 0.03, "radial_mag_ratio_err": 0.01},
        {"truth": {"mu_gamma": 0.85, "sigma_gamma": 0.2, "sigma_dm": 0.25, "mu_dm": 10.7}},
    ],
)
def test_the_likelihood_is_the_simulators_density(settings):
    """Only then is its mean gradient zero at the truth, scatters' normalisations included."""
    limit = settings.get("min_magnification", 1.0)
    survey = {"z_lens": {"uniform": [0.1, 0.9]}, "z_source": {"uniform": [1, 3]}} | settings
    simulator = Config(model={"min_magnification": limit}, survey=survey).simulator("survey")
    lenses = physical(simulate_rows(simulator, 3, 0, 3000), simulator.model)
    lenses["ratio"][::3] = lenses["ratio_err"][::3] = torch.nan
    assert np.abs(score_pulls(lenses, simulator, "positions")).max() < 3.5


def test_einstein_radii_alone_are_exact(quick, survey):
    mocks = survey(5000)
    mocks = {k: v for k, v in mocks.items() if not k.startswith("theta")} | {
        "theta_e": mocks["true_theta_e"]
    }
    pulls = score_pulls(physical(mocks, quick.model), quick.simulator("survey"), "einstein-radius")
    assert np.abs(pulls).max() < 3.5


@pytest.mark.parametrize("slopes", [(0.8, 1.8), (0.3, 1.95), (0.99, 1.01)])
def test_the_slope_in_closed_form_is_the_grids_anywhere_in_the_prior(
    paper, survey, slopes, monkeypatch
):
    model, prior = Model(slope_range=slopes), Config().prior.for_model("extended")
    mocks = {k: v for k, v in survey(30).items() if not k.startswith(("theta", "radial"))}
    lenses = physical(mocks | {"theta_e": mocks["true_theta_e"]}, model)
    hyper = paper.prior.for_model("extended").sample(Random(0, "test"), 24)
    closed, finer = (per_lens(lenses, model, "einstein-radius", hyper, n) for n in (0, 1))
    with monkeypatch.context() as patch:
        patch.setattr("sbi_lens.population.exact.only_rings", lambda nodes: False)
        grid = per_lens(lenses, model, "einstein-radius", hyper, 1)
    assert 0 < np.percentile(np.abs(closed - grid)[grid > -10], 90) < 0.005
    assert np.percentile(np.abs(finer - grid)[grid > -10], 90) < 0.002

    latent = Random(0, "far").normal(40, len(prior.free)).double()
    coarse = CoarseLikelihood(Nodes(lenses, model, "einstein-radius"))
    likelihood = ExactLikelihood(coarse, prior.from_normal(latent), 0.01)
    assert all(np.isfinite(part).all() for part in with_gradient(likelihood, prior, latent.numpy()))


def test_half_separations_are_exact_where_asymmetry_says_nothing(quick, survey):
    simulator, lenses = quick.simulator("survey"), physical(survey(5000), quick.model)
    lenses["asymmetry"] = torch.linspace(0.05, 0.45, 5000)
    hyper = Prior(dict(simulator.hyper)).complete({"ring": lenses["ring"]})
    lenses = replicate(quick.model, hyper, lenses, Random(0, "test"), None)
    assert np.abs(score_pulls(lenses, simulator, "half-separation")).max() < 3.5


@pytest.mark.parametrize("lensing", ["positions", "half-separation"])
def test_finer_grids_change_nothing_anywhere_in_the_prior(paper, survey, lensing):
    lenses = physical(survey(30), paper.model)
    hyper = paper.prior.for_model("extended").sample(Random(0, "test"), 24)
    coarse, fine = (
        per_lens(lenses, paper.model, lensing, hyper, refinement) for refinement in (0, 1)
    )
    plausible = fine > -20
    assert np.percentile(np.abs(coarse - fine)[plausible], 95) < 0.005


def test_lenses_do_not_affect_each_other(quick, survey):
    lenses, hyper = physical(survey(200), quick.model), rows(POINTS["point_a"])
    order = Random(0, "test").permutation(200)
    whole = per_lens(lenses, quick.model, "positions", hyper)[0]
    for chosen in order, order[:1], order.repeat(2):
        found = per_lens(take(lenses, chosen), quick.model, "positions", hyper)[0]
        assert found == pytest.approx(whole[chosen.numpy()], abs=1e-4)


def test_lens_posteriors_cover_the_truth(quick, survey):
    mocks, truth = (
        survey(2000),
        list(quick.simulator("survey").hyper.model_dump().values()),
    )
    found = lens_posteriors(
        CoarseLikelihood(Nodes(physical(mocks, quick.model), quick.model, "positions")), rows(truth)
    )
    for ours, true in (
        ("log_mstar_true", "log_mstar"),
        ("log_mdm5", "log_mdm5"),
        ("gamma_dm", "gamma_dm"),
    ):
        pulls = (found[ours] - mocks[f"true_{true}"]) / found[f"{ours}_err"]
        assert pulls.median().abs() < 0.08
        assert (pulls.abs() < 1).float().mean() == pytest.approx(0.68, abs=0.04)
    assert found["tension"].max() < 6
