"""How every command takes its output folder, or its output file."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from sbi_lens.errors import InputError, Stopped
from sbi_lens.io.run_layout import RUN_RECORD
from sbi_lens.io.unlisted import recognise
from sbi_lens.runtime.formats import Kind
from sbi_lens.runtime.locks import exclusive
from sbi_lens.runtime.output import ELSEWHERE, SUMMARY, Names, Output
from sbi_lens.runtime.tensor_files import holds_tensors


@contextmanager
def claim_folder(
    path: Path, names: Names, inputs: Iterable[object], overwrite: bool, begun: str | None = None
) -> Iterator[Output]:
    """Refuses, before any work, a folder in which `names` cannot be written without a loss.

    A command that resumes names the file that it writes first as `begun`.
    """
    with Output.claim(path, recognise) as output:
        output.protect(inputs, names)
        if output.holds(RUN_RECORD) and begun != RUN_RECORD:
            raise InputError(f"{path} holds a run. Choose another --out.")
        output.check_free(names)
        if not overwrite and not (begun and output.holds(begun)):
            others = [name for name in output.names if name not in names and output.holds(name)]
            if output.finished(SUMMARY) or others:
                raise InputError(f"{path} exists, and holds earlier output. {ELSEWHERE}")
        with resuming(bool(begun)):
            yield output


def earlier(output: Output, kept: Iterable[str] = ()) -> list[str]:
    """The names of all its other files. The summary comes first, since it vouches for the rest."""
    return sorted(set(output.names) - set(kept), key=lambda name: (name != SUMMARY, name))


@contextmanager
def claim_file(path: Path, kinds: dict[Path, Kind], overwrite: bool) -> Iterator[None]:
    """For a file that says itself what it is. `kinds` has it, and any that go with it."""
    with exclusive(path.parent, path.name):
        for file, kind in kinds.items():
            if (file.exists() or file.is_symlink()) and not holds_tensors(file, kind):
                raise InputError(
                    f"{file} exists, and is no sbi_lens {kind}, so not even --overwrite replaces "
                    "it. Choose another --out."
                )
        if path.exists() and not overwrite:
            raise InputError(f"{path} exists. {ELSEWHERE}")
        yield


@contextmanager
def resuming(keeps_work: bool = True) -> Iterator[None]:
    """Tells whoever stops the command what is left of its work."""
    try:
        yield
    except Stopped as stopped:
        stopped.message = (
            "Finished work is kept. Run the same command, without --overwrite, to go on."
            if keeps_work
            else "No result was written, and this command starts from its beginning."
        )
        raise
