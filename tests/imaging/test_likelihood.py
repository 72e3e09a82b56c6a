"""The image likelihood against dense Gaussian algebra, and what pixels say of their own noise."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import gaussian_filter
from scipy.stats import multivariate_normal

from sbi_lens.imaging.data.cutout import Cutout
from sbi_lens.imaging.data.defects import bad_pixels, grain_of
from sbi_lens.imaging.data.noise import PixelNoise
from sbi_lens.imaging.data.psf import Psf
from sbi_lens.imaging.data.registration import Origin
from sbi_lens.imaging.fit.likelihood import AmplitudePrior, ImageLikelihood, best_fit
from sbi_lens.imaging.fit.starts import sersic_likelihood
from sbi_lens.imaging.mocks.cutouts import mock_cutout
from sbi_lens.imaging.model.light import CompactSource, Galaxy
from sbi_lens.imaging.model.mass import Mass
from sbi_lens.imaging.model.parameters import Parameter, Space
from sbi_lens.imaging.model.source import FlexibleSource
from sbi_lens.inference.gauss_newton import Quadratic, descend
from sbi_lens.runtime.devices import CPU
from sbi_lens.runtime.simulator import simulate_rows

TRUTH = {"theta_e": 0.9, "gamma": 2.0, "e1": 0.1, "gamma2": 0.03, "source_x": 0.1}
SOURCE = CompactSource(300.0, 0.05)


def star(sigma, size=15, fine=1):
    along = (np.arange(size * fine) - (size * fine - 1) / 2) / fine
    return np.exp(-0.5 * (along**2 + along[:, None] ** 2) / sigma**2)


def cutout_of(image, psf=None):
    image, none = torch.as_tensor(image).float(), torch.full((4,), math.nan).double()
    psf, origin = psf or Psf.from_pixels(star(1.0)), Origin([[0.1, 0], [0, 0.1]], image.shape)
    return Cutout(image, 0.1 + 0 * image, psf, 0.1, 26.0, none + 0j, none, none, origin=origin)


@pytest.fixture(scope="module")
def arcs():
    """A flexible source's likelihood for a noisy ring, with a hole and some patterns; its space."""
    rng, blank = np.random.default_rng(0), cutout_of(np.zeros((30, 32)))
    space = Space([*Mass().parameters, Parameter("gamma", 2.0, 0.3, 0.25)], CPU)
    whole = Space([*Mass().parameters, *SOURCE.parameters], CPU)
    scene = whole.scenes(whole.points({k: torch.tensor([v]) for k, v in TRUTH.items()}))
    camera = blank.camera_with(spacing=0.051, margin=0.0)
    sight = ImageLikelihood(blank, camera, PixelNoise(blank.noise), SOURCE).sight(scene)
    brightness = SOURCE.basis(sight)[0, 0]
    cutout = cutout_of(camera.expose(brightness) + torch.tensor(rng.normal(0, 0.1, (30, 32))))
    cutout = cutout.keeping((cutout.grid - 0.5).abs() > 0.25)
    noise = PixelNoise(cutout.noise, torch.tensor(rng.normal(0, 0.02, (5, 30, 32))).float())
    precision = camera.on_rays((0.01 / noise.sigma) ** 2) / 4
    source = FlexibleSource.laid(sight, brightness, 0 * brightness, precision, 0.04, 60)
    return ImageLikelihood(cutout, camera, noise, source), space, space.points(scene)


def test_marginalising_equals_a_gaussian_with_the_whole_covariance(arcs):
    likelihood, space, point = arcs
    cutout, noise, found, expected = likelihood.cutout, likelihood.noise, [], []
    for points in (point, point + 0.2 * space.scales):
        solution = likelihood.solve(space.scenes(points))
        images = torch.cat([likelihood.camera.expose(solution.basis)[0], noise.patterns])
        rows = images[:, cutout.good].double().numpy()
        density = multivariate_normal(cov=rows.T @ rows + 0.01 * np.eye(rows.shape[1]))
        expected.append(-2 * density.logpdf(cutout.image[cutout.good].numpy()))
        found.append((solution.chi2 + solution.log_det).item())
    assert abs(expected[1] - expected[0]) > 20
    assert found[1] - found[0] == pytest.approx(expected[1] - expected[0], abs=0.1)


