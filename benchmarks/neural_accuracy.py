"""Neural against exact fits, on fresh catalogues from different populations. It resumes.

python benchmarks/neural_accuracy.py FOLDER [CATALOGUES]
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

import sbi_lens
from sbi_lens.engine.random import Random
from sbi_lens.population.features import OWN
from sbi_lens.population.result import neural_shifts

EXACT_DRAWS = 400  # a sampling error of 0.06 sigma in a median


def fits_of(folder, index, methods=("exact", "neural")):
    config = sbi_lens.load_config("calibration")
    drawn = config.prior.for_model("extended").sample(Random(index, "benchmark"), 1)
    survey = dict(config.survey) | {"truth": {name: value.item() for name, value in drawn.items()}}
    values = dict(config) | {"survey": survey, "seed": index, "training": None}
    store = sbi_lens.simulate(sbi_lens.Config(**values), out=folder / f"{index}.zarr")
    for method in methods:
        out = folder / f"{index}-{method}"
        if not (out / "summary.json").exists():
            sampling = {"effective_draws": EXACT_DRAWS} if method == "exact" else {}
            settings = sbi_lens.Config(**values | {"sampling": sampling})
            sbi_lens.fit_population(store.path, out=out, config=settings, method=method)
        yield sbi_lens.load_result(out)


def rms(values):
    return np.sqrt(np.nanmean(np.square(values), axis=0))


def main(folder, n=20):
    found, lenses = [], []
    for index in range(int(n)):
        exact, neural = fits_of(Path(folder), index)
        (shifts,) = neural_shifts([exact, neural]).values()
        found.append(pd.DataFrame(shifts).T)
        pulls = {k: (neural.lenses[k] - exact.lenses[k]) / exact.lenses[f"{k}_err"] for k in OWN}
        lenses.append(pd.DataFrame(pulls))
    table = pd.concat(found).assign(width_ratio=lambda rows: rows["width_ratio"] - 1)
    print(table.groupby(level=0, sort=False).agg(rms).round(2))
    print("All, rms:", rms(table).round(2), "worst:", table.abs().max().round(2).tolist())
    print(
        "Lenses' medians, rms in sigma:",
        dict(zip(OWN, rms(pd.concat(lenses)).round(3), strict=True)),
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
