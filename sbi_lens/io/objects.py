"""A catalogue of the objects that a user's simulator makes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch

from sbi_lens.errors import InputError
from sbi_lens.io.column_names import column_key
from sbi_lens.io.schema import MAX_LENSES, Schema, check_no_renames, names_a_store
from sbi_lens.io.tables import TableLike, check_rows
from sbi_lens.runtime.columns import Columns
from sbi_lens.runtime.simulator import failed

Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class Objects:
    origin: str
    names: list[str]
    columns: Columns  # the simulator's outputs
    failed: torch.Tensor  # the rows of a store for which it gave none
    warnings: list[str]


def column_names(shapes: Shapes) -> dict[str, list[str]]:
    """In a table, an array's elements are the columns NAME_1, NAME_2 and so on."""
    return {
        name: [f"{name}_{n + 1}" for n in range(math.prod(shape))] if shape else [name]
        for name, shape in shapes.items()
    }


def read_objects(source: TableLike, columns: Mapping[str, str] | None, shapes: Shapes) -> Objects:
    parts = {k: [column_key(name) for name in names] for k, names in column_names(shapes).items()}
    limits = {name: (-1e300, 1e300, "a number") for names in parts.values() for name in names}
    schema = Schema(limits, (), lambda _: {name: name for name in limits})
    renames = schema.renames(columns)
    if names_a_store(source):
        check_no_renames(renames, source)
        return _read_store(source, shapes)
    read = schema.parse(schema.read(source, renames), renames)
    read.check(schema.problems(read.values, dict.fromkeys(limits, True)))
    found = {
        name: torch.from_numpy(np.column_stack([read.values[k] for k in names])).view(
            -1, *shapes[name]
        )
        for name, names in parts.items()
    }
    return Objects(
        read.raw.origin, read.names, found, torch.zeros(len(read.names)) > 0, read.warnings
    )


def _read_store(path: TableLike, shapes: Shapes) -> Objects:
    from sbi_lens.runtime.store import Store

    store = Store.open(path).expect("custom")
    check_rows(store.n_rows, MAX_LENSES, path)
    mocks = store.read()
    if wrong := [k for k, shape in shapes.items() if k not in mocks or mocks[k].shape[1:] != shape]:
        raise InputError(f"{path} has no {wrong[0]} of the shape {shapes[wrong[0]]}.")
    varied = [name for name in mocks if name.startswith("true_")]
    mixed = "Every row of this store has parameters of its own, so it is no one population."
    names = [str(row + 1) for row in range(store.n_rows)]
    return Objects(
        str(path), names, {k: mocks[k] for k in shapes}, failed(mocks), [mixed] * bool(varied)
    )
