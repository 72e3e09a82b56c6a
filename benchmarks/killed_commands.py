"""Kills each command that writes a folder at random moments, runs it again, and compares the files.

    python benchmarks/killed_commands.py FOLDER [KILLS [COMMAND ...]]

Half of the kills fall at a random time, and half just before a random change to the file system,
where a random time would seldom fall. Each run is a fork of this process, to spare it the imports.
"""

import io
import json
import multiprocessing
import os
import random
import shutil
import signal
import sys
import time
from pathlib import Path

import pandas as pd
import xarray as xr

from sbi_lens import InputError
from sbi_lens.cli.main import app
from sbi_lens.cosmography.blinding import unseal

CHANGES = ("os.rename", "os.remove", "os.mkdir", "os.rmdir")
INPUTS = {
    "population.toml": """
        sampling = { effective_draws = 100 }
        survey = { n_lenses = 5 }
        calibration = { surveys = 5, n_lenses = 1 }
        [prior]
        mu_dm = { uniform = [10.8, 11.3] }
    """
    + "".join(f"{name} = 0\n" for name in ("beta_dm", "xi_dm", "beta_gamma", "xi_gamma"))
    + "sigma_dm = 0.2\nmu_gamma = 1.4\nsigma_gamma = 0.2\nlog_alpha_sps = 0.1\nmu_mstar = 11.4\n"
    + "sigma_mstar = 0.3\nmu_reff = 1.0\nbeta_reff = 0.8\nsigma_reff = 0.15\n",
    "images.toml": 'extends = "park2021"\nsampling = { effective_draws = 50 }',
    "training.toml": "training = { n_lenses = 1024, epochs = 1, width = 8, depth = 1 }",
    "distances.csv": "name,z_lens,z_source,ddt,ddt_plus,ddt_minus\nA,0.5,2.0,3000,200,150\n",
}
IMAGES = "fit images images.zarr --config images.toml --workers 0"
POPULATION = "fit population lenses.zarr --config population.toml"
RUN = "run population.toml --workers 0"
# The command that is killed, and one that has written to its folder before.
COMMANDS = {
    "simulate": ("simulate population.toml -n 99000 --workers 0", None),
    "simulate-over": ("simulate population.toml -n 99 --overwrite", "simulate images.toml -n 2"),
    "population": (POPULATION, None),
    "population-over": (f"{POPULATION} --overwrite", IMAGES),
    "images": (IMAGES, None),
    "images-blind": (f"{IMAGES} --blind", None),
    "images-over": (f"{IMAGES} --blind --overwrite", f"{IMAGES} --blind --seed 1"),
    "h0": ("fit h0 distances.csv --blind", None),
    "unblind": ("unblind", f"{IMAGES} --blind"),
    "export": ("export fitted --format fits", None),
    "calibrate": ("calibrate population.toml --workers 0", None),
    "run": (RUN, None),
    "run-over": (f"{RUN} --overwrite", f"{RUN} --seed 1"),
    "train": ("train training.toml", None),
}


def words_of(line, out):
    place = f"{out}/net" if line.startswith("train") else out
    return [*line.split(), *["--out"] * (line != "unblind"), place]


def forked(words, seconds=None, change=None):
    """Kills the command after so many seconds, or before so many changes. Returns their number."""
    changes = multiprocessing.RawValue("i", 0)

    def watch(event, _):
        if event in CHANGES:
            changes.value += 1
            if changes.value == change:
                os.kill(os.getpid(), signal.SIGKILL)

    def command():
        sys.stdout = sys.stderr = io.StringIO()
        sys.addaudithook(watch)
        try:
            app(words, standalone_mode=False)
        except InputError as error:  # one that was killed after its last write has nothing to do
            os._exit(not any(s in str(error) for s in ("--overwrite.", "no finished, blinded")))

    process = multiprocessing.get_context("fork").Process(target=command)
    process.start()
    process.join(seconds)
    process.kill()
    process.join()
    if process.exitcode > 0:
        raise RuntimeError(f"{' '.join(words)} failed.")
    return changes.value


def untimed(file):
    if file.suffix == ".nc":
        return xr.load_dataset(file, group="posterior").to_dict()
    if file.name == "lenses.csv":
        return pd.read_csv(file).drop(columns="seconds", errors="ignore").to_csv()
    if file.name == "sealed.bin" or (file.parent.name, file.suffix) == ("lenses", ".json"):
        content = json.loads((unseal if file.suffix == ".bin" else bytes)(file.read_bytes()))
        for part in ("values", "lenses"):
            content.get(part, {}).pop("seconds", None)
        return content
    return file.read_bytes()


def contents(folder):
    files = (file for file in folder.rglob("*") if file.is_file() and file.name != "mine.txt")
    return {str(file.relative_to(folder)): untimed(file) for file in files}


def plant(folder):
    folders = [inner for inner in (folder, *folder.rglob("*")) if inner.is_dir()]
    for inner in folders:
        (inner / "mine.txt").write_text("precious")
    return [inner / "mine.txt" for inner in folders]


def differences(line, before, kills, chance):
    """For each kill that left any, the files that are not as an undisturbed run leaves them."""
    out, start = Path("out.zarr"), Path("start.zarr")
    shutil.rmtree(start, ignore_errors=True)
    if before:
        forked(words_of(before, str(start)))

    def fresh():
        shutil.rmtree(out, ignore_errors=True)
        return plant(shutil.copytree(start, out)) if before else []

    words, found = words_of(line, str(out)), []
    fresh()
    began, changes = time.monotonic(), forked(words)
    seconds, expected = time.monotonic() - began, contents(out)
    for kill in range(kills):
        mine = fresh()
        moment = (
            (chance.uniform(0, seconds), None) if kill % 2 else (None, chance.randint(1, changes))
        )
        forked(words, *moment)
        mine += plant(out)
        forked(words)
        left = contents(out)
        wrong = [name for name in {*left, *expected} if left.get(name) != expected.get(name)]
        if wrong := wrong + [str(file) for file in mine if not file.exists()]:
            found.append((moment, wrong))
    return found


def main(folder, kills=20, *chosen):
    import sbi_lens.imaging.fit.sersic

    for name in sbi_lens.__all__:
        getattr(sbi_lens, name)
    Path(folder).mkdir(parents=True, exist_ok=True)
    os.chdir(folder)
    for name, text in INPUTS.items():
        Path(name).write_text(text)
    forked(words_of("simulate population.toml", "lenses.zarr"))
    forked(words_of("simulate images.toml -n 2", "images.zarr"))
    forked(words_of(IMAGES, "fitted"))
    failed = False
    for name in chosen or COMMANDS:
        found = differences(*COMMANDS[name], int(kills), random.Random(name))
        print(f"{name}: {int(kills) - len(found)} of {kills} end the same", *found, flush=True)
        failed |= bool(found)
    sys.exit(failed)


if __name__ == "__main__":
    main(*sys.argv[1:])
