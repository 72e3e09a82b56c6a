"""Output folders: nothing of the user's is lost, and a command that is stopped goes on."""

import errno
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import sbi_lens
from sbi_lens import InputError
from sbi_lens.analyses.images import lens_job
from sbi_lens.runtime.locks import exclusive

DISTANCES = (
    "name,z_lens,z_source,ddt,ddt_plus,ddt_minus\nA,0.5,2,3000,200,150\nB,0.3,1,1900,90,80\n"
)
QUICK = sbi_lens.ImageConfig(sampling={"effective_draws": 50}, prior={"light": 0.0})
TRUTH = sbi_lens.Config().simulator("survey").hyper.model_dump()
TINY = {
    "prior": TRUTH | {"mu_dm": {"uniform": (10.8, 11.3)}},
    "survey": {"n_lenses": 4},
    "sampling": {"effective_draws": 100},
}


def files_of(folder):
    return {
        file.relative_to(folder): file.read_bytes() for file in folder.rglob("*") if file.is_file()
    }


def plant(folder):
    """A file of the user's in every folder there is."""
    files = [inner / "mine.txt" for inner in (folder, *folder.rglob("*")) if inner.is_dir()]
    for file in files:
        file.write_text("precious")
    return files


@pytest.fixture
def distances(tmp_path):
    (tmp_path / "distances.csv").write_text(DISTANCES)
    return tmp_path / "distances.csv"


@pytest.fixture(scope="module")
def cutouts(write_cutouts, tmp_path_factory):
    table = write_cutouts("park2021", 3, tmp_path_factory.mktemp("cutouts"))
    return table.assign(name=["A", "B", "C"]).drop(columns=table.filter(regex="^true_"))


@pytest.fixture(scope="module")
def blind_fit(cutouts, tmp_path_factory):
    return fit(cutouts[:2], tmp_path_factory.mktemp("fit"), blind=True).path


@pytest.fixture
def folder(blind_fit, tmp_path):
    return Path(shutil.copytree(blind_fit, tmp_path / "fit"))


@pytest.fixture
def opened(monkeypatch):
    """The names of the lenses that are fitted. One called STOP ends the command."""
    names, original = [], lens_job.open_lens

    def counting(lens, device):
        if lens["name"] == "STOP":
            raise KeyboardInterrupt
        names.append(lens["name"])
        return original(lens, device)

    monkeypatch.setattr(lens_job, "open_lens", counting)
    return names


def fit(table, out, **options):
    return sbi_lens.fit_images(table, out=out, config=QUICK, workers=0, **options)


@pytest.mark.parametrize("listed", [True, False])
def test_overwriting_a_run_removes_its_own_files_alone(tmp_path, listed):
    config = sbi_lens.Config(**TINY, calibration={"surveys": 5, "n_lenses": 1})
    sbi_lens.run(config, out=tmp_path, workers=0)
    shutil.copytree(tmp_path / "fits/exact-extended", tmp_path / "fits/my-own")
    (tmp_path / "calibration/surveys/90.json").write_text("[]")
    for record in () if listed else list(tmp_path.rglob(".sbi-lens.json")):
        record.unlink()
    mine, own = plant(tmp_path), files_of(tmp_path / "fits/my-own")
    other = sbi_lens.Config(**TINY, fits=[{"model": "base"}])
    assert list(sbi_lens.run(other, out=tmp_path, workers=0, overwrite=True).fits) == ["exact-base"]
    assert all(file.read_text() == "precious" for file in mine)
    assert files_of(tmp_path / "fits/my-own") == own
    left = {*files_of(tmp_path / "fits/exact-extended"), *files_of(tmp_path / "calibration")}
    assert set(map(str, left)) == {"mine.txt", "surveys/mine.txt", "surveys/90.json"}


def test_a_run_on_images_leaves_a_catalogue_alone(tmp_path):
    config = sbi_lens.load_config("park2021", survey={"n_lenses": 1}, fits=[{}])
    sbi_lens.run(config, out=tmp_path)
    (tmp_path / "catalogue.csv").write_text("mine")
    sbi_lens.run(config, out=tmp_path, overwrite=True)
    assert (tmp_path / "catalogue.csv").read_text() == "mine"


@pytest.mark.parametrize("name", ["lenses.csv", "summary.json", "report.html", "posterior.nc"])
def test_no_option_replaces_a_file_of_the_users(distances, tmp_path, name):
    (tmp_path / name).write_text("name,status,mine")
    before = files_of(tmp_path)
    with pytest.raises(InputError, match=f"{name} exists, and sbi_lens has no record"):
        sbi_lens.fit_h0(distances, out=tmp_path, overwrite=True)
    assert files_of(tmp_path) == before


def test_training_does_not_replace_its_config(tmp_path):
    (tmp_path / "x.toml").write_text(text := "[training]\nn_lenses = 1000\nepochs = 1")
    with pytest.raises(InputError, match="is no sbi_lens estimator"):
        sbi_lens.train(tmp_path / "x.toml", out=tmp_path / "x.toml", overwrite=True)
    assert (tmp_path / "x.toml").read_text() == text


def test_an_export_does_not_replace_a_cutout(folder, tmp_path):
    (tmp_path / "A.fits").write_text("pixels")
    with pytest.raises(InputError, match="no record"):
        sbi_lens.export(folder, format="fits", out=tmp_path, overwrite=True)
    assert len(sbi_lens.export(folder, format="png", out=folder).files) == 2
    assert sbi_lens.unblind(folder).summary["n_lenses"] == len(list(folder.glob("*.png")))


