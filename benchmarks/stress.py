"""Fits the power law, with default settings, to lenstronomy's lenses that depart from it.

    python benchmarks/stress.py FOLDER [LENSES]

Every kind has the same lenses and noise, so the differences between kinds are their own.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr
from fits_cutouts import quasar_cells, save_files

import sbi_lens
from sbi_lens.imaging.any_profile import fine_psf
from sbi_lens.imaging.mocks.instrument import Instrument

KINDS = ("none", "multipoles", "clumpy hosts", "wrong PSF", "cosmic rays")
TRUE_H0, SEEING, WRONG_SEEING, CLUMPS, HITS = 70.0, 0.12, 0.15, 5, 10


def config_for(kind):
    values = sbi_lens.load_config("lenstronomy").model_dump()
    options, prior = values["simulator"]["options"], values["prior"]
    prior["h0"], clump = TRUE_H0, options["source"].pop()
    if kind != "multipoles":
        options["lens"].pop()
    for i in range(CLUMPS * (kind == "clumpy hosts")):
        names = {"magnitude": f"mag{i}", "center_x": f"x{i}", "center_y": f"y{i}"}
        prior |= {name: prior[clump[key]] for key, name in names.items()}
        options["source"].append(clump | names)
    return sbi_lens.CustomConfig(**values)


def star(seeing):
    return fine_psf(Instrument(), seeing)[2:-2, 2:-2].reshape(63, 3, 63, 3).sum((1, 3))


def with_cosmic_rays(image, noise, rng):
    """Unmasked streaks of three pixels, at 10 to 100 times the sky's noise."""
    image = image.copy()
    for _ in range(HITS):
        streak = rng.integers(2, 62, (2, 1)) + rng.integers(-1, 2, (2, 1)) * np.arange(3)
        image[tuple(streak)] += noise.min() * 10 ** rng.uniform(1, 2)
    return image


def lenses_of(kind, folder, n):
    store = sbi_lens.simulate(config_for(kind), n + n // 4, out=folder / "mocks", workers=0)
    mocks = xr.open_zarr(store.path, chunks=None).dropna("row", subset=["succeeded"])
    psf = save_files(folder, "star", psf=star(WRONG_SEEING if kind == "wrong PSF" else SEEING))
    for index in range(n):
        mock = {name: values.to_numpy() for name, values in mocks.isel(row=index).items()}
        image, noise = mock["image"], mock["noise"]
        if kind == "cosmic rays":
            image = with_cosmic_rays(image, noise, np.random.default_rng(index))
        row = save_files(folder, index, image=image, noise=noise) | psf
        row |= {"pixel_scale": 0.08, "zero_point": 25.9463, "z_lens": 0.5, "z_source": 2.0}
        row |= {"kappa_ext_err": 0, "true_gamma": float(mock["true_gamma"])}
        yield row | quasar_cells(mock["x"], mock["y"], mock["dt"])


def main(folder, n=30):
    plain = np.nan
    for kind in KINDS:
        place = Path(folder, kind.replace(" ", "-")).absolute()
        table = pd.DataFrame(lenses_of(kind, place, int(n)))
        if not (place / "fit/summary.json").exists():
            sbi_lens.fit_images(table, out=place / "fit")
        result = sbi_lens.load_result(place / "fit")
        errors = result.lenses["gamma"] - table["true_gamma"]
        pull = np.sqrt(np.mean((errors / result.lenses["gamma_err"]) ** 2))
        line = f"{kind:13} flagged {(result.lenses['status'] != 'ok').mean():4.0%}"
        line += f"  all slopes {errors.mean():+.3f} ± {errors.sem():.3f}, {pull:.1f} sigma rms"
        if "h0" in result.parameters:
            h0, sigma = result.parameters["h0"]["median"], result.posterior.sigma("h0")
            line += f"  H0 {h0 / TRUE_H0 - 1:+.1%} ± {sigma / TRUE_H0:.1%}"
            plain = h0 if kind == "none" else plain
            line += f", {h0 / plain - 1:+.1%} from none"
        print(
            line + f"  Sersic light {(result.lenses['light'] == 'sersic').mean():.0%}", flush=True
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
