"""Fits a table of published lenses, and finds hierArc's posterior for the same inputs.

    python benchmarks/peer_hierarc.py TABLE [DRAWS]

hierArc's likelihood is too slow for a chain of its own here. So draws of the fit are weighted by
the ratio of its likelihood to ours, which turns them into draws of its posterior.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from astropy.cosmology import FlatwCDM
from hierarc.Likelihood.hierarchy_likelihood import LensLikelihood
from measure import command

import sbi_lens
from sbi_lens.cosmography.hierarchy import hierarchy_of
from sbi_lens.io.distance_tables import read_distances


class Distances:
    """hierArc 1.2 passes redshifts by names that astropy 8 no longer takes."""

    def __init__(self, cosmology):
        self._distance = cosmology.angular_diameter_distance

    def angular_diameter_distance(self, z):
        return self._distance(z)

    def angular_diameter_distance_z1z2(self, z1, z2):
        return self._distance(z1, z2)


def load(file, constant=False, draws=200):
    options = {
        "anisotropy_model": "const" if constant else "OM",
        "anisotropy_sampling": True,
        "anisotropy_distribution": "GAUSSIAN" if constant else "GAUSSIAN_SCALED",
        "lambda_mst_distribution": "GAUSSIAN",
        "num_distribution_draws": draws,
    }
    return [LensLikelihood(**lens, **options) for lens in json.loads(Path(file).read_text())]


def log_likelihood(lenses, row):
    cosmology = Distances(FlatwCDM(row["h0"], row["omega_m"], w0=row.get("w", -1.0)))
    sheet = {"lambda_mst": row.get("mu_lambda", 1), "lambda_mst_sigma": row.get("sigma_lambda", 0)}
    if "mu_beta_ani" in row:
        orbits = {"a_ani": row["mu_beta_ani"], "a_ani_sigma": row["sigma_beta_ani"]}
    else:
        scatter = np.log(10) * row.get("sigma_anisotropy", 0)
        orbits = {"a_ani": 10 ** row.get("mu_anisotropy", 0), "a_ani_sigma": scatter}
    return sum(float(np.sum(lens.lens_log_likelihood(cosmology, sheet, orbits))) for lens in lenses)


def main(table, n=1000):
    with tempfile.TemporaryDirectory() as out:
        print("sbi_lens:", command("fit", "h0", table, "--config", "tdcosmo2020", "--out", out))
        fit = sbi_lens.load_result(out)
        lenses = load(sbi_lens.export(table, format="hierarc", out=out).files[0])
    draws = fit.posterior.thinned(int(n)) | {"w": torch.full((int(n),), -1.0)}
    ours = sum(hierarchy_of(read_distances(table, None)[1], "osipkov-merritt")(draws)).numpy()
    np.random.seed(0)
    start, rows = time.process_time(), zip(*(v.tolist() for v in draws.values()), strict=True)
    theirs = np.array([log_likelihood(lenses, dict(zip(draws, row, strict=True))) for row in rows])
    seconds = (time.process_time() - start) / len(ours)
    weights = np.exp(theirs - ours - np.median(theirs - ours))
    print(
        f"hierArc: {seconds:.2f} s a call, where the fit made "
        f"{fit.posterior.diagnostics['likelihood_calls']:,}; its weights are worth "
        f"{weights.sum() ** 2 / (weights**2).sum():.0f} draws"
    )
    for name in ("h0", "mu_lambda", "mu_anisotropy"):
        values = draws[name].numpy()
        mean = np.average(values, weights=weights)
        sigma = np.sqrt(np.average((values - mean) ** 2, weights=weights))
        print(
            f"{name}: {values.mean():.3f} ± {values.std():.3f}; hierArc {mean:.3f} ± {sigma:.3f}, "
            f"{(mean - values.mean()) / sigma:+.2f} sigma"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
