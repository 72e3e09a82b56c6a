"""Progress bars and log lines, all on standard error."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

_console = Console(stderr=True, force_jupyter=False)
_quiet = ContextVar("quiet", default=False)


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
        _console.print(message, markup=False, highlight=False, emoji=False, soft_wrap=True)


@contextmanager
def progress_bar(description: str, total: float) -> Iterator[Callable[[float], None]]:
    """Shows a bar, and yields the function that sets how much of the total is done."""
    if _quiet.get():
        yield lambda _: None
        return
    label = TextColumn("{task.description}", markup=False)
    columns = label, BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    with Progress(*columns, console=_console, refresh_per_second=2, redirect_stdout=False) as bar:
        task = bar.add_task(description, total=total)
        yield lambda done: bar.update(task, completed=min(done, total))
