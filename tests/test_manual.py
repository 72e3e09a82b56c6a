"""Runs the examples of the README and the manual, with every config made small."""

import re
import shlex
import tomllib
from pathlib import Path

import pandas as pd
import pytest
from fits_cutouts import with_whole_paths

import sbi_lens
from sbi_lens.analyses import loading
from sbi_lens.cli.main import app
from sbi_lens.runtime.cluster_settings import Workers

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SLACS = {"z_lens": "zd", "z_source": "zs", "true_theta_e": "theta_Ein", "r_eff": "Reff_arcsec"}
SLACS |= {"log_mstar": "lMstar_Chab", "log_mstar_err": "lMstar_err"}
SMALL_CALIBRATION = ["--surveys", "5", "--lenses", "2"]


def small(values):
    if "simulator" in values:
        return values | {"training": {"n_lenses": 1024, "epochs": 1}, "calibration": {"surveys": 5}}
    changes = {"survey": {"n_lenses": 2}, "sampling": {"effective_draws": 100}}
    return loading._merged(values, changes | {"fits": values.get("fits", [{}])[:1]})


@pytest.fixture(scope="module")
def users_files(quick, survey, write_cutouts, tmp_path_factory):
    """What the examples take a reader to have."""
    lenses = pd.DataFrame({name: values.numpy() for name, values in survey(6).items()})
    return {
        "lenses.csv": lenses.to_csv(),
        "SLACS_table.cat": "# "
        + lenses[[*SLACS]].rename(columns=SLACS).to_csv(sep=" ", index=False),
        "quasars.csv": write_cutouts("park2021", 1, tmp_path_factory.mktemp("cutouts")).to_csv(),
        "published.csv": "z_lens,z_source,ddt,ddt_plus,ddt_minus\n0.5,2.0,3000,200,150\n",
    }


def run_line(line):
    program, *words = shlex.split(line, comments=True)
    if program == "sbi-lens":
        words += SMALL_CALIBRATION * (words[0] == "calibrate")  # the last of an option counts
        assert not app([*words, *["--dry-run"] * ("--cluster" in words)], standalone_mode=False)
    elif program == "make":
        assert f"\n{words[0]}:" in (ROOT / "Makefile").read_text()
    elif program in ("python", "sbatch"):  # these take hours, or a cluster
        assert (ROOT / words[0]).is_file()
    else:
        assert program in ("source", "pip")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_pages_examples_run(page, users_files, tmp_path, monkeypatch):
    read = loading._read
    monkeypatch.setattr(loading, "_read", lambda source: small(read(source)))
    monkeypatch.setattr(Workers, "for_job", lambda *_, **__: Workers(0))
    monkeypatch.chdir(tmp_path)
    for name, content in users_files.items():
        Path(name).write_text(content)
    (tmp_path / "cluster").symlink_to(ROOT / "cluster")
    names = {}
    for language, code in re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.M | re.S):
        if file := re.match(r"# (\S+\.(py|toml))\n", code):
            Path(file[1]).write_text(code)
        elif language == "python":
            exec(code, names)
        elif language == "sh":
            for line in code.replace("\\\n", "").splitlines():
                run_line(line)
        elif language == "toml":
            assert sbi_lens.load_config(None, **tomllib.loads(code))
        elif language == "csv":
            Path("example.csv").write_text(code)
            assert sbi_lens.info("example.csv").content["name"]


@pytest.mark.slow
def test_the_tutorial_runs_on_its_real_lenses(reference, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    galaxies = pd.read_csv(reference / "slacs" / "catalogue.csv").drop(columns="theta_e")
    galaxies["name"] = galaxies["name"].str.removeprefix("SDSS")
    cutouts = with_whole_paths(reference / "slacs-images").merge(galaxies, on="name")
    cutouts.head(6).to_csv("cutouts.csv", index=False)
    quasars = with_whole_paths(reference / "real-quasars")
    quasars[quasars["name"] == "RXJ1131-1231"].to_csv("quasars.csv", index=False)
    text = (ROOT / "docs" / "tutorial.md").read_text()
    for line in re.findall(r"^sbi-lens .*", text, re.M):
        run_line(line)
    lens = sbi_lens.load_result("images").lenses.set_index("name").loc["J0252+0039"]
    stated = re.search(r"`theta_e`, of ([\d.]+) ± ([\d.]+)", text)
    assert lens["theta_e"] == pytest.approx(float(stated[1]), abs=float(stated[2]))
    assert 1.7 < sbi_lens.load_result("population").parameters["mu_slope"]["median"] < 2.4
    assert 60 < sbi_lens.load_result("quasars").parameters["h0"]["median"] < 90


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_pages_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]
