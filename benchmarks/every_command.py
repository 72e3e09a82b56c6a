"""Times every command and its Python function on fresh mocks, and then the peers.

    python benchmarks/every_command.py [GROUP ...]

The groups are those of `GROUPS`. All take about 55 minutes on 2 cores, and 20 GB of disk.
"""

import contextlib
import secrets
import sys
import tempfile
from pathlib import Path

from measure import command, function

SEED = secrets.randbelow(10**6)
LENSES, CUTOUTS, MOCKS = (10, 1000, 10_000), (1, 200, 2000), (100, 100_000, 1_000_000)


def timed(label, name, *arguments, largest=False, **options):
    """Through both doors; the largest sizes through the command alone."""
    flags = [] if name == "info" else ["--overwrite", "--seed", SEED]
    for key, value in options.items():
        flags += ["-n" if key == "n" else f"--{key.removeprefix('n_')}", value]
    cost, python = command(*name.split("_"), *arguments, *flags), ""
    if not largest:
        options |= {} if name == "info" else {"overwrite": True, "seed": SEED}
        python = "  Python {:5.1f} s cold {:5.1f} s warm {:5.2f} GB"
        python = python.format(*function(name, arguments, options))
    print(f"{label:44}{cost}{python}", flush=True)
    return cost


def mocks(config, n, *flags):
    store = f"{config}-{n}.zarr"
    command("simulate", config, "-n", n, "--seed", SEED, "--out", store, *flags)
    return store


def simulate():
    print(f"{'--help':44}{command('--help').wall:6.2f} s wall")
    for config in ("sonnenfeld2021", "park2021"):
        for n in MOCKS:
            store, largest = f"{config}-{n}.zarr", n == MOCKS[-1]
            timed(f"simulate {config} {n:,}", "simulate", config, n=n, out=store, largest=largest)
            timed(f"info {config} {n:,}", "info", store, largest=largest)


def train():
    import peer_training

    for config, extra in (("quickstart", ["--purpose", "training"]), ("park2021", [])):
        for n in (1000, *MOCKS[1:]):  # training takes no fewer
            options = {"store": mocks(config, n, *extra), "out": "net", "largest": n == MOCKS[-1]}
            timed(f"train {config} {n:,}", "train", config, **options)
    peer_training.main()


def population():
    import spline_baseline

    for n in LENSES:
        store = mocks("sonnenfeld2021", n)
        options = {"config": "sonnenfeld2021", "out": "fit", "largest": n == LENSES[-1]}
        exact = timed(f"fit population {n:,}", "fit_population", store, **options)
        store = mocks("quickstart", n, "--purpose", "survey")
        options |= {"config": "calibration", "method": "neural"}
        timed(f"fit population --method neural {n:,}", "fit_population", store, **options)
        if n == 1000:
            hours = spline_baseline.core_hours(f"sonnenfeld2021-{n}.zarr", n)
            print(
                f"The spline method: {hours:.0f} core-hours, {3600 * hours / exact.cpu:.0f} times"
            )


def images():
    for n in CUTOUTS:
        store, out, largest = mocks("park2021", n), f"fit-{n}", n == CUTOUTS[-1]
        options = {"config": "park2021", "out": out, "largest": largest}
        timed(f"fit images {n:,}", "fit_images", store, **options)
        timed(f"fit h0 {n:,}", "fit_h0", out, out="h0", largest=largest)
    command("fit", "h0", "fit-200", "--out", "blind", "--blind")
    print(f"{'unblind 200':44}{command('unblind', 'blind')}")


def experiments():
    options = {"surveys": 10, "n_lenses": 100, "method": "neural", "out": "calibration"}
    timed("calibrate, 10 neural fits of 100", "calibrate", "calibration", **options)
    Path("small.toml").write_text('extends = "mass-sheet"\n[survey]\nn_lenses = 10')
    timed("run mass-sheet, 10 lenses", "run", "small.toml", out="small")
    timed("run quickstart", "run", "quickstart", out="quickstart", largest=True)


def image_peers():
    import peer_lens_fit
    import peer_simulation

    peer_simulation.main()
    peer_lens_fit.main(SEED)


GROUPS = {f.__name__: f for f in (simulate, train, population, images, experiments, image_peers)}

if __name__ == "__main__":
    print(f"Seed {SEED}")
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        for group in sys.argv[1:] or GROUPS:
            GROUPS[group]()
