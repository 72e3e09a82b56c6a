"""A fitted lens's images as one FITS file."""

from collections.abc import Sequence

import numpy as np
from astropy.io import fits

from sbi_lens.imaging.data.picture import BandPicture


def as_fits(bands: Sequence[BandPicture], cards: dict[str, str]) -> fits.HDUList:
    """Extensions are in the image's own unit. Each band's have its place in the list as EXTVER."""
    text = {key: value.encode("ascii", "backslashreplace").decode() for key, value in cards.items()}
    primary = fits.Header([(key, " ".join(value.split())) for key, value in text.items()])
    hdus = fits.HDUList([fits.PrimaryHDU(header=primary)])
    for number, band in enumerate(bands, 1):
        unit, used = float(band["unit"][0]) / band.geometry["gain"], band["used"]
        images = {
            "DATA": np.where(used, band["data"], np.nan) * unit,
            "LENS_LIGHT": band["lens"] * unit,
            "ARCS": (band["model"] - band["lens"]) * unit,
            "RESIDUALS": np.where(used, band["pulls"], np.nan),
        }
        placed = {name: (pixels, band.middle, band.steps) for name, pixels in images.items()}
        flux = band["source"] * abs(band.source_steps[0]) ** 2 / band.geometry["gain"]
        placed["SOURCE"] = flux, band.source_middle, band.source_steps
        for name, (pixels, middle, steps) in placed.items():
            header = _header(band, pixels.shape, middle, steps)
            header.update({} if name == "RESIDUALS" else {"MAGZERO": band.geometry["zero_point"]})
            hdus.append(fits.ImageHDU(pixels.astype(np.float32), header, name, ver=number))
    return hdus


def _header(
    band: BandPicture, shape: tuple[int, ...], middle: complex, steps: tuple[complex, complex]
) -> fits.Header:
    """On the sky; or without a WCS, in arcsec from the middle of the image that was fitted."""
    if band.on_sky:
        types, unit, place, size = ("RA---TAN", "DEC--TAN"), "deg", band.sky_position(middle), 3600
    else:
        types, unit, place, size = ("X", "Y"), "arcsec", (middle.real, middle.imag), 1
    header = fits.Header(
        {"FILTER": " ".join(band.band.encode("ascii", "replace").decode().split())}
    )
    for axis, (kind, value, length) in enumerate(zip(types, place, shape[::-1], strict=True), 1):
        header.update({f"CTYPE{axis}": kind, f"CUNIT{axis}": unit})
        header.update({f"CRVAL{axis}": value, f"CRPIX{axis}": (length + 1) / 2})
        step = steps[axis - 1] / size
        header.update({f"CD1_{axis}": step.real, f"CD2_{axis}": step.imag})
    return header
