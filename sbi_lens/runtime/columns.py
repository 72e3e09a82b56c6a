"""Data as it crosses every module's edge: named tensors that share a first axis."""

from collections.abc import Callable, Iterable, Iterator, Mapping

import torch
from torch import Tensor

Columns = dict[str, Tensor]

# Rows that keep a CPU's caches full but not overflowing, and rows that keep a GPU busy.
_CPU_ROWS, _GPU_ROWS = 2**14, 2**20
_CPU_PIXELS, _GPU_PIXELS = 2**18, 2**25


def n_rows(columns: Mapping[str, Tensor]) -> int:
    return len(next(iter(columns.values())))


def device_of(columns: Mapping[str, Tensor]) -> torch.device:
    return next(iter(columns.values())).device


def to_device(columns: Mapping[str, Tensor], device: torch.device) -> Columns:
    return {name: values.to(device) for name, values in columns.items()}


def take(columns: Mapping[str, Tensor], rows: Tensor | slice) -> Columns:
    return {name: values[rows] for name, values in columns.items()}


def split(columns: Mapping[str, Tensor], size: int) -> Iterator[Columns]:
    for start in range(0, max(n_rows(columns), 1), size):
        yield take(columns, slice(start, start + size))


def concatenate(parts: Iterable[Mapping[str, Tensor]]) -> Columns:
    listed = list(parts)
    return {name: torch.cat([part[name] for part in listed]) for name in listed[0]}


def batch_rows(device: torch.device) -> int:
    """How many rows of light arithmetic to do at once on this device."""
    return _CPU_ROWS if device.type == "cpu" else _GPU_ROWS


def batch_pixels(device: torch.device) -> int:
    """How many pixels or rays to work on at once."""
    return _CPU_PIXELS if device.type == "cpu" else _GPU_PIXELS


def in_batches(function: Callable[[Columns], Columns], columns: Columns) -> Columns:
    """Apply a row-wise function in batches that suit the device."""
    return concatenate(map(function, split(columns, batch_rows(device_of(columns)))))
