"""What a catalogue knows of each lens besides its pixels, as columns.

quasar          whether it has one
position        (lens, label) of its images, complex; NaN where not given
position_err    (lens, label)
delays          (lens, label): combinations of them whose errors are independent and 1
timing          (lens, label, label): makes those from the images' arrival times
"""

import math
from functools import cache

import numpy as np
import torch
from torch import Tensor

from sbi_lens.imaging.data.cutout import LABELS, Cutout
from sbi_lens.imaging.fit.delays import nearest_images
from sbi_lens.imaging.fit.peaks import find_peaks
from sbi_lens.imaging.mocks.simulator import ImageSimulator
from sbi_lens.imaging.network.stamps import USUAL_RING, rough_centres
from sbi_lens.runtime.columns import Columns, take

_PEAK_ERROR, _ROUGH = 0.15, 0.08  # sigmas of the PSF's core; arcsec


def mock_marks(simulator: ImageSimulator, mocks: Columns) -> Columns:
    quasar, universe, delays = simulator.scenes.quasar, simulator.universe, mocks["dt"]
    position = torch.complex(mocks["x"], mocks["y"]) * (1.0 if quasar else math.nan)
    errors, first = torch.full_like(delays, universe.delay_err), delays[:, 0].long() * 0
    return {
        "quasar": torch.full_like(first, quasar, dtype=torch.bool),
        "position": position,
        "position_err": torch.full_like(delays, universe.position_err),
    } | _timing(position, delays, errors, first, torch.eye(len(LABELS)).to(delays))


def cutout_marks(cutout: Cutout, quasar: bool) -> Columns:
    """One row. Given positions are rough, so each moves to a peak that is near it."""
    if not quasar:
        return _no_marks(cutout.positions.device)
    position, labels = cutout.positions.clone(), cutout.positions.isfinite().nonzero()[:, 0]
    errors = torch.full_like(position.real, _ROUGH)
    if len(labels) and len(
        (peaks := find_peaks(cutout, complex(position[labels].mean()))).positions
    ):
        worth = peaks.strengths / peaks.strengths[0]
        for place, peak in nearest_images(position[labels], peaks.positions, worth).items():
            position[labels[place]] = peaks.positions[peak]
            errors[labels[place]] = _PEAK_ERROR * cutout.psf.core_sigma * cutout.pixel_scale
    correlation = errors.new_tensor(cutout.delay_correlation or np.eye(len(LABELS)))
    first = labels.new_tensor([cutout.delays_from])
    timing = _timing(
        position[None], cutout.delays[None], cutout.delay_errors[None], first, correlation
    )
    return {
        "quasar": torch.tensor([quasar], device=position.device),
        "position": position[None].to(torch.complex64),
        "position_err": errors[None].float(),
    } | {name: values.float() for name, values in timing.items()}


def first_guesses(stamps: Columns, marks: Columns) -> tuple[Tensor, Tensor]:
    """At each lens's centre and Einstein radius. They come from a quasar's positions, if it has
    some. All lenses are of one kind."""
    position = marks["position"]
    middle = torch.complex(position.real.nanmean(1), position.imag.nanmean(1))
    ring, placed = (position - middle[:, None]).abs().nanmean(1), position.isfinite().sum(1) > 1
    if not placed.all():
        middle[~placed] = rough_centres(take(stamps, ~placed), bool(marks["quasar"][0]))
    return middle, ring.where(placed, USUAL_RING)


@cache
def _no_marks(device: torch.device) -> Columns:
    each = torch.zeros(1, len(LABELS), device=device)
    return {
        "quasar": torch.tensor([False], device=device),
        "position": torch.complex(each, each) * math.nan,
        "position_err": each + _ROUGH,
        "delays": each,
        "timing": each.diag_embed(),
    }


def _timing(
    position: Tensor, delays: Tensor, errors: Tensor, first: Tensor, correlation: Tensor
) -> Columns:
    """`first` is the label that each lens's delays count from."""
    eye, placed = torch.eye(len(LABELS)).to(delays), position.isfinite()
    timed = delays.isfinite() & placed & placed.gather(1, first[:, None]) & (eye[first] == 0)
    root = torch.linalg.cholesky(correlation.where(timed[:, None] & timed[..., None], eye))
    whitening = root.inverse() * errors.reciprocal().where(timed, 0.0)[:, None]
    return {
        "delays": (whitening @ delays.nan_to_num(0.0)[..., None])[..., 0],
        "timing": whitening @ (eye - eye[first][:, None]),
    }
