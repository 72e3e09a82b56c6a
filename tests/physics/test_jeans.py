import math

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
