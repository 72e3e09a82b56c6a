"""Neural fits of fresh catalogues of Euclid's size: their cost, and their pulls from the truth.

python benchmarks/large_catalogues.py [CATALOGUES [LENSES [FIRST_SEED]]]
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from measure import command
from scipy import stats

import sbi_lens


def main(catalogues=5, lenses=100_000, first=1):
    truth, pulls, chi2 = dict(sbi_lens.load_config("quickstart").simulator("survey").hyper), [], []
    for seed in range(int(first), int(first) + int(catalogues)):
        with tempfile.TemporaryDirectory() as scratch:
            store, out = Path(scratch) / "store", Path(scratch) / "fit"
            mocks = ["--purpose", "survey", "-n", lenses, "--seed", seed, "--out", store]
            command("simulate", "quickstart", *mocks)
            options = ["--config", "quickstart", "--method", "neural", "--seed", seed, "--out", out]
            cost = command("fit", "population", store, *options)
            draws = sbi_lens.load_result(out).posterior.draws
        offsets = np.array([values.ravel() - truth[name] for name, values in draws.items()])
        pulls.append(np.median(offsets, 1) / offsets.std(1))
        chi2.append(offsets.mean(1) @ np.linalg.solve(np.cov(offsets), offsets.mean(1)))
        print(cost, pulls[-1].round(1), f"chi2 {chi2[-1]:.1f}", flush=True)
    size = np.size(pulls)
    print(f"Pulls: mean {np.mean(pulls):+.2f}, rms {np.sqrt(np.mean(np.square(pulls))):.2f}")
    print(
        f"With correlations: chi2 {sum(chi2):.0f} for {size}, p = "
        f"{stats.chi2.sf(sum(chi2), size):.3f}"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
