"""Writes one tiny artefact of every kind with the sbi_lens on the path, into VERSION.zip here.

    python tests/stored/write.py

Run it once for each release. `expected.json` in the archive holds what that release itself read
back, for `test_stored.py` to compare with.
"""

import json
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import xarray as xr
from packaging.version import Version

import sbi_lens

POPULATION = """
[sampling]
effective_draws = 100
[survey]
n_lenses = 6
[training]
n_lenses = 1024
epochs = 1
batch_size = 256
width = 8
depth = 1
components = 1
[[fits]]
model = "base"
"""
IMAGES = """
extends = "park2021"
sampling = { effective_draws = 50 }
instrument = { pixels = 40 }
survey = { n_lenses = 2 }
"""
IMAGE_TRAINING = "training = { n_lenses = 1024, width = 8, depth = 1 }"
CUSTOM = """
simulator = { function = "sphere.py:lens" }
prior = { theta_e = { uniform = [0.5, 2.0] } }
training = { n_lenses = 1024, epochs = 1, width = 8, depth = 1, components = 1 }
"""
SPHERE = """
def lens(parameters, rng):
    return {"images": rng.normal([parameters["theta_e"], -parameters["theta_e"]], 0.01)}
"""
DISTANCES = "name,z_lens,z_source,ddt,ddt_plus,ddt_minus\nA,0.5,2.0,3000,200,150\n"


def file_with(name, text):
    Path(name).write_text(text)
    return name


def write_all(release):
    config = file_with("population.toml", POPULATION)
    sbi_lens.run(config, out="run", workers=1)
    shutil.rmtree("run/training.zarr")
    sbi_lens.simulate(config, 5, out="training.zarr", purpose="training")
    if release >= (0, 2):
        config = file_with("images.toml", IMAGES)
        sbi_lens.simulate(config, out="images.zarr")
        sbi_lens.fit_images("images.zarr", out="images", config=config)
        sbi_lens.fit_h0("images", file_with("distances.csv", DISTANCES), out="h0", config=config)
        training = file_with("training.toml", IMAGES + IMAGE_TRAINING)
        sbi_lens.train(training, out="images.safetensors")
    if release >= (0, 3):
        sbi_lens.fit_images("images.zarr", out="blinded", config=config, blind=True)
        file_with("sphere.py", SPHERE)
        config = file_with("sphere.toml", CUSTOM)
        sbi_lens.simulate(config, 5, out="custom.zarr")
        sbi_lens.train(config, out="custom.safetensors")
        sbi_lens.calibrate(config, out="calibration", estimator="custom.safetensors", surveys=5)


def sums(arrays):
    return {name: float(np.nansum(np.asarray(values, float))) for name, values in arrays.items()}


def read_back():
    stores = {str(p): sums(xr.open_zarr(p, chunks=None)) for p in Path().rglob("*.zarr")}
    results = {}
    for folder in (path.parent for path in Path().rglob("posterior.nc")):
        result = sbi_lens.load_result(folder)
        results[str(folder)] = {
            "parameters": result.parameters,
            "posterior": sums(result.posterior.draws),
            "lenses": sums(result.lenses.select_dtypes("float")),
        }
    expected = {"stores": stores, "results": results}
    if Path("images").exists():
        result = sbi_lens.load_result("images")
        expected["lens"] = {"draws": sums(result.draws(1)), "lenstronomy": result.lenstronomy(1)}
        expected["pixels"] = sums(sbi_lens.load_mocks("images.zarr")[["image", "noise"]])
    return expected


def main():
    archive = Path(__file__).absolute().with_name(sbi_lens.__version__)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        write_all(Version(sbi_lens.__version__).release)
        Path("expected.json").write_text(json.dumps(read_back()))
        for report in Path().rglob("report.html"):  # large, and nothing reads them
            report.write_text("")
        shutil.rmtree("__pycache__", ignore_errors=True)
        shutil.make_archive(str(archive), "zip")


if __name__ == "__main__":
    main()
