"""A Zarr group of named arrays that share their first axis, with one shard a block for each."""

import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch
import zarr

from sbi_lens.errors import InputError
from sbi_lens.runtime.blocks import receipt_path
from sbi_lens.runtime.columns import Columns, concatenate
from sbi_lens.runtime.files import Place, json_or_empty, locate, read_json
from sbi_lens.runtime.formats import check_header

RECEIPTS, METADATA = "receipts", "zarr.json"
_USES = {
    "catalogues": "a catalogue's lenses, and no images. They are for sbi-lens fit population.",
    "images": "images. They are for sbi-lens fit images.",
    "custom": "the mocks of your own simulator. They are for sbi-lens train, with its config.",
}
_REPAIR = "Run the same simulate command to repair it."


class Damaged(InputError):
    """Part of a store is not as it was written."""


@dataclass(frozen=True)
class Store:
    """An existing store. Its receipts hold a checksum of every block, which each read verifies."""

    path: Place
    attributes: dict[str, Any]
    mode: Literal["r", "r+"] = "r"

    @classmethod
    def open(cls, location: str | Place) -> "Store":
        """A finished store, from a path or an fsspec address."""
        path = locate(location)
        attributes = read_attributes(path)
        if not attributes and read_attributes(path / RECEIPTS):
            raise Damaged(f"{path}: its {METADATA} is missing or damaged. {_REPAIR}")
        if not attributes and not path.exists():
            raise InputError(f"{path} does not exist.")
        check_header(attributes, "store", path)
        if not attributes["complete"]:
            raise InputError(f"{path} is unfinished. Run the same simulate command to finish it.")
        return cls(path, attributes)

    @property
    def holds(self) -> str:
        """The kind of its simulator: catalogues, images or custom."""
        return self.attributes["simulator"].get("kind", "catalogues")

    def expect(self, kind: str) -> "Store":
        if self.holds != kind:
            raise InputError(f"{self.path} holds {_USES[self.holds]}")
        return self

    @property
    def n_rows(self) -> int:
        return self.attributes["n_rows"]

    @property
    def n_blocks(self) -> int:
        return -(-self.n_rows // self.attributes["block_rows"])

    @cached_property
    def arrays(self) -> dict[str, zarr.Array]:
        return {name: self._array(name) for name in self.attributes["columns"]}

    def _array(self, name: str) -> zarr.Array:
        try:
            return zarr.open_array(str(self.path / name), mode=self.mode, zarr_format=3)
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            raise Damaged(f"{self.path}: array {name} is missing or damaged. {_REPAIR}") from None

    def read(self) -> Columns:
        return concatenate(self.blocks())

    def columns(self, names: Iterable[str]) -> Columns:
        """Those of these that it has, whole. Only reading its blocks finds a missing shard."""
        try:
            found = {k: np.asarray(self.arrays[k][:]) for k in names if k in self.arrays}
        except (ValueError, RuntimeError, IndexError):
            self.verify()
            raise
        return {name: torch.from_numpy(values) for name, values in found.items()}

    def blocks(self) -> Iterator[Columns]:
        return map(self.block, range(self.n_blocks))

    def verify(self) -> None:
        for block in range(self.n_blocks):
            self.block(block)

    def block(self, block: int) -> Columns:
        def damaged(cause: str) -> Damaged:
            return Damaged(f"{self.path}: block {block} is missing or damaged: {cause}. {_REPAIR}")

        try:
            expected = read_json(receipt_path(self.path / RECEIPTS, block))["crc32"]
        except (FileNotFoundError, KeyError, InputError):
            raise damaged("it has no receipt") from None
        found = {}
        for name, array in self.arrays.items():
            try:
                found[name] = np.asarray(array[self.rows(block)])
            except (ValueError, RuntimeError, IndexError):
                raise damaged(f"its shard of {name} is cut short or corrupted") from None
        if checksum(found) != expected:
            absent = [name for name in found if not self.shard(name, block).exists()]
            raise damaged(f"it has no shard of {absent[0]}" if absent else "its values changed")
        return {name: torch.from_numpy(values) for name, values in found.items()}

    def rows(self, block: int) -> slice:
        size = self.attributes["block_rows"]
        return slice(block * size, min((block + 1) * size, self.n_rows))

    def shard(self, name: str, block: int) -> Place:
        return self.path / name / f"c.{block}{'.0' * (self.arrays[name].ndim - 1)}"

    def __repr__(self) -> str:
        failures = self.attributes["failed_rows"]
        return f"{self.path}: {self.n_rows:,} rows, of which {failures:,} failed and hold NaN"


def is_group(path: Place) -> bool:
    """Whether this is a Zarr group, or what is left of a store that has lost its metadata."""
    return (path / METADATA).exists() or (path / RECEIPTS / METADATA).exists()


def read_attributes(group: Place) -> dict[str, Any]:
    return json_or_empty(group / METADATA).get("attributes", {})


def checksum(arrays: dict[str, np.ndarray]) -> int:
    """Zarr's own checksums cannot see a missing shard, which reads as the fill value."""
    total = 0
    for values in arrays.values():
        # NaN has many bit patterns, and Zarr does not keep them in a chunk that is all NaN.
        gaps = np.isnan(values)
        values = np.where(gaps, np.float32(np.nan), values) if gaps.any() else values
        total = zlib.crc32(np.ascontiguousarray(values).data, total)
    return total
