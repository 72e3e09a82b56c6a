"""Opens the bands that a lens of an image catalogue or store stands for."""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.ndimage import affine_transform, gaussian_filter

from sbi_lens.errors import InputError
from sbi_lens.imaging.data.cutout import LABELS, Cutout
from sbi_lens.imaging.data.observation import Observation
from sbi_lens.imaging.data.psf import Psf
from sbi_lens.imaging.data.registration import Origin, Registration
from sbi_lens.imaging.mocks.cutouts import mock_cutout
from sbi_lens.imaging.mocks.instrument import MAX_SUPERSAMPLING, PIXEL_SCALES
from sbi_lens.imaging.mocks.simulator import ImageSimulator
from sbi_lens.io import noise_maps
from sbi_lens.io.fits_files import (
    Plane,
    Role,
    in_band,
    kept_open,
    planes_of,
    playing,
    split_extension,
    star_in,
)
from sbi_lens.io.frames import Frame
from sbi_lens.io.image_catalogue import SOURCES
from sbi_lens.io.masks import kept_by
from sbi_lens.io.mock_images import image_simulator
from sbi_lens.io.perturbers import placed
from sbi_lens.runtime.columns import Columns, take, to_device
from sbi_lens.runtime.store import Store

Row = Mapping[str, Any]

_BORDER = 2  # pixels; drizzling and resampling spoil them
_SAME_SCALE = 0.01
_WELL_SAMPLED = 1.3  # pixels in a PSF's sigma, above which finer samples add nothing


def open_lens(lens: Row, device: torch.device) -> Observation:
    if lens["store"]:
        simulator, mock = stored_mocks(lens, 1)
        return Observation((mock_cutout(simulator, to_device(mock, device)),))
    bands = [open_band(row, device) for row in lens["bands"]]
    if len({band.origin.middle is None for band in bands}) > 1:
        raise InputError(
            "some of its bands have a WCS and some have none, so how they lie on each other is "
            "unknown. Give all a WCS, or none."
        )
    guess = None if math.isnan(lens["theta_e_guess"]) else lens["theta_e_guess"]
    return Observation(tuple(_registered(band, bands[0]) for band in bands), guess)


def _registered(band: Cutout, first: Cutout) -> Cutout:
    """To arcsec east and north of the first band's middle."""
    origin, shift = band.origin, 0j
    if origin.middle and first.origin.middle:
        shift = first.origin.offset_of(*origin.middle)
        if abs(shift) > band.pixel_scale * max(band.image.shape):
            raise InputError(
                f"by their WCS, its bands {first.origin.band} and {origin.band} lie "
                f"{abs(shift):.0f} arcsec apart. Check that both show this lens."
            )
    return replace(band, registration=Registration(origin.turn, origin.mirrored, shift))