def test_the_gradient_is_that_of_the_cost_with_its_determinant(arcs):
    likelihood, space, point = arcs
    point = point + 0.05 * space.scales
    quadratic = likelihood.expand(space, point)
    sigmas = quadratic.curvature[0].diag().clamp(min=1).rsqrt()
    for axis, step in enumerate(0.5 * sigmas.diag()):
        ahead, behind = (likelihood.expand(space, point + s * step).cost.item() for s in (1, -1))
        found = (quadratic.gradient[0, axis] * sigmas[axis]).item()
        assert found == pytest.approx((ahead - behind) / 2, abs=0.15, rel=0.05)


def test_the_fit_returns_to_the_true_lens(arcs):
    likelihood, space, point = arcs
    start = space.scenes(point + 0.3 * space.scales)
    scene, quadratic = best_fit([likelihood], space, start, 20, 0.01)
    pulls = (space.points(scene) - point)[0] / quadratic.curvature[0].inverse().diag().sqrt()
    assert pulls.abs().max() < 3


def test_a_galaxy_has_no_negative_gaussian():
    cutout = cutout_of(star(4.0, 31) - 0.5 * star(2.0, 31))
    galaxy = Galaxy("light", 0j, 0.1, torch.tensor([0.1, 0.2, 0.4, 0.8]), torch.full((4,), 1e3))
    space = Space(galaxy.parameters, CPU)
    likelihood = ImageLikelihood(cutout, cutout.camera, PixelNoise(cutout.noise), galaxy)
    amplitudes = likelihood.solve(space.scenes(space.points({}))).amplitudes[0]
    assert amplitudes[:2].tolist() == [0, 0]
    assert amplitudes[2] > 0


@pytest.mark.parametrize(("spacing", "fine"), [(0.11, 1), (0.04, 1), (0.06, 2), (0.03, 2)])
def test_gathering_is_the_transpose_of_exposing(spacing, fine):
    rng = np.random.default_rng(1)
    psf = Psf.from_pixels(star(1.0, 9, fine) * rng.uniform(1, 1.5, (9 * fine,) * 2), fine)
    camera = cutout_of(np.zeros((12, 15)), psf).camera_with(spacing=spacing, margin=0.2)
    x, y = camera.rays
    light, weights = torch.rand_like((x + y)[0]), torch.rand(12, 15)
    expected = (camera.expose(light) * weights).sum().item()
    assert (camera.gather(weights) * light).sum().item() == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(("binning", "fine", "wanted"), [(1, 4, 1), (1, 5, 2), (2, 3, 1)])
def test_a_rebinned_psf_is_the_star_summed_over_the_new_samples(binning, fine, wanted):
    psf = Psf.from_pixels(star(1.2, 21, fine), fine).rebinned(binning, wanted)
    edges = (torch.arange(len(psf.kernel) + 1) - len(psf.kernel) / 2) * binning / wanted
    shares = torch.special.ndtr(edges / 1.2).diff()
    assert (psf.kernel - shares * shares[:, None]).abs().max() < 0.01 * psf.kernel.max()


@given(
    seed=st.integers(0, 1000), smoothing=st.sampled_from([0, 0.5, 0.63]), level=st.floats(0.2, 5)
)
def test_the_noise_is_measured_beside_smooth_light_and_outliers(seed, smoothing, level):
    rng = np.random.default_rng(seed)
    noise = gaussian_filter(rng.normal(size=(120, 120)), smoothing)
    noise *= level / noise.std()
    pulls = noise + level * (5 * star(30, 120) + 50 * (rng.random(noise.shape) < 0.002))
    grain = grain_of(torch.tensor(pulls).float(), torch.ones(120, 120, dtype=torch.bool), 1.2)
    correlation = np.mean(noise[1:] * noise[:-1]) / level**2
    hiding = gaussian_filter(noise, 1.2).std() * math.sqrt(4 * math.pi) * 1.2
    assert grain.scatter == pytest.approx(level, rel=0.06)
    assert grain.correlation == pytest.approx(correlation, abs=0.06)
    assert grain.scale == pytest.approx(hiding, rel=0.15)


