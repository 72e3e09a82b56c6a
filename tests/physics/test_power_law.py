import math

import numpy as np
import pytest
import torch
from astropy.cosmology import FlatLambdaCDM
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import brentq

from sbi_lens.physics.distances import DAYS, Cosmology
from sbi_lens.physics.lens_equation import find_images
from sbi_lens.physics.light.sersic import Sersic, counts
from sbi_lens.physics.mass.power_law import MASS, Rays

lenstronomy = pytest.importorskip("lenstronomy")


def lens_of(*values):
    return {k: torch.tensor([v], dtype=torch.float64) for k, v in zip(MASS, values, strict=True)}


def complexes(values):
    return torch.tensor(np.asarray(values), dtype=torch.complex128)


def images_of(lens, source):
    images, number = find_images(lens, complexes([source]))
    return images[0, : number[0]].numpy()


def theirs(lens):
    from lenstronomy.LensModel.lens_model import LensModel

    theta_e, gamma, e1, e2, gamma1, gamma2 = (lens[name].item() for name in MASS)
    galaxy = {"theta_E": theta_e, "gamma": gamma, "e1": e1, "e2": e2, "center_x": 0, "center_y": 0}
    return LensModel(["EPL", "SHEAR"]), [galaxy, {"gamma1": gamma1, "gamma2": gamma2}]


def brute_force(lens, source):
    """Newton's method from every triangle of a fine polar mesh that maps onto the source."""
    radii, angles = np.geomspace(0.02, 4, 500), np.linspace(0.01, 0.01 + 2 * np.pi, 1201)
    mesh = complexes(radii[:, None] * np.exp(1j * angles))[None]
    miss = (Rays(lens, mesh).source[0] - source).numpy()
    starts = []
    for corner in (miss[1:, :-1], miss[:-1, 1:]):
        a, b, c = miss[:-1, :-1], corner, miss[1:, 1:]
        turns = np.sign([(p.conj() * q).imag for p, q in ((a, b), (b, c), (c, a))])
        starts += mesh[0, :-1, :-1][abs(turns.sum(0)) == 3].tolist()
    points = complexes([starts])
    for _ in range(30):
        points = points + Rays(lens, points).step_to(complexes([[source]]))
    rays = Rays(lens, points)
    points = points[~((rays.magnification > 0) & (rays.convergence > 1))].numpy()
    return np.unique(points.round(7))


def assert_same_images(lens, source, number=None):
    found, expected = images_of(lens, source), brute_force(lens, source)
    found = found[abs(found) > 0.02]
    assert len(found) == len(expected) == (number or len(expected))
    assert abs(found[:, None] - expected).min(0).max() < 1e-6


lenses = st.builds(
    lens_of,
    st.floats(0.6, 1.6),
    st.floats(1.5, 2.6),
    *[st.floats(-0.35, 0.35)] * 2,
    *[st.floats(-0.12, 0.12)] * 2,
)


@given(lenses)
def test_deflection_magnification_and_potential_are_lenstronomys(lens):
    model, kwargs = theirs(lens)
    z = np.array([1.2 + 0.3j, -0.2 + 0.9j, 0.05 - 0.1j, -3 - 2j])
    rays = Rays(lens, complexes([z]))
    x, y = model.ray_shooting(z.real, z.imag, kwargs)
    np.testing.assert_allclose(rays.source[0], x + 1j * y, atol=1e-8)
    np.testing.assert_allclose(rays.convergence[0], model.kappa(z.real, z.imag, kwargs), rtol=1e-8)
    np.testing.assert_allclose(
        rays.potential[0], model.potential(z.real, z.imag, kwargs), atol=1e-8
    )
    inverse = 1 / model.magnification(z.real, z.imag, kwargs)
    np.testing.assert_allclose(1 / rays.magnification[0], inverse, rtol=1e-7, atol=1e-7)


@pytest.mark.parametrize("seed", range(12))
def test_the_solver_finds_what_a_fine_search_finds(seed):
    values = np.random.default_rng(seed).uniform(-1, 1, 8) * [
        0.4,
        0.55,
        0.35,
        0.35,
        0.1,
        0.1,
        0.3,
        0.3,
    ]
    assert_same_images(lens_of(*(values[:6] + np.array([1, 2, 0, 0, 0, 0]))), complex(*values[6:]))


