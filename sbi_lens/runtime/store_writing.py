"""Creates, finishes, repairs and extends stores."""

import re
import shutil
import warnings
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import zarr
from zarr.codecs import BloscCodec, Crc32cCodec

from sbi_lens.errors import InputError
from sbi_lens.runtime import locks
from sbi_lens.runtime.blocks import Receipt, finished_blocks, map_blocks, receipt_path
from sbi_lens.runtime.cluster_settings import Workers
from sbi_lens.runtime.columns import Columns
from sbi_lens.runtime.files import Place, json_or_empty, remove_partials, write_json
from sbi_lens.runtime.formats import check_header, header
from sbi_lens.runtime.output import ELSEWHERE
from sbi_lens.runtime.simulator import Simulator, example_rows, failed, simulate_rows
from sbi_lens.runtime.store import METADATA, RECEIPTS, Damaged, Store, checksum, read_attributes

_MAX_BATCHES_PER_BLOCK, _MAX_BLOCK_BYTES = 16, 2**27
_SMALL_ROW_BYTES = 64
# In the folders of a store's columns and receipts. Zarr names its half-written files itself.
_OWN_FILE = re.compile(r"zarr\.json|\d+\.json|c(\.\d+)+|(c|zarr)(\.\w+)+\.partial")


def fill_store(
    simulator: Simulator, n_rows: int, path: Place, *, seed: int, workers: Workers, overwrite: bool
) -> Store:
    """Create a store; or finish, repair or extend one that has the same settings."""
    example = example_rows(simulator, seed)
    wanted = {
        "simulator": simulator.model_dump(mode="json"),
        "seed": seed,
        "n_rows": n_rows,
        "device": workers.device.type,
        "probe": {
            name: v.double().nan_to_num(0, 0, 0).abs().mean().item() for name, v in example.items()
        },
    }
    if not _record(path) and path.exists() and (path.is_file() or _is_taken(path, [*example])):
        raise InputError(f"{path} exists and is not an sbi_lens store. Choose another --out.")
    row_bytes = sum(values[0].nbytes for values in example.values())
    with locks.exclusive(path):
        earlier = Store(path, record) if (record := _record(path)) else None
        if earlier and not overwrite:
            store = Store(path, _continued(earlier, wanted))
            with suppress(InputError):  # a whole store is left untouched, for those who read it
                if (whole := Store.open(path)).n_rows == n_rows and _is_consolidated(path):
                    whole.verify()
                    return whole
        else:
            layout = {
                "block_rows": _block_rows(simulator, n_rows, row_bytes),
                "columns": [*example],
                # Zarr's cost is by the chunk, so small columns have one in a block.
                "unchunked": [k for k, v in example.items() if v[0].nbytes <= _SMALL_ROW_BYTES],
            }
            store = Store(path, header("store") | wanted | layout)
        _check_space(store, row_bytes, earlier, overwrite)
        if earlier and overwrite:
            _delete(earlier)
        _describe(store, {"complete": False})
        _describe_arrays(store, simulator, example)
        _forget_damaged_blocks(store)
        work = _BlockWriter(path.absolute(), store.attributes, simulator, workers.device)
        receipts = map_blocks(work, range(store.n_blocks), path / RECEIPTS, workers, "Simulating")
        _remove_leftovers(store, set(range(store.n_blocks)))
        failures = sum(receipt["failed_rows"] for receipt in receipts)
        store.attributes.pop("extended_from", None)
        _describe(store, {"complete": True, "failed_rows": failures})
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Consolidated metadata|Object at")  # xarray wants it
            zarr.consolidate_metadata(str(path))
    return Store.open(path)


def remove_store(path: Path) -> None:
    """Its own files, and nothing else in its folder."""
    if _record(path):
        with locks.exclusive(path):
            _delete(Store(path, _record(path)))
            (path / METADATA).unlink()


@dataclass(frozen=True)
class _BlockWriter:
    """Zarr replaces a shard whole, so two workers on one block do no harm."""

    path: Place
    attributes: dict[str, Any]
    simulator: Simulator
    device: torch.device

    @cached_property
    def _store(self) -> Store:
        if not (self.path / METADATA).exists():
            raise InputError(f"The workers cannot see {self.path}. Put it where they all can.")
        return Store(self.path, self.attributes, "r+")

    def __call__(self, block: int) -> Receipt:
        rows, seed = self._store.rows(block), self.attributes["seed"]
        columns = simulate_rows(self.simulator, seed, rows.start, rows.stop, self.device)
        arrays = {name: columns[name].cpu().numpy() for name in self.attributes["columns"]}
        for name, array in self._store.arrays.items():
            array[rows] = arrays[name]
        return {"crc32": checksum(arrays), "failed_rows": int(failed(columns).sum())}


def _record(path: Place) -> dict[str, Any]:
    """The receipts' group keeps a copy of the attributes, from which lost ones are restored."""
    record = read_attributes(path) or read_attributes(path / RECEIPTS)
    if record.get("kind") != "store":
        return {}
    check_header(record, "store", path)
    return record


def _is_taken(path: Place, columns: list[str]) -> bool:
    """Whether a folder that is no store is another's. One named as a store may hold other files."""
    names = [entry.name for entry in path.iterdir()]
    if path.suffix != ".zarr":  # but for those of a run that was killed as it began
        return any(locks.PREFIX not in n and not n.startswith(f".{METADATA}.") for n in names)
    described = {METADATA, ".zgroup", ".zarray"} & set(names)
    return bool(described) or any(_own_files(path / name) for name in (*columns, RECEIPTS))


