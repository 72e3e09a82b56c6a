import numpy as np
import pytest
import torch
from astropy.io import fits

import sbi_lens
from sbi_lens.imaging.model.camera import Camera
from sbi_lens.imaging.model.mass import Mass
from sbi_lens.imaging.model.scene import point
from sbi_lens.runtime.random import Random

SMOOTH = dict.fromkeys(
    ("discs", "spiral_lenses", "multipoles", "satellites", "neighbours", "masks"), 0
)


def mocks_of(name, n=24, **changes):
    simulator = sbi_lens.load_config(name, **changes).simulator("survey")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(simulator), "batch_size", n)
        return simulator, simulator(Random(0, "test"))


def truth(mocks):
    return {k.removeprefix("true_"): v for k, v in mocks.items() if k.startswith("true_")}


def with_sersic_light(simulator, mocks):
    instrument = simulator.instrument
    psf = simulator.psf_in(instrument.seeing)
    camera = Camera(instrument.shape, 0.1, instrument.zero_point, psf, instrument.rendering)
    return camera.render(truth(mocks))


def test_a_plain_one_is_what_the_sersic_camera_draws():
    simulator, mocks = mocks_of("realistic", realism={"plain": 1.0})
    instrument = simulator.instrument
    sky = (mocks["true_background"] * instrument.sky_noise(mocks))[:, None, None]
    pulls = (with_sersic_light(simulator, mocks) + sky - mocks["noise_free"]) / instrument.observe(
        mocks
    )["noise"]
    assert pulls.abs().max() < 0.05


def test_a_quasars_images_obey_the_whole_mass():
    scene = {
        k: v.double()
        for k, v in truth(mocks_of("park2021", realism={"satellites": 1.0})[1]).items()
    }
    assert (scene["satellite1_theta_e"] > 0).all()
    landed = torch.complex(*Mass.of(scene).shoot(scene, scene["image_x"], scene["image_y"]))
    assert (landed - point(scene, "source")[:, None]).abs().nan_to_num(0.0).max() < 1e-4


@pytest.mark.parametrize(
    ("name", "scale"), [("hst", 0.05), ("JWST", 0.03), ("euclid", 0.1), ("lsst", 0.2)]
)
def test_a_named_instrument_has_its_pixels_and_its_correlated_noise(name, scale):
    config = {
        "instrument": {"name": name, "pixels": 32, "rendering": "coarse"},
        "realism": {"masks": 1.0},
    }
    simulator, mocks = mocks_of("realistic", **config)
    seen = simulator.instrument.observe(mocks)
    assert simulator.instrument.pixel_scale == scale
    assert (seen["image"][seen["noise"].isinf()] == 0).all()
    seen = simulator.instrument.observe({k: v for k, v in mocks.items() if k != "mask"})
    pulls = (seen["image"] - mocks["noise_free"]) / seen["noise"]
    assert pulls.std() == pytest.approx(1, abs=0.03)
    correlation = (pulls[..., 1:] * pulls[..., :-1]).mean()
    assert correlation == pytest.approx(simulator.instrument.noise_correlation, abs=0.03)


def test_a_users_galaxy_is_lensed_with_the_flux_of_its_magnitude(tmp_path):
    y, x = np.indices((60, 60)) - 30
    fits.writeto(tmp_path / "galaxy.fits", 50 * np.exp(-1.678 * np.hypot(x, y) / 5))
    prior = {"light_mag": 40.0, "background": 0.0, "host_index": 1.0, "host_radius": 0.2}
    own = SMOOTH | {"source_images": [str(tmp_path / "*.fits")]}
    simulator, mocks = mocks_of("realistic", prior=prior, realism=own)
    ratios = mocks["noise_free"].sum((1, 2)) / with_sersic_light(simulator, mocks).sum((1, 2))
    assert ratios.numpy() == pytest.approx(1, abs=0.08)
    with pytest.raises(sbi_lens.InputError, match="there is no file"):
        mocks_of("realistic", realism={"source_images": [str(tmp_path / "absent.fits")]})
