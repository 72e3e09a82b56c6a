"""The noisy observations that the rows of an image store stand for."""

from pathlib import Path

import xarray as xr

from sbi_lens.errors import InputError
from sbi_lens.io.mock_images import image_simulator
from sbi_lens.runtime.columns import concatenate, take
from sbi_lens.runtime.store import Store


def load_mocks(store: str | Path, start: int = 0, stop: int | None = None) -> xr.Dataset:
    """Rows of an image store in memory, with the `image`, `noise` and `psf` that a fit sees."""
    opened = Store.open(store).expect("images")
    rows, size = range(opened.n_rows)[start:stop], opened.attributes["block_rows"]
    if not rows:
        raise InputError(f"{store} has {opened.n_rows:,} rows, and none from {start} to {stop}.")
    mocks = concatenate(
        take(
            opened.block(block), slice(max(rows.start - block * size, 0), rows.stop - block * size)
        )
        for block in range(rows.start // size, rows[-1] // size + 1)
    )
    simulator = image_simulator(opened.attributes["simulator"], renders=False)
    mocks |= simulator.instrument.observe(mocks) | {"psf": simulator.psfs(mocks["seeing"])}
    axes = simulator.axes | dict.fromkeys(("image", "noise"), simulator.axes["noise_free"])
    axes["psf"] = ("psf_y", "psf_x")
    arrays = {
        name: (("row", *axes.get(name, ())), values.numpy()) for name, values in mocks.items()
    }
    return xr.Dataset(arrays, {"row": list(rows)}, simulator.instrument.model_dump(mode="json"))
