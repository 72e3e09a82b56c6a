"""Writing files so that they are either whole or absent."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from upath import UPath

from sbi_lens.errors import InputError

Place = Path | UPath  # on this machine, or at an fsspec address


def locate(location: str | Place) -> Place:
    if not isinstance(location, str) or "://" not in location:
        return Path(location) if isinstance(location, str) else location
    try:
        # A listing that is remembered would hide what workers and other runs have written.
        place = UPath(location, use_listings_cache=False)
        local = "local" in place.fs.protocol
    except (ImportError, ValueError) as error:
        raise InputError(f"{location} cannot be reached: {error}") from None
    return Path(place.path) if local else place


def remove(path: Place) -> None:
    """A file or a whole folder, if it is there."""
    if isinstance(path, Path):
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
    elif path.exists():
        path.fs.rm(path.path, recursive=True)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write to, which takes the place of `path` once the writing has ended."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Place, text: str) -> None:
    if not isinstance(path, Path):  # an object store keeps a file whole or not at all
        path.fs.pipe_file(path.path, text.encode())
        return
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Place, content: Any) -> None:
    write_text(path, json.dumps(content, indent=2, allow_nan=False) + "\n")


def read_json(path: Place) -> Any:
    return json.loads(path.read_bytes())


def check_writable(path: Path, overwrite: bool) -> None:
    """Refuses, before any work, a file that could not be written or should not be."""
    if path.is_dir():
        raise InputError(
            f"{path} is a folder, where a file is to be written. Choose another --out."
        )
    if path.exists() and not overwrite:
        raise InputError(f"{path} exists. Choose another --out, or replace it with --overwrite.")
    parent = next(folder for folder in path.absolute().parents if folder.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise InputError(f"{parent} is not a folder that you can write to. Choose another --out.")
