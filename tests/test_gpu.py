"""Every path on a GPU gives what it gives on the CPU."""

import numpy as np
import pytest
import torch

import sbi_lens

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
DEVICES = ("cpu", "cuda")


def assert_alike(on_cpu, on_gpu):
    for name, found in on_cpu.parameters.items():
        shift = on_gpu.parameters[name]["median"] - found["median"]
        assert abs(shift) < 0.6 * on_cpu.posterior.sigma(name)


@pytest.mark.parametrize("config", ["sonnenfeld2021", "quickstart", "mass-sheet", "galaxies"])
def test_simulation(config, tmp_path):
    stores = [sbi_lens.simulate(config, 200, out=tmp_path / d, device=d) for d in DEVICES]
    on_cpu, on_gpu = (store.read() for store in stores)
    for name, values in on_cpu.items():
        assert np.isclose(values, on_gpu[name], rtol=1e-3, atol=1e-4, equal_nan=True).mean() > 0.98


@pytest.mark.parametrize("config", ["quickstart", "park2021"])
def test_training(config, tmp_path):
    path = tmp_path / "small.toml"
    path.write_text(f'extends = "{config}"\n[training]\nn_lenses = 2048\nepochs = 1\nwidth = 48')
    losses = []
    for device in DEVICES:
        file = sbi_lens.train(path, out=tmp_path / device, device=device).path
        losses.append(sbi_lens.load_estimator(file).provenance["held_out_loss"])
    assert losses[1] == pytest.approx(losses[0], rel=0.05)


@pytest.mark.parametrize("method", ["exact", "neural"])
def test_population_fits(quick, method, tmp_path):
    store = sbi_lens.simulate(quick, 200, out=tmp_path / "mocks", purpose="survey").path
    options = {"config": quick, "method": method, "model": "base"}
    assert_alike(
        *(sbi_lens.fit_population(store, out=tmp_path / d, device=d, **options) for d in DEVICES)
    )


@pytest.mark.parametrize("method", ["refined", "neural"])
@pytest.mark.parametrize("config", ["mass-sheet", "galaxies"])
def test_lens_fits(config, method, tmp_path):
    store = sbi_lens.simulate(config, 3, out=tmp_path / "mocks").path
    options = {"config": config, "method": method}
    fits = [sbi_lens.fit_images(store, out=tmp_path / d, device=d, **options) for d in DEVICES]
    assert fits[1].lenses["status"].equals(fits[0].lenses["status"])
    assert_alike(*fits)


@pytest.mark.parametrize("config", ["park2021", "galaxies"])
def test_cutouts_from_files(config, write_cutouts, tmp_path):
    table = write_cutouts(config, 1, tmp_path)
    assert_alike(*(sbi_lens.fit_images(table, out=tmp_path / d, device=d) for d in DEVICES))
