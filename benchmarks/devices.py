"""Times each kind of work on one device, driven by one core, through the Python API.

python benchmarks/devices.py DEVICE [JOB ...]
"""

import contextlib
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from fits_cutouts import save_files
from realistic_arcs import ZERO_POINT, Lens

import sbi_lens
from sbi_lens.runtime.simulator import simulate_batches

SEED = 2027


def mocks(config, n):
    return sbi_lens.simulate(config, n, out=f"{config}-{n}", seed=SEED, workers=0, purpose="survey")


def simulation(device, scale):
    for config, n in (("park2021", 20_000), ("image-estimator", 50_000), ("quickstart", 2**22)):
        simulator = sbi_lens.load_config(config).simulator("training")
        with timed(f"{config}: {n:,} mocks", scale):
            for batch in simulate_batches(simulator, SEED, 0, n // scale, torch.device(device)):
                batch["z_lens"].cpu()
    with timed("park2021: 20,000 mocks into a store", scale):
        sbi_lens.simulate("park2021", 20_000 // scale, out=f"s{scale}", workers=0, device=device)


def training(device, scale):
    for config, n in (("image-estimator", 2**16), ("population-estimator", 2**21)):
        settings = sbi_lens.load_config(config, training={"n_lenses": n // scale, "epochs": 1})
        with timed(f"{config}: training on {n:,} fresh mocks", scale):
            sbi_lens.train(settings, out=f"{config}-{scale}", device=device)


def population(device, scale):
    for method, n in (("exact", 1000), ("neural", 10_000)):
        store = mocks("calibration", n // scale).path
        options = {"config": "calibration", "out": f"{method}-{scale}", "device": device}
        with timed(f"{method} population fit of {n:,}", scale):
            sbi_lens.fit_population(store, method=method, **options)


def lenses(device, scale):
    options = {"workers": 0, "device": device}
    store = mocks("park2021", -(-20 // scale)).path
    with timed("20 quasars", scale):
        sbi_lens.fit_images(store, config="park2021", out=f"quasars-{scale}", **options)
    rng, rows = np.random.default_rng(SEED), []
    for name in "ABC"[: -(-3 // scale)]:
        files = save_files(Path.cwd(), name, **Lens.drawn(rng).observed(rng))
        rows.append({"name": name, "pixel_scale": 0.05, "zero_point": ZERO_POINT} | files)
    with timed("3 realistic galaxy lenses", scale):
        sbi_lens.fit_images(pd.DataFrame(rows), out=f"galaxies-{scale}", **options)


@contextlib.contextmanager
def timed(label, scale):
    start = time.perf_counter()
    yield
    if scale == 1:
        print(f"{sys.argv[1]:5} {label:60}{time.perf_counter() - start:7.2f} s", flush=True)


JOBS = {job.__name__: job for job in (simulation, training, population, lenses)}

if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        for job in sys.argv[2:] or JOBS:
            for scale in (20, 1):  # the small run loads what the work needs
                JOBS[job](sys.argv[1], scale)
