"""The arrays from which a lens's picture and its FITS file are made."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from contourpy import contour_generator
from torch import Tensor

from sbi_lens.imaging.data.cutout import Cutout
from sbi_lens.imaging.model.mass import Mass
from sbi_lens.imaging.model.scene import point
from sbi_lens.runtime.columns import Columns, to_device
from sbi_lens.runtime.devices import CPU

_SOURCE_PIXELS, _CURVE_NODES = 96, 80


def band_pictures(cutout: Cutout, lens: Tensor, arcs: Tensor, pulls: Tensor) -> Columns:
    """`data`, `lens` (all that is not lensed) and `model`, in units of `unit`; and `pulls`."""
    unit = cutout.blank_noise
    images = {"data": cutout.image / unit, "lens": lens / unit, "model": (lens + arcs) / unit}
    return to_device(
        images | {"pulls": pulls, "unit": torch.tensor([unit]), "used": cutout.good}, CPU
    )


def source_picture(
    brightness: Callable[[Tensor, Tensor], Tensor], middle: complex, reach: float, scene: Columns
) -> Columns:
    """`source` per square arcsec, and `source_box`: its middle's x and y, and its pixels' side.

    `middle` and `brightness` have the centre of mass as their origin, and the box has the band's.
    """
    step, centre = 2 * reach / _SOURCE_PIXELS, point(scene, "center").item()
    along = step * (
        torch.arange(_SOURCE_PIXELS).to(scene["gamma"]).float() - (_SOURCE_PIXELS - 1) / 2
    )
    x, y = torch.broadcast_tensors(
        along[None, None] + middle.real, along[None, :, None] + middle.imag
    )
    middle += centre + Mass.of(scene).source_shift(scene)
    box = torch.tensor([middle.real, middle.imag, step])
    return {"source": brightness(x, y).reshape(x.shape[1:]).cpu(), "source_box": box}


def curves(scene: Columns) -> Columns:
    """`critical` curves and their `caustics`, as rows of x and y, with NaN between curves."""
    mass, centre = Mass.of(scene), point(scene, "center").item()
    along = np.linspace(-2.4, 2.4, _CURVE_NODES) * scene["theta_e"].item()
    nodes = torch.tensor(centre + along + 1j * along[:, None], dtype=torch.complex64)
    landed = mass.landing(scene, nodes.to(scene["gamma"].device)).cpu().numpy()
    # The tangential eigenvalue is smooth where the determinant has a cusp's pole.
    along_y, along_x = np.gradient(landed)
    tangential = ((along_x - 1j * along_y).real - abs(along_x + 1j * along_y)).astype(float)
    lines: Any = contour_generator(along + centre.real, along + centre.imag, tangential).lines(0.0)
    gap = np.full((1, 2), np.nan)
    critical = torch.tensor(np.concatenate([gap, *(np.vstack([line, gap]) for line in lines)]))
    places = torch.view_as_complex(critical).to(scene["gamma"].device)
    caustics = torch.view_as_real(mass.landing(scene, places) + centre + mass.source_shift(scene))
    return {"critical": critical.float(), "caustics": caustics.float().cpu()}
