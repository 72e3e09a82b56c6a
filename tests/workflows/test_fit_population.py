import json

import numpy as np
import pandas as pd
import pytest
import xarray as xr

from sbi_lens import Config, InputError, fit_population, info, load_result, simulate
from sbi_lens.inference.mcmc import sample
from sbi_lens.io.catalogue import SCHEMA
from sbi_lens.population import exact_fit
from sbi_lens.population.result import neural_shifts


@pytest.fixture(scope="module")
def table(survey):
    def table(n):
        mocks = survey(n)
        return pd.DataFrame(
            {
                name: values.double().numpy()
                for name, values in mocks.items()
                if name in SCHEMA.columns
            }
        )

    return table


@pytest.fixture(scope="module")
def untidy(table, survey, tmp_path_factory):
    """A fit, with no config but short chains, of a catalogue with all that real ones hold."""
    lenses = table(120).assign(name=[f"lens {i}" for i in range(120)], theta_e=np.nan)
    lenses.loc[:1, "name"] = ["=1+1", "<script>x</script>"]
    lenses.loc[10:39, "radial_mag_ratio"] = np.nan
    lenses.loc[30:39, ["theta_1", "theta_2"]] = np.nan
    lenses.loc[30:39, "theta_e"] = survey(40)["true_theta_e"][30:].numpy()
    lenses.loc[1, "log_mstar"] = 13.9
    lenses.loc[2, "radial_mag_ratio"] = 5.0
    lenses.loc[3, "theta_2"] = lenses.loc[3, "theta_1"]
    lenses.loc[3, "radial_mag_ratio"] = 1.0
    config = Config(sampling={"effective_draws": 200})
    return lenses, fit_population(lenses, out=tmp_path_factory.mktemp("fit"), config=config)


def test_defaults_assume_no_selection_and_infer_masses_and_sizes(untidy, quick):
    result = untidy[1]
    assert result.options["lensing"] == "half-separation"
    assert result.summary["converged"]
    for name, truth in quick.simulator("survey").hyper.model_dump().items():
        assert abs(result.parameters[name]["median"] - truth) < 3.5 * result.posterior.sigma(name)


def test_impossible_lenses_are_named_and_keep_their_rows(untidy):
    lenses, result = untidy
    statuses = result.lenses["status"]
    assert result.lenses["name"].tolist() == lenses["name"].tolist()
    assert statuses[statuses != "ok"].index.tolist() == [1, 2]
    assert "stellar mass" in statuses[1]
    assert "magnification ratio" in statuses[2]
    assert result.lenses["log_mdm5"].isna().tolist() == (statuses != "ok").tolist()
    assert (result.summary["n_lenses"], result.summary["n_lenses_fitted"]) == (120, 118)
    assert any("lens 2." in warning for warning in result.warnings)


def test_the_folder_holds_the_result_and_names_stay_text(untidy):
    result = untidy[1]
    summary = json.loads((result.path / "summary.json").read_text())
    draws = xr.load_dataset(result.path / "posterior.nc", group="posterior")["mu_dm"]
    assert draws.dims == ("chain", "draw")
    expected = [summary["parameters"]["mu_dm"][key] for key in ("lower", "median", "upper")]
    assert np.percentile(draws, [16, 50, 84]).tolist() == expected
    assert pd.read_csv(result.path / "lenses.csv")["name"][0] == "'=1+1"
    page = (result.path / "report.html").read_text()
    assert "<script>" not in page
    assert "&lt;script&gt;" in page
    assert "not their parent galaxies" in page
    assert load_result(result.path).lenses["name"][0] == "=1+1"
    assert str(info(result.path)) == str(result)


def test_nothing_is_overwritten_unasked(untidy, quick):
    lenses, result = untidy
    with pytest.raises(InputError, match="--overwrite"):
        fit_population(lenses, out=result.path)
    folder = result.path / "mine"
    folder.mkdir()
    lenses.to_csv(folder / "lenses.csv")
    with pytest.raises(InputError, match="would replace the input"):
        fit_population(folder / "lenses.csv", out=folder, overwrite=True)


def test_one_lens_is_enough_and_the_prior_is_reported(table, quick, tmp_path):
    result = fit_population(table(1), out=tmp_path, config=quick, model="base")
    assert result.lenses["status"].tolist() == ["ok"]
    assert any("barely constrain" in warning for warning in result.warnings)


def test_a_doubled_catalogue_shrinks_errors_by_root_two(table, quick, tmp_path):
    known = {name: value for name, value in quick.simulator("survey").hyper if name != "mu_dm"}
    config = Config(model=quick.model, prior=known, sampling={"effective_draws": 3000})
    single, double = (
        fit_population(pd.concat([table(50)] * k)[::-1], out=tmp_path / str(k), config=config)
        for k in (1, 2)
    )
    sigma = single.posterior.sigma("mu_dm")
    assert sigma / double.posterior.sigma("mu_dm") == pytest.approx(np.sqrt(2), rel=0.08)
    assert double.parameters["mu_dm"]["median"] == pytest.approx(
        single.parameters["mu_dm"]["median"], abs=0.15 * sigma
    )


@pytest.mark.slow
def test_a_large_catalogues_outlier_is_found_before_any_sampling(
    table, quick, tmp_path, monkeypatch
):
    chains = []
    monkeypatch.setattr(exact_fit, "sample", lambda *given: chains.append(0) or sample(*given))
    lenses = table(450)
    lenses.loc[7, "log_mstar"] -= 1.5
    monkeypatch.setattr("sbi_lens.population.fit.decimal_slips", lambda *_: {})
    statuses = fit_population(lenses, out=tmp_path, config=quick).lenses["status"]
    assert statuses[statuses != "ok"].str[:7].to_dict() == {7: "outlier"}
    assert len(chains) == 1


