"""Times simulation into a store, start-up included.

python benchmarks/simulation.py
"""

import tempfile
from pathlib import Path

from measure import command

HALOES = {"contracted": "sonnenfeld2021", "gNFW": "quickstart"}


def main():
    with tempfile.TemporaryDirectory() as scratch:
        for halo, config in HALOES.items():
            for n in (100, 10_000_000):
                store = Path(scratch) / "store.zarr"
                cost = command("simulate", config, "-n", n, "--out", store, "--overwrite")
                print(f"{halo:10} {n:10,} lenses {cost} {n / cost.cpu:8,.0f} a core-second")


if __name__ == "__main__":
    main()
