"""Opens the cutout that a row of an image catalogue or store stands for."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.ndimage import affine_transform

from sbi_lens.errors import InputError
from sbi_lens.imaging.data.cutout import LABELS, Cutout
from sbi_lens.imaging.data.psf import Psf
from sbi_lens.imaging.mocks.cutouts import mock_cutout
from sbi_lens.imaging.mocks.instrument import MAX_SUPERSAMPLING, PIXEL_SCALES
from sbi_lens.imaging.mocks.simulator import ImageSimulator
from sbi_lens.io.fits_files import Frame, read_frame, read_psf
from sbi_lens.io.image_catalogue import SOURCES
from sbi_lens.runtime.columns import Columns, take, to_device
from sbi_lens.runtime.store import Store

_BORDER = 2  # pixels; drizzling and resampling spoil them
_MASK_CENTRE, _CLEAR_MAJORITY = 1.5, 0.65  # arcsec, and a share of the pixels within it
_SAME_SCALE = 0.01
_SHALLOWEST = 21.5  # AB magnitude of the noise in a square arcsec; SDSS reaches about 25
_MOST_SCATTER = 8.0  # of the pixels, over their stated noise


@dataclass(frozen=True)
class Observation:
    cutout: Cutout
    to_sky: np.ndarray  # from a step in columns and rows to arcsec in the frame of the results


def open_cutout(row: Mapping[str, Any], device: torch.device) -> Observation:
    if row["store"]:
        simulator, mock = _mock(row["store"], row["stamp"], row["row"])
        cutout = mock_cutout(simulator, to_device(mock, device))
        return Observation(cutout, cutout.pixel_scale * np.eye(2))

    frame = read_frame(Path(row["image"]))
    scale = _stated(row, frame, "pixel_scale", frame.pixel_scale)
    if abs(scale / (frame.pixel_scale or scale) - 1) > _SAME_SCALE and frame.to_sky is not None:
        raise InputError(
            f"column pixel_scale says {scale:g}, but the WCS of {frame.path} says "
            f"{frame.pixel_scale:.4g}. Correct one, or leave the cell empty."
        )
    if not PIXEL_SCALES[0] <= scale <= PIXEL_SCALES[1]:
        raise InputError(f"{frame.path}: pixels of {scale:.3g} arcsec are outside {PIXEL_SCALES}.")
    noise = _like(frame, row["noise"], ("ERR", "NOISE", "RMS", "SIGMA"))
    good = np.isfinite(frame.pixels) & np.isfinite(noise) & (noise > 0)
    if row["mask"]:
        good &= _kept_by(_like(frame, row["mask"], ("MASK", "DQ")), scale, row["mask"])
    good[:_BORDER] = good[-_BORDER:] = good[:, :_BORDER] = good[:, -_BORDER:] = False

    zero_point = _stated(row, frame, "zero_point", frame.zero_point(scale))
    _check_units(frame, np.where(good, noise, np.nan), row["noise"], scale, zero_point)

    def numbers(pattern: str) -> torch.Tensor:
        values = [row.get(pattern.format(label), math.nan) for label in LABELS]
        return torch.tensor(values, dtype=torch.float64, device=device)

    cutout = Cutout(
        torch.tensor(np.where(good, frame.pixels, 0), dtype=torch.float32, device=device),
        torch.tensor(np.where(good, noise, np.inf), dtype=torch.float32, device=device),
        _psf(read_psf(Path(row["psf"])), scale, row["psf_supersampling"]),
        scale,
        zero_point,
        torch.complex(numbers("x_{}"), numbers("y_{}")),
        numbers("dt_{}"),
        numbers("dt_{}_err"),
        quasar=SOURCES[row["source_type"]],
    )
    return Observation(cutout, scale * np.eye(2) if frame.to_sky is None else frame.to_sky)


_last_block: dict[tuple[str, int], tuple[ImageSimulator, slice, Columns]] = {}


def _mock(path: str, stamp: int, row: int) -> tuple[ImageSimulator, Columns]:
    """Rows come nearly in order, so a worker keeps the last block that it read."""
    held = _last_block.get((path, stamp))
    if not held or not held[1].start <= row < held[1].stop:
        store = Store.open(path)
        block = row // store.attributes["block_rows"]
        held = (
            ImageSimulator(**store.attributes["simulator"]),
            store.rows(block),
            store.block(block),
        )
        _last_block.clear()
        _last_block[path, stamp] = held
    simulator, rows, mocks = held
    return simulator, take(mocks, slice(row - rows.start, row - rows.start + 1))


def _stated(row: Mapping[str, Any], frame: Frame, name: str, in_header: float | None) -> float:
    if not math.isnan(row[name]):
        return row[name]
    if in_header is None:
        raise InputError(f"the header of {frame.path} gives no {name}. Give it in column {name}.")
    return in_header


def _like(frame: Frame, file: str, usual: tuple[str, ...]) -> np.ndarray:
    pixels = read_frame(Path(file), usual=usual).pixels
    if pixels.shape != frame.pixels.shape:
        raise InputError(
            f"{file} has the shape {pixels.shape}, but its image has {frame.pixels.shape}."
        )
    return pixels


def _check_units(
    frame: Frame, noise: np.ndarray, noise_file: str, scale: float, zero_point: float
) -> None:
    """`noise` is NaN where a pixel is not used."""
    # Second differences take out the light, and have six times the variance of a pixel.
    pulls = abs(np.diff(frame.pixels, 2) / (math.sqrt(6) * noise[:, 1:-1]))
    if not np.isfinite(pulls).any():
        return
    depth = zero_point - 2.5 * math.log10(np.nanquantile(noise, 0.2) / scale)
    own_zero_point, seconds = frame.zero_point(scale), frame.seconds_summed or 1.0
    per_second = own_zero_point and own_zero_point - 2.5 * math.log10(seconds)
    if depth < _SHALLOWEST or (per_second and seconds > 2 and abs(zero_point - per_second) < 0.3):
        raise InputError(
            f"{frame.path} looks like counts, where its zero point is for counts per second: its "
            f"noise is as bright as {depth:.1f} mag in a square arcsec. Divide the image and the "
            f"noise by the exposure time; or check that {noise_file} is no weight map."
        )
    if (scatter := 1.48 * np.nanmedian(pulls)) > _MOST_SCATTER:
        raise InputError(
            f"the pixels of {frame.path} scatter {scatter:.3g} times as much as {noise_file} says. "
            "Give the noise as 1 sigma, not as a variance, and in the image's unit."
        )


def _kept_by(mask: np.ndarray, scale: float, file: str) -> np.ndarray:
    """Some tools mark bad pixels and others good ones. The lens itself is mostly kept."""
    y, x = (np.arange(n) - (n - 1) / 2 for n in mask.shape)
    marked = np.nan_to_num(mask) != 0
    share = marked[np.hypot(x, y[:, None]) * scale < _MASK_CENTRE].mean()
    if max(share, 1 - share) < _CLEAR_MAJORITY:
        raise InputError(
            f"{file} marks {share:.0%} of the centre, so it is unclear whether it marks good or "
            "bad pixels. Set the bad ones to NaN in the image instead."
        )
    return (marked == (share > 0.5)) & np.isfinite(mask)


def _psf(frame: Frame, scale: float, supersampling: float) -> Psf:
    """On a grid that divides the image's pixels evenly."""
    if math.isnan(supersampling):
        supersampling = scale / (frame.pixel_scale or scale)
    whole = max(math.ceil(supersampling * (1 - _SAME_SCALE)), 1)
    if not 0.5 <= supersampling <= MAX_SUPERSAMPLING * (1 + _SAME_SCALE):
        raise InputError(
            f"{frame.path} has {supersampling:.3g} samples to a pixel, outside 0.5 to "
            f"{MAX_SUPERSAMPLING}. If its header is wrong, give column psf_supersampling."
        )
    pixels, step = frame.pixels, supersampling / whole
    if abs(step - 1) > _SAME_SCALE:
        pixels = affine_transform(pixels, [step, step], 0, [int(n / step) for n in pixels.shape])
    return Psf.from_pixels(pixels, whole)
