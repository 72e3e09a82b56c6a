import json
import subprocess
import sys
import time
from pathlib import Path

import pytest

from sbi_lens.runtime import progress


@pytest.fixture
def command(tmp_path):
    program = Path(sys.executable).with_name("sbi-lens")
    return lambda line: subprocess.run(
        [program, *line.split()], cwd=tmp_path, capture_output=True, text=True
    )


def test_help_does_not_wait_for_torch():
    code = "import sys, sbi_lens.cli.main; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_command_waits_for_neither_sbi_nor_arviz_before_it_needs_them():
    code = "import sys; from sbi_lens import fit_images, fit_population, simulate"
    code += "; sys.exit('sbi' in sys.modules or 'arviz_stats' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_simulate_then_fit(command, tmp_path):
    (tmp_path / "short.toml").write_text("[sampling]\neffective_draws = 100\n")
    assert "30 rows" in command("simulate short.toml -n 30 --seed 4 --out mocks").stdout
    assert json.loads(command("info mocks --json").stdout)["seed"] == 4
    done = command(
        "fit population mocks --config short.toml --model base --ignore-magnification --out fit"
        " --workers 0"
    )
    assert done.returncode == 0
    assert "exact, base model, half-separation, no magnifications" in done.stdout
    assert "Converged" in done.stdout
    assert "Sampling" in done.stderr
    assert "Warning" not in done.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["fit", "mocks", "short.toml"]


def test_bad_input_gives_a_message_and_no_traceback(command, tmp_path):
    (tmp_path / "lenses.txt").write_text(
        "zd z_source theta_e log_mstar log_mstar_err r_eff\n0.5 0.2 1 11 0.1 1\n"
    )
    done = command("fit population lenses.txt --column z_lens=zd --out fit")
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.startswith("Error: lenses.txt, row 1 (line 2), column z_source")
    assert not (tmp_path / "fit").exists()


def test_a_stopped_population_fit_says_what_is_true(tmp_path, survey):
    columns = {name: values.tolist() for name, values in survey(3).items()}
    rows = [columns, *zip(*columns.values(), strict=True)]
    (tmp_path / "a.csv").write_text("\n".join(",".join(map(str, row)) for row in rows))
    (tmp_path / "long.toml").write_text("[sampling]\neffective_draws = 100_000\n")
    line = [
        "fit",
        "population",
        "a.csv",
        "--config",
        "long.toml",
        "--model",
        "base",
        "--out",
        "fit",
    ]
    program = Path(sys.executable).with_name("sbi-lens")
    with subprocess.Popen([program, *line], cwd=tmp_path, stderr=subprocess.PIPE, text=True) as fit:
        next(line for line in fit.stderr if "Finding the mode" in line)
        time.sleep(4)
        fit.terminate()
        said = fit.stderr.read()
    assert fit.returncode == 143
    assert "No result was written" in said
    assert "Traceback" not in said
    assert not (tmp_path / "fit").exists()


def test_progress_reaches_a_file(monkeypatch, capsys):
    monkeypatch.setattr(progress, "HEARTBEAT_SECONDS", 0.05, raising=False)
    with progress.progress_bar("Fitting lenses", 200) as show:
        show(74)
        time.sleep(0.5)
        assert "Fitting lenses: 37%" in capsys.readouterr().err
