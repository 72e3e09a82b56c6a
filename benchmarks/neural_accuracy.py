"""Neural against exact fits, on fresh catalogues from different populations. It resumes.

python benchmarks/neural_accuracy.py FOLDER [CATALOGUES]
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

import sbi_lens
from sbi_lens.analyses.estimators import estimator_path, load_estimator
from sbi_lens.population.features import OWN
from sbi_lens.population.lenses import physical
from sbi_lens.population.neural import NeuralLikelihood
from sbi_lens.population.neural_fit import neural_lens_posteriors
from sbi_lens.population.result import neural_shifts
from sbi_lens.runtime.devices import CPU
from sbi_lens.runtime.random import Random
from sbi_lens.runtime.store import Store

EXACT_DRAWS = 400  # a sampling error of 0.06 sigma in a median


def fits_of(folder, index):
    prior = sbi_lens.load_config("calibration").prior.for_model("extended")
    truth = {k: v.item() for k, v in prior.sample(Random(index, "benchmark"), 1).items()}
    config = sbi_lens.load_config("calibration", index, survey={"truth": truth}, training=None)
    store = sbi_lens.simulate(config, out=folder / f"{index}.zarr")
    for method in ("exact", "neural"):
        out = folder / f"{index}-{method}"
        if not (out / "summary.json").exists():
            sampling = {"effective_draws": EXACT_DRAWS} if method == "exact" else {}
            settings = sbi_lens.load_config(config, sampling=sampling)
            sbi_lens.fit_population(store.path, out=out, config=settings, method=method)
        yield sbi_lens.load_result(out)


def given_the_same_population(exact, store):
    """The network's per-lens posteriors, under the exact fit's draws of the population."""
    model = sbi_lens.load_config("calibration").model
    network = load_estimator(estimator_path(None, "catalogues"), "catalogues", CPU)
    likelihood = NeuralLikelihood(
        network, physical(Store.open(store).read(), model), model, "positions"
    )
    draws = exact.prior.for_model("extended").complete(exact.posterior.thinned(64))
    return pd.DataFrame(neural_lens_posteriors(likelihood, draws))


def pulls(lenses, exact):
    return pd.DataFrame({k: (lenses[k] - exact.lenses[k]) / exact.lenses[f"{k}_err"] for k in OWN})


def rms(values):
    return np.sqrt(np.nanmean(np.square(values), axis=0))


def main(folder, n=20):
    found, fitted, same = [], [], []
    for index in range(int(n)):
        exact, neural = fits_of(Path(folder), index)
        (shifts,) = neural_shifts([exact, neural]).values()
        found.append(pd.DataFrame(shifts).T)
        fitted.append(pulls(neural.lenses, exact))
        same.append(pulls(given_the_same_population(exact, Path(folder) / f"{index}.zarr"), exact))
    table = pd.concat(found).assign(width_ratio=lambda rows: rows["width_ratio"] - 1)
    print(table.groupby(level=0, sort=False).agg(rms).round(2))
    print("All, rms:", rms(table).round(2), "worst:", table.abs().max().round(2).tolist())
    for label, parts in (("as fitted", fitted), ("given the same population", same)):
        print(f"Lenses' medians {label}, rms in sigma:", *OWN, rms(pd.concat(parts)).round(3))


if __name__ == "__main__":
    main(*sys.argv[1:])
