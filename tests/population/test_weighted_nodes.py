"""The exact likelihood of any lenses, against the paper's grid, the reference and mocks."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.integrate import quad
from scipy.special import expit
from scipy.stats import norm

import sbi_lens
from sbi_lens.inference.priors import Prior
from sbi_lens.io.catalogue import read_catalogue
from sbi_lens.io.parents import load_parent
from sbi_lens.physics.circular import CircularLens
from sbi_lens.population.galaxies import Population
from sbi_lens.population.measurements import measurements, with_rules
from sbi_lens.population.model import Model
from sbi_lens.population.observables import power_law_slope
from sbi_lens.population.selection.draws import PairProposal
from sbi_lens.population.selection.finding import mean_finding
from sbi_lens.population.selection.normaliser import normalised, per_lens
from sbi_lens.population.selection.settings import Fibre, ParentSettings, SelectionSettings
from sbi_lens.population.surveys.simulator import with_gaps
from sbi_lens.population.weighted.nodes import LensNodes
from sbi_lens.population.weighted.placing import adapt, hierarchy
from sbi_lens.runtime.columns import take
from sbi_lens.runtime.devices import CPU
from sbi_lens.runtime.random import Random
from sbi_lens.runtime.simulator import simulate_rows

EVERYTHING = {"images": False, "theta_e_err": 0.03, "gamma_err": 0.1, "sigma_v_err": 12.0}
EVERYTHING |= {"z_lens_err": 0.02, "z_source_err": 0.1, "missing_z_source": 0.4}
EVERYTHING |= {"sersic_index": {"uniform": [2, 7]}, "z_lens": {"uniform": [0.25, 0.6]}}
PARENT = {"z_range": [0.1, 0.8], "log_mstar_range": [10.8, 12.5]}
SURVEYS = {
    "gnfw": {"survey": EVERYTHING | {"truth": {"sigma_alpha": 0.08}}},
    "contracted": {
        "model": {"mass": "contracted", "halo_follows": "true"},
        "parent": PARENT,
        "survey": EVERYTHING | {"truth": {"sigma_alpha": 0.08}},
    },
    "images": {"parent": PARENT, "survey": {"missing_z_source": 0.3}},
    "slopes at their limit": {
        "survey": {
            "images": False,
            "truth": {"mu_gamma": 1.78, "beta_gamma": -0.9, "sigma_gamma": 0.03},
        }
    },
    "slacs-power-law": {},
    "slacs-contracted": {},
}


def log_densities(population, lenses, lensing, hyper, count=128):
    random, nodes = Random(0, "test"), LensNodes.of(population, lenses, lensing)
    for _ in range(2):
        adapt(nodes, take(hyper, slice(1)), random, 64)
    items = hierarchy(nodes, count, hyper, random)
    return per_lens(normalised(items, population, lenses, hyper, 2**12, random))(hyper).double()


@pytest.mark.parametrize("name", SURVEYS)
def test_the_mean_gradient_over_mocks_is_zero_at_the_truth(name):
    config = sbi_lens.load_config(name if "slacs" in name else None, **SURVEYS[name])
    simulator = config.simulator("survey")
    mocks = with_gaps(simulate_rows(simulator, 5, 0, 1200))
    lensing = "positions" if name == "images" else "einstein-radius"
    lenses = with_rules(measurements(mocks, config.model, lensing), config.model)
    truth = simulator.truth
    varied = [
        name for name, value in truth.items() if name != "log_rs_ratio" and (value or "xi" in name)
    ]
    steps = 0.004 * torch.cat(
        [torch.zeros(1, len(varied)), torch.eye(len(varied)), -torch.eye(len(varied))]
    )
    moved = {name: truth[name] + step.double() for name, step in zip(varied, steps.T, strict=True)}
    hyper = Prior(truth).complete(moved) | moved
    ahead, behind = log_densities(config.population(), lenses, lensing, hyper)[1:].chunk(2)
    scores = ahead - behind
    pulls = scores.mean(1) / scores.std(1) * scores.shape[1] ** 0.5
    assert pulls.abs().max() < 3.5, dict(zip(varied, pulls.tolist(), strict=True))
    assert pulls.square().mean() < 2.5


def test_each_of_the_papers_lenses_matches_the_reference(reference, paper):
    rows = slice(0, 200)
    catalogue = take(read_catalogue(reference / "sonnenfeld2021/catalogue.csv").columns(CPU), rows)
    lenses = measurements(catalogue, paper.model, "positions")
    point = {"mu_dm": 11.05, "beta_dm": 0.57, "xi_dm": -0.13, "sigma_dm": 0.065, "mu_gamma": 1.46}
    point |= {"beta_gamma": -0.25, "xi_gamma": -0.3, "sigma_gamma": 0.055, "log_alpha_sps": 0.1}
    hyper = paper.prior.for_model("extended").complete(
        {k: torch.tensor([v]) for k, v in point.items()}
    )
    found = log_densities(Population(paper.model), lenses, "positions", hyper, 1024)[0]
    kpc = paper.model.cosmology.kpc_per_arcsec(lenses["z_lens"])
    found -= torch.log(2 * lenses["radius"] * kpc**2)  # to a density in both images' kpc
    expected = pd.read_csv(reference / "sonnenfeld2021/log_likelihoods.csv")["point_a"][rows]
    errors = np.abs(found.numpy() - expected)
    assert np.median(errors) < 0.002
    assert errors.max() < 0.05


@pytest.mark.parametrize("slope", [1.3, 1.8, 2.0, 2.6])
def test_a_power_law_shows_its_own_slope_under_any_mass_sheet(slope):
    galaxy = {
        k: torch.tensor([v]) for k, v in {"log_m5": 11.4, "slope": slope, "log_reff": 1.0}.items()
    }
    mass, critical = (
        Population(Model(mass="power-law")).mass.mass(galaxy).projected,
        torch.tensor([2e9]),
    )
    sheet = (
        mass.samples.new_tensor([[1.0], [2.0]])
        * np.pi
        * critical
        * (100 * torch.linspace(-11, 2.64, 32).exp()) ** 2
    )
    for share in (0.0, 0.2):
        lens = CircularLens(
            type(mass)(mass.samples.lerp(sheet[None], share), mass.scale_radius), critical
        )
        assert float(power_law_slope(lens, lens.einstein_radius())) == pytest.approx(
            slope, abs=0.01
        )


def test_an_isothermal_lens_has_the_known_cross_sections():
    """Its images have magnifications of theta_E / beta + 1 and theta_E / beta - 1."""
    galaxy = {
        k: torch.tensor([v]) for k, v in {"log_m5": 11.4, "slope": 2.0, "log_reff": 1.0}.items()
    }
    wide = Fibre(radius=10, seeing=0.1, min_magnification=8)
    for selection, share in ((SelectionSettings(), 1 / 2), (SelectionSettings(fibre=wide), 1 / 4)):
        population = Population(Model(mass="power-law"), None, selection)
        lens = CircularLens(population.mass.mass(galaxy).projected, torch.tensor([2e9]))
        ring = lens.einstein_radius()
        assert float(
            population.source_limit(lens, ring, torch.tensor([5.0]))[0] / ring
        ) == pytest.approx(share, rel=0.003)


@pytest.mark.parametrize("log_a", [0.0, 1.0, 2.5])
@pytest.mark.parametrize("radius", [0.6, 0.95, 1.3])
def test_the_finding_probability_is_averaged_over_an_error(log_a, radius):
    hyper = {"log_a": torch.tensor(log_a), "theta_0": torch.tensor(1.0)}
    expected = quad(
        lambda x: expit(10**log_a * (x - 1)) * norm.pdf(x, radius, 0.15), -1, 3, points=[1]
    )[0]
    assert float(mean_finding(hyper, torch.tensor(radius), torch.tensor(0.15))) == pytest.approx(
        expected, abs=1e-4
    )


def test_the_parents_count_agrees_with_astropy():
    from astropy.cosmology import FlatLambdaCDM

    parent = load_parent(ParentSettings(**PARENT), Model())
    volume = np.diff(FlatLambdaCDM(70, 0.3).comoving_volume([0.1, 0.8]).value)[0] / (4 * np.pi)
    density = quad(lambda x: x**-1.207 * np.exp(-x), 10 ** (10.8 - 11.06), 30)[0]
    assert parent.count == pytest.approx(volume * density, rel=0.001)


def test_a_table_of_parents_selects_as_their_formula_does(tmp_path):
    config, random = (
        sbi_lens.load_config(None, parent=PARENT, survey={"images": False}),
        Random(1, "table"),
    )
    formula = config.population()
    galaxies = formula.parent.draw(random.normal(40_000, 3))
    kpc = config.model.cosmology.kpc_per_arcsec(galaxies["z_lens"])
    table = {"z": galaxies["z_lens"], "r_eff": 10 ** galaxies["log_reff"] / kpc}
    table |= {
        "log_mstar": galaxies["log_msps"] + 0.1 * random.normal(len(kpc)),
        "log_mstar_err": 0.1,
    }
    pd.DataFrame(table).to_csv(tmp_path / "parents.csv", index=False)
    listed = sbi_lens.load_config(
        None, parent={"table": str(tmp_path / "parents.csv")}
    ).population()

    simulator = config.simulator("survey")
    hyper = {name: torch.tensor([value, value]) for name, value in simulator.truth.items()}
    hyper["log_alpha_sps"][1] += 0.1
    totals = [
        PairProposal.towards(p, simulator.typical, hyper, random)
        .sobol(2**14, random)
        .total(hyper)
        .numpy()
        for p in (formula, listed)
    ]
    assert totals[1] == pytest.approx(totals[0], rel=0.06)
    assert totals[1][1] / totals[1][0] == pytest.approx(totals[0][1] / totals[0][0], rel=0.01)
    lens = {"z_lens": 0.5, "log_mstar": 11.4, "log_mstar_err": 0.15, "log_reff": 0.87}
    masses = [
        p.parent.stellar_mass({k: torch.tensor([v]) for k, v in lens.items()})["log_msps"]
        for p in (formula, listed)
    ]
    assert masses[0] < 11.36  # Eddington's bias
    assert masses[1] == pytest.approx(masses[0], abs=0.015)


def test_mocks_are_selected_with_their_own_sersic_index():
    survey = {"images": False, "sersic_index": {"log_uniform": [1, 9]}}
    survey["truth"] = {"theta_0": 1.0, "log_a": 2.5}
    config = sbi_lens.load_config(None, parent=PARENT, survey=survey)
    mocks = simulate_rows(config.simulator("survey"), 2, 0, 2**13)
    assert mocks["true_theta_e"].min() > 0.96
    assert mocks["sersic_index"].log().mean() == pytest.approx(np.log(3), abs=0.025)