@given(seed=st.integers(0, 1000), sigma=st.floats(0.6, 2))
def test_cosmic_rays_and_dead_pixels_are_found_and_stars_are_not(seed, sigma):
    rng = np.random.default_rng(seed)
    along_y, along_x = np.arange(41) - 20 - rng.random((2, 1))
    image = 500 * np.exp(-0.5 * (along_x**2 + along_y[:, None] ** 2) / sigma**2)
    image += 10 * star(6, 41) + rng.normal(0, 0.1, (41, 41))
    image[5, 30:33] += 8
    image[33, 8] += 8
    image[20, 12] = 0
    found = bad_pixels(cutout_of(image, Psf.from_pixels(star(sigma))))
    assert found[[5, 5, 5, 33, 20], [30, 31, 32, 8, 12]].all()
    assert not found[15:26, 15:26].any()
    assert found.sum() < 10


def test_gauss_newton_follows_a_curved_valley_to_a_limit_within_its_calls():
    calls = []

    def rosenbrock(points, _):
        calls.append(len(points))
        x, y = points.T
        residuals = torch.stack([10 * (y - x**2), 1 - x], 1)[..., None]
        slopes = torch.stack([-20 * x, 0 * x - 1, 0 * x + 10, 0 * x], 1).reshape(-1, 2, 2)
        return Quadratic(
            residuals.square().sum((1, 2)), (slopes @ residuals)[..., 0], slopes @ slopes.mT
        )

    starts, scales = torch.tensor([[-1.2, 1.0], [0.0, -1.0]]).double(), torch.ones(2).double()
    free = descend(rosenbrock, starts, scales, lambda points: points, 60, 1e-10)[0]
    held = descend(rosenbrock, starts, scales, lambda points: points.clamp(max=0.5), 60, 1e-10)[0]
    assert free.numpy() == pytest.approx(np.ones((2, 2)), abs=1e-3)
    assert held.numpy() == pytest.approx(np.array([[0.5, 0.25]] * 2), abs=1e-3)
    calls.clear()
    descend(rosenbrock, starts, scales, lambda points: points, 4, 0.0)
    assert len(calls) == 4


def test_amplitudes_under_a_prior_of_their_own_are_marginalised_exactly(park):
    simulator = park.simulator("survey")
    mock = simulate_rows(simulator, 0, 0, 1)
    cutout = mock_cutout(simulator, mock).circle(0j, 1.2)
    truth = {k.removeprefix("true_"): v.double() for k, v in mock.items() if k[:5] == "true_"}
    likelihood, found, expected = sersic_likelihood(cutout, PixelNoise(cutout.noise)), [], []
    mean = torch.tensor([[0.2, 1.1, 0.9, 1.05, 1.0, 0.95, 1.0]]).double()
    prior = AmplitudePrior(mean, 0.3 * mean)
    for scene in (truth, truth | {"gamma": truth["gamma"] + 0.05}):
        solution = likelihood.solve_under(scene, prior)
        rows = (solution.basis[0] / cutout.noise)[:, cutout.good].double().numpy()
        spread = rows * prior.width.numpy().T
        density = multivariate_normal(
            mean[0].numpy() @ rows, spread.T @ spread + np.eye(rows.shape[1])
        )
        expected.append(-2 * density.logpdf((cutout.image / cutout.noise)[cutout.good].numpy()))
        found.append((solution.chi2 + solution.log_det).item())
    assert abs(expected[1] - expected[0]) > 2
    assert found[1] - found[0] == pytest.approx(expected[1] - expected[0], abs=0.1)
