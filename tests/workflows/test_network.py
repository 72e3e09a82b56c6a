"""`fit images --method neural`."""

import numpy as np
import pandas as pd
import pytest
import torch
from astropy.io import fits
from fits_cutouts import save_cutouts
from hypothesis import given
from hypothesis import strategies as st

import sbi_lens
from sbi_lens import InputError
from sbi_lens.analyses.estimators import estimator_path
from sbi_lens.cosmography.hierarchy import SHARED_BY
from sbi_lens.cosmography.hyper import JointPrior
from sbi_lens.cosmography.joint_fit import fit_jointly
from sbi_lens.imaging.model.scene import solve
from sbi_lens.imaging.network.marks import mock_marks
from sbi_lens.imaging.network.posterior import NetworkFitter
from sbi_lens.imaging.network.stamps import mock_stamps
from sbi_lens.imaging.network.view import View
from sbi_lens.runtime.random import Random
from sbi_lens.runtime.simulator import simulate_rows


def fit(source, out, **options):
    return sbi_lens.fit_images(source, out=out, method="neural", workers=0, **options)


def pulls(result, truth, name):
    return ((result.lenses[name] - truth[f"true_{name}"]) / result.lenses[f"{name}_err"]).dropna()


@pytest.fixture(scope="module")
def quasars(park, tmp_path_factory):
    folder = tmp_path_factory.mktemp("quasars")
    store = sbi_lens.simulate(park, 300, out=folder / "mocks", seed=60)
    return store, fit(store.path, folder / "fit", config=park)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Four galaxy lenses, of which the last shows only noise."""
    folder = tmp_path_factory.mktemp("files")
    store = sbi_lens.simulate("galaxies", 4, out=folder / "mocks", seed=3)
    table = pd.DataFrame(save_cutouts(store.path, folder, "lens"))
    with fits.open(table["image"][3], mode="update") as hdus:
        sigma = fits.getdata(table["noise"][3])
        hdus[0].data = sigma * np.random.default_rng(0).normal(size=sigma.shape)
    return table


@given(st.floats(-3, 3), st.sampled_from([-1.0, 1.0]), st.floats(0.3, 3))
def test_a_view_moves_a_lens_and_its_images_alike(park, angle, hand, zoom):
    scene = {k: v[None].double() for k, v in park.prior.sample(Random(0, ""), 1).items()}
    fields = (0.3 - 0.2j, zoom, np.exp(1j * angle), hand, 1.5)
    view = View(*(torch.tensor(np.array([[field]])) for field in fields))
    moved = view.from_network(scene)
    before, after = (solve({k: v[0] for k, v in s.items()})[0][0, :2] for s in (scene, moved))
    expected = view.origin + zoom * view.turn * torch.complex(before.real, hand * before.imag)
    assert (after - expected).abs().max() < 1e-6
    for name, values in view.to_network(moved).items():
        assert values == pytest.approx(scene[name], abs=1e-9)


def test_quasars_have_right_errors_and_give_h0(quasars):
    store, result = quasars
    truth = {name: values.numpy() for name, values in store.read().items()}
    assert result.summary["n_lenses_ok"] >= 290
    for name in ("theta_e", "gamma", "e1", "gamma2"):
        assert 0.7 < np.sqrt(np.mean(pulls(result, truth, name) ** 2)) < 1.25
    assert 0.6 < result.summary["metrics"]["goodness"] < 1.4
    assert abs(result.parameters["h0"]["median"] - 70) < 3 * result.posterior.sigma("h0") < 2


def test_the_error_that_lenses_share_does_not_average_down(quasars, park):
    lenses = [lens for lens in quasars[1].constraints() if lens.distance]
    few, many = (
        fit_jointly(lenses * n, JointPrior(population=()), park.prior.gamma, Random(0, "")).sigma(
            "h0"
        )
        for n in (1, 10)
    )
    n, worth = len(lenses), SHARED_BY["distances"]
    assert many / few == pytest.approx(
        ((1 / (10 * n) + 1 / worth) / (1 / n + 1 / worth)) ** 0.5, rel=0.1
    )
    assert quasars[1].posterior.sigma("h0") < few / 2  # whose config knows its lenses


def test_a_lens_has_draws_a_model_and_a_picture(quasars):
    result = sbi_lens.load_result(quasars[1].path)
    row = result.lenses.query("status == 'ok'").iloc[0]
    draws = result.draws(row["name"])
    assert draws["gamma"].std() == pytest.approx(row["gamma_err"], rel=0.15)
    assert np.median(draws["ddt_model"]) == pytest.approx(row["ddt"], rel=0.01)
    mass = result.lenstronomy(row["name"])["kwargs_params"]["kwargs_lens"][0]
    assert mass["theta_E"] == pytest.approx(row["theta_e"], abs=0.01)
    assert result.pictures(row["name"])[0].curves("critical")


def test_a_blinded_fit_hides_its_distances_and_gives_them_back(park, quasars, tmp_path):
    store, seen = quasars
    hidden = fit(store.path, tmp_path, config=park, blind=True)
    name = seen.lenses.query("status == 'ok'")["name"].iloc[0]
    assert "ddt_model" not in hidden.draws(name)
    assert not any(b"distance." in file.read_bytes() for file in (tmp_path / "network").iterdir())
    assert sbi_lens.unblind(tmp_path).parameters == seen.parameters
    assert "ddt_model" in sbi_lens.load_result(tmp_path).draws(name)


def test_realistic_lenses_of_another_telescope_have_right_radii(tmp_path):
    store = sbi_lens.simulate("realistic", 120, out=tmp_path / "mocks", seed=2)
    result = fit(store.path, tmp_path / "fit", config="realistic")
    found = pulls(result, {k: v.numpy() for k, v in store.read().items()}, "theta_e")
    assert len(found) > 90
    assert np.mean(abs(found) < 1.96) > 0.87


def test_results_turn_with_the_wcs(files, tmp_path):
    turned = files.head(1).copy()
    for part in ("image", "noise"):
        pixels = fits.getdata(turned[part][0])
        cards = {
            "CTYPE1": "RA---TAN",
            "CTYPE2": "DEC--TAN",
            "CRVAL1": 10,
            "CRVAL2": 0,
            "RADESYS": "ICRS",
        }
        step = turned["pixel_scale"][0] / 3600
        cards |= {"CD1_1": 0, "CD1_2": step, "CD2_1": step, "CD2_2": 0}
        fits.writeto(tmp_path / f"{part}.fits", pixels.T, fits.Header(cards))
        turned[part] = str(tmp_path / f"{part}.fits")
    both = fit(pd.concat([files.head(1), turned.assign(name="turned")]), tmp_path / "fit").lenses
    for name in ("theta_e", "e1", "e2", "gamma1"):
        assert abs(both[name][0] - both[name][1]) < 0.5 * both[f"{name}_err"][0]


def test_flagged_and_named_lenses_are_refined_into_the_same_folder(files, tmp_path):
    table = pd.concat([files, files.head(1).assign(name="lost", image="absent.fits")])
    first = fit(table, tmp_path).lenses
    assert (first["status"] == "ok").tolist() == [True] * 3 + [False] * 2
    assert first["status"][4].startswith("unreadable")
    again = fit(table, tmp_path, refine=["flagged", files["name"][1].upper()]).lenses
    assert again["method"].tolist() == ["neural", "refined", "neural", "refined", "refined"]
    assert again["theta_e"][[0, 2]].equals(first["theta_e"][[0, 2]])
    assert again["theta_e"][1] == pytest.approx(
        first["theta_e"][1], abs=3 * first["theta_e_err"][1]
    )
    moved = fit(table[::-1], tmp_path).lenses
    assert moved.loc[3, ["method", "theta_e"]].tolist() == ["refined", again["theta_e"][1]]
    with pytest.raises(InputError, match="there is no lens"):
        fit(table, tmp_path, refine="nobody")
    with pytest.raises(InputError, match="another catalogue"):
        fit(files.head(1).assign(name="other"), tmp_path)


@pytest.mark.parametrize("name", ["slacs-images", "dinos"])
def test_real_lenses(name, reference, tmp_path):
    lenses = fit(reference / name / "catalogue.csv", tmp_path).lenses
    both = lenses.merge(
        pd.read_csv(reference / name / "published.csv"), on="name", suffixes=("", "_true")
    )
    miss, ok = (both["theta_e"] - both["theta_e_true"]).abs(), both["status"] == "ok"
    assert (miss < 0.1 * both["theta_e_true"]).mean() >= 0.75
    assert ok.mean() >= 2 / 3
    assert (miss < 1.96 * both["theta_e_err"])[ok].mean() >= 0.85
    assert (both["theta_e_err"] / both["theta_e"])[ok].median() <= 0.1


def test_a_cusp_is_right_or_flagged(park, tmp_path):
    store = sbi_lens.simulate(park, 125, out=tmp_path / "mocks", seed=0)
    cusp = fit(store.path, tmp_path / "fit", config=park).lenses.iloc[124]
    assert cusp["status"] != "ok" or cusp["theta_e"] == pytest.approx(1.101, abs=0.02)


def test_bright_images_do_not_pull_the_network_off_the_lens(park, tmp_path):
    store = sbi_lens.simulate(park, 170, out=tmp_path / "mocks", seed=7)
    lenses = fit(store.path, tmp_path / "fit", config=park).lenses
    assert (lenses["status"] == "ok").all()
    for name, true in store.columns(["true_center_x", "true_center_y"]).items():
        assert np.abs(lenses[name.removeprefix("true_")] - true.numpy()).max() < 0.02


def test_a_lens_with_no_positions_is_found_or_flagged(park):
    simulator = park.simulator("survey")
    mocks = simulate_rows(simulator, 7, 0, 400)
    marks = mock_marks(simulator, mocks)
    marks = marks | {"position": marks["position"] * np.nan, "delays": 0 * marks["delays"]}
    network = sbi_lens.load_estimator(estimator_path(None, "images"))
    fits = NetworkFitter(network, park.prior, park.model)(mock_stamps(simulator, mocks), marks)
    ok = torch.tensor([status == "ok" for status in fits.statuses])
    assert ok.sum() > 390
    assert (fits.draws["center_x"].mean(1) - mocks["true_center_x"])[ok].abs().max() < 0.05
