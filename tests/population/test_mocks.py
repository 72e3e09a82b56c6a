import h5py
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from sbi_lens.analyses.catalogues.config import Config
from sbi_lens.inference.priors import Prior
from sbi_lens.population.lenses import physical
from sbi_lens.population.mocks import replicate
from sbi_lens.population.model import Slopes
from sbi_lens.population.truth import fit_gnfw, true_galaxies, true_hyper
from sbi_lens.runtime.random import Random
from sbi_lens.runtime.simulator import failed, simulate_rows


@given(st.floats(-7, 7), st.floats(0.02, 0.5), st.sampled_from([0.8, 1.8]), st.floats(0.001, 0.999))
def test_slopes_are_a_truncated_gaussian(overshoot, sigma, limit, share):
    mean = limit + overshoot * sigma
    low, high = (0.8 - mean) / sigma, (1.8 - mean) / sigma
    if max(low, -high) > 8:
        return
    inside = (
        stats.norm.sf(low) - stats.norm.sf(high)
        if low > 0
        else stats.norm.cdf(high) - stats.norm.cdf(low)
    )
    single = Slopes(torch.tensor([mean]), torch.tensor([sigma]), (0.8, 1.8))
    assert single.share_inside().item() == pytest.approx(inside, rel=1e-3)
    mean_, sigma_, share_ = torch.tensor([[mean], [sigma], [share]], dtype=torch.float64)
    found = stats.truncnorm(low, high, mean, sigma).cdf(
        Slopes(mean_, sigma_, (0.8, 1.8)).quantile(share_).item()
    )
    assert min(abs(found - share), abs(1 - found - share)) < 1e-4


def test_mocks_follow_their_population_and_noise(quick, survey):
    mocks, simulator = survey(100_000), quick.simulator("survey")
    hyper = Prior(dict(simulator.hyper)).complete(mocks)
    galaxies = true_galaxies(simulator, mocks)
    mean_mdm = simulator.model.halo_means(hyper, galaxies["log_mstar_sps"], galaxies["log_reff"])[0]
    for pulls in [
        (galaxies["log_mstar_sps"] - 11.4) / 0.3,
        galaxies["size_excess"] / 0.15,
        (galaxies["log_mdm5"] - mean_mdm) / 0.06,
        (mocks["log_mstar"] - mocks["true_log_mstar"] + 0.1) / 0.15,
        (mocks["radial_mag_ratio"] - mocks["true_radial_mag_ratio"]) / 0.05,
    ]:
        assert stats.kstest(pulls, "norm").pvalue > 1e-3
    assert stats.kstest((mocks["true_beta"] / mocks["true_beta_max"]) ** 2, "uniform").pvalue > 1e-3
    assert stats.ks_2samp(mocks["theta_1"][:10_000], mocks["theta_1"][-10_000:]).pvalue > 1e-3
    assert not failed(mocks).any()


def test_training_and_survey_share_no_draws(quick):
    training = quick.simulator("survey").model_copy(update={"purpose": "training"})
    a, b = (
        simulate_rows(s, 0, 0, 10_000)["log_mstar"] for s in (training, quick.simulator("survey"))
    )
    assert abs(np.corrcoef(a, b)[0, 1]) < 0.04


def test_sources_are_drawn_behind_their_lens():
    config = Config(survey={"z_lens": {"uniform": [0.1, 1.5]}, "z_source": {"normal": [1, 0.7]}})
    mocks = simulate_rows(config.simulator("survey"), 0, 0, 10_000)
    assert (mocks["z_source"] - mocks["z_lens"]).min() > 0.049


def test_fresh_mocks_resemble_the_published_one(reference, paper):
    mocks = simulate_rows(paper.simulator("survey"), 0, 0, 30_000)
    with h5py.File(reference / "sonnenfeld2021/contrmock_0_pop.hdf5") as file:
        pairs = {"true_theta_e": "tein", "true_log_mdm5": "lmdm5", "radial_mag_ratio": "rmur_obs"}
        for ours, theirs in pairs.items():
            assert stats.ks_2samp(mocks[ours], file[theirs][()]).pvalue > 0.01


def test_gnfw_fits_give_the_published_slopes_and_true_values(reference, paper):
    with h5py.File(reference / "sonnenfeld2021/contrmock_0_pop.hdf5") as file:
        mock = {
            name: torch.tensor(values[()], dtype=torch.float32) for name, values in file.items()
        }
    galaxies = {
        "log_m200": mock["lm200"],
        "log_mstar": mock["lmstar"],
        "log_reff": mock["lreff"],
        "log_mdm5": mock["lmdm5"],
        "log_mstar_sps": mock["lmsps_true"],
        "size_excess": mock["lreff"] - 1 - 0.8 * (mock["lmsps_true"] - 11.5),
        "z_lens": torch.full((1000,), 0.4),
    }
    simulator = paper.simulator("survey")
    fits = fit_gnfw(simulator.model, simulator.contraction, galaxies)
    assert (fits["gamma_dm"] - mock["gammadm_fixedrs"]).abs().max() < 0.005
    assert (fits["gamma_gnfw"] - mock["gammadm_gnfw"]).abs().max() < 0.005
    assert (fits["rs_gnfw"] / mock["rs_gnfw"] - 1).abs().max() < 0.02

    table_2 = {"mu_dm": 11.05, "beta_dm": 0.60, "xi_dm": -0.21, "sigma_dm": 0.06}
    table_2 |= {"mu_gamma": 1.47, "beta_gamma": -0.41, "xi_gamma": -0.34, "sigma_gamma": 0.06}
    table_1 = {"mu_dm": 10.99, "sigma_dm": 0.19, "mu_gamma": 1.51, "sigma_gamma": 0.14}
    for model, published in ("extended", table_2), ("base", table_1):
        truth = true_hyper(simulator, galaxies | fits, model)
        assert {name: truth[name] for name in published} == pytest.approx(published, abs=0.01)


def test_the_population_as_seen_matches_mocks_with_noisy_sizes_and_scattered_masses():
    truth = {"sigma_alpha": 0.12, "xi_dm": -0.8, "sigma_dm": 0.03, "log_rs_ratio": -0.3}
    config = Config(model={"log_r_eff_err": 0.12, "theta_err": 0.02}, survey={"truth": truth})
    simulator, model = config.simulator("survey"), config.model
    mocks = simulate_rows(simulator, 0, 0, 30_000)
    lenses = physical(mocks, model)
    hyper = Prior(dict(simulator.hyper)).complete({"ring": lenses["ring"]})
    seen = model.given_noisy_light(hyper, lenses)
    excess = mocks["true_log_mstar"] - seen["mu_mstar"]
    halo = mocks["true_log_mdm5"] - seen["mu_dm"] - seen["trend_dm"] * excess
    pulls = torch.stack([excess / seen["sigma_mstar"], halo / seen["sigma_dm"]])
    torch.testing.assert_close(pulls @ pulls.T / 30_000, torch.eye(2), rtol=0, atol=0.03)
    assert seen["light_chi2"].mean().item() == pytest.approx(2, abs=0.05)

    again = replicate(model, hyper, lenses, Random(1, "test"), 1.0)
    for name in ("half_separation", "asymmetry", "ratio"):
        assert stats.ks_2samp(again[name], lenses[name], nan_policy="omit").pvalue > 0.001
