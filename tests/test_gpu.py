"""Every path on a GPU gives what it gives on the CPU. Without a GPU, a stand-in takes its place."""

import numpy as np
import pandas as pd
import pytest
import torch
from fits_cutouts import save_files
from pretend_gpu import PretendGpu
from realistic_arcs import ZERO_POINT, Lens

import sbi_lens

DEVICES = ("cpu", "cuda")
REAL = torch.cuda.is_available()
needs_real_gpu = pytest.mark.skipif(not REAL, reason="there is no GPU")


@pytest.fixture(autouse=True)
def gpu(monkeypatch):
    if REAL:
        yield
        return
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with PretendGpu():
        yield


def assert_alike(on_cpu, on_gpu):
    for name, found in on_cpu.parameters.items():
        shift = on_gpu.parameters[name]["median"] - found["median"]
        assert abs(shift) < 0.6 * on_cpu.posterior.sigma(name)


def assert_lenses_alike(table, folder, **options):
    fits = [sbi_lens.fit_images(table, out=folder / d, device=d, **options) for d in DEVICES]
    on_cpu, on_gpu = (fit.lenses for fit in fits)
    assert on_gpu["status"].equals(on_cpu["status"])
    assert (on_gpu["status"] == "ok").any()
    for name in ("theta_e", "gamma"):
        assert not ((on_gpu[name] - on_cpu[name]).abs() > on_cpu[f"{name}_err"]).any()
    assert_alike(*fits)


@pytest.mark.parametrize("config", ["sonnenfeld2021", "quickstart", "mass-sheet", "galaxies"])
def test_simulation(config, tmp_path):
    stores = [sbi_lens.simulate(config, 200, out=tmp_path / d, device=d) for d in DEVICES]
    on_cpu, on_gpu = (store.read() for store in stores)
    for name, values in on_cpu.items():
        assert np.isclose(values, on_gpu[name], rtol=1e-3, atol=1e-4, equal_nan=True).mean() > 0.98


@needs_real_gpu
def test_dask_workers_share_a_gpu(tmp_path):
    options = {"device": "cuda", "n": 20_000}
    stores = [
        sbi_lens.simulate("park2021", out=tmp_path / str(n), workers=n, **options) for n in (0, 2)
    ]
    alone, spread = (store.read()["noise_free"] for store in stores)
    assert np.allclose(alone, spread, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("stored", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("config", ["quickstart", "park2021"])
def test_training(config, stored, tmp_path):
    settings = sbi_lens.load_config(config, training={"n_lenses": 1024, "epochs": 1, "width": 48})
    store = None
    if stored:
        store = sbi_lens.simulate(settings, 2048, out=tmp_path / "mocks", purpose="training").path
    losses = []
    for device in DEVICES:
        file = sbi_lens.train(settings, store, out=tmp_path / device, device=device).path
        losses.append(sbi_lens.load_estimator(file).provenance["held_out_loss"])
    assert losses[1] == pytest.approx(losses[0], rel=0.05)


def test_a_users_simulator_is_learnt_and_calibrated(tmp_path):
    config = sbi_lens.CustomConfig(
        simulator={
            "function": lambda true, rng: {"x": true["a"] + 0.1 * rng.normal(size=len(true["a"]))},
            "batched": True,
        },
        prior={"a": {"normal": (0, 1)}},
        training={"n_lenses": 4000, "epochs": 6, "width": 32},
        calibration={"surveys": 30},
    )
    sbi_lens.run(config, out=tmp_path, device="cuda")
    posterior = sbi_lens.load_estimator(tmp_path / "estimator.safetensors").posterior({"x": 0.5})
    assert posterior.summary["a"]["median"] == pytest.approx(0.495, abs=0.05)


@pytest.mark.parametrize("stated", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize("method", [pytest.param("exact", marks=pytest.mark.slow), "neural"])
def test_population_fits(quick, method, stated, tmp_path):
    store = sbi_lens.simulate(quick, 40, out=tmp_path / "mocks", purpose="survey").path
    options = {"config": quick if stated else None, "method": method, "model": "base"}
    assert_alike(
        *(sbi_lens.fit_population(store, out=tmp_path / d, device=d, **options) for d in DEVICES)
    )


def test_a_population_of_einstein_radii(quick, survey, tmp_path):
    mocks = {name: values.numpy() for name, values in survey(40).items()}
    names = ["z_lens", "z_source", "log_mstar", "log_mstar_err", "r_eff"]
    table = pd.DataFrame(mocks)[names].assign(theta_e=mocks["true_theta_e"])
    options = {"config": quick, "model": "base"}
    assert_alike(
        *(sbi_lens.fit_population(table, out=tmp_path / d, device=d, **options) for d in DEVICES)
    )


@pytest.mark.slow
@pytest.mark.parametrize("method", ["exact", "neural"])
@pytest.mark.parametrize("mass", ["gnfw", "contracted"])
def test_a_population_with_a_selection(mass, method, tmp_path):
    survey = {"gamma_err": 0.1, "z_lens_err": 0.01}
    parts = {"model": {"mass": mass}, "survey": survey, "sampling": {"effective_draws": 200}}
    config = sbi_lens.load_config("selection-calibration", **parts)
    store = sbi_lens.simulate(config, 40, out=tmp_path / "mocks", device="cuda").path
    options = {"config": config, "method": method, "model": "base"}
    assert_alike(
        *(sbi_lens.fit_population(store, out=tmp_path / d, device=d, **options) for d in DEVICES)
    )


@pytest.mark.parametrize("method", ["refined", "neural"])
@pytest.mark.parametrize("config", [pytest.param("mass-sheet", marks=pytest.mark.slow), "galaxies"])
def test_lens_fits(config, method, tmp_path):
    store = sbi_lens.simulate(config, 3, out=tmp_path / "mocks").path
    assert_lenses_alike(store, tmp_path, config=config, method=method)


@pytest.mark.slow
def test_a_quasar_from_files(write_cutouts, tmp_path):
    assert_lenses_alike(write_cutouts("park2021", 1, tmp_path), tmp_path)


@pytest.mark.slow
def test_a_galaxy_with_a_neighbour_in_two_bands(tmp_path):
    rng = np.random.default_rng(3)
    lens = Lens.drawn(rng, neighbours=1)
    rows = [
        {"name": "A", "band": band, "pixel_scale": 0.05, "zero_point": ZERO_POINT}
        | save_files(tmp_path, band, **lens.observed(rng, hits=5))
        for band in ("red", "blue")
    ]
    assert_lenses_alike(pd.DataFrame(rows), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(("config", "n_lenses"), [("quickstart", 10), ("park2021", 1)])
def test_calibration(config, n_lenses, tmp_path):
    options = {"surveys": 5, "n_lenses": n_lenses, "method": "neural", "device": "cuda"}
    result = sbi_lens.calibrate(config, out=tmp_path, **options)
    assert result.summary["n_surveys_fitted"] == 5
