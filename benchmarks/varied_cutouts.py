"""Fits cutouts unlike the park2021 mocks, as FITS files and with default settings.

    python benchmarks/varied_cutouts.py FOLDER [LENSES_PER_KIND [SEED]]

Each is made with a finely sampled PSF. The fit gets only a small stamp of a star, off centre and of
another width, and every other lens has no positions or delays.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from fits_cutouts import save_cutouts, save_files

import sbi_lens

# Einstein radii, pixel scale, pixels, seeing, and the side of the PSF's stamp.
KINDS = {
    "small": ((0.4, 0.7), 0.04, (101, 110), 0.05, 51),
    "usual": ((0.8, 1.6), 0.08, (80, 80), 0.14, 31),
    "large": ((1.8, 3.0), 0.1, (121, 116), 0.18, 40),
    "ground": ((1.0, 2.0), 0.2, (48, 48), 0.65, 21),
}
FINE, WRONG_SEEING, TRUE_H0 = 3, 1.03, 70.0


def config(radii, scale, pixels, seeing):
    size = float(np.mean(radii))
    prior = sbi_lens.load_config("image-estimator").prior.model_dump() | {
        "theta_e": {"uniform": radii},
        "center": {"normal": (0, 0.25)},
        "source": {"normal": (0, 0.14 * size)},
        "light_radius": {"uniform": (0.4 * size, 1.3 * size)},
        "host_radius": {"uniform": (0.1, 0.5)},
        "host_mag": {"uniform": (20.5, 23.5)},
    }
    instrument = {"pixels": pixels, "pixel_scale": scale, "seeing": seeing}
    return sbi_lens.ImageConfig(prior=prior, instrument=instrument | {"psf_supersampling": FINE})


def star(settings, side):
    fine = settings.simulator("survey").psf_in(WRONG_SEEING * settings.instrument.seeing).kernel
    start = len(fine) // 2 - FINE * (side // 2 - 1)
    part = fine.numpy()[start : start + FINE * side, start : start + FINE * side]
    return part.reshape(side, FINE, side, FINE).sum((1, 3))


def write_lenses(folder, n, seed):
    for kind, (*instrument, side) in KINDS.items():
        settings = config(*instrument)
        store = sbi_lens.simulate(
            settings, n, out=folder / f"{kind}.zarr", seed=seed, overwrite=True
        )
        psf = save_files(folder, kind, psf=star(settings, side))
        for index, row in enumerate(save_cutouts(store.path, folder, kind)):
            hidden = () if index % 2 else ("x_", "y_", "dt_")
            yield {k: v for k, v in row.items() if not k.startswith(hidden)} | psf | {"kind": kind}


def main(folder, n=12, seed=1):
    folder = Path(folder).absolute()
    table = pd.DataFrame(write_lenses(folder, int(n), int(seed)))
    table.to_csv(folder / "catalogue.csv", index=False)
    result = sbi_lens.fit_images(
        folder / "catalogue.csv", out=folder / "fit", true_h0=TRUE_H0, overwrite=True
    )
    print(result)
    lenses = result.lenses.assign(kind=table["kind"], ok=result.lenses["status"] == "ok")
    lenses["pull"] = ((lenses["gamma"] - table["true_gamma"]) / lenses["gamma_err"])[lenses["ok"]]
    lenses["off"] = (lenses["theta_e"] / table["true_theta_e"] - 1).abs()[lenses["ok"]]
    summary = {"ok": "sum", "pull": ["mean", "std"], "gamma_err": "median", "off": "max"}
    print(lenses.groupby("kind", sort=False).agg(summary).round(3))


if __name__ == "__main__":
    main(*sys.argv[1:])
