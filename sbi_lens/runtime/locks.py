"""One run at a time in a folder, on any file system, with no lock that outlives its run."""

import errno
import os
import random
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from sbi_lens.errors import InputError
from sbi_lens.runtime.files import Place, is_running, json_or_empty, remove_partials, write_json

PREFIX = ".lock-"
_RENEW_SECONDS, _STALE_SECONDS, _TRIES = 15.0, 120.0, 3


@contextmanager
def exclusive(folder: Place, file: str = "") -> Iterator[None]:
    """Locks the folder, or one file of it. A folder that is made for this and stays empty goes.

    Each run leaves a note and then looks for others', so two can never both go ahead.
    """
    prefix = f".{file}{PREFIX}" if file else PREFIX
    mine, process = folder / f"{prefix}{uuid.uuid4().hex}", psutil.Process()
    owner = {"host": socket.gethostname(), "pid": process.pid, "born": process.create_time()}
    released = threading.Event()

    def note() -> None:
        write_json(mine, owner | {"time": time.time()})

    def renew() -> None:
        while not released.wait(_RENEW_SECONDS):
            with suppress(Exception):  # of any file system's kind; the next renewal tries again
                note()

    renewing = threading.Thread(target=renew, daemon=True)
    with _made(folder):
        renewing.start()
        try:
            for left in reversed(range(_TRIES)):
                note()
                if not (holder := _holder(folder, prefix, mine)):
                    break
                if not left:
                    raise InputError(f"Another run is writing to {folder / file}: {holder}")
                mine.unlink(missing_ok=True)  # two that start together both step back
                time.sleep(random.SystemRandom().uniform(0, 0.2))
            remove_partials(folder, file)
            yield
        finally:
            released.set()
            renewing.join()
            mine.unlink(missing_ok=True)


@contextmanager
def _made(folder: Place) -> Iterator[None]:
    new = isinstance(folder, Path) and not folder.is_dir()
    try:
        if new:
            folder.mkdir(parents=True, exist_ok=True)
        elif isinstance(folder, Path) and not os.access(folder, os.W_OK):
            raise PermissionError(errno.EACCES, "Permission denied")
    except OSError as error:
        raise InputError(
            f"{folder} is not a folder that you can write to ({error.strerror}). Choose another "
            "--out."
        ) from None
    try:
        yield
    finally:
        with suppress(OSError):
            if new:
                folder.rmdir()


def _holder(folder: Place, prefix: str, mine: Place) -> str | None:
    """Who else has a note there. Those of runs that have died are removed."""
    for path in folder.iterdir():
        if not path.name.startswith(prefix) or path.name == mine.name:
            continue
        if (owner := json_or_empty(path)).keys() >= {"host", "pid", "born", "time"}:
            here = owner["host"] == socket.gethostname()
            recent = time.time() - owner["time"] < _STALE_SECONDS
            if is_running(owner["pid"], owner["born"]) if here else recent:
                wait = f" If it has died, try again in {_STALE_SECONDS / 60:g} minutes."
                return (
                    f"process {owner['pid']} on {owner['host']}. Let it finish, or choose another "
                    f"--out.{wait * (not here)}"
                )
            path.unlink(missing_ok=True)
        elif len(path.name) == len(mine.name):  # a note that a crash cut short
            path.unlink(missing_ok=True)
    return None
