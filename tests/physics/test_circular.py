import numpy as np
import pytest
import torch

from sbi_lens.physics.circular import CircularLens
from sbi_lens.physics.mass import haloes
from sbi_lens.physics.mass.profile import LOG_RADII, Profile
from sbi_lens.physics.mass.stars import de_vaucouleurs

SIGMA_CRIT = 2.3e9


def random_lenses(n, seed):
    """From stars alone to haloes alone, with Einstein radii from 0.1 kpc."""
    draws = np.random.default_rng(seed).uniform([10.3, 9.5, 0.8, 0], [12.2, 11.8, 1.8, 1.5], (n, 4))
    log_mstar, log_mdm, slope, log_reff = torch.tensor(draws.T, dtype=torch.float32)
    halo = haloes.gnfw(slope, torch.full((n,), 100.0))
    halo = halo * (10**log_mdm / haloes.aperture_mass(halo))
    mass = halo + de_vaucouleurs(10**log_reff, halo.scale_radius) * 10**log_mstar
    kept = solve(mass).einstein_radius() > 0.1
    return Profile(mass.samples[kept], mass.scale_radius[kept])


def solve(mass):
    return CircularLens(mass, torch.full_like(mass.scale_radius, SIGMA_CRIT))


def test_isothermal_sphere():
    enclosed = np.pi * SIGMA_CRIT * 6.0 * 100 * LOG_RADII.values().exp().float()
    lens = solve(Profile(enclosed.expand(1, 2, -1).contiguous(), torch.tensor([100.0])))
    ring, selection = lens.einstein_radius(), lens.selection(1.0)
    images = lens.images(torch.tensor([2.0]), ring, selection)
    found = [ring, selection.beta_max, *images, lens.half_separation(torch.tensor([0.4]))]
    assert torch.cat(found).tolist() == pytest.approx([6, 3, 8, 4, 6], rel=1e-3)
    assert lens.radial_magnification(images[1]).item() == pytest.approx(1, rel=1e-4)


@pytest.mark.parametrize("limit", [0.1, 1.0, 4.0])
def test_selection_matches_a_fine_search(limit):
    mass = random_lenses(1000, seed=1)
    lens = solve(mass)
    radii = lens.einstein_radius() * torch.logspace(-1e-4, -3, 4000)[:, None]
    enclosed, slope = mass.at(radii)
    mean = enclosed / (np.pi * SIGMA_CRIT * radii**2)
    radial = 1 + mean * (1 - slope)
    margin = torch.minimum(radial, 1 / limit - (mean - 1) * radial).where(radii > 0.002, -1.0)
    last = (margin < 0).float().argmax(0) + torch.tensor([[-1], [0]])
    (before, after), offsets = margin.gather(0, last), ((mean - 1) * radii).gather(0, last)
    expected = torch.lerp(*offsets, before / (before - after))
    close = (lens.selection(limit).beta_max / expected - 1).abs() < 0.005
    assert close.float().mean() >= 0.998  # a lens right at the jump may fall on either side


def test_images_solve_the_lens_equation():
    mass = random_lenses(5000, seed=2)
    lens = solve(mass)
    ring, selection = lens.einstein_radius(), lens.selection(1.0)
    beta = selection.beta_max * torch.linspace(0.001, 0.9999, len(ring))
    outer, inner = lens.images(beta, ring, selection)
    for image, sign in (outer, 1), (inner, -1):
        source = sign * (image - mass.at(image)[0] / (np.pi * SIGMA_CRIT * image))
        assert ((source - beta).abs() / ring).max() < 1e-4
    assert ((outer > ring) & (ring > inner) & (inner >= 0.9999 * selection.inner_limit)).all()
    separation = lens.half_separation((outer - inner) / (outer + inner))
    assert (2 * separation / (outer + inner) - 1).abs().max() < 1e-3


def test_images_match_lenstronomy():
    models = pytest.importorskip("lenstronomy.LensModel.lens_model")
    from scipy.special import gamma

    r_eff, mstar, halo_unit = 7.0, 3e11, 1.2e13
    halo = haloes.gnfw(torch.ones(1), torch.tensor([100.0])) * torch.tensor([halo_unit])
    lens = solve(
        halo + de_vaucouleurs(torch.tensor([r_eff]), halo.scale_radius) * torch.tensor([mstar])
    )
    outer, inner = lens.images(torch.tensor([1.5]), lens.einstein_radius(), lens.selection(1.0))

    b = 1.9992 * 4 - 0.3271
    k_eff = mstar * b**8 * np.exp(-b) / (8 * np.pi * r_eff**2 * gamma(8) * SIGMA_CRIT)
    alpha_rs = halo_unit * (1 + np.log(0.5)) / (np.pi * 100 * SIGMA_CRIT)
    theirs = models.LensModel(["SERSIC", "NFW"])
    keywords = [
        {"k_eff": k_eff, "R_sersic": r_eff, "n_sersic": 4},
        {"Rs": 100, "alpha_Rs": alpha_rs},
    ]
    x = np.array([outer.item(), -inner.item()])
    assert theirs.ray_shooting(x, 0 * x, keywords)[0] == pytest.approx(1.5, abs=2e-3)
    radial = 1 / (1 - theirs.hessian(x, 0 * x, keywords)[0])
    ours = lens.radial_magnification(torch.stack([outer, inner]))[:, 0]
    assert ours.tolist() == pytest.approx(radial, rel=2e-3)


def test_a_diffuse_galaxy_has_no_einstein_radius():
    stars = de_vaucouleurs(torch.tensor([50.0]), torch.tensor([100.0])) * torch.tensor([1e9])
    assert solve(stars).einstein_radius().isnan()
