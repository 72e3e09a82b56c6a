import json

import pytest

import sbi_lens
from sbi_lens import Config, InputError, info, run, simulate, train
from sbi_lens.imaging.network.estimator import PolarEstimator


def small(config, **changes):
    values = config.model_dump() | {"sampling": {"effective_draws": 100}} | changes
    values["survey"]["n_lenses"] = 60
    return Config(**values)


@pytest.mark.slow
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


@pytest.mark.slow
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
    with pytest.raises(InputError, match="no record"):
        run(quick, out=tmp_path, overwrite=True)


def test_training_needs_many_populations_and_a_free_name(quick, tmp_path):
    store = simulate(quick, 2000, out=tmp_path / "store", purpose="survey")
    with pytest.raises(InputError, match="--purpose training"):
        train(quick, store.path, out=tmp_path / "estimator")
    config = Config(training={"n_lenses": 2000, "epochs": 2})
    assert train(config, out=tmp_path / "estimator").estimator.provenance["n_lenses"] == 4000
    with pytest.raises(InputError, match="--overwrite"):
        train(config, out=tmp_path / "estimator")


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.slow
def test_a_batch_may_be_larger_than_a_block(stored, tmp_path, monkeypatch):
    sizes, loss = [], PolarEstimator.loss
    monkeypatch.setattr(
        PolarEstimator,
        "loss",
        lambda self, rows: sizes.append(len(rows["pixels"])) or loss(self, rows),
    )
    training = {"n_lenses": 2048, "batch_size": 2048, "width": 16}
    config = sbi_lens.load_config("park2021", training=training, instrument={"pixels": 32})
    store = simulate(config, out=tmp_path / "s", purpose="training").path if stored else None
    train(config, store, out=tmp_path / "estimator")
    assert sizes[0] == 2048


@pytest.mark.slow
def test_an_experiment_on_images_compares_methods_and_depths(tmp_path):
    (tmp_path / "small.toml").write_text('extends = "park2021"\n[survey]\nn_lenses = 3')
    result = sbi_lens.run(tmp_path / "small.toml", out=tmp_path / "run")
    assert list(result.fits) == ["refined", "neural", "refined-2700s", "refined-10800s"]
    shallow, deep = (result.fits[f"refined-{seconds}s"].lenses for seconds in (2700, 10800))
    assert shallow["z_lens"].equals(deep["z_lens"])
    assert (deep["gamma_err"] / shallow["gamma_err"]).mean() < 0.85
    page = (tmp_path / "run/report.html").read_text()
    assert "Doubles and quads" in page
    assert "neural, 5400 s" in page


@pytest.mark.slow
def test_a_network_for_images_trains_from_a_store_and_is_used(tmp_path):
    (tmp_path / "small.toml").write_text(
        'extends = "park2021"\nfits = [{ method = "refined" }]\n[survey]\nn_lenses = 2\n'
        "[training]\nn_lenses = 2048\nepochs = 4\nwidth = 48\nbatch_size = 64"
    )
    result = sbi_lens.run(tmp_path / "small.toml", out=tmp_path / "run")
    estimator = sbi_lens.info(tmp_path / "run/estimator.safetensors").content
    assert estimator["examples_seen"] == 4 * 2048
    assert estimator["held_out_loss"] < 21 * 1.419 - 2  # that of the prior, less what it learnt
    assert result.fits["refined"].summary["settings"]["estimator_examples"] == 4 * 2048
    assert result.fits["refined"].summary["n_lenses_ok"] >= 1


@pytest.mark.slow
def test_a_training_from_the_built_in_network_keeps_what_that_has_learnt(tmp_path):
    little = {"n_lenses": 1024, "epochs": 1, "learning_rate": 1e-4}
    config = sbi_lens.load_config("image-estimator", training=little)
    record = sbi_lens.train(config, out=tmp_path / "net", start="built-in").estimator.provenance
    assert record["held_out_loss"] < record["start"]["held_out_loss"] + 3 < 0
    with pytest.raises(InputError, match="the same kind of lens"):
        sbi_lens.train("galaxy-estimator", out=tmp_path / "other", start=tmp_path / "net")
    with pytest.raises(InputError, match="networks of fit images"):
        sbi_lens.train("quickstart", out=tmp_path / "other", start="built-in")
