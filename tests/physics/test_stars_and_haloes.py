import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import brentq

from sbi_lens.physics.distances import GRAVITY
from sbi_lens.physics.mass import haloes
from sbi_lens.physics.mass.contraction import contracted_nfw
from sbi_lens.physics.mass.ellipsoids import RADII, Ellipsoids
from sbi_lens.physics.mass.profile import LOG_RADII, Profile
from sbi_lens.physics.mass.projection import project
from sbi_lens.physics.mass.stars import sersic_stars
from sbi_lens.physics.sersic_dispersion import aperture_dispersion, dispersion_rule


def one(*values):
    return [torch.tensor([float(value)]) for value in values]


def mass_at(profile, radius):
    return float(profile.at(*one(radius))[0])


def isothermal(sigma):
    mass = 2 * sigma**2 / GRAVITY * 100 * LOG_RADII.values().exp().float()
    return Profile(torch.stack([mass, mass])[None], *one(100))


@given(st.floats(0.6, 10), st.floats(1, 30))
def test_half_of_any_sersic_profile_lies_within_its_radius(index, size):
    stars = sersic_stars(*one(size, index, 100))
    assert mass_at(stars.projected, size) == pytest.approx(0.5, abs=0.003)
    assert mass_at(project(stars.spherical), size) == pytest.approx(0.5, abs=0.003)
    # Wolf et al. 2010: half of it lies within a sphere 4/3 as large, give or take 2%.
    assert mass_at(stars.spherical, 4 / 3 * size) == pytest.approx(0.5, abs=0.015)


@given(st.floats(0.1, 1), st.floats(10.5, 12), st.floats(0.3, 40))
def test_a_contracted_shell_keeps_its_adiabatic_invariant(efficiency, log_mstar, radius):
    stars = sersic_stars(*one(7, 4, 100)).spherical * one(efficiency * 10**log_mstar)[0]
    halo = contracted_nfw(*one(1e13, 400, 5, 100), stars, "adiabatic")

    def nfw(r):
        return 1e13 * (np.log1p(r / 80) - r / (80 + r)) / (np.log(6) - 5 / 6)

    pull, share = mass_at(stars, radius), efficiency * 10**log_mstar / 1e13
    began = brentq(
        lambda r: nfw(r) * ((r - radius) * (1 + share) + radius * share) - radius * pull, 0.01, 900
    )
    assert mass_at(halo, radius) == pytest.approx(nfw(began), rel=0.002)


@pytest.mark.parametrize("radius", [1, 5, 20])
def test_the_simulated_recipe_gives_the_papers_haloes(radius):
    stars = sersic_stars(*one(7, 4, 100)).spherical * one(3e11)[0]
    halo = project(contracted_nfw(*one(1e13, 400, 5, 100), stars, "simulated"))
    papers = haloes.contracted(*one(1e13, 400), 5.0, *one(3e11, 7))
    assert mass_at(halo, radius) == pytest.approx(mass_at(papers, radius), rel=0.003)


@pytest.mark.parametrize("recipe", ["adiabatic", "simulated"])
def test_no_efficiency_leaves_nfw(recipe):
    stars = sersic_stars(*one(7, 4, 100)).spherical * one(0)[0]
    halo = project(contracted_nfw(*one(1e13, 400, 5, 100), stars, recipe))
    nfw = haloes.gnfw(*one(1, 80)) * one(1e13 / (np.log(6) - 5 / 6))[0]
    assert mass_at(halo, 5) == pytest.approx(mass_at(nfw, 5), rel=0.001)


@given(st.floats(0.8, 6), st.floats(-0.5, 0.5))
def test_a_wide_aperture_obeys_the_virial_theorem_for_any_orbits(index, beta):
    rule = dispersion_rule(*one(0.3, index), torch.tensor([[60.0, 1, 0, 0]]), round(beta, 1))
    found = aperture_dispersion(isothermal(250), rule, *one(5))
    assert float(found) == pytest.approx(250 * (2 / 3) ** 0.5, rel=0.01)


@pytest.mark.parametrize("index", [1.0, 4.0])
def test_a_fibres_dispersion_agrees_with_a_direct_sum(index):
    """Isotropic stars in an isothermal sphere, with no seeing (Mamon & Lokas 2005, Eq. A15)."""
    x = np.exp(np.linspace(-9, 6, 1500))
    stars = sersic_stars(*one(1, index, 1e3))
    enclosed, slope = (
        v[:, 0].double().numpy()
        for v in stars.spherical.at(torch.tensor(x[:, None]).clamp(min=0.02).float())
    )
    density = enclosed * slope / x**3 * (x / x.clip(0.02)) ** (3 - (index > 2) * 0.8)
    seen = np.where(x > 0.8, 1 - (1 - 0.8**2 / x**2).clip(0) ** 1.5, 1)
    weights = np.where(x > 0.8, 1 - (1 - 0.8**2 / x**2).clip(0) ** 0.5, 1)
    expected = 250 * np.sqrt(
        2 / 3 * (density * x**3 * seen).sum() / (density * x**3 * weights).sum()
    )
    rule = dispersion_rule(*one(1, index), torch.tensor([[1.6, 0.0, 0, 0]]), 0.0)
    assert float(aperture_dispersion(isothermal(250), rule, *one(5))) == pytest.approx(
        expected, rel=0.005
    )


@pytest.mark.parametrize("slope", [1.7, 2.0, 2.3])
def test_ellipsoids_deflect_as_lenstronomys_power_law(slope):
    from lenstronomy.LensModel.lens_model import LensModel

    direction, q = np.exp(0.6j), 0.6
    shape = (1 - q) / (1 + q) * direction**2
    places = np.random.default_rng(0).uniform(0.3, 2, 50) * np.exp(1j * np.arange(50))
    keywords = {"theta_E": 1.2, "gamma": slope, "e1": shape.real, "e2": shape.imag}
    x, y = LensModel(["EPL"]).alpha(places.real, places.imag, [keywords])
    mass = Ellipsoids.matching((1.2 / RADII) ** (slope - 1), q, complex(direction))
    assert np.abs(mass.deflection(torch.tensor(places)).numpy() - (x + 1j * y)).max() < 0.002
