"""Mocks saved as a user would have them: FITS files, and a catalogue's rows."""

import numpy as np
import pandas as pd
from astropy.io import fits
from astropy.wcs import WCS

import sbi_lens


def with_whole_paths(folder, file="catalogue.csv"):
    """The folder's catalogue, such that it serves from any other."""
    table = pd.read_csv(folder / file, dtype={"name": str})
    for column in table.columns.intersection(["image", "noise", "psf", "psf_noise", "mask"]):
        table[column] = table[column].map(lambda path: str(folder / path), na_action="ignore")
    return table


def save_files(folder, name, **arrays):
    """Returns the catalogue's cells that name them."""
    paths = {part: folder / f"{name}-{part}.fits" for part in arrays}
    for part, pixels in arrays.items():
        fits.writeto(paths[part], np.asarray(pixels), overwrite=True)
    return {part: str(path) for part, path in paths.items()}


def on_sky(cells, turn, scale):
    """Gives the image a WCS in which x runs along `turn`, from east through north."""
    wcs = WCS(naxis=2)
    wcs.wcs.ctype, wcs.wcs.crval = ["RA---TAN", "DEC--TAN"], [150, 60]
    wcs.wcs.crpix = [(fits.getval(cells["image"], "NAXIS1") + 1) / 2] * 2
    wcs.wcs.cd = scale / 3600 * np.array([[turn.real, -turn.imag], [turn.imag, turn.real]])
    fits.writeto(cells["image"], fits.getdata(cells["image"]), wcs.to_header(), overwrite=True)
    return cells | {"pixel_scale": scale}


def quasar_cells(x, y, delays):
    cells = {}
    for label, *values in zip("abcd", x.tolist(), y.tolist(), delays.tolist(), strict=True):
        cells |= {f"x_{label}": values[0], f"y_{label}": values[1]}
        cells |= {} if label == "a" else {f"dt_{label}": values[2], f"dt_{label}_err": 0.25}
    return cells


def save_cutouts(store, folder, prefix):
    mocks = sbi_lens.load_mocks(store)
    for index in range(mocks.sizes["row"]):
        mock, name = mocks.isel(row=index), f"{prefix}{index}"
        row = {"name": name} | {key: mocks.attrs[key] for key in ("pixel_scale", "zero_point")}
        row |= save_files(folder, name, **{part: mock[part] for part in ("image", "noise", "psf")})
        row |= {k: mock[k].item() for k in ("z_lens", "z_source", "true_theta_e", "true_gamma")}
        if "true_quasar_mag" in mock:
            row |= quasar_cells(*(mock[key].to_numpy() for key in ("x", "y", "dt")))
        yield row
