import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sbi_lens.imaging.data.psf import Psf, hst_like
from sbi_lens.imaging.model.camera import Camera
from sbi_lens.imaging.model.scene import DARK
from sbi_lens.runtime.columns import take

SCALE = 0.08


def gaussian(shape, x, y, sigma=1.3):
    rows, columns = np.indices(shape)
    return np.exp(-0.5 * ((columns - x) ** 2 + (rows - y) ** 2) / sigma**2)


@pytest.fixture(scope="module")
def scenes(park_mocks):
    return {name.removeprefix("true_"): v for name, v in park_mocks.items() if name[:5] == "true_"}


def lone_star(scenes, positions):
    z = torch.tensor(positions)[:, None]
    scene = take(scenes, torch.zeros(len(z), dtype=torch.long))
    dark = torch.full((len(z),), DARK)
    star = {"image_x": z.real, "image_y": z.imag, "image_mag": 20 + 0 * z.real}
    return scene | star | {"light_mag": dark, "host_mag": dark}


def moments(pixels):
    """The flux, complex centroid and variance of each image."""
    y, x = (SCALE * (np.arange(n) - (n - 1) / 2) for n in pixels.shape[1:])
    z, pixels = x + 1j * y[:, None], pixels.double().numpy()
    flux = pixels.sum((1, 2))
    centre = (pixels * z).sum((1, 2)) / flux
    return flux, centre, (pixels * abs(z - centre[:, None, None]) ** 2).sum((1, 2)) / flux


@given(
    st.sampled_from([(40, 40), (41, 41), (40, 45)]),
    st.sampled_from([(21, 21), (22, 22), (20, 25)]),
    st.floats(8, 12),
    st.floats(8, 12),
)
def test_light_lands_where_it_is_put_whatever_the_arrays(scenes, shape, psf_shape, x, y):
    camera = Camera(shape, SCALE, 25.0, Psf.from_pixels(7 * gaussian(psf_shape, x, y)), "accurate")
    star = lone_star(scenes, [0.13 - 0.31j])
    galaxy = star | {"light_mag": star["image_mag"][0], "image_mag": star["image_mag"] + DARK}
    galaxy |= {"center_x": star["image_x"][0], "center_y": star["image_y"][0]}
    galaxy |= {"light_radius": torch.tensor([0.06]), "light_index": torch.tensor([1.0])}
    for scene in (star, galaxy):
        flux, centre, _ = moments(camera.render(scene))
        assert flux == pytest.approx(10 ** (-0.4 * (20 - 25)), rel=0.005)
        assert abs(centre - (0.13 - 0.31j)) < 0.001


@pytest.mark.parametrize("rendering", ["accurate", "coarse"])
def test_a_lopsided_psf_is_not_flipped(scenes, rendering):
    pixels = gaussian((31, 31), 15, 15) + 0.2 * gaussian((31, 31), 24, 18)
    camera = Camera((31, 31), SCALE, 20.0, Psf.from_pixels(pixels), rendering)
    np.testing.assert_allclose(
        camera.render(lone_star(scenes, [0j]))[0], pixels / pixels.sum(), atol=1e-4
    )


def test_a_quasar_keeps_its_flux_and_width_across_a_pixel(scenes):
    psf = Psf.from_pixels(hst_like(SCALE)).blurred(0.143 / SCALE)
    positions = np.linspace(0, SCALE, 21) * (1 + 0.4j)
    pixels = Camera((71, 71), SCALE, 20.0, psf, "accurate").render(lone_star(scenes, positions))
    flux, centre, variance = moments(pixels)
    np.testing.assert_allclose(flux, 1, rtol=1e-4)
    assert abs(centre - positions).max() < 0.001
    assert np.ptp(variance) < 0.01 * variance.mean()
    assert pixels.diff(2, dim=0).abs().max() < 0.005 * pixels.max()


def test_the_benchmarks_psf_is_as_sharp_as_a_drizzled_one(park):
    kernel = park.simulator("survey").psf_in(park.instrument.seeing).kernel
    assert kernel.max().item() == pytest.approx(0.105, abs=0.001)


def test_accurate_rendering_agrees_with_lenstronomy_at_high_resolution(park, park_mocks, scenes):
    """Lenstronomy convolves on a fine grid. We are given only the PSF of whole pixels."""
    pytest.importorskip("lenstronomy")
    from lenstronomy_peer import Peer

    fine, side = 11, 25
    kernel = gaussian((fine * side,) * 2, fine * side // 2, fine * side // 2, 1.1 * fine)
    instrument = {"pixels": 84, "seeing": 0.0, "psf_supersampling": fine}
    simulator = park.simulator("survey")
    simulator = simulator.model_copy(
        update={"instrument": park.instrument.model_copy(update=instrument), "psf": kernel.tolist()}
    )
    numerics = {"supersampling_factor": fine, "supersampling_convolution": True}
    numerics |= {"supersampling_kernel_size": side, "point_source_supersampling_factor": fine}
    peer = Peer(simulator, "EPL", numerics, point_source_supersampling_factor=fine)
    psf = Psf.from_pixels(kernel.reshape(side, fine, side, fine).sum((1, 3)))
    camera = Camera((64, 64), SCALE, park.instrument.zero_point, psf, "accurate")
    noise = park.instrument.observe(take(park_mocks, slice(2)))["noise"].numpy()
    for row in range(2):
        mock = {name: values[row].numpy() for name, values in park_mocks.items()}
        images = (mock[f"true_image_{k}"][np.isfinite(mock["x"])] for k in ("x", "y", "mag"))
        expected = peer.render(*peer.keywords(mock), *images)[10:-10, 10:-10]
        pulls = (camera.render(take(scenes, slice(row, row + 1)))[0].numpy() - expected) / noise[
            row
        ]
        assert np.sqrt(np.mean(pulls**2)) < 0.15
        assert (abs(pulls) * noise[row] / expected).max() < 0.02


def test_a_supersampled_psf_gives_the_image_of_its_binned_self(park, scenes):
    kernel, scene = gaussian((75, 75), 37, 37, 3.6), take(scenes, slice(4))
    psfs = Psf.from_pixels(kernel, 3), Psf.from_pixels(kernel.reshape(25, 3, 25, 3).sum((1, 3)))
    fine, binned = (Camera((50, 61), SCALE, 26.0, psf, "accurate").render(scene) for psf in psfs)
    np.testing.assert_allclose(fine, binned, rtol=0.01, atol=0.003)


def test_missing_wings_start_at_every_edge_of_an_off_centre_stamp():
    psf = Psf.from_pixels(hst_like(SCALE)[22:48, 22:48])  # 10 pixels one way, and 15 the other
    wings = psf.missing_wings(torch.tensor([-9, -11, -11j, 14, 16, 16j]))[1]
    assert (wings > 1e-5).tolist() == [False, True, True, False, True, True]


@pytest.mark.parametrize("rendering", ["accurate", "coarse"])
def test_a_scenes_parts_add_up_to_it(scenes, rendering):
    camera = Camera((64, 64), SCALE, 25.0, Psf.from_pixels(hst_like(SCALE)), rendering)
    few = take(scenes, slice(6))
    whole, parts = camera.render(few), camera.parts(few)
    assert parts.shape[1] == 2 + few["image_mag"].shape[1]
    assert (parts.sum(1) - whole).abs().max() < 1e-4 * whole.max()
