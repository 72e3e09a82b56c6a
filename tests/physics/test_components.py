"""Each component of a lens model, and the solver for their sum, against lenstronomy."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sbi_lens.imaging.model.mass import Mass, Multipole, Perturber, PowerLaw, Satellite, Shear
from sbi_lens.imaging.model.scene import turned
from sbi_lens.physics.lens_equation import find_images
from sbi_lens.physics.light.gaussians import concentric, scattered

pytest.importorskip("lenstronomy")
from lenstronomy.LensModel.lens_model import LensModel
from lenstronomy.LensModel.Solver.lens_equation_solver import LensEquationSolver
from lenstronomy.LightModel.light_model import LightModel

EVERY = (PowerLaw(), Shear(), Multipole(3), Multipole(4), Satellite(1))
seeds = st.integers(0, 2**32 - 1)


def drawn(rng):
    spreads = dict.fromkeys(("e1", "e2", "center_x", "center_y"), 0.1)
    spreads |= dict.fromkeys(("gamma1", "gamma2"), 0.04)
    spreads |= {f"m{order}_{part}": 0.01 for order in (3, 4) for part in ("cos", "sin")}
    values = {name: rng.normal(0, sigma) for name, sigma in spreads.items()}
    place = rng.uniform(1.5, 2.5) * np.exp(2j * np.pi * rng.random())
    values |= {"satellite1_x": place.real, "satellite1_y": place.imag}
    values |= {"satellite1_theta_e": rng.uniform(0.05, 0.3)}
    values |= {"theta_e": rng.uniform(0.7, 1.5), "gamma": rng.uniform(1.8, 2.3)}
    return values, {
        name: torch.tensor([value], dtype=torch.float64) for name, value in values.items()
    }


def theirs(components, values):
    names, keywords = zip(*(part.profile(values) for part in components), strict=True)
    return LensModel(list(names)), list(keywords)


@pytest.mark.parametrize("component", EVERY, ids=repr)
@given(seed=seeds)
def test_a_mass_component_deflects_as_in_lenstronomy(component, seed):
    rng = np.random.default_rng(seed)
    (values, scene), (x, y) = drawn(rng), rng.normal(0, 1.5, (2, 1, 50))
    model, keywords = theirs([component], values)
    expected = model.alpha(x[0] + values["center_x"], y[0] + values["center_y"], keywords)
    found = component.deflection(scene, torch.tensor(x), torch.tensor(y))
    assert torch.cat(found).numpy() == pytest.approx(np.array(expected), abs=1e-7)


@given(seed=seeds, angle=st.floats(0, 7), mirrored=st.booleans())
def test_a_scene_turns_with_its_frame(seed, angle, mirrored):
    rng, turn = np.random.default_rng(seed), complex(np.exp(1j * angle))
    scene, places = drawn(rng)[1], torch.tensor(rng.normal(0, 1.5, (20, 2)) @ [1, 1j])

    def moved(z):
        return turn * (z.conj() if mirrored else z)

    after = Mass.of(scene).landing(turned(scene, turn, mirrored), moved(places))
    assert Mass.of(scene) == Mass(EVERY)
    assert (after - moved(Mass(EVERY).landing(scene, places))).abs().max() < 1e-9


@given(seed=seeds)
def test_fermat_potentials_differ_as_in_lenstronomy_whatever_a_perturber_shifts(seed):
    rng, parts = np.random.default_rng(seed), (*EVERY, Perturber(1))
    values = drawn(rng)[0]
    values |= {"perturber1_theta_e": 0.7, "perturber1_x": 4.0, "perturber1_y": rng.normal()}
    scene = {name: torch.tensor([value], dtype=torch.float64) for name, value in values.items()}
    places, source, mass = rng.normal(0, 1, (4, 2)) @ [1, 1j], 0.1 - 0.2j, Mass.of(scene)
    found = mass.fermat_potential(scene, torch.tensor(places)[None], torch.tensor([source]))[0]
    source += complex(values["center_x"], values["center_y"]) + mass.source_shift(scene)
    model, keywords = theirs(parts, values)
    expected = model.fermat_potential(places.real, places.imag, keywords, source.real, source.imag)
    assert mass == Mass(parts)
    assert found.diff().numpy() == pytest.approx(np.diff(expected), abs=1e-6)


def test_the_solver_finds_every_image_that_lenstronomy_does():
    counts = set()
    for seed in range(25):
        rng = np.random.default_rng(seed)
        (values, scene), source = drawn(rng), complex(*rng.normal(0, 0.12, 2))
        images, gains = (found.numpy() for found in Mass(EVERY).images(scene, source))
        model, keywords = theirs(EVERY, values)
        place = source.real + values["center_x"], source.imag + values["center_y"]
        x, y = LensEquationSolver(model).image_position_from_source(
            *place, keywords, min_distance=0.03, search_window=7, magnification_limit=0.2
        )
        assert abs((x + 1j * y)[:, None] - images).min(1).max() < 1e-5
        landed = model.ray_shooting(images.real, images.imag, keywords)
        assert np.transpose(landed) == pytest.approx(np.tile(place, (len(images), 1)), abs=1e-6)
        assert gains == pytest.approx(
            model.magnification(images.real, images.imag, keywords), rel=0.01
        )
        counts.add(len(images))
    assert {2, 4} <= counts


@given(seed=seeds)
def test_for_one_power_law_the_solver_agrees_with_the_closed_form(seed):
    rng = np.random.default_rng(seed)
    (values, scene), source = drawn(rng), complex(*rng.normal(0, 0.15, 2))
    expected, number = find_images(scene, torch.tensor([source], dtype=torch.complex128))
    images = Mass().images(scene, source)[0] - complex(values["center_x"], values["center_y"])
    assert len(images) == number
    assert (images[:, None] - expected[0, :number]).abs().amin(0).max() < 1e-6


@given(seed=seeds)
def test_gaussians_are_those_of_lenstronomy(seed):
    rng = np.random.default_rng(seed)
    (x, y), (e1, e2), width = (
        rng.normal(0, 0.5, (2, 60)),
        rng.normal(0, 0.15, 2),
        rng.uniform(0.1, 1),
    )
    keywords = {"amp": 2 * np.pi * width**2, "sigma": width, "center_x": 0.1, "center_y": -0.2}
    model, along_x, along_y = LightModel(["GAUSSIAN_ELLIPSE"]), torch.tensor(x), torch.tensor(y)
    one = [torch.tensor([value], dtype=torch.float64) for value in (e1, e2, width, 1.0)]
    found = concentric(along_x[None] - 0.1, along_y[None] + 0.2, *one[:3])[0, 0]
    expected = model.surface_brightness(x, y, [keywords | {"e1": e1, "e2": e2}])
    assert found.numpy() == pytest.approx(expected, abs=1e-9)
    found = scattered(along_x, along_y, one[3] * (0.1 - 0.2j), *one[2:])[0]
    expected = model.surface_brightness(x, y, [keywords | {"e1": 0, "e2": 0}])
    assert found.numpy() == pytest.approx(expected, abs=1e-9)