def test_the_solver_on_a_lens_that_others_fail():
    centre, shear = 0.0892853 + 0.0845202j, -0.2211806 - 0.0263050j
    lens = lens_of(0.7666888, 2.0269780, -0.2836850, 0.0991617, shear.real, shear.imag)
    # That shear acts about the origin, and ours about the centre.
    assert_same_images(lens, 0.1122539 + 0.0304590j - centre + shear * centre.conjugate())


@pytest.mark.parametrize("gamma", [1.7, 2.0, 2.3])
@pytest.mark.parametrize("angle", [0.0, 0.7, math.pi / 2], ids=["cusp", "fold", "minor cusp"])
def test_a_source_1_mas_from_a_caustic(gamma, angle):
    lens, direction = lens_of(1.1, gamma, 0.15, 0.0, 0.02, 0.0), np.exp(1j * angle)

    def ray(radius):
        return Rays(lens, complexes([[radius * direction]]))

    caustic = ray(brentq(lambda r: 1 / ray(r).magnification.item(), 0.7, 2)).source.item()
    outward = 1e-3 * caustic / abs(caustic)
    assert_same_images(lens, caustic - outward, 4)
    assert_same_images(lens, caustic + outward, 2)
    assert len(images_of(lens, caustic - outward / 100)) == 4


@pytest.mark.parametrize(("z_lens", "z_source"), [(0.3, 1.2), (0.9, 3.0)])
def test_the_delay_of_an_isothermal_sphere(z_lens, z_source):
    lens, source = lens_of(1.2, 2.0, 0, 0, 0, 0), 0.3 * np.exp(0.4j)
    images = images_of(lens, source)
    np.testing.assert_allclose(images, np.array([1.5, -0.9]) * np.exp(0.4j), atol=1e-9)
    lag = Rays(lens, complexes([images])).fermat_potential(complexes([[source]])).diff().item()
    assert lag == pytest.approx(2 * 1.2 * 0.3)

    universe = FlatLambdaCDM(70, 0.3)
    near, far = (universe.comoving_distance(z) for z in (z_lens, z_source))
    expected = near * far / (far - near)
    ours = [
        Cosmology(h0, 0.3).time_delay_distance(torch.tensor(z_lens), torch.tensor(z_source))
        for h0 in (70, 35)
    ]
    np.testing.assert_allclose(ours, [expected.value, 2 * expected.value], rtol=1e-5)
    light_days = expected.to_value("m") / 299_792_458 / 86_400
    assert DAYS * ours[0].item() == pytest.approx(
        light_days * math.radians(1 / 3600) ** 2, rel=1e-5
    )


def test_a_source_behind_the_centre_of_a_round_lens_ends_quickly():
    assert np.allclose(abs(images_of(lens_of(1.0, 2.1, 0, 0, 0, 0), 0j)), 1)


def test_an_axis_ratio_and_angle_mean_what_they_do_in_lenstronomy():
    from lenstronomy.LightModel.light_model import LightModel
    from lenstronomy.Util.param_util import phi_q2_ellipticity

    e1, e2 = phi_q2_ellipticity(math.radians(30), 0.6)
    z = np.exp(1j * math.radians(30)) * np.array([1, 0.6j, 0.3 - 0.2j])
    galaxy = Sersic(*(torch.tensor([v], dtype=torch.float64) for v in (50.0, 0.7, 3.0, e1, e2)))
    ours = galaxy.brightness(torch.tensor(z.real)[None], torch.tensor(z.imag)[None])[0]
    shape = {"R_sersic": 0.7, "n_sersic": 3.0, "e1": e1, "e2": e2}
    light, kwargs = (
        LightModel(["SERSIC_ELLIPSE"]),
        [shape | {"amp": galaxy.log_amplitude.exp().item()}],
    )
    np.testing.assert_allclose(ours, light.surface_brightness(z.real, z.imag, kwargs), rtol=1e-9)
    assert light.total_flux(kwargs)[0] == pytest.approx(50)
    convergence = Rays(lens_of(1.0, 2.2, e1, e2, 0, 0), complexes([z])).convergence[0]
    np.testing.assert_allclose([ours[0], convergence[0]], [ours[1], convergence[1]])


def test_a_magnitude_in_counts():
    assert counts(torch.tensor(20.0), 25.0).item() == pytest.approx(100)
