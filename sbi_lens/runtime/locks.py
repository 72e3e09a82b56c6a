"""One run at a time in a folder, on any file system, with no lock that outlives its run."""

import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psutil

from sbi_lens.errors import InputError
from sbi_lens.runtime.files import Place, read_json, write_json

PREFIX = ".lock-"
_RENEW_SECONDS, _STALE_SECONDS = 15.0, 120.0


@contextmanager
def exclusive(folder: Place) -> Iterator[None]:
    """Each run leaves a note and then looks for others', so two can never both go ahead."""
    mine, process = folder / f"{PREFIX}{uuid.uuid4().hex}", psutil.Process()
    owner = {"host": socket.gethostname(), "pid": process.pid, "born": process.create_time()}
    released = threading.Event()

    def renew() -> None:
        while not released.wait(_RENEW_SECONDS):
            with suppress(OSError):
                write_json(mine, owner | {"time": time.time()})

    renewing = threading.Thread(target=renew, daemon=True)
    write_json(mine, owner | {"time": time.time()})
    renewing.start()
    try:
        notes = [path for path in folder.iterdir() if path.name.startswith(PREFIX)]
        for other in (path for path in notes if path.name != mine.name):
            with suppress(FileNotFoundError):
                _refuse_if_held(other)
                other.unlink()
        yield
    finally:
        released.set()
        renewing.join()
        mine.unlink(missing_ok=True)


def _refuse_if_held(path: Place) -> None:
    try:
        owner = read_json(path)
    except ValueError:  # left by a crash
        return
    here = owner["host"] == socket.gethostname()
    if _is_running(owner) if here else time.time() - owner["time"] < _STALE_SECONDS:
        remedy = "" if here else f" If it has died, try again in {_STALE_SECONDS / 60:g} minutes."
        raise InputError(
            f"Another run is writing to {path.parent}: process {owner['pid']} on {owner['host']}. "
            f"Let it finish, or choose another --out.{remedy}"
        )


def _is_running(owner: dict[str, Any]) -> bool:
    try:
        process = psutil.Process(owner["pid"])
        same = abs(process.create_time() - owner["born"]) < 5
        return same and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