def _own_files(folder: Place) -> list[Place]:
    files = folder.iterdir() if folder.is_dir() else ()
    return [file for file in files if _OWN_FILE.fullmatch(file.name)]


def _is_consolidated(path: Place) -> bool:
    """Which is the last step of writing."""
    return bool(json_or_empty(path / METADATA).get("consolidated_metadata"))


def _continued(earlier: Store, wanted: dict[str, Any]) -> dict[str, Any]:
    record = wanted | earlier.attributes  # the oldest stores have no device or probe
    if changed := [key for key in ("simulator", "seed", "device") if record[key] != wanted[key]]:
        raise InputError(
            f"{earlier.path} holds a store with another {' and '.join(changed)}. {ELSEWHERE}"
        )
    before, now = record["probe"], wanted["probe"]
    if set(before) != set(now) or not np.allclose(
        [before[k] for k in now], [*now.values()], 1e-3, 0
    ):
        raise InputError(
            f"The simulator no longer gives the values that it wrote to {earlier.path}: its code "
            f"or its files have changed. {ELSEWHERE}"
        )
    whole = record["n_rows"] if record["complete"] else record.get("extended_from")
    if wanted["n_rows"] < record["n_rows"] and (record["complete"] or wanted["n_rows"] != whole):
        raise InputError(
            f"{earlier.path} is a store of {record['n_rows']:,} rows, which can grow but not "
            f"shrink. {ELSEWHERE}"
        )
    return record | {"n_rows": wanted["n_rows"], "extended_from": whole}


def _block_rows(simulator: Simulator, n_rows: int, row_bytes: int) -> int:
    """Enough blocks to keep workers busy, and few enough to keep the number of files down."""
    chunk = simulator.batch_size
    fitting = _MAX_BLOCK_BYTES // (chunk * row_bytes)
    return chunk * max(min(n_rows // (16 * chunk), _MAX_BATCHES_PER_BLOCK, fitting), 1)


def _check_space(store: Store, row_bytes: int, earlier: Store | None, overwrite: bool) -> None:
    """Compression gains little on noise, and is not counted on."""
    if not isinstance(store.path, Path):
        return
    rows, free = store.n_rows, shutil.disk_usage(store.path).free
    if earlier and overwrite:
        free += sum(shard.stat().st_size for shard in store.path.glob("*/c.*"))
    elif earlier:
        spans = map(earlier.rows, finished_blocks(store.path / RECEIPTS))
        rows -= sum(max(span.stop - span.start, 0) for span in spans)
    if rows * row_bytes > free:
        raise InputError(
            f"{store.path} needs up to {rows * row_bytes / 1e9:.3g} GB, and its disk has "
            f"{free / 1e9:.3g} GB free. Make room, or choose another --out."
        )


def _delete(store: Store) -> None:
    _describe(store, {"complete": False})
    for folder in (store.path / name for name in (RECEIPTS, *store.attributes["columns"])):
        remove_partials(folder)
        for file in _own_files(folder):
            file.unlink(missing_ok=True)
        if isinstance(folder, Path):
            with suppress(OSError):
                folder.rmdir()  # only if it is empty


def _forget_damaged_blocks(store: Store) -> None:
    intact = set()
    for block in finished_blocks(store.path / RECEIPTS):
        with suppress(Damaged):
            if block < store.n_blocks and store.block(block):
                intact.add(block)
        if block not in intact:
            receipt_path(store.path / RECEIPTS, block).unlink()
    _remove_leftovers(store, intact)


def _describe(store: Store, state: dict[str, Any]) -> None:
    store.attributes.update(state)
    for place in (store.path, store.path / RECEIPTS):
        write_json(
            place / METADATA,
            {
                "zarr_format": 3,
                "node_type": "group",
                "attributes": dict(sorted(store.attributes.items())),
            },
        )


def _describe_arrays(store: Store, simulator: Simulator, example: Columns) -> None:
    """Their metadata is written anew, which creates, mends or extends them."""
    for name in store.attributes["columns"]:
        row = example[name][0].numpy()
        axes = getattr(simulator, "axes", {}).get(name, [f"{name}_{i}" for i in range(row.ndim)])
        whole = name in store.attributes.get("unchunked", ())
        (store.path / name / METADATA).unlink(missing_ok=True)
        zarr.create_array(
            str(store.path / name),
            shape=(store.n_rows, *row.shape),
            dtype=row.dtype,
            chunks=(store.attributes["block_rows"] if whole else simulator.batch_size, *row.shape),
            shards=(store.attributes["block_rows"], *row.shape),
            fill_value=np.nan if row.dtype.kind == "f" else 0,
            compressors=[BloscCodec(cname="lz4", clevel=1, shuffle="shuffle"), Crc32cCodec()],
            chunk_key_encoding={"name": "default", "separator": "."},
            dimension_names=["row", *axes],
        )


def _remove_leftovers(store: Store, kept: set[int]) -> None:
    """The shards of all other blocks, and the half-written files of killed processes."""
    for name in store.attributes["columns"]:
        wanted = {METADATA} | {store.shard(name, block).name for block in kept}
        for file in _own_files(store.path / name):
            if file.name not in wanted:
                file.unlink(missing_ok=True)
    for file in _own_files(store.path):
        if file.suffix == ".partial":
            file.unlink(missing_ok=True)
    remove_partials(store.path / RECEIPTS)
