import pytest

import sbi_lens
from sbi_lens import Config, InputError

TRUTH = sbi_lens.Config().simulator("survey").hyper.model_dump()


def two_free(**changes):
    free = {"mu_dm": {"uniform": (10.8, 11.3)}, "log_alpha_sps": {"uniform": (0, 0.25)}}
    return Config(prior=TRUTH | free, model={"min_magnification": 1}, **changes)


@pytest.mark.slow
def test_it_passes_a_right_fit_and_adds_surveys_on_a_second_call(tmp_path):
    options = {"out": tmp_path, "n_lenses": 40, "method": "neural", "workers": 0}
    sbi_lens.calibrate(two_free(), surveys=5, **options)
    written = (tmp_path / "surveys/0.json").stat().st_mtime_ns
    result = sbi_lens.calibrate(two_free(), surveys=12, **options)
    assert (tmp_path / "surveys/0.json").stat().st_mtime_ns == written
    assert result.passed
    assert result.summary["lenses"]["coverage"]["68%"]["share"] == pytest.approx(0.68, abs=0.06)
    assert sbi_lens.info(tmp_path).content == result.summary
    with pytest.raises(InputError, match="other settings"):
        sbi_lens.calibrate(two_free(), surveys=12, **options | {"n_lenses": 41})


def test_it_measures_the_bias_of_fitting_with_the_wrong_model(tmp_path):
    """Mocks have heavier stars than the fit allows, which it must put into their haloes."""
    wrong = Config(prior=TRUTH | {"mu_dm": {"uniform": (10.5, 12)}})
    mocks = Config(survey={"truth": {"log_alpha_sps": TRUTH["log_alpha_sps"] + 0.2}})
    options = {"surveys": 5, "n_lenses": 20, "ignore_magnification": True, "workers": 0}
    result = sbi_lens.calibrate(wrong, mocks=mocks, out=tmp_path, **options)
    assert not result.passed
    assert result.summary["survey"]["parameters"]["mu_dm"]["mean_pull"] > 3
    assert result.summary["lenses"]["parameters"]["log_mstar_true"]["bias"] < -0.03


def test_it_serves_h0_from_images(park, tmp_path):
    result = sbi_lens.calibrate(park, out=tmp_path, surveys=5, n_lenses=2, workers=0)
    h0 = result.summary["survey"]["parameters"]["h0"]
    assert h0["median_sigma"] < 4
    assert abs(h0["mean_pull"]) < 3 / 5**0.5
    assert list(result.summary["lenses"]["parameters"]) == ["theta_e", "gamma"]


@pytest.mark.slow
def test_a_model_beyond_the_grid_is_trained_fitted_and_calibrated(tmp_path):
    values = sbi_lens.load_config("beyond-the-grid").model_dump()
    free = {
        name: values["prior"][name] for name in ("log_alpha_sps", "sigma_alpha", "log_rs_ratio")
    }
    values |= {"prior": TRUTH | free, "calibration": {"surveys": 5, "n_lenses": 30}}
    values["training"] |= {"n_lenses": 150_000, "batch_size": 512}
    values["survey"]["n_lenses"] = 150
    config = Config(**values | {"sampling": {"effective_draws": 200}})
    fit = sbi_lens.run(config, out=tmp_path).fits["neural-extended"]
    for name, truth in {"log_alpha_sps": 0.1, "sigma_alpha": 0.08}.items():
        assert abs(fit.parameters[name]["median"] - truth) < 3 * fit.posterior.sigma(name) < 0.12
    assert sbi_lens.info(tmp_path / "calibration").content["n_surveys_fitted"] == 5
    for method, message in (
        ("exact", "cannot fit a model with theta_err"),
        ("neural", "trained without"),
    ):
        with pytest.raises(InputError, match=message):
            sbi_lens.fit_population(
                tmp_path / "survey.zarr", out=tmp_path / "x", config=config, method=method
            )
