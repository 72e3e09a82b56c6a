"""What dispersions in three radial bins do to the error of H0, for the lenses of `mass-sheet`.

python benchmarks/radial_bins.py FOLDER
"""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

import sbi_lens
from sbi_lens.cosmography.joint_fit import fit_jointly
from sbi_lens.inference.posterior import interval
from sbi_lens.physics.jeans import Aperture, dispersion
from sbi_lens.runtime.random import Random

EDGES, ERROR, SEEING = ((0, 0.3), (0.3, 0.7), (0.7, 1.5)), 0.03, 0.15


def in_bins(mocks, survey, rng):
    """For each lens, a row for each bin."""
    model = [mocks[f"true_{name}"] for name in ("theta_e", "gamma", "light_radius", "anisotropy")]
    whole = Aperture(2 * survey.aperture_radius, survey.sigma_v_seeing)
    scale, bins = mocks["true_sigma_v"] / dispersion(*model, whole.weights()), []
    for inner, outer in EDGES:
        true = scale * dispersion(*model, Aperture(2 * outer, SEEING, hole=2 * inner).weights())
        place = {"aperture_inner_radius": inner, "aperture_radius": outer, "sigma_v_seeing": SEEING}
        bins.append(
            [
                place | {"sigma_v": rng.normal(value, ERROR * value), "sigma_v_err": ERROR * value}
                for value in true.tolist()
            ]
        )
    return [list(rows) for rows in zip(*bins, strict=True)]


def main(folder):
    config = sbi_lens.load_config("mass-sheet")
    store = sbi_lens.simulate(config, out=folder / "mocks.zarr")
    fit = sbi_lens.fit_images(store.path, out=folder / "fit", config=config)
    bins = in_bins(store.read(), config.survey, np.random.default_rng(0))
    pairs = zip(fit.constraints(), bins, strict=True)
    lenses = [replace(lens, apertures=rows) for lens, rows in pairs if lens.draws]
    binned = fit_jointly(lenses, config.model, config.prior.gamma, Random(0, "bins"))
    for label, posterior in (("One aperture", fit.posterior), ("Three bins", binned)):
        found = {name: interval(values) for name, values in posterior.summary.items()}
        print(label, f"{posterior.sigma('h0') / posterior.summary['h0']['median']:.1%}", found)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
