"""Times every command and its Python function on fresh mocks, and then the peers.

    python benchmarks/every_command.py [GROUP ...]

The groups are those of `GROUPS`. All take an hour or two on 2 cores, and 20 GB of disk.
"""

import contextlib
import secrets
import sys
import tempfile
from pathlib import Path

import xarray as xr
from measure import command, function

SEED = secrets.randbelow(10**6)
# Each job has a small size, a usual one, and ten times that.
LENSES, CUTOUTS, MOCKS = (10, 1000, 10_000), (1, 50, 500), (100, 100_000, 1_000_000)


def timed(label, name, *arguments, largest=False, **options):
    """Through both doors; the largest sizes through the command alone."""
    usual = {"info": {}, "export": {"overwrite": True}}.get(name, {"overwrite": True, "seed": SEED})
    flags = ["--overwrite"] * ("overwrite" in usual) + ["--seed", SEED] * ("seed" in usual)
    for key, value in options.items():
        flags += ["-n" if key == "n" else f"--{key.removeprefix('n_')}", value]
    cost, python = command(*name.split("_"), *arguments, *flags), ""
    if not largest:
        python = "  Python {:5.1f} s cold {:5.1f} s warm {:5.2f} GB"
        python = python.format(*function(name, arguments, options | usual))
    print(f"{label:44}{cost}{python}", flush=True)
    return cost


def mocks(config, n, *flags):
    store = f"{config}-{n}.zarr"
    command("simulate", config, "-n", n, "--seed", SEED, "--out", store, *flags)
    return store


def simulate():
    print(f"{'--help':44}{command('--help').wall:6.2f} s wall")
    sizes = {"sonnenfeld2021": MOCKS, "park2021": MOCKS, "realistic": (100, 3000, 30_000)}
    for config, counts in sizes.items():
        for n in counts:
            store, largest = f"{config}-{n}.zarr", n == counts[-1]
            timed(f"simulate {config} {n:,}", "simulate", config, n=n, out=store, largest=largest)
            timed(f"info {config} {n:,}", "info", store, largest=largest)


def train():
    import peer_training

    # Training takes no fewer than 1000.
    for config, counts in {"quickstart": (1000, *MOCKS[1:]), "park2021": (2000, 20_000)}.items():
        for n in counts:
            store = mocks(config, n, "--purpose", "training")
            options = {"store": store, "out": "net", "largest": n == counts[-1]}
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


def small_catalogues():
    for n in (59, 590):
        options = {"config": "slacs-power-law", "out": "fit", "largest": True}
        store = mocks("slacs-power-law", n, "--purpose", "survey")
        timed(f"fit population with a selection {n}", "fit_population", store, **options)
    kept = ["z_lens", "z_source", "true_theta_e", "r_eff", "log_mstar", "log_mstar_err"]
    table = xr.open_zarr(mocks("sonnenfeld2021", 1200))[kept].rename(true_theta_e="theta_e")
    for part in range(3):
        table.to_dataframe()[part::3].to_csv("radii.csv", index=False)
        timed("fit population, 400 radii", "fit_population", "radii.csv", out="fit", largest=True)


def realistic_images():
    for method, counts in {"refined": (3, 30), "neural": (1, 1000, 10_000)}.items():
        for n in counts:
            options = {"method": method, "out": "fit-arcs", "largest": n == counts[-1]}
            store = mocks("realistic", n)
            timed(f"fit images, realistic, {method} {n:,}", "fit_images", store, **options)


def images():
    for n in CUTOUTS:
        store, out, largest = mocks("park2021", n), f"fit-{n}", n == CUTOUTS[-1]
        options = {"config": "park2021", "out": out, "largest": largest}
        timed(f"fit images {n:,}", "fit_images", store, **options)
        timed(f"fit h0 {n:,}", "fit_h0", out, out="h0", largest=largest)
        timed(f"export png {n:,}", "export", out, format="png", out=f"png-{n}", largest=largest)
        command("fit", "h0", out, "--out", f"blind-{n}", "--blind")
        print(f"{f'unblind {n}':44}{command('unblind', f'blind-{n}')}")


def experiments():
    for n in (3, 30):
        options = {"surveys": n, "n_lenses": 100, "method": "neural", "out": "calibration"}
        timed(f"calibrate, {n} fits of 100", "calibrate", "calibration", largest=n > 3, **options)
    Path("small.toml").write_text('extends = "mass-sheet"\n[survey]\nn_lenses = 10')
    timed("run mass-sheet, 10 lenses", "run", "small.toml", out="small")
    timed("run quickstart", "run", "quickstart", out="quickstart", largest=True)


def image_peers():
    import peer_lens_fit
    import peer_simulation

    peer_simulation.main()
    peer_lens_fit.main(SEED)


JOBS = simulate, train, population, small_catalogues, images, realistic_images, experiments
GROUPS = {job.__name__: job for job in (*JOBS, image_peers)}

if __name__ == "__main__":
    print(f"Seed {SEED}")
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        for group in sys.argv[1:] or GROUPS:
            GROUPS[group]()