@kept_open()
def open_band(row: Row, device: torch.device) -> Cutout:
    plane, others = _image_plane(row)
    frame, band = plane.read(), plane.band or row["band"]
    scale = _stated(row, frame, "pixel_scale", frame.pixel_scale)
    if abs(scale / (frame.pixel_scale or scale) - 1) > _SAME_SCALE and frame.to_sky is not None:
        raise InputError(
            f"column pixel_scale says {scale:g}, but the WCS of {frame.path} says "
            f"{frame.pixel_scale:.4g}. Correct one, or leave the cell empty."
        )
    if not PIXEL_SCALES[0] <= scale <= PIXEL_SCALES[1]:
        raise InputError(f"{frame.path}: pixels of {scale:.3g} arcsec are outside {PIXEL_SCALES}.")
    noise_map = _like(frame, _required(row, "noise", band))
    kind = row["noise_kind"] or noise_maps.kind_of(noise_map, frame)
    sigma = noise_maps.sigma_of(noise_map, frame, kind)
    good = np.isfinite(sigma)
    if mask := _companion(row, "mask", band):
        good &= kept_by(_like(frame, mask), scale, row["mask_marks"])
    good[:_BORDER] = good[-_BORDER:] = good[:, :_BORDER] = good[:, -_BORDER:] = False

    zero_point = _stated(row, frame, "zero_point", frame.zero_point(scale))
    noise_maps.check_units(frame, np.where(good, sigma, np.nan), noise_map, scale, zero_point)
    # Single precision must hold the inverse square of the noise, in any physical unit.
    usual = np.median(sigma[good][::16]) if good.any() else 1.0
    gain = 1.0 if 1e-4 < usual < 1e4 else 10 ** -round(math.log10(usual))

    def numbers(pattern: str) -> torch.Tensor:
        values = [row.get(pattern.format(label), math.nan) for label in LABELS]
        return torch.tensor(values, dtype=torch.float64, device=device)

    to_sky = scale * np.eye(2) if frame.to_sky is None else frame.to_sky
    label = band or str(frame.header.get("FILTER", ""))
    rows, columns = frame.pixels.shape
    origin = Origin(to_sky.tolist(), (rows, columns), frame.middle, label, kind, others, gain)
    star = star_in(_required(row, "psf", band))
    far = [
        (placed(p, origin, scale), p["theta_e"], p["theta_e_err"])
        for p in row.get("perturbers", ())
    ]
    return Cutout(
        torch.tensor(np.where(good, gain * frame.pixels, 0), dtype=torch.float32, device=device),
        torch.tensor(np.where(good, gain * sigma, np.inf), dtype=torch.float32, device=device),
        _psf(star, _psf_errors(row, star, band), frame, scale, row["psf_supersampling"]),
        scale,
        zero_point + 2.5 * math.log10(gain),
        torch.complex(numbers("x_{}"), numbers("y_{}")),
        numbers("dt_{}"),
        numbers("dt_{}_err"),
        delays_from=int(row["delays_from"]),
        delay_correlation=row.get("delay_correlation"),
        quasar=SOURCES[row["source_type"]],
        perturbers=tuple(far),
        origin=origin,
    )


def _image_plane(row: Row) -> tuple[Plane, tuple[str, ...]]:
    """The row's band or else the sharpest, and the file's other bands."""
    path = Path(row["image"])
    planes = playing(planes_of(path), "image", True)
    bands = list(dict.fromkeys(plane.band for plane in planes))
    band = row["band"] or (_sharpest(row, planes) if len(bands) > 1 else "")
    plane = in_band(planes, band, path, "image")
    return plane, tuple(other for other in bands if other != plane.band)


def _sharpest(row: Row, planes: list[Plane]) -> str:
    """By the bands' PSFs; or, where one is given for all, by how compact the middle looks."""
    stars = [_required(row, "psf", plane.band) for plane in planes]
    widths = []
    for plane, star in zip(planes, stars, strict=True):
        frame = plane.read()
        if len(set(stars)) > 1:
            psf, scale = star_in(star), frame.pixel_scale or 1.0
            area = psf.pixels.sum() ** 2 / (psf.pixels**2).sum()
            widths.append(math.sqrt(area) * scale / _sampling(psf, scale))
        else:
            light = np.nan_to_num(frame.pixels - np.nanmedian(frame.pixels))
            widths.append(
                gaussian_filter(light, 4).max() / max(gaussian_filter(light, 1).max(), 1e-30)
            )
    return planes[int(np.argmin(widths))].band


def _companion(row: Row, role: Role, band: str) -> Plane | None:
    """From its own column, or else from the image's file."""
    path = Path(row[role] or split_extension(row["image"])[0])
    planes = playing(planes_of(path), role, bool(row[role]))
    if not row[role] and len({plane.band for plane in planes}) == 1:
        planes = [plane for plane in planes if plane.band.casefold() in ("", band.casefold())]
    return in_band(planes, band, path, role) if planes or row[role] else None


def _required(row: Row, role: Role, band: str) -> Plane:
    if plane := _companion(row, role, band):
        return plane
    file = split_extension(row["image"])[0]
    raise InputError(
        f"column {role}: the value is missing, and {file} holds none. Give a FITS file."
    )


_last_block: dict[tuple[str, int], tuple[ImageSimulator, slice, Columns]] = {}


