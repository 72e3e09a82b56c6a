"""Kills workers and the driver of a simulation at random, and compares the store with a calm one.

python benchmarks/kills.py FOLDER
"""

import random
import subprocess
import sys
import time
from pathlib import Path

import psutil
from measure import command

PROGRAM = Path(sys.executable).with_name("sbi-lens")


def disturbed_run(config, n, store, kills, chance):
    """Returns whom it killed. Each kill falls at some moment after a block has been finished."""
    line = [PROGRAM, "simulate", config, "-n", str(n), "--out", store, "--workers", "2"]
    killed, driver = [], psutil.Popen(line, stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
    while len(killed) < kills:
        done = len(list(store.glob("receipts/[0-9]*.json")))
        while driver.poll() is None and len(list(store.glob("receipts/[0-9]*.json"))) <= done:
            time.sleep(0.02)
        time.sleep(0.3 * chance.random())
        if driver.poll() is not None:
            break
        if len(killed) % 3 == 1:
            driver.kill()
            driver.wait()
            driver = psutil.Popen(line, stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
            killed.append("driver")
        else:
            workers = [p for p in driver.children() if "--multiprocessing-fork" in p.cmdline()]
            chance.choice(workers).kill()
            killed.append("worker")
    if driver.wait():
        raise RuntimeError("The last run failed.")
    return killed


def contents(store):
    return {
        file.relative_to(store): file.read_bytes() for file in store.rglob("*") if file.is_file()
    }


def main(folder, config="sonnenfeld2021", n=5_000_001, total=20):
    disturbed, calm = Path(folder, "disturbed"), Path(folder, "calm")
    # A store that is extended keeps its small blocks, which leaves room for many kills.
    command("simulate", config, "-n", 100, "--out", disturbed)
    killed = disturbed_run(config, n, disturbed, total, random.Random(0))
    print(f"{killed.count('worker')} workers and {killed.count('driver')} drivers killed")
    for workers in (1, 2, 3):
        command("simulate", config, "-n", 100, "--out", calm, "--overwrite")
        command("simulate", config, "-n", n, "--out", calm, "--workers", workers)
        same = contents(calm) == contents(disturbed)
        print(f"Every file is the same as from {workers} undisturbed workers: {same}")


if __name__ == "__main__":
    main(*sys.argv[1:])
