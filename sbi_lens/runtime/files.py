"""Writing files so that they are either whole or absent."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil
from upath import UPath

from sbi_lens.errors import InputError

Place = Path | UPath  # on this machine, or at an fsspec address

_PARTIAL = re.compile(r"\..+\.(\d+)\.partial")


def locate(location: str | Place) -> Place:
    if not isinstance(location, str) or "://" not in location:
        return Path(location) if isinstance(location, str) else location
    try:
        # A listing that is remembered would hide what workers and other runs have written.
        place = UPath(location, use_listings_cache=False)
        if "local" in place.fs.protocol:
            return Path(place.path)
        place.exists()
    except Exception as error:  # each file system has errors of its own, as for no credentials
        raise InputError(f"{location} cannot be reached: {error}") from None
    return place


def real(path: str | Path) -> Path:
    """With its links followed. `Path.resolve` raises on a loop of them."""
    return Path(os.path.realpath(path))


def partial_of(path: Path) -> Path:
    """Where this process writes a file before it takes its name."""
    return path.with_name(f".{path.name}.{os.getpid()}.partial")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write to, which takes the place of `path` once the writing has ended."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = partial_of(path)
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def remove_partials(folder: Place, of: str = "") -> None:
    """Those that killed processes left, of files whose names have `of` in them."""
    for path in folder.glob(".*.partial") if isinstance(folder, Path) else ():
        found = _PARTIAL.fullmatch(path.name)
        if found and of in path.name and not is_running(int(found[1])):
            path.unlink(missing_ok=True)


def is_running(pid: int, born: float | None = None) -> bool:
    try:
        process = psutil.Process(pid)
        same = born is None or abs(process.create_time() - born) < 5
        return same and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def write_text(path: Place, text: str) -> None:
    if not isinstance(path, Path):  # an object store keeps a file whole or not at all
        path.fs.pipe_file(path.path, text.encode())
        return
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def json_text(content: Any) -> str:
    return json.dumps(content, indent=2, allow_nan=False) + "\n"


def write_json(path: Place, content: Any) -> None:
    write_text(path, json_text(content))


def read_json(path: Place) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged: {error}.") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} is damaged: it holds no named values.")
    return content


def json_or_empty(path: Place) -> dict[str, Any]:
    """For a file that may be absent, another's, or cut short by a crash of the machine."""
    try:
        return read_json(path) if not isinstance(path, Path) or path.is_file() else {}
    except (FileNotFoundError, InputError):
        return {}
