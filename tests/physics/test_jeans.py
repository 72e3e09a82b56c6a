import math

import numpy as np
import pytest
import torch
from dispersions import CASES, ours, theirs

from sbi_lens.physics.distances import ARCSEC, SPEED_OF_LIGHT
from sbi_lens.physics.jeans import Aperture, dispersion


@pytest.mark.parametrize("anisotropy", [0.3, 1.0, 1000.0])
@pytest.mark.parametrize("aperture", [Aperture(2000, 0.7), Aperture(2000, 2.0, 3000)])
def test_all_of_an_isothermal_galaxy_obeys_the_virial_theorem(anisotropy, aperture):
    one = torch.ones(1, dtype=torch.float64)
    found = dispersion(one, 2 * one, 0.2 * one, anisotropy * one, aperture.weights())
    circular = SPEED_OF_LIGHT * math.sqrt(ARCSEC / (2 * math.pi))
    assert found.item() == pytest.approx(circular / math.sqrt(3), rel=0.003)


@pytest.mark.parametrize("case", CASES[:2])
def test_it_agrees_with_lenstronomy(case):
    assert ours(*case) == pytest.approx(theirs(*case, draws=15_000), rel=0.005)


@pytest.mark.parametrize("beta", [-0.3, 0.3])
def test_a_ring_with_constant_anisotropy_matches_lenstronomy(beta):
    from lenstronomy.GalKin.galkin import Galkin

    galkin = Galkin(
        {
            "anisotropy_model": "const",
            "mass_profile_list": ["SPP"],
            "light_profile_list": ["HERNQUIST"],
        },
        {"aperture_type": "shell", "r_in": 0.4, "r_out": 1.2},
        {"psf_type": "GAUSSIAN", "fwhm": 0.5},
        {"d_d": 1000, "d_s": 1500, "d_ds": 1500},
        {
            "interpol_grid_num": 1000,
            "max_integrate": 1000,
            "min_integrate": 1e-3,
            "log_integration": True,
        },
        analytic_kinematics=False,
    )
    np.random.seed(0)
    mass, light = [{"theta_E": 1.2, "gamma": 2.1}], [{"amp": 1, "Rs": 0.551}]
    expected = galkin.dispersion(mass, light, {"beta": beta}, 1000)
    lens = torch.tensor([[1.2], [2.1], [1.0], [beta]])
    found = dispersion(*lens, Aperture(2.4, 0.5, hole=0.8).weights(), "constant")
    assert found.item() == pytest.approx(expected, rel=0.01)
