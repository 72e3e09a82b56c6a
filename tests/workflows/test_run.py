import json

import pytest

from sbi_lens import Config, InputError, info, run, simulate, train


def small(config, **changes):
    values = config.model_dump() | {"sampling": {"effective_draws": 100}} | changes
    values["survey"]["n_lenses"] = 60
    return Config(**values)


def test_a_run_trains_fits_reports_and_resumes(quick, tmp_path):
    config = small(quick, training=quick.training.model_dump() | {"n_lenses": 200_000})
    (tmp_path / "notes.txt").write_text("mine")
    first = run(config, out=tmp_path)
    (shifts,) = json.loads((tmp_path / "summary.json").read_text())["neural_shifts"].values()
    assert len(shifts) == 9
    assert max(abs(values["shift"]) for values in shifts.values()) < 1
    assert f"{shifts['mu_dm']['shift']:+.2f}" in (tmp_path / "report.html").read_text()
    assert len(info(tmp_path / "catalogue.csv").content["name"]) == 60
    assert info(tmp_path / "estimator.safetensors").content["n_lenses"] == 200_000

    kept = [tmp_path / "estimator.safetensors", tmp_path / "fits/exact-extended/posterior.nc"]
    written = [path.stat().st_mtime_ns for path in kept]
    (tmp_path / "fits/neural-extended/summary.json").unlink()
    again = run(config, out=tmp_path)
    assert [path.stat().st_mtime_ns for path in kept] == written
    assert again.fits["neural-extended"].parameters == first.fits["neural-extended"].parameters

    with pytest.raises(InputError, match="other settings"):
        run(config, out=tmp_path, seed=5)
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_the_papers_experiment_draws_its_tables_and_figures(paper, tmp_path):
    result = run(small(paper), out=tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert len(result.fits) == 6
    for item in (
        "Table 1",
        "Table 2",
        "Figs. 4 and 6",
        *(f"Fig. {n}" for n in (3, 5, 7, 8, 9, 10)),
    ):
        assert f"Compare {item} of" in page
    assert page.count("<img") == 7


def test_a_run_leaves_other_peoples_files_alone(quick, tmp_path):
    (tmp_path / "catalogue.csv").write_text("mine")
    with pytest.raises(InputError, match="no run made"):
        run(quick, out=tmp_path, overwrite=True)


def test_training_needs_many_populations_and_a_free_name(quick, tmp_path):
    store = simulate(quick, 2000, out=tmp_path / "store", purpose="survey")
    with pytest.raises(InputError, match="--purpose training"):
        train(quick, store.path, out=tmp_path / "estimator")
    config = Config(training={"n_lenses": 2000, "epochs": 2})
    assert train(config, out=tmp_path / "estimator").estimator.provenance["n_lenses"] == 4000
    with pytest.raises(InputError, match="--overwrite"):
        train(config, out=tmp_path / "estimator")