@pytest.mark.slow
def test_an_outlier_and_a_short_chain_are_reported(table, quick, tmp_path):
    lenses = table(100)
    lenses.loc[7, "log_mstar"] -= 2
    config = Config(model=quick.model, prior=quick.prior, sampling={"max_calls": 1000})
    result = fit_population(lenses, out=tmp_path, config=config)
    assert result.lenses["status"][7].startswith("outlier")
    assert not result.summary["converged"]
    assert "did NOT converge" in result.warnings[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lensing": "positions"}, "needs the survey's selection"),
        ({"lensing": "positions-unbounded", "method": "neural"}, "needs --method exact"),
        ({"method": "neural", "config": Config(model={"scale_radius": 50})}, "scale_radius = 100"),
        ({"estimator": "mine"}, "only used with --method neural"),
        ({"device": "cuda:99"}, "no device"),
    ],
)
def test_options_that_cannot_work_are_refused_at_once(table, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        fit_population(table(5), out=tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "lensing", [pytest.param("positions", marks=pytest.mark.slow), "half-separation"]
)
def test_the_built_in_network_agrees_with_the_exact_fit(table, quick, tmp_path, lensing):
    lenses = table(300)
    lenses.loc[::4, "radial_mag_ratio"] = np.nan
    fits = [
        fit_population(lenses, out=tmp_path / method, config=quick, method=method, lensing=lensing)
        for method in ("exact", "neural")
    ]
    (shifts,) = neural_shifts(fits).values()
    assert max(abs(values["shift"]) for values in shifts.values()) < 0.7
    assert all(0.7 < values["width_ratio"] < 1.4 for values in shifts.values())
    exact, neural = (fit.lenses for fit in fits)
    for name in ("log_mstar_true", "log_mdm5", "gamma_dm"):
        pulls = (neural[name] - exact[name]) / exact[f"{name}_err"]
        assert pulls.std() < 0.25  # the two populations differ a little too


def test_the_network_leaves_out_an_impossible_lens(table, quick, tmp_path):
    lenses = table(200)
    lenses.loc[7, "radial_mag_ratio"] = 6.0
    result = fit_population(lenses, out=tmp_path, config=quick, method="neural", model="base")
    assert result.lenses["status"][7].startswith("left out: its radial magnification ratio")
    assert result.summary["n_lenses_fitted"] == 199


def test_the_network_refuses_to_extrapolate(table, quick, tmp_path):
    lenses = table(30).assign(log_mstar_err=1.5)
    prior = dict(quick.prior) | {"sigma_mstar": 0.8, "beta_reff": 0.1, "sigma_reff": 0.4}
    with pytest.raises(InputError, match=r"outside the range .* 1 \("):
        fit_population(lenses, out=tmp_path, config=Config(prior=prior), method="neural")


def test_mocks_that_are_no_lenses_are_counted_and_named(tmp_path):
    truth = {
        "mu_mstar": 10.0,
        "sigma_mstar": 0.6,
        "beta_reff": 0.0,
        "mu_reff": 1.3,
        "mu_gamma": 0.9,
    }
    truth |= {"beta_gamma": 0.0, "mu_dm": 10.3}
    config = Config(survey={"truth": truth, "z_source": 0.5})
    known = {name: value for name, value in config.simulator("survey").hyper if name != "mu_dm"}
    config = Config(survey=config.survey, prior=known, sampling={"effective_draws": 100})
    store = simulate(config, 40, out=tmp_path / "store")
    result = fit_population(store.path, out=tmp_path / "fit", config=config)
    assert (
        result.lenses["status"].str.contains("no lens").sum() == store.attributes["failed_rows"] > 0
    )


@pytest.mark.slow
def test_the_network_survives_the_far_corners_of_the_default_prior(table, tmp_path):
    config = Config(sampling={"effective_draws": 100})
    assert fit_population(table(6), out=tmp_path, method="neural", config=config).summary[
        "converged"
    ]


@pytest.fixture(scope="module")
def hundred(table, tmp_path_factory):
    config = Config(sampling={"effective_draws": 400})
    out = tmp_path_factory.mktemp("fit")
    return config, fit_population(table(100)[1:], out=out, config=config, method="neural")


@pytest.mark.parametrize("columns", [["theta_1", "theta_2"], ["r_eff"]])
def test_a_row_ten_times_too_large_is_named_and_moves_nothing(table, hundred, tmp_path, columns):
    (config, clean), lenses = hundred, table(100)
    lenses.loc[0, columns] *= 10
    result = fit_population(lenses, out=tmp_path, config=config, method="neural")
    assert result.lenses["status"][0].endswith("10 times too large")
    assert (result.lenses["status"][1:] == "ok").all()
    for name, found in result.parameters.items():
        shift = found["median"] - clean.parameters[name]["median"]
        assert abs(shift) < 0.3 * clean.posterior.sigma(name)


def test_ten_copies_of_one_lens_are_one_lens(table, quick, tmp_path):
    result = fit_population(pd.concat([table(1)] * 10), out=tmp_path, config=quick, model="base")
    assert result.lenses["status"].tolist() == ["ok", *["left out: it is a copy of row 1"] * 9]