def test_a_second_command_on_one_folder_is_refused(distances, survey, tmp_path):
    table, out = {k: v.numpy() for k, v in survey(2).items()}, tmp_path / "out"
    with exclusive(out):
        with pytest.raises(InputError, match="Another run"):
            sbi_lens.fit_h0(distances, out=out)
        with pytest.raises(InputError, match="Another run"):
            sbi_lens.fit_population(table, out=out, config=sbi_lens.Config(**TINY))


def test_a_full_disk_leaves_the_earlier_result_whole(distances, tmp_path, monkeypatch):
    sbi_lens.fit_h0(distances, out=tmp_path / "out")
    before, write = files_of(tmp_path), Path.write_text

    def full(path, *arguments, **options):
        if "report" in path.name:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(path, *arguments, **options)

    monkeypatch.setattr(Path, "write_text", full)
    with pytest.raises(OSError, match="No space"):
        sbi_lens.fit_h0(distances, out=tmp_path / "out", omega_m=0.2, overwrite=True)
    assert files_of(tmp_path) == before


def test_only_missing_and_changed_lenses_are_fitted(cutouts, folder, opened):
    before = sbi_lens.load_result(folder).lenses.set_index("name")
    (folder / "summary.json").unlink()  # as a kill leaves it
    fit(cutouts[:2], folder)
    assert opened == []
    mine, table = plant(folder), cutouts.iloc[[2, 1, 0]]
    result = fit(table, folder)
    assert opened == ["C"]
    assert result.lenses["name"].tolist() == ["C", "B", "A"]
    assert result.lenses["gamma"][2] == pytest.approx(before["gamma"]["A"], rel=1e-5)
    assert result.draws("A")["gamma"].mean() == pytest.approx(before["gamma"]["A"], abs=0.01)
    fit(table.assign(kappa_ext=[None, 0.1, None]), folder)
    assert opened == ["C", "B"]
    assert len(list(folder.glob("lenses/*"))) == 2 * 3 + 2
    assert all(file.exists() for file in mine)


def test_another_catalogue_or_cosmology_does_not_replace_a_fit_unasked(cutouts, folder):
    before = files_of(folder)
    with pytest.raises(InputError, match="another catalogue, which would be lost: A, B"):
        fit(cutouts[2:], folder)
    with pytest.raises(InputError, match=r"moved\.fits does not exist"):
        fit(cutouts[:2].assign(psf="moved.fits"), folder)
    with pytest.raises(InputError, match="fit h0"):
        fit(cutouts[:2], folder, omega_m=0.2)
    assert files_of(folder) == before


def test_an_interrupted_blind_fit_cannot_be_unblinded(cutouts, folder, opened):
    with pytest.raises(KeyboardInterrupt):
        fit(cutouts[1:].assign(name=["B", "STOP"]), folder, blind=True, overwrite=True)
    with pytest.raises(InputError, match="no finished, blinded result"):
        sbi_lens.unblind(folder)
    assert "h0" not in fit(cutouts[1:2], folder).parameters
    assert opened == ["B"]
    assert "h0" in sbi_lens.unblind(folder).parameters


def test_no_offset_gives_a_blinded_h0_away(distances, folder, tmp_path):
    result = sbi_lens.fit_h0(folder, distances, out=tmp_path / "both")
    assert result.lenses["h0_offset"].notna().tolist() == [True, True, False, False]
    alone = sbi_lens.fit_h0(distances, out=tmp_path / "alone", blind=True)
    assert pd.read_csv(alone.path / "lenses.csv")["h0_offset"].isna().all()
    assert sbi_lens.unblind(alone.path).lenses["h0"].notna().all()


@pytest.mark.parametrize("name", ["summary.json", "run.json"])
@pytest.mark.parametrize("content", ['{"kind": "res', "[]", '{"kind": "run"}', "[" * 10**5, None])
def test_a_damaged_record_is_named(distances, tmp_path, name, content):
    summary = sbi_lens.fit_h0(distances, out=tmp_path / "out").summary
    del summary["parameters"]
    (tmp_path / "out" / name).write_text(content or json.dumps(summary))
    with pytest.raises(InputError, match="out"):
        sbi_lens.info(tmp_path / "out")


def test_a_loop_of_links_is_no_folder(distances, tmp_path):
    (loop := tmp_path / "loop").symlink_to(loop)
    for command, source in (
        (sbi_lens.fit_h0, distances),
        (sbi_lens.simulate, sbi_lens.Config(**TINY)),
        (sbi_lens.run, sbi_lens.Config(**TINY)),
        (sbi_lens.train, "quickstart"),
    ):
        with pytest.raises(InputError, match="Choose another --out"):
            command(source, out=loop)


@pytest.mark.slow
def test_commands_that_are_killed_end_with_the_same_files(tmp_path):
    """The benchmark kills every command twenty times."""
    script = Path(__file__).parents[2] / "benchmarks/killed_commands.py"
    line = [sys.executable, script, tmp_path, "2", "population", "images-blind", "h0", "unblind"]
    done = subprocess.run(line, capture_output=True, text=True)
    assert done.stdout.count("2 of 2 end the same") == 4, done.stdout + done.stderr
