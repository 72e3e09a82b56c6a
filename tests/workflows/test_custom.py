import numpy as np
import pytest
import torch
import xarray as xr

import sbi_lens
from sbi_lens import CustomConfig, InputError
from sbi_lens.imaging.any_profile import fine_psf, simulate
from sbi_lens.imaging.data.psf import Psf
from sbi_lens.imaging.mocks.instrument import Instrument
from sbi_lens.imaging.model.camera import Camera
from sbi_lens.imaging.model.scene import as_columns, fermat_potentials, quasar_rays, solve
from sbi_lens.physics.distances import DAYS, Cosmology
from sbi_lens.runtime.random import Random

CODE = """
import numpy as np

def measure(parameters, rng, noise):
    if rng.random() < 0.1:
        return None
    values = parameters["mean"] + noise * np.random.normal(size=4)  # the global generator
    return {"values": np.append(values, np.nan), "epoch": 6e4 + rng.random()}
"""
CONFIG = """
[simulator]
function = "mine.py:measure"
options = { noise = 1.0 }
[prior]
mean = { normal = [0, 1] }
unused = 3
[training]
n_lenses = 6000
epochs = 8
width = 32
density = "mixture"
[calibration]
surveys = 150
"""


def config_of(function, **simulator):
    prior = {"a": {"uniform": (0, 1)}}
    return CustomConfig(simulator={"function": function} | simulator, prior=prior)


def test_a_function_in_a_file_is_simulated_learnt_and_calibrated(tmp_path):
    (tmp_path / "mine.py").write_text(CODE)
    (tmp_path / "mine.toml").write_text(CONFIG)
    sbi_lens.simulate(tmp_path / "mine.toml", 1000, out=tmp_path / "s", workers=1)
    sbi_lens.run(tmp_path / "mine.toml", out=tmp_path / "run", workers=0)
    spread, serial = (xr.open_zarr(tmp_path / name) for name in ("s", "run/training.zarr"))
    assert spread.equals(serial.isel(row=slice(1000)))
    assert serial.attrs["failed_rows"] == pytest.approx(600, abs=80)

    estimator = sbi_lens.load_estimator(tmp_path / "run/estimator.safetensors")
    posterior = estimator.posterior({"values": [1.0, 0.5, 1.5, 2.0, np.nan], "epoch": 6e4 + 0.5})
    assert posterior.summary["mean"]["median"] == pytest.approx(5 / 5, abs=0.1)
    assert posterior.sigma("mean") == pytest.approx(5**-0.5, rel=0.15)
    assert sbi_lens.info(tmp_path / "run/calibration").content["passed"]
    with pytest.raises(InputError, match=r"needs values, with the shape \(5,\)"):
        estimator.posterior({"values": [1.0], "epoch": 6e4})


def test_a_batched_function_of_images_is_learnt(tmp_path):
    def spots(parameters, rng):
        x = np.linspace(0, 1, 16)
        spot = np.exp(
            -50 * (x - parameters["a"][:, None, None]) ** 2 - 50 * (x[:, None] - 0.5) ** 2
        )
        return {"image": spot + 0.1 * rng.normal(size=spot.shape)}

    config = config_of(spots, batched=True)
    config = CustomConfig(
        **dict(config.model_dump())
        | {"training": {"n_lenses": 2000, "epochs": 4, "width": 48, "batch_size": 32}}
    )
    estimator = sbi_lens.train(config, out=tmp_path / "e").estimator
    seen = spots({"a": np.array([0.3])}, np.random.default_rng(0))["image"][0]
    posterior = estimator.posterior({"image": seen})
    assert abs(posterior.summary["a"]["median"] - 0.3) < 3 * posterior.sigma("a") < 0.15


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda p, rng: 1 / 0, r"raised ZeroDivisionError.* at \{'a': 0\."),
        (lambda p, rng: 3.0, "must return a dictionary"),
        (lambda p, rng: None, "failed for 1000 draws"),
        (lambda p, rng: {"x": "text"}, "real numbers for x"),
        (lambda p, rng: {"../x": 1}, "cannot name an output"),
        (lambda p, rng: {"x": np.ones(rng.integers(1, 9))}, "same names and shapes"),
        ("absent.py:f", "cannot be loaded"),
    ],
)
def test_a_faulty_function_is_explained(function, message, tmp_path):
    with pytest.raises(InputError, match=message):
        sbi_lens.simulate(config_of(function), 10, out=tmp_path / "s")


def test_the_lenstronomy_simulator_agrees_with_ours_on_a_plain_lens():
    config = sbi_lens.load_config("lenstronomy")
    values = {
        k.removeprefix("true_"): v
        for k, v in config.simulator("survey").one_success(Random(2, "")).items()
    }
    true = {name: values[name].item() for name in config.prior} | {"a4": 0, "clump_mag": 99}
    options = config.code.options
    quasar = options["quasar"] | {"flux_scatter": 0, "delay_err": 0, "position_err": 0}
    theirs = simulate(true, np.random.default_rng(0), **options | {"quasar": quasar})

    fixed = {"light_radius": 0.8, "host_radius": 0.35, "light_index": 3, "host_index": 3}
    fixed |= dict.fromkeys(("center_x", "center_y", "light_x", "light_y"), 0)
    scene = {k: torch.tensor([v], dtype=torch.float64) for k, v in (true | fixed).items()}
    scene |= as_columns("image", solve(scene)[0])
    rays = quasar_rays(scene)
    scene["image_mag"] = true["quasar_mag"] - 2.5 * rays.magnification.abs().log10()
    lags = fermat_potentials(scene, rays)[0]
    distance = Cosmology(true["h0"], 0.3).time_delay_distance(*torch.tensor([0.5, 2.0]))
    np.testing.assert_allclose(theirs["dt"], DAYS * distance * (lags - lags[0]), atol=1e-3)
    instrument = Instrument()
    psf = Psf.from_pixels(fine_psf(instrument, 0.12), 3)
    ours = Camera((64, 64), 0.08, instrument.zero_point, psf, "accurate").render(scene)[0].numpy()
    pulls = (theirs["image"] - ours) / np.hypot(theirs["noise"], 0.01 * ours)
    assert 0.7 < np.mean(pulls[3:-3, 3:-3] ** 2) < 1.1
