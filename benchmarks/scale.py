"""Large stores on one and two workers, and the scheduler's cost for a task.

python benchmarks/scale.py
"""

import tempfile
import time
from pathlib import Path

from measure import command

import sbi_lens
from sbi_lens.runtime.blocks import map_blocks
from sbi_lens.runtime.cluster_settings import Workers
from sbi_lens.runtime.simulator import simulate_batches

IMAGES, LENSES, TASKS = 10**6, 10**8, 100_000


def stored(config, n, workers):
    with tempfile.TemporaryDirectory() as scratch:
        store = Path(scratch, "store")
        cost = command("simulate", config, "-n", n, "--out", store, "--workers", workers)
        sizes = [path.stat().st_size for path in store.rglob("*") if path.is_file()]
    print(
        f"{config} {n:,}, {workers} workers: {cost}, {len(sizes)} files, {sum(sizes) / 1e9:.1f} GB"
    )
    return cost


def bare_seconds(n=150_000):
    """For IMAGES, in this process and with nothing stored."""
    batches = simulate_batches(sbi_lens.load_config("park2021").simulator("survey"), 0, 0, n)
    next(batches)
    start = time.perf_counter()
    made = sum(len(batch["z_lens"]) for batch in batches)
    return (time.perf_counter() - start) * IMAGES / made


def scheduler_cost():
    """The scheduler runs in this process, which also writes a receipt for every task."""
    with tempfile.TemporaryDirectory() as scratch:
        start = time.process_time()
        map_blocks(lambda _: {}, range(TASKS), Path(scratch), Workers(1), "Empty tasks")
        print(f"{1000 * (time.process_time() - start) / TASKS:.2f} ms of the driver a task")


def main():
    bare, one, two = bare_seconds(), stored("park2021", IMAGES, 1), stored("park2021", IMAGES, 2)
    print(f"Two workers give {one.wall / two.wall:.2f} times one. The bare simulator: {bare:.0f} s")
    print(f"Dask and Zarr add {one.wall / bare - 1:.0%} in time, {one.cpu / bare - 1:.0%} in CPU")
    print(f"Of that, {one.kernel / bare:.0%} is the kernel's")
    stored("sonnenfeld2021", LENSES, 2)
    scheduler_cost()


if __name__ == "__main__":
    main()
