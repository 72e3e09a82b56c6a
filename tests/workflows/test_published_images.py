"""The benchmark of Park et al. on fresh mocks, and other people's images with default settings."""

import pandas as pd
import pytest

import sbi_lens


@pytest.mark.slow
def test_200_lenses_give_h0_near_the_information_limit(park, tmp_path):
    store = sbi_lens.simulate(park, out=tmp_path / "mocks", seed=200)
    result = sbi_lens.fit_images(store.path, out=tmp_path / "fit", config=park, workers=0)
    metrics, sigma = result.summary["metrics"], result.posterior.sigma("h0")
    assert result.summary["n_lenses_ok"] >= 198
    assert metrics["median_precision"] <= 0.042
    assert 0.75 < metrics["goodness"] < 1.3
    assert sigma / 70 <= 0.003
    assert abs(result.parameters["h0"]["median"] - 70) < 3 * sigma


@pytest.mark.slow
def test_25_lenses_give_h0_near_the_information_limit(park, tmp_path):
    store = sbi_lens.simulate(park, 25, out=tmp_path / "mocks", seed=200)
    result = sbi_lens.fit_images(store.path, out=tmp_path / "fit", config=park, workers=0)
    assert result.summary["n_lenses_ok"] == 25
    assert result.summary["metrics"]["median_precision"] <= 0.05
    assert abs(result.parameters["h0"]["median"] - 70) < 3 * result.posterior.sigma("h0") < 2.1


@pytest.mark.slow
def test_ding2021(reference, tmp_path):
    catalogue = reference / "ding2021/catalogue.csv"
    result = sbi_lens.fit_images(catalogue, out=tmp_path, omega_m=0.27, true_h0=73.907, workers=0)
    metrics = result.summary["metrics"]
    assert result.summary["n_lenses_ok"] >= 23
    assert abs(metrics["accuracy"]) <= 0.015
    assert metrics["precision"] <= 0.04
    assert metrics["goodness"] <= 1.6


@pytest.mark.slow
def test_the_challenges_quad_and_double(reference, tmp_path):
    catalogue = reference / "tdlmc-rung0/catalogue.csv"
    lenses = sbi_lens.fit_images(catalogue, out=tmp_path, omega_m=0.27).lenses
    truth = pd.read_csv(reference / "tdlmc-rung0/truth.csv")
    assert lenses["n_images"].tolist() == [4, 2]
    assert ((lenses["h0"] - truth["h0"]).abs() < 2.5 * lenses["h0_err"]).all()


@pytest.mark.slow
def test_a_real_lens_with_satellites_is_right_or_flagged(reference, tmp_path):
    lens = sbi_lens.fit_images(reference / "desj0408/catalogue.csv", out=tmp_path).lenses.iloc[0]
    assert lens["status"].startswith("poor fit") or lens["theta_e"] == pytest.approx(1.92, abs=0.1)