def stored_mocks(lens: Row, n: int) -> tuple[ImageSimulator, Columns]:
    """From this lens on. Rows come nearly in order, so a worker keeps its last block."""
    path, stamp, row = lens["store"], lens["stamp"], lens["row"]
    held = _last_block.get((path, stamp))
    if not held or not held[1].start <= row < held[1].stop:
        store = Store.open(path)
        block = row // store.attributes["block_rows"]
        held = (
            image_simulator(store.attributes["simulator"], renders=False),
            store.rows(block),
            store.block(block),
        )
        _last_block.clear()
        _last_block[path, stamp] = held
    simulator, rows, mocks = held
    return simulator, take(mocks, slice(row - rows.start, row - rows.start + n))


def _stated(row: Row, frame: Frame, name: str, in_header: float | None) -> float:
    if not math.isnan(row[name]):
        return row[name]
    if in_header is None:
        raise InputError(f"the header of {frame.path} gives no {name}. Give it in column {name}.")
    return in_header


def _like(frame: Frame, plane: Plane) -> Frame:
    other = plane.read()
    if other.pixels.shape != frame.pixels.shape:
        raise InputError(
            f"{plane.path} has the shape {other.pixels.shape}, but its image has "
            f"{frame.pixels.shape}."
        )
    return other


def _sampling(star: Frame, scale: float) -> float:
    """A scale of its own outranks OVERSAMP, which counts in the detector's pixels."""
    by_scale = scale / (star.pixel_scale or scale)
    return by_scale if abs(by_scale - 1) > _SAME_SCALE else star.number("OVERSAMP") or by_scale


def _psf_errors(row: Row, star: Frame, band: str) -> np.ndarray | None:
    if not row["psf_noise"]:
        return None
    path = Path(row["psf_noise"])
    errors = _like(star, in_band(playing(planes_of(path), "noise", True), band, path, "noise"))
    kind = noise_maps.kind_of(errors, star)
    with np.errstate(divide="ignore", invalid="ignore"):
        sigma = errors.pixels ** {"sigma": 1, "variance": 0.5, "weight": -0.5}[kind]
    sigma = np.nan_to_num(sigma, posinf=0.0)
    if (errors.pixels < 0).any() or sigma.flat[star.pixels.argmax()] > star.pixels.max():
        raise InputError(f"{path} must hold each pixel's 1-sigma error, in the unit of the PSF.")
    return sigma if sigma.any() else None


def _psf(
    star: Frame, errors: np.ndarray | None, image: Frame, scale: float, supersampling: float
) -> Psf:
    """On a grid that divides the image's pixels evenly, and lies along them."""
    if math.isnan(supersampling):
        supersampling = _sampling(star, scale)
    whole = max(math.ceil(supersampling * (1 - _SAME_SCALE)), 1)
    if not 0.5 <= supersampling <= MAX_SUPERSAMPLING * (1 + _SAME_SCALE):
        raise InputError(
            f"{star.path} has {supersampling:.3g} samples to a pixel, outside 0.5 to "
            f"{MAX_SUPERSAMPLING}. If its header is wrong, give column psf_supersampling."
        )
    pixels, step, turn = star.pixels, supersampling / whole, np.eye(2)
    if star.to_sky is not None and image.to_sky is not None:
        turn = np.linalg.solve(star.to_sky, image.to_sky)[::-1, ::-1]
        turn /= math.sqrt(abs(np.linalg.det(turn)))
    if abs(step * turn - np.eye(2)).max() > _SAME_SCALE:
        shape = np.round(abs(turn.T) @ pixels.shape / step).astype(int)
        offset = (np.array(pixels.shape) - 1) / 2 - step * turn @ (shape - 1) / 2
        grid = step * turn, offset, tuple(shape)
        pixels = affine_transform(pixels, *grid, mode="grid-constant")
        errors = None if errors is None else affine_transform(errors, *grid, order=1)
    psf = Psf.from_pixels(pixels, whole, errors)
    return psf.rebinned(1, min(whole, 1 if psf.core_sigma > _WELL_SAMPLED else 2))
