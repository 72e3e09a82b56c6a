import h5py
import numpy as np
import pytest
import torch
from astropy import constants, units
from astropy.cosmology import FlatwCDM
from hypothesis import given
from hypothesis import strategies as st
from scipy.integrate import quad
from scipy.special import gammainc

from sbi_lens.physics.circular import CircularLens
from sbi_lens.physics.distances import Cosmology
from sbi_lens.physics.mass import haloes
from sbi_lens.physics.mass.stars import de_vaucouleurs, stellar_shells


def one(value):
    return torch.tensor([value], dtype=torch.float32)


@given(st.floats(0.01, 3), st.floats(0.01, 7), st.floats(0.1, 0.9), st.floats(-2.5, -0.3))
def test_scales_match_astropy(z_lens, gap, omega_m, w):
    cosmology, ours = FlatwCDM(67, omega_m, w0=w), Cosmology(67, omega_m, w)
    near, far = (cosmology.comoving_distance(z) for z in (z_lens, z_lens + gap))
    d_lens = near / (1 + z_lens)
    sigma_crit = constants.c**2 / (4 * np.pi * constants.G) * far / (far - near) / d_lens
    kpc, found = ours.lensing_scales(one(z_lens), one(z_lens + gap))
    assert kpc.item() == pytest.approx(d_lens.to_value("kpc") * units.arcsec.to("rad"), rel=1e-5)
    assert found.item() == pytest.approx(sigma_crit.to_value("Msun / kpc2"), rel=1e-4)
    density = 1e13 / (4 / 3 * np.pi * ours.r200(one(1e13), one(z_lens)).item() ** 3)
    assert density == pytest.approx(
        200 * cosmology.critical_density(z_lens).to_value("Msun / kpc3"), rel=1e-4
    )


@given(st.floats(0.3, 50), st.floats(0.02, 30))
def test_stars_follow_de_vaucouleurs(r_eff, multiple):
    mass = de_vaucouleurs(one(r_eff), one(100)).at(one(r_eff * multiple).clamp(max=1000))[0]
    expected = gammainc(8, 7.66924944 * min(multiple, 1000 / r_eff) ** 0.25)
    assert mass.item() == pytest.approx(expected, rel=5e-5)


def test_deprojected_stars_hold_all_the_mass_and_half_within_1_35_r_eff():
    log_r = torch.linspace(-14, 9, 4601, dtype=torch.float64)
    mass = torch.cumulative_trapezoid(stellar_shells(log_r), log_r)
    assert mass[-1].item() == pytest.approx(1, abs=1e-5)
    assert np.exp(np.interp(0.5, mass, log_r[1:])) == pytest.approx(1.350, abs=2e-3)


@given(st.floats(0.3, 2.0), st.floats(-3, 0.7))
def test_gnfw_matches_direct_integration(slope, log_x):
    x = 10**log_x

    def shells(r):
        return r ** (2 - slope) * (1 + r) ** (slope - 3)

    sphere = quad(shells, 0, x)[0]
    caps = quad(lambda t: shells(x * np.cosh(t)) * (1 - np.tanh(t)) * x * np.sinh(t), 0, 17)[0]
    assert haloes.gnfw_in_spheres(one(slope), one(80)).at(one(80 * x))[0].item() == pytest.approx(
        sphere, rel=3e-4
    )
    assert haloes.gnfw(one(slope), one(80)).at(one(80 * x))[0].item() == pytest.approx(
        sphere + caps, rel=3e-4
    )


def test_a_halo_with_almost_no_stars_stays_nfw():
    halo = haloes.contracted(one(1e14), one(800), 5.0, one(2e10), one(200))
    nfw = haloes.gnfw(one(1), one(160)) * one(1e14 / (np.log(6) - 5 / 6))
    assert haloes.aperture_mass(halo).item() == pytest.approx(
        haloes.aperture_mass(nfw).item(), rel=1e-4
    )


def test_a_galaxy_beyond_the_tables_gives_nan_not_an_extrapolation():
    assert haloes.aperture_mass(
        haloes.contracted(one(1e9), one(20), 5.0, one(1e12), one(5))
    ).isnan()


def test_contracted_haloes_reproduce_the_published_mock(reference):
    with h5py.File(reference / "sonnenfeld2021/contrmock_0_pop.hdf5") as file:
        mock = {
            name: torch.tensor(values[()], dtype=torch.float32) for name, values in file.items()
        }
    m200, mstar, r_eff = (10 ** mock[name] for name in ("lm200", "lmstar", "lreff"))
    z = torch.full_like(m200, 0.4)
    halo = haloes.contracted(m200, Cosmology(70, 0.3).r200(m200, z), 5.0, mstar, r_eff)
    mass = halo + de_vaucouleurs(r_eff, halo.scale_radius) * mstar
    lens = CircularLens(mass, Cosmology(70, 0.3).lensing_scales(z, torch.full_like(z, 1.5))[1])
    for found, published in [
        (haloes.aperture_mass(halo), 10 ** mock["lmdm5"]),
        (lens.einstein_radius(), mock["rein"]),
        (lens.selection(1.0).beta_max, mock["beta_max"]),
    ]:
        assert ((found / published - 1).abs() < 0.005).float().mean() >= 0.99
