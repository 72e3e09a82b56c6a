"""Real catalogues: dispersions, redshifts, a selection, and folders of fitted images."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import sbi_lens
from sbi_lens import InputError

SHORT = {"effective_draws": 200}
KNOWN = {"beta_m5": 0.6, "xi_m5": -0.1, "beta_slope": 0.0, "xi_slope": -0.6, "log_a": 1.0}
PARENT = {"z_range": [0.1, 0.8], "log_mstar_range": [10.8, 12.5]}


def pull(result, name, truth):
    return (result.parameters[name]["median"] - truth) / result.posterior.sigma(name)


@pytest.fixture(scope="module")
def config():
    survey = {"images": False, "sigma_v_err": 12.0, "missing_z_source": 0.3}
    parts = {"model": {"mass": "power-law"}, "parent": PARENT, "prior": KNOWN, "survey": survey}
    return sbi_lens.load_config(None, **parts, sampling=SHORT)


@pytest.fixture(scope="module")
def table(config, tmp_path_factory):
    store = sbi_lens.simulate(config, 120, out=tmp_path_factory.mktemp("mocks") / "store")
    table = pd.DataFrame({name: values.numpy() for name, values in store.read().items()})
    return table.assign(z_source=table["z_source"].replace(0, np.nan))


@pytest.fixture(scope="module")
def fitted(config, table, tmp_path_factory):
    spoilt = table.copy()
    spoilt.loc[3, ["z_lens", "z_source"]] = 0.95, 2.0
    spoilt.loc[5, "theta_e"] *= 10
    return sbi_lens.fit_population(spoilt, out=tmp_path_factory.mktemp("fit"), config=config)


def test_the_parent_is_recovered_and_set_beside_the_lenses(fitted, config):
    truth = config.simulator("survey").truth
    assert all(
        abs(pull(fitted, name, truth[name])) < 3 for name in ("mu_m5", "mu_slope", "theta_0")
    )
    assert fitted.summary["describes"] == "parent galaxies"
    assert "describe the parent galaxies" in str(fitted)
    means = fitted.summary["parent_and_lenses"]["means"]
    for name in ("log_msps", "mu_m5"):
        assert means[name]["lenses"]["median"] > means[name]["parent"]["median"]
    assert "The parent galaxies and the lenses" in (fitted.path / "report.html").read_text()


def test_lenses_that_do_not_belong_are_named(fitted):
    status = fitted.lenses["status"]
    assert status[3].startswith("left out: its redshift is outside the parent's")
    assert status[5].startswith("outlier")
    assert (status.drop([3, 5]) == "ok").all()


def test_missing_redshifts_are_inferred(fitted, table):
    missing = table["z_source"].isna() & (fitted.lenses["status"] == "ok")
    pulls = (fitted.lenses["z_source"] - table["true_z_source"]) / fitted.lenses["z_source_err"]
    assert 0.5 < pulls[missing].std() < 1.5
    assert any("no source redshift" in warning for warning in fitted.warnings)


@pytest.mark.slow
def test_arviz_compares_models_by_each_lens(table, tmp_path):
    from arviz_stats import compare

    known, trees = table.dropna()[:50], {}
    for model in ("base", "extended"):
        config = sbi_lens.load_config(None, model={"mass": "power-law"}, sampling=SHORT)
        result = sbi_lens.fit_population(known, out=tmp_path / model, config=config, model=model)
        assert result.summary["describes"] == "lenses"
        trees[model] = xr.load_datatree(result.path / "posterior.nc")
    assert trees["base"]["log_likelihood"]["lenses"].sizes["lens"] == 50
    assert compare(trees).index[0] == "extended"


def test_the_grid_and_the_nodes_give_one_log_likelihood(quick, survey, tmp_path):
    """A negligible error on a redshift takes a catalogue off the paper's grid."""
    table = pd.DataFrame({name: values.numpy() for name, values in survey(15).items()})
    fixed = quick.simulator("survey").hyper.model_dump() | {
        "log_alpha_sps": {"uniform": [0.1, 0.1001]}
    }
    config = sbi_lens.load_config("quickstart", prior=fixed, sampling={"effective_draws": 100})
    found = []
    for name, lenses in (("grid", table), ("nodes", table.assign(z_lens_err=1e-5))):
        result = sbi_lens.fit_population(lenses, out=tmp_path / name, config=config)
        assert ("nodes" in result.summary["diagnostics"]) == (name == "nodes")
        values = xr.load_dataset(result.path / "posterior.nc", group="log_likelihood")["lenses"]
        found.append(values.mean(("chain", "draw")).to_numpy())
    assert found[1] == pytest.approx(found[0], abs=0.05)


def test_no_headline_is_the_priors(table, tmp_path):
    prior = {"mu_slope": {"normal": [2.0, 0.01]}}
    config = sbi_lens.load_config(None, model={"mass": "power-law"}, prior=prior, sampling=SHORT)
    result = sbi_lens.fit_population(table.dropna()[:12], out=tmp_path, config=config, model="base")
    assert [line.partition(",")[0] for line in result.answers] == [
        "Mean log total mass within 5 kpc (M☉)"
    ]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.drop(columns="sigma_v_seeing"), "no column sigma_v_seeing"),
        (lambda t: t.assign(gamma=2.0), "no column gamma_err"),
        (lambda t: t.rename(columns={"z_source": "zs"}), "--column z_source=zs"),
        (lambda t: t.assign(sersic_index=0.1), "sersic_index: 0.1 is outside"),
        (lambda t: t.filter(regex="^(?!sigma_v|aperture)"), "rests on velocity dispersions"),
    ],
)
def test_a_catalogue_that_lacks_something_is_told_what(table, change, message, tmp_path):
    with pytest.raises(InputError, match=message):
        sbi_lens.fit_population(change(table), out=tmp_path, config="slacs-power-law")


