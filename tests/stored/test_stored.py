"""What each release wrote opens whole, and still serves. `write.py` made the archives."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import sbi_lens
from sbi_lens.report.lens_page import lens_page

RELEASES = sorted(path.stem for path in Path(__file__).parent.glob("*.zip"))


@pytest.fixture
def expected(release, tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).with_name(f"{release}.zip"), tmp_path)
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("expected.json").read_text())


def sums(arrays):
    found = {name: np.nansum(np.asarray(values, float)) for name, values in arrays.items()}
    return pytest.approx(found, rel=1e-5)


def since(first):
    return pytest.mark.parametrize("release", RELEASES[RELEASES.index(first) :])


@since("0.1.0")
def test_stores_and_results_hold_what_was_written(expected, release):
    assert len(expected["stores"]) >= 2
    for path, columns in expected["stores"].items():
        assert sbi_lens.info(path).content["sbi_lens_version"] == release  # verifies each block
        assert columns == sums(xr.open_zarr(path, chunks=None))
    assert expected["results"]
    for path, held in expected["results"].items():
        result = sbi_lens.load_result(path)
        assert result.parameters == held["parameters"]
        assert held["posterior"] == sums(result.posterior.draws)
        assert held["lenses"] == sums(result.lenses[list(held["lenses"])])
        assert sbi_lens.info(path).text == str(result)
    assert "a finished run" in sbi_lens.info("run").text


@since("0.1.0")
def test_estimators_give_the_values_saved_with_them(expected):
    for path in (Path("run/estimator.safetensors"), *Path().glob("*.safetensors")):
        assert sbi_lens.load_estimator(path).provenance["n_lenses"] == 1024  # checks its probes


@since("0.1.0")
def test_a_store_is_extended_with_its_rows_kept(expected):
    store = sbi_lens.simulate("population.toml", 9, out="training.zarr", purpose="training")
    assert store.n_rows == 9
    assert expected["stores"]["training.zarr"] == sums({k: v[:5] for k, v in store.read().items()})


@since("0.2.0")
def test_lens_models_keep_their_draws_pictures_and_distances(expected):
    result = sbi_lens.load_result("images")
    assert expected["lens"]["draws"] == sums(result.draws(1))
    assert result.lenstronomy(1) == expected["lens"]["lenstronomy"]
    assert expected["pixels"] == sums(sbi_lens.load_mocks("images.zarr")[["image", "noise"]])
    assert lens_page(result).count("data:image/webp") == 2
    again = sbi_lens.fit_h0("images", out="again", config="images.toml")
    assert again.parameters["h0"]["median"] == pytest.approx(
        result.parameters["h0"]["median"], abs=0.1 * result.posterior.sigma("h0")
    )


@since("0.3.0")
def test_a_blinded_result_and_a_calibration_open(expected):
    assert sbi_lens.unblind("blinded").parameters == expected["results"]["images"]["parameters"]
    assert sbi_lens.info("calibration").content["n_surveys"] == 5


@since("0.3.0")
def test_folders_with_no_list_of_their_files_resume(expected):
    before = Path("calibration/surveys/0.json").stat().st_mtime_ns
    options = {"estimator": "custom.safetensors", "surveys": 6, "workers": 0}
    assert sbi_lens.calibrate("sphere.toml", out="calibration", **options).summary["n_surveys"] == 6
    assert Path("calibration/surveys/0.json").stat().st_mtime_ns == before
    found = sbi_lens.run("population.toml", out="run").fits["exact-base"]
    assert found.parameters == expected["results"]["run/fits/exact-base"]["parameters"]
    for name in ("summary.json", "report.html"):  # as a kill leaves it
        Path("blinded", name).unlink()
    result = sbi_lens.fit_images("images.zarr", out="blinded", config="images.toml")
    assert "h0_offset" in result.parameters
    assert result.lenses["seconds"].notna().all()  # fitted again, by today's model


@since("0.2.0")
def test_overwriting_them_removes_only_what_is_certainly_ours(expected):
    mine = [Path("images/lenses/5.json"), Path("images/checks.json"), Path("images/notes")]
    for file in mine:
        file.write_text('{"mine": 1}')
    sbi_lens.fit_h0("distances.csv", out="images", overwrite=True)
    assert all(file.exists() for file in mine)
    assert list(Path("images/lenses").iterdir()) == mine[:1]
