"""From a map of errors, variances or weights to each pixel's standard deviation."""

import math
import re

import numpy as np
from scipy.ndimage import gaussian_filter

from sbi_lens.errors import InputError
from sbi_lens.io.fits_files import SIGMAS, VARIANCES, WEIGHTS, split_extension
from sbi_lens.io.frames import Frame

_POWERS = {"sigma": 1, "variance": 2, "weight": -2}
_NAMED = dict.fromkeys(SIGMAS, "sigma") | dict.fromkeys(VARIANCES, "variance")
_NAMED |= dict.fromkeys(WEIGHTS, "weight")
_SHALLOWEST = 21.5  # AB magnitude of the noise in a square arcsec; SDSS reaches about 25
_MOST_SCATTER = 8.0  # of the pixels, over their stated noise
_ROWS_CHECKED = 24  # enough to see a wrong unit
_MASKING = 1e3  # times the usual noise: some tools mask a pixel by making its noise huge


def kind_of(noise: Frame, image: Frame) -> str:
    """By the extension's name, or else its unit, or else the file's name."""
    if noise.kind in _NAMED:
        return _NAMED[noise.kind]
    if noise.unit and image.unit:
        for kind in ("variance", "weight"):
            if noise.unit.is_equivalent(image.unit ** _POWERS[kind]):
                return kind
    words = re.split(r"[^A-Z0-9]+", split_extension(noise.path.name)[0].upper())
    return next((_NAMED[word] for word in reversed(words) if word in _NAMED), "sigma")


def sigma_of(noise: Frame, image: Frame, kind: str) -> np.ndarray:
    """In the image's unit, and NaN where the map rules a pixel out."""
    usable = np.isfinite(noise.pixels) & (noise.pixels > 0) & np.isfinite(image.pixels)
    if not usable.any():
        return np.full_like(noise.pixels, np.nan)
    sigma = np.where(usable, noise.pixels, np.nan) ** (1 / _POWERS[kind])
    if noise.unit and image.unit and noise.unit.is_equivalent(image.unit ** _POWERS[kind]):
        sigma *= noise.unit.to(image.unit ** _POWERS[kind]) ** (1 / _POWERS[kind])
    sigma[sigma > _MASKING * np.quantile(sigma[usable], 0.05)] = np.nan
    return _completed(sigma, image) if kind == "weight" else sigma


def _completed(sigma: np.ndarray, image: Frame) -> np.ndarray:
    """Weights are often only relative, and often lack the sources' own photon noise."""
    scatter = _scatter(image.pixels, sigma)
    sigma = sigma if 0.25 < scatter < 4 or not scatter > 0 else sigma * scatter
    light = gaussian_filter(np.nan_to_num(image.pixels - np.nanquantile(image.pixels, 0.2)), 0.7)
    brightest = np.isfinite(sigma) & (light >= np.quantile(light, 0.995))
    seconds = 1.0 if image.seconds_summed else image.number("EXPTIME")
    counted = image.unit_text.casefold().startswith(("electron", "count", "e-", "e/"))
    if not (seconds and counted and brightest.any()):
        return sigma
    photons, blank = light.clip(0) / seconds, np.nanmedian(sigma) ** 2
    held = np.median(sigma[brightest] ** 2 - blank) > 0.3 * np.median(photons[brightest])
    return sigma if held else np.sqrt(sigma**2 + photons)


def _scatter(pixels: np.ndarray, sigma: np.ndarray) -> float:
    """Second differences take out the light, and have six times the variance of a pixel."""
    pulls = abs(np.diff(pixels, 2) / (math.sqrt(6) * sigma[:, 1:-1]))
    pulls = pulls[np.isfinite(pulls)]
    return 1.48 * float(np.median(pulls)) if len(pulls) else math.nan


def check_units(
    image: Frame, sigma: np.ndarray, noise: Frame, scale: float, zero_point: float
) -> None:
    """`sigma` is NaN where a pixel is not used."""
    used = np.isfinite(sigma).any(1).nonzero()[0]
    rows = used[:: max(len(used) // _ROWS_CHECKED, 1)]
    if math.isnan(scatter := _scatter(image.pixels[rows], sigma[rows])):
        return
    depth = zero_point - 2.5 * math.log10(np.nanquantile(sigma[rows], 0.2) / scale)
    own_zero_point, seconds = image.zero_point(scale), image.seconds_summed or 1.0
    per_second = own_zero_point and own_zero_point - 2.5 * math.log10(seconds)
    if depth < _SHALLOWEST or (per_second and seconds > 2 and abs(zero_point - per_second) < 0.3):
        raise InputError(
            f"{image.path} looks like counts, where its zero point is for counts per second: its "
            f"noise is as bright as {depth:.1f} mag in a square arcsec. Divide the image and the "
            f"noise by the exposure time; or check that {noise.path} is no weight map, and if it "
            "is, write weight in column noise_kind."
        )
    if scatter > _MOST_SCATTER:
        raise InputError(
            f"the pixels of {image.path} scatter {scatter:.3g} times as much as {noise.path} says. "
            "Give the noise in the image's unit, and as 1 sigma, not as a variance; or write "
            "variance in column noise_kind."
        )
