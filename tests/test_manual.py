"""Runs the examples of the README and the manual, with every config made small."""

import re
import shlex
import tomllib
from pathlib import Path

import pandas as pd
import pytest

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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_pages_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]
