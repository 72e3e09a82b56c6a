"""A Zarr group of named arrays that share their first axis, written one shard per block."""

import shutil
import warnings
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import zarr
from zarr.codecs import BloscCodec, Crc32cCodec

from sbi_lens.engine.blocks import Receipt, map_blocks, receipt_path
from sbi_lens.engine.columns import Columns, concatenate
from sbi_lens.engine.files import read_json
from sbi_lens.engine.formats import check_header, header
from sbi_lens.engine.simulator import Simulator, failed, simulate_rows
from sbi_lens.errors import InputError

_MAX_BATCHES_PER_BLOCK, _MAX_BLOCK_BYTES = 16, 2**27
_RECEIPTS = "receipts"


@dataclass(frozen=True)
class Store:
    """An existing store. Its receipts hold a checksum of every block, which each read verifies."""

    path: Path
    attributes: dict[str, Any]

    @classmethod
    def open(cls, path: Path) -> "Store":
        """A finished store."""
        store = cls._existing(path)
        if not store.attributes["complete"]:
            raise InputError(f"{path} is unfinished. Run the same simulate command to finish it.")
        return store

    @classmethod
    def _existing(cls, path: Path) -> "Store":
        attributes = _attributes(path)
        check_header(attributes, "store", path)
        return cls(path, attributes)

    @property
    def holds_images(self) -> bool:
        return self.attributes["simulator"].get("kind") == "images"

    @property
    def n_rows(self) -> int:
        return self.attributes["n_rows"]

    @property
    def n_blocks(self) -> int:
        return -(-self.n_rows // self.attributes["block_rows"])

    def read(self) -> Columns:
        return concatenate(self.blocks())

    def blocks(self) -> Iterator[Columns]:
        return map(self.block, range(self.n_blocks))

    def block(self, block: int) -> Columns:
        try:
            arrays = {name: array[self._rows(block)] for name, array in self._arrays("r").items()}
            receipt = read_json(receipt_path(self.path / _RECEIPTS, block))
            intact = receipt["crc32"] == _checksum(arrays)
        except (OSError, KeyError, ValueError, RuntimeError):
            intact = False
        if not intact:
            raise InputError(
                f"{self.path}: block {block} is missing or damaged. "
                "Run the same simulate command to repair it."
            )
        return {name: torch.from_numpy(values) for name, values in arrays.items()}

    def delete(self) -> None:
        """Removes the store's own files, and nothing else in its folder."""
        for name in (*self.attributes["columns"], _RECEIPTS):
            if (self.path / name).exists():
                shutil.rmtree(self.path / name)
        (self.path / "zarr.json").unlink()

    def __str__(self) -> str:
        failures = self.attributes["failed_rows"]
        return f"{self.path}: {self.n_rows:,} rows, of which {failures:,} failed and hold NaN"

    def _rows(self, block: int) -> slice:
        size = self.attributes["block_rows"]
        return slice(block * size, min((block + 1) * size, self.n_rows))

    def _arrays(self, mode: Any) -> dict[str, Any]:
        group = zarr.open_group(self.path, mode=mode)
        return {name: group[name] for name in self.attributes["columns"]}

    def _write_block(self, simulator: Simulator, device: torch.device, block: int) -> Receipt:
        rows = self._rows(block)
        columns = simulate_rows(simulator, self.attributes["seed"], rows.start, rows.stop, device)
        arrays = {name: columns[name].cpu().numpy() for name in self.attributes["columns"]}
        for name, array in self._arrays("r+").items():
            # Zarr reads a shard before it writes to a part of it, and this one may be damaged.
            (self.path / name / f"c.{block}{'.0' * (array.ndim - 1)}").unlink(missing_ok=True)
            array[rows] = arrays[name]
        return {"crc32": _checksum(arrays), "failed_rows": int(failed(columns).sum())}

    def _forget_damaged_blocks(self) -> None:
        for block in range(self.n_blocks):
            receipt = receipt_path(self.path / _RECEIPTS, block)
            if receipt.exists():
                try:
                    self.block(block)
                except InputError:
                    receipt.unlink()


def is_store(path: Path) -> bool:
    return _attributes(path).get("kind") == "store"


def fill_store(
    simulator: Simulator,
    n_rows: int,
    path: Path,
    *,
    seed: int,
    workers: int | None,
    device: torch.device,
    overwrite: bool,
) -> Store:
    """Create a store, or finish or repair one that has the same settings."""
    settings = {"simulator": simulator.model_dump(mode="json"), "seed": seed, "n_rows": n_rows}
    example = cache(partial(simulate_rows, simulator, seed, 0, 1, device))
    if is_store(path) and overwrite:
        Store._existing(path).delete()
        store = _create(simulator, path, settings, example())
    elif is_store(path):
        store = Store._existing(path)
        if changed := [key for key, value in settings.items() if store.attributes[key] != value]:
            raise InputError(
                f"{path} holds a store with another {' and '.join(changed)}. "
                "Choose another --out, or replace it with --overwrite."
            )
    elif path.exists() and (path.is_file() or any(path.iterdir())):
        raise InputError(f"{path} exists and is not an sbi_lens store. Choose another --out.")
    else:
        store = _create(simulator, path, settings, example())

    group = zarr.open_group(path, mode="r+", use_consolidated=False)
    _create_missing_arrays(group, store, simulator, example)
    store._forget_damaged_blocks()
    work = partial(store._write_block, simulator, device)
    receipts = map_blocks(work, range(store.n_blocks), path / _RECEIPTS, workers, "Simulating")
    failures = sum(receipt["failed_rows"] for receipt in receipts)
    group.update_attributes({"complete": True, "failed_rows": failures})
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Consolidated metadata|Object at")  # xarray wants it
        zarr.consolidate_metadata(path)
    return Store.open(path)


def _create(simulator: Simulator, path: Path, settings: dict[str, Any], example: Columns) -> Store:
    names = list(example)
    chunk = simulator.batch_size
    # Enough blocks to keep workers busy, and few enough to keep the number of files down.
    fitting = _MAX_BLOCK_BYTES // (chunk * sum(values.nbytes for values in example.values()))
    batches = min(settings["n_rows"] // (16 * chunk), _MAX_BATCHES_PER_BLOCK, fitting)
    block_rows = chunk * max(batches, 1)
    layout = {"block_rows": block_rows, "columns": names, "complete": False}
    zarr.create_group(path, attributes=header("store") | settings | layout)
    return Store._existing(path)


def _create_missing_arrays(
    group: zarr.Group, store: Store, simulator: Simulator, example: Callable[[], Columns]
) -> None:
    group.require_group(_RECEIPTS)
    for name in (name for name in store.attributes["columns"] if name not in group):
        row = example()[name][0].cpu().numpy()
        group.create_array(
            name,
            shape=(store.n_rows, *row.shape),
            dtype=row.dtype,
            chunks=(simulator.batch_size, *row.shape),
            shards=(store.attributes["block_rows"], *row.shape),
            fill_value=np.nan if row.dtype.kind == "f" else 0,
            compressors=[BloscCodec(cname="lz4", clevel=1, shuffle="shuffle"), Crc32cCodec()],
            chunk_key_encoding={"name": "default", "separator": "."},
            dimension_names=["row", *getattr(simulator, "axes", {}).get(name, ())],
        )


def _attributes(path: Path) -> dict[str, Any]:
    metadata = path / "zarr.json"
    return read_json(metadata).get("attributes", {}) if metadata.is_file() else {}


def _checksum(arrays: dict[str, np.ndarray]) -> int:
    """Zarr's own checksums cannot see a missing shard, which reads as the fill value."""
    checksum = 0
    for values in arrays.values():
        # NaN has many bit patterns, and Zarr does not keep them in a chunk that is all NaN.
        gaps = np.isnan(values)
        values = np.where(gaps, np.float32(np.nan), values) if gaps.any() else values
        checksum = zlib.crc32(np.ascontiguousarray(values).data, checksum)
    return checksum
