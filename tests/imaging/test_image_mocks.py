import numpy as np
import pytest
import torch
import xarray as xr
from scipy import stats

import sbi_lens
from sbi_lens.imaging.model.scene import turned
from sbi_lens.runtime.columns import take
from sbi_lens.runtime.random import Random, normal_fields
from sbi_lens.runtime.simulator import simulate_rows
from sbi_lens.runtime.store import Store


def changed(config, **sections):
    values = config.model_dump()
    return sbi_lens.ImageConfig(**values | {k: values[k] | v for k, v in sections.items()})


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.slow
def test_1000_mocks_are_those_of_lenstronomy(park, park_mocks):
    pytest.importorskip("lenstronomy")
    from lenstronomy_peer import worst_differences

    others, mas, days, sigma = worst_differences(park.simulator("survey"), park_mocks)
    assert others == 0
    assert mas < 0.01
    assert days < 0.001
    assert sigma < 0.1


def test_noise_is_that_of_sky_detector_and_source(park, park_mocks):
    mocks = take(park_mocks, slice(100))
    assert park.instrument.sky_noise(mocks)[0].item() == pytest.approx(0.0067, abs=1e-4)
    assert (park.instrument.sky_noise(mocks | {"sky": mocks["sky"] + 1}) < 0.005).all()
    seen = park.instrument.observe(mocks)
    electrons = 5400 * (mocks["noise_free"] + 10 ** (0.4 * (25.9463 - 22)) * 0.08**2)
    np.testing.assert_allclose(5400 * seen["noise"], (electrons + 16).sqrt(), rtol=1e-4)
    pulls = ((seen["image"] - mocks["noise_free"]) / seen["noise"]).flatten(1).numpy()
    assert stats.kstest(pulls.ravel(), "norm").pvalue > 0.01
    assert abs(np.corrcoef(pulls) - np.eye(100)).max() < 5 / 64  # between mocks
    pairs = np.corrcoef(pulls.ravel()[:-2048] ** 2, pulls.ravel()[2048:] ** 2)[0, 1]
    assert abs(pairs) < 5 / np.sqrt(pulls.size)


def test_a_seed_stands_for_the_same_noise_in_every_release():
    """Box-Muller on SplitMix64, written out in plain integers."""
    words, state = [], 12345
    for _ in range(2):
        state = z = (state + 0x9E3779B97F4A7C15) % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        words.append(z ^ z >> 31)
    first, second = np.array(words, np.uint64).view(np.int32).reshape(2, 2) / 2**31
    expected = np.sqrt(-2 * np.log(abs(first))) * np.exp(1j * np.pi * second)
    ours = normal_fields(torch.tensor([12345]), 4)[0]
    np.testing.assert_allclose(ours, [*expected.real, *expected.imag], atol=1e-5)


def test_rows_neither_repeat_nor_drift(park):
    small = changed(park, instrument={"pixels": 16, "pixel_scale": 0.4})
    first, last, training = (
        simulate_rows(small.simulator(purpose), 0, start, start + 10_000)
        for purpose, start in (("survey", 0), ("survey", 2**30), ("training", 0))
    )
    seeds = torch.cat([mocks["noise_seed"] for mocks in (first, last, training)])
    assert len(seeds.unique()) == len(seeds)
    assert not (first["true_gamma"] == training["true_gamma"]).any()
    for name in ("true_gamma", "true_e1", "true_source_x", "z_lens", "true_kappa_ext"):
        assert stats.ks_2samp(first[name], last[name]).pvalue > 0.001
    assert (first["z_source"] - first["z_lens"]).min() > 0.199
    assert (1 / (1 - first["true_kappa_ext"])).std().item() == pytest.approx(0.025, rel=0.03)


def test_a_store_holds_the_rows_of_a_serial_run_and_mends_a_lost_shard(park, tmp_path):
    config, path = changed(park, instrument={"pixels": (200, 210)}), tmp_path / "mocks"
    n = config.simulator("survey").batch_size + 7
    expected = simulate_rows(config.simulator("survey"), 0, 0, n)
    sbi_lens.simulate(config, n, out=path)
    (path / "noise_free" / "c.1.0.0").write_bytes(b"cut short")
    with pytest.raises(sbi_lens.InputError, match="block 1 is missing or damaged"):
        Store.open(path).read()
    found = sbi_lens.simulate(config, n, out=path).read()
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
    assert xr.open_zarr(path)["noise_free"].dims == ("row", "pixel_y", "pixel_x")
    seen = sbi_lens.load_mocks(path, n - 9, n - 5)
    assert np.array_equal(seen["image"], config.instrument.observe(expected)["image"][-9:-5])


def test_mocks_without_a_quasar_lack_only_its_light(park):
    config = changed(park, prior={"quasar": False}, instrument={"pixels": 180})
    mocks = simulate_rows(config.simulator("survey"), 0, 0, 50)
    assert "true_quasar_mag" not in mocks
    lens = 10 ** (-0.4 * (mocks["true_light_mag"] - 25.9463))
    faint_host = mocks["true_host_mag"] > 24
    np.testing.assert_allclose(
        mocks["noise_free"].sum((1, 2))[faint_host], lens[faint_host], rtol=0.15
    )


def test_a_prior_that_gives_no_lenses_is_refused(park):
    config = changed(park, prior={"source": 5.0}, instrument={"pixels": 1000})
    with pytest.raises(sbi_lens.InputError, match="Draw sources nearer"):
        config.simulator("survey")(Random(0, "test"))


def test_the_priors_density_and_latent_space_match_its_draws(park):
    prior, wide = park.prior, sbi_lens.load_config("image-estimator").prior
    scenes = {k: v.double() for k, v in prior.sample(Random(0, "test"), 200_000).items()}
    latent = prior.to_normal(scenes)
    assert min(stats.kstest(column[:5000], "norm").pvalue for column in latent.T) > 1e-4
    torch.testing.assert_close(prior.from_normal(latent), scenes, rtol=0, atol=1e-5)
    for name in ("mass_shape", "shear", "host_shape", "gamma"):
        # Under any other distribution, the mean ratio of a normalised density to it is 1.
        broad = prior.model_copy(update={name: getattr(wide, name)})
        drawn = broad.sample(Random(1, "test"), 200_000)
        ratio = (prior.log_prob(drawn) - broad.log_prob(drawn)).exp().nan_to_num(0.0)
        assert ratio.mean().item() == pytest.approx(1, abs=0.03)


def test_ellipticity_and_shear_turn_by_twice_a_rotation(park, park_mocks):
    from sbi_lens.imaging.model.camera import Camera

    scenes = {k.removeprefix("true_"): v[:4] for k, v in park_mocks.items() if k[:5] == "true_"}
    camera = Camera((64, 64), 0.08, 25.0, park.simulator("survey").psf_in(0.1), "coarse")
    pixels = camera.render(scenes)
    quarter = turned(scenes, 1j, mirrored=False)
    torch.testing.assert_close(quarter["gamma1"], -scenes["gamma1"])
    np.testing.assert_allclose(
        camera.render(quarter), pixels.rot90(-1, (1, 2)), rtol=1e-3, atol=1e-4
    )
    np.testing.assert_allclose(
        camera.render(turned(scenes, 1, True)), pixels.flip(1), rtol=1e-3, atol=1e-4
    )
