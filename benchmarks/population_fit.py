"""Times population fits beside the paper's method, on fresh mocks.

python benchmarks/population_fit.py [N_LENSES ...]
"""

import sys
import tempfile
import time
from pathlib import Path

import spline_baseline as baseline
from measure import command

import sbi_lens
from sbi_lens.workflows.inputs.catalogue import read_catalogue

PAPER_CALLS = 50_000
BASELINE_LENSES, BASELINE_CALLS = 4, 20


def baseline_core_hours(store, n_lenses):
    """Measured on a few lenses and calls, and scaled: the method is linear in both."""
    rows = read_catalogue(store).table.head(BASELINE_LENSES).itertuples()
    hyper = dict(sbi_lens.load_config("sonnenfeld2021").simulator("survey").hyper)
    halos = [baseline.halo_splines(slope) for slope in baseline.SLOPES]
    start = time.process_time()
    grids = [baseline.lens_grid(row, halos) for row in rows]
    built = time.process_time()
    for grid in grids * BASELINE_CALLS:
        baseline.log_likelihood(grid, hyper)
    per_grid = (built - start) / len(grids)
    per_call = (time.process_time() - built) / (len(grids) * BASELINE_CALLS)
    print(f"spline method: {per_grid:.1f} s a grid, {1000 * per_call:.1f} ms a lens a call")
    return n_lenses * (per_grid + PAPER_CALLS * per_call) / 3600


def main(sizes):
    with tempfile.TemporaryDirectory() as scratch:
        for n in sizes:
            store, out = Path(scratch) / f"{n}.zarr", Path(scratch) / "fit"
            command("simulate", "sonnenfeld2021", "-n", n, "--seed", 1, "--out", store)
            fit = ["fit", "population", store, "--out", out, "--overwrite"]
            paper = [*fit, "--config", "sonnenfeld2021"]
            cost = command(*paper)
            print(f"{n:6} lenses, exact            {cost}")
            print(f"{n:6} lenses, neural           {command(*paper, '--method', 'neural')}")
            if n == 1000:
                print(f"{n:6} lenses, exact, no config {command(*fit)}")
                hours = baseline_core_hours(store, n)
                print(f"spline method: {hours:.0f} core-hours, {3600 * hours / cost.cpu:.0f} times")


if __name__ == "__main__":
    main([int(n) for n in sys.argv[1:]] or [1000])