def test_a_selection_needs_its_parent_and_can_be_turned_off():
    with pytest.raises(InputError, match=r"needs a \[parent\]"):
        sbi_lens.load_config(None, selection={"finding": "all"})
    assert sbi_lens.load_config("slacs-power-law", selection=False).population().selection is None


def test_a_forecasts_yield_follows_its_area_and_depth():
    def lenses(**forecast):
        return sbi_lens.load_config("euclid", forecast=forecast).section("survey").n_lenses

    assert 50_000 < lenses(area=14_000) < 200_000  # Collett 2015 expects 170,000
    assert lenses(area=7000) == pytest.approx(lenses(area=14_000) / 2, abs=1)
    assert (
        lenses(depth=25) < lenses(area=14_000) / 2
        and lenses(resolution=0.7) < lenses(area=14_000) / 5
    )


@pytest.mark.slow
def test_pixels_go_to_a_population_with_failures_as_a_selection(tmp_path):
    config = sbi_lens.load_config("pixels-to-dark-matter", survey={"n_lenses": 6}, sampling=SHORT)
    run = sbi_lens.run(config, out=tmp_path / "run", workers=0)
    assert abs(pull(run.fits["exact-extended"], "log_alpha_sps", 0.1)) < 3

    cutouts = pd.read_csv(run.path / "cutouts.csv")
    cutouts.loc[1, "image"], cutouts.loc[2, "log_mstar"] = "lost.fits", np.nan
    cutouts.to_csv(run.path / "mine.csv", index=False)
    images = sbi_lens.fit_images(run.path / "mine.csv", out=tmp_path / "images", workers=0)
    result = sbi_lens.fit_population(images.path, out=tmp_path / "fit", config=config)
    assert result.lenses["status"][1].startswith("selection only")
    assert result.lenses["status"][2] == "left out: it has no log_mstar"
    assert "mu_ok" in result.parameters


@pytest.mark.parametrize("selected", [pytest.param(True, marks=pytest.mark.slow), False])
def test_slacs_as_power_laws(reference, tmp_path, selected):
    options = {"config": "slacs-power-law", "ignore_selection": not selected}
    result = sbi_lens.fit_population(reference / "slacs/catalogue.csv", out=tmp_path, **options)
    mass, slope = (result.parameters[name]["median"] for name in ("mu_m5", "mu_slope"))
    assert slope == pytest.approx(1.99 if selected else 2.10, abs=0.04 if selected else 0.015)
    assert mass == pytest.approx(11.332 if selected else 11.363, abs=0.013)


@pytest.mark.slow
@pytest.mark.parametrize(("efficiency", "expected"), [(0.0, 0.22), (0.8, 0.0)])
def test_slacs_in_contracted_haloes(reference, tmp_path, efficiency, expected):
    config = sbi_lens.load_config("slacs-contracted", prior={"contraction_efficiency": efficiency})
    result = sbi_lens.fit_population(reference / "slacs/catalogue.csv", out=tmp_path, config=config)
    assert result.parameters["log_alpha_sps"]["median"] == pytest.approx(expected, abs=0.04)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["all", "large", "no redshifts"])
def test_the_parent_of_another_groups_mock(reference, tmp_path, case):
    table = pd.read_csv(reference / "sonnenfeld2023/catalogue.csv")
    table = {
        "large": table.query("theta_e > 1"),
        "no redshifts": table.drop(columns="z_source"),
    }.get(case, table)
    result = sbi_lens.fit_population(table, out=tmp_path, config="sonnenfeld2023")
    assert result.parameters["log_alpha_sps"]["median"] == pytest.approx(0.1, abs=0.02)
    assert case != "no redshifts" or abs(pull(result, "log_alpha_sps", 0.1)) < 2.5


@pytest.mark.slow
@pytest.mark.parametrize("many", [False, True])
def test_the_neural_fit_agrees_with_the_exact_one(
    many, config, table, fitted, tmp_path, monkeypatch
):
    if many:  # whose fit rests on a summary of the catalogue
        monkeypatch.setattr("sbi_lens.population.amortised.fitter._MANY_LENSES", 0)
    lenses = table.drop([3, 5])
    neural = sbi_lens.fit_population(lenses, out=tmp_path, config=config, method="neural")
    for name in ("mu_m5", "mu_slope", "mu_z_source"):
        assert abs(pull(fitted, name, neural.parameters[name]["median"])) < 0.7
        assert 0.7 < neural.posterior.sigma(name) / fitted.posterior.sigma(name) < 1.4


@pytest.mark.slow
def test_slips_are_found_in_lenses_with_no_source_redshift(config, table, tmp_path):
    spoilt = table.assign(z_source=table["z_source"].where(table.index >= 100))
    spoilt.loc[0, "r_eff"] *= 10
    spoilt.loc[1, "theta_e"] *= 10
    spoilt.loc[2, "r_eff"] /= 10
    options = {"config": config, "ignore_selection": True, "method": "neural"}
    statuses = sbi_lens.fit_population(spoilt, out=tmp_path, **options).lenses["status"]
    assert statuses[statuses != "ok"].to_dict() == {
        0: "outlier: its size seems 10 times too large",
        1: "outlier: its Einstein radius seems 10 times too large",
        2: "outlier: its size seems 10 times too small",
    }
