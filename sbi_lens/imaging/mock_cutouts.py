"""Rows of an image store as the cutouts that a fit sees. None of their truth goes in."""

import torch

from sbi_lens.engine.columns import Columns
from sbi_lens.imaging.cutout import Cutout
from sbi_lens.imaging.mocks import ImageSimulator


def mock_cutout(simulator: ImageSimulator, mock: Columns) -> Cutout:
    """`mock` is one row."""
    instrument = simulator.instrument
    seen, delays = instrument.observe(mock), mock["dt"][0].double()
    delays[0] = torch.nan
    return Cutout(
        seen["image"][0],
        seen["noise"][0],
        simulator.psf_in(mock["seeing"].item()),
        instrument.pixel_scale,
        instrument.zero_point,
        torch.complex(mock["x"][0], mock["y"][0]).to(torch.complex128),
        delays,
        torch.full_like(delays, simulator.universe.delay_err),
        simulator.universe.position_err,
        instrument.rendering,
        exact_psf=True,
    )
