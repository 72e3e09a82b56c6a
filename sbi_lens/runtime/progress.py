"""Progress bars and log lines, all on standard error."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any

HEARTBEAT_SECONDS = 25.0
_quiet = ContextVar("quiet", default=False)


@dataclass
class _Latest:
    doing: str = "Working"
    watched: bool = False


_latest = _Latest()


@cache
def _console() -> Any:
    from rich.console import Console  # the command's --help does not wait for it

    return Console(stderr=True, force_jupyter=False)


@contextmanager
def quiet() -> Iterator[None]:
    """For work that is one step of something larger, which shows its own progress."""
    token = _quiet.set(True)
    try:
        yield
    finally:
        _quiet.reset(token)


def log(message: str) -> None:
    if not _quiet.get():
        _latest.doing = message.partition("\n")[0][:60]
        _print(message)


@contextmanager
def heartbeat() -> Iterator[None]:
    """A bar cannot be drawn into a file, so there a line says now and then how far the work is."""
    if _latest.watched:
        yield
        return
    ended, start = threading.Event(), time.monotonic()

    def beat() -> None:
        while not ended.wait(HEARTBEAT_SECONDS) and not _console().is_terminal:
            _print(f"[{timedelta(seconds=round(time.monotonic() - start))}] {_latest.doing}")

    _latest.watched = True
    threading.Thread(target=beat, daemon=True).start()
    try:
        yield
    finally:
        ended.set()
        _latest.watched = False


@contextmanager
def progress_bar(description: str, total: float) -> Iterator[Callable[[float], None]]:
    """Shows a bar, and yields the function that sets how much of the total is done."""
    if _quiet.get():
        yield lambda _: None
        return
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    label = TextColumn("{task.description}", markup=False)
    columns = label, BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    bar = Progress(*columns, console=_console(), refresh_per_second=2, redirect_stdout=False)
    task = bar.add_task(description, total=total)

    def show(done: float) -> None:
        bar.update(task, completed=min(done, total))
        _latest.doing = f"{description}: {min(done, total) / max(total, 1):.0%}"

    with bar, heartbeat():
        show(0)
        yield show
    _latest.doing = "Working"


def _print(line: str) -> None:
    _console().print(line, markup=False, highlight=False, emoji=False, soft_wrap=True)
