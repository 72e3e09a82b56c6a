"""The one owner of an output folder: it locks it, lists what it writes, and removes only that.

A name is a path from the folder. One with `{}` stands for a series of numbered files, and one that
ends in `/` for a folder with an owner of its own. A name enters the list before its file is
written, and leaves it after the file is gone, so a kill at any moment leaves no file unlisted.
"""

import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

from sbi_lens.errors import InputError
from sbi_lens.runtime.files import (
    json_or_empty,
    partial_of,
    real,
    remove_partials,
    write_json,
    write_text,
)
from sbi_lens.runtime.formats import check_header, header
from sbi_lens.runtime.locks import exclusive

Names = Mapping[str, int]  # with the length of each series, and 1 for any other name
RECORD, SUMMARY, REPORT = ".sbi-lens.json", "summary.json", "report.html"
ELSEWHERE = "Choose another --out, or replace it with --overwrite."


class Output:
    def __init__(self, path: Path, record: str, recognise: Callable[[Path], Names]) -> None:
        """`recognise` finds our files by their content, in a folder that has no list."""
        self.path, self._record = path, path / record
        if listed := json_or_empty(self._record):
            check_header(listed, "output", self._record)
        own = listed.get("files", {}) if listed else recognise(path)
        inside = (n for n in own if not Path(n).is_absolute() and ".." not in Path(n).parts)
        self._own = {name: own[name] for name in inside}
        self._publishing = set(listed.get("publishing", ()))
        # A kill can leave names whose files were not yet written, or were already gone.
        if gone := [n for n in self._own if not _is_series(n) and not os.path.lexists(path / n)]:
            self.remove(gone)

    @classmethod
    @contextmanager
    def claim(
        cls, path: Path, recognise: Callable[[Path], Names] = lambda _: {}, record: str = RECORD
    ) -> Iterator[Self]:
        with exclusive(path):
            output = cls(path, record, recognise)
            try:
                yield output
            finally:
                for name in filter(_is_series, output._own):
                    remove_partials((path / name).parent)

    @property
    def names(self) -> list[str]:
        return list(self._own)

    def length(self, series: str) -> int:
        return self._own.get(series, 0)

    def holds(self, name: str) -> bool:
        """Whether a file of ours by this name is there."""
        return name in self._own and bool(self._files(name, 0, self._own[name]))

    def finished(self, name: str) -> bool:
        """Whether it is there, with all that was published beside it."""
        return self.holds(name) and name not in self._publishing

    def protect(self, inputs: Iterable[object], names: Collection[str] = ()) -> None:
        """Refuses an input that is this folder, one of its own files, or one of these."""
        folder = real(self.path)
        for given in (given for given in inputs if isinstance(given, str | Path)):
            path = real(given)
            if not os.path.lexists(given) or not path.is_relative_to(folder):
                continue
            name = path.relative_to(folder).as_posix()
            if name == "." or any(_pattern(own).fullmatch(name) for own in (*self._own, *names)):
                raise InputError(
                    f"The results would replace the input, {given}. Choose another --out."
                )

    def check_free(self, names: Names) -> None:
        """Refuses names that other people's files have."""
        for name, count in names.items():
            if not name.endswith("/") and (
                taken := self._files(name, self._own.get(name, 0), count)
            ):
                raise InputError(
                    f"{taken[0]} exists, and sbi_lens has no record of writing it, so not even "
                    "--overwrite replaces it. Move it, or choose another --out."
                )

    def reserve(self, names: Names) -> None:
        """Before they are written."""
        self.check_free(names)
        self._own |= {name: max(count, self._own.get(name, 0)) for name, count in names.items()}
        self._save()

    def write(self, name: str, text: str) -> None:
        self.reserve({name: 1})
        write_text(self.path / name, text)

    @contextmanager
    def publishing(self, replaced: Iterable[str] = ()) -> Iterator[Callable[[str], Path]]:
        """Yields a function from a name to the path to write. All files are written in full before
        `replaced` are removed, and then they take their names in the order of writing."""
        staged: dict[str, Path] = {}
        try:
            yield lambda name: staged.setdefault(name, partial_of(self.path / name))
            self._publishing = set(staged)
            self.reserve(dict.fromkeys(staged, 1))
            for name in replaced:
                self._unlink(name, 0)
                self._own |= {name: 0} if name not in staged else {}
            for name, partial in staged.items():
                partial.replace(self.path / name)
            self._publishing = set()
            self._save()
        finally:
            for partial in staged.values():
                partial.unlink(missing_ok=True)

    def remove(self, names: Iterable[str], keep: int = 0) -> None:
        """Those that are ours, in this order. A series keeps its first `keep` files."""
        for name in [name for name in names if name in self._own]:
            self._unlink(name, keep)
            self._own[name] = min(keep, self._own[name])
        self._save()

    def _unlink(self, name: str, first: int) -> None:
        path = self.path / name
        for file in self._files(name, first, self._own.get(name, 0)):
            if not file.is_dir():
                file.unlink(missing_ok=True)
        for folder in (path, *path.parents)[: len(Path(name).parts)]:
            with suppress(OSError):
                folder.rmdir()  # only if it is empty

    def _files(self, name: str, first: int, stop: int) -> list[Path]:
        path = self.path / name
        if not _is_series(name):
            return [path] * (first < stop and os.path.lexists(path))
        found = map(_pattern(path.name).fullmatch, _listing(path.parent))
        return [path.with_name(each[0]) for each in found if each and first <= int(each[1]) < stop]

    def _save(self) -> None:
        self._own = {name: count for name, count in sorted(self._own.items()) if count}
        if not self._own:
            self._record.unlink(missing_ok=True)
            return
        lists = {"files": self._own, "publishing": sorted(self._publishing)}
        write_json(self._record, header("output") | lists)


def _is_series(name: str) -> bool:
    return "{}" in name


def _pattern(name: str) -> re.Pattern[str]:
    return re.compile(re.escape(name).replace(r"\{\}", r"(0|[1-9]\d*)") + ".*" * name.endswith("/"))


def _listing(folder: Path) -> list[str]:
    return [path.name for path in folder.iterdir()] if folder.is_dir() else []
