"""Rows of an image store as the cutouts that a fit sees. None of their truth goes in."""

import numpy as np
import torch

from sbi_lens.imaging.data.cutout import Cutout
from sbi_lens.imaging.data.registration import Origin
from sbi_lens.imaging.mocks.simulator import ImageSimulator, Universe
from sbi_lens.runtime.columns import Columns

MEASURED = ("z_lens", "z_source", "sigma_v", "sigma_v_err")


def mock_cutout(simulator: ImageSimulator, mock: Columns) -> Cutout:
    """`mock` is one row."""
    instrument = simulator.instrument
    seen, delays = instrument.observe(mock), mock["dt"][0].double()
    delays[0] = torch.nan
    positions = torch.complex(mock["x"][0], mock["y"][0]).to(torch.complex128)
    if not simulator.scenes.quasar:  # nothing marks the images of a galaxy's centre
        positions, delays = torch.nan * positions, torch.nan * delays
    return Cutout(
        seen["image"][0],
        seen["noise"][0],
        simulator.psf_in(mock["seeing"].item()),
        instrument.pixel_scale,
        instrument.zero_point,
        positions,
        delays,
        torch.full_like(delays, simulator.universe.delay_err),
        simulator.universe.position_err,
        instrument.rendering,
        origin=Origin((instrument.pixel_scale * np.eye(2)).tolist(), instrument.shape),
        exact_psf=True,
        quasar=simulator.scenes.quasar,
    )


def mock_values(universe: Universe, mocks: Columns) -> dict[str, np.ndarray | float]:
    """The columns that a catalogue of these mocks would have, besides positions and delays."""
    common = ["kappa_ext_err", *["aperture_radius", "sigma_v_seeing"] * ("sigma_v" in mocks)]
    values = {name: mocks[name].cpu().numpy() for name in MEASURED if name in mocks}
    return values | {"kappa_ext": 0.0} | {name: getattr(universe, name) for name in common}
