"""What every kind of catalogue shares: finding its columns, and checking each cell."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from sbi_lens.errors import InputError, some_of
from sbi_lens.io.column_names import column_key, match_columns, suggest
from sbi_lens.io.tables import RawTable, TableLike, as_given, read_table, to_numbers
from sbi_lens.runtime.files import Place, locate

MAX_LENSES = 200_000

Limits = Mapping[str, tuple[float, float, str]]  # a column's range, and its meaning
Problem = tuple[np.ndarray, str, str]  # which rows, our column, and a message for the cell's value

_TOTALS = ("total", "sum", "mean", "average")

REDSHIFTS = {
    "z_lens": (0.001, 10, "the lens's redshift"),
    "z_source": (0.001, 20, "the source's redshift"),
}


def names_a_store(source: TableLike) -> bool:
    """A plain file is told apart first, so that reading a table does not wait for Zarr."""
    if not isinstance(source, str | Place) or locate(source).is_file():
        return False
    from sbi_lens.runtime import store

    return store.is_group(locate(source))


def stated_unit(stated: Any) -> Any:
    from astropy import units

    return units.Unit(str(stated).strip().replace('"', "arcsec"), parse_strict="silent")


@dataclass(frozen=True)
class Parsed:
    """A table's columns under our names."""

    raw: RawTable
    theirs: dict[str, str]
    names: list[str]
    values: dict[str, np.ndarray]  # numbers, with NaN for an empty cell; or text
    unreadable: list[Problem]
    warnings: list[str]

    @property
    def table(self) -> pd.DataFrame:
        return pd.DataFrame({"name": self.names} | self.values)

    @property
    def others(self) -> pd.DataFrame:
        """The columns that are not ours, as numbers where nothing is lost by that."""
        cells = self.raw.cells
        spare = [n for n, name in enumerate(cells) if name and name not in self.theirs.values()]
        return pd.DataFrame({n: as_given(cells.iloc[:, n]) for n in spare}, cells.index).set_axis(
            cells.columns[spare], axis=1
        )

    @property
    def units(self) -> dict[str, tuple[Any, str]]:
        """For each column with a stated unit: that unit, and where it was stated."""
        return {
            name: (unit, f"{self.raw.origin}, column {self.theirs[name]}")
            for name in self.values
            if (unit := self.raw.units.get(self.theirs[name])) is not None
        }

    def convert(self, wanted: Mapping[str, str]) -> None:
        """Puts the named columns into these units, where they state others."""
        for name, (stated, place) in self.units.items():
            if name in wanted:
                unit = stated_unit({"days": "d", "hours": "h"}.get(str(stated), stated))
                if not unit.is_equivalent(wanted[name]):
                    raise InputError(f"{place}: {stated} cannot be converted to {wanted[name]}.")
                self.values[name] = unit.to(wanted[name], self.values[name])

    def check(self, problems: Iterable[Problem]) -> None:
        """Raises for the first few bad cells, each with its first problem."""
        raw, theirs, names = self.raw, self.theirs, self.names
        first: dict[tuple[int, str], str] = {}
        for rows, name, message in (*self.unreadable, *problems):
            for row in np.flatnonzero(rows).tolist():
                first.setdefault((row, name), message)
        messages = []
        for (row, name), message in sorted(first.items())[:10]:
            notes = [names[row]] * ("name" in theirs) + (
                [f"line {raw.lines[row]}"] if raw.lines else []
            )
            where = f"row {row + 1}" + (f" ({', '.join(notes)})" if notes else "")
            column = name if column_key(theirs[name]) == name else f"{theirs[name]} ({name})"
            problem = message.format(raw.cells[theirs[name]].iloc[row])
            messages.append(
                f"{raw.origin}, {where}, column {column}: {problem}{'.' * (problem[-1] != '?')}"
            )
        if messages:
            raise InputError(
                "\n".join(messages + [f"There are {len(first) - 10:,} more."] * (len(first) > 10))
            )


@dataclass(frozen=True)
class Schema:
    numbers: Limits
    texts: tuple[str, ...]
    # From our columns that were found to those that must be there, and what to call each.
    needed: Callable[[Collection[str]], dict[str, str]]
    watched: tuple[str, ...] = ()  # optional columns whose near misses earn a warning
    one_row_a_lens: bool = True

    @property
    def columns(self) -> tuple[str, ...]:
        return ("name", *self.texts, *self.numbers)

    def renames(self, columns: Mapping[str, str] | None) -> dict[str, str]:
        renames = {column_key(ours): theirs for ours, theirs in (columns or {}).items()}
        if unknown := sorted(set(renames) - set(self.columns)):
            raise InputError(
                f"--column {unknown[0]}=...: there is no such column. Write --column OURS=THEIRS, "
                f"with OURS one of {', '.join(self.columns)}."
            )
        return renames

    def read(self, source: TableLike, renames: dict[str, str]) -> RawTable:
        return read_table(source, [*self.columns, *renames.values()], MAX_LENSES)

    def parse(self, raw: RawTable, renames: dict[str, str]) -> Parsed:
        theirs, warnings = self._find_columns(raw, renames)
        texts = {
            name: np.array(
                [str(cell).strip() for cell in raw.cells[theirs[name]].fillna("")], object
            )
            for name in ("name", *self.texts)
            if name in theirs
        }
        given = texts.pop("name", [""] * len(raw.cells))
        names = [name or str(row) for row, name in enumerate(given, 1)]
        totals = np.array([name.casefold() in _TOTALS for name in names])
        values, problems = {}, [(totals, "name", "{!r} is no lens. Remove this row")]
        for name in (name for name in self.numbers if name in theirs):
            values[name], unreadable = to_numbers(raw.cells[theirs[name]])
            problems.append((unreadable, name, "{!r} is not a number"))
        warnings = raw.warnings + warnings + repeats(names) * self.one_row_a_lens
        return Parsed(raw, theirs, names, texts | values, problems, warnings)

    def problems(
        self, values: dict[str, np.ndarray], required: Mapping[str, Any]
    ) -> Iterator[Problem]:
        """Values out of range or missing. `required` says for which rows each column is."""
        for name in (name for name in self.numbers if name in values):
            column, (low, high, meaning) = values[name], self.numbers[name]
            missing = np.isnan(column) & required.get(name, False)
            yield missing, name, f"the value is missing. Give {meaning}"
            outside = (column < low) | (column > high)
            yield outside, name, f"{{}} is outside {low} to {high}. Give {meaning}"
        if "z_source" in values and "z_lens" in values:
            yield (
                values["z_source"] <= values["z_lens"],
                "z_source",
                "at {} the source is not behind the lens. Check both redshifts",
            )

    def _find_columns(
        self, raw: RawTable, renames: dict[str, str]
    ) -> tuple[dict[str, str], list[str]]:
        """The file's name for each of our columns that it has, and warnings about near misses."""
        present = list(raw.cells.columns)
        theirs = match_columns(present, self.columns, renames, raw.origin)
        spare = [name for name in present if name not in theirs.values()]
        needed, errors, warnings = self.needed(theirs) | renames, [], []
        for ours in (name for name in self.columns if name not in theirs):
            close = suggest(ours, spare)
            if ours in needed:
                errors.append(
                    f"{raw.origin} has no column {needed[ours]}. "
                    f"If it has another name, add --column {ours}={close or 'NAME'}"
                )
            elif close and ours in self.watched:
                warnings.append(
                    f"Column {close} was not used. If it is {ours}, add --column {ours}={close}."
                )
        if errors:
            raise InputError("\n".join([*errors, f"Its columns are: {some_of(present, 40)}"]))
        return theirs, warnings


def repeats(names: list[str]) -> list[str]:
    """A warning, if any name is used twice."""
    repeated = [name for name, count in Counter(names).items() if count > 1]
    warning = f"Every row counts as a lens of its own, but names repeat: {some_of(repeated)}."
    return [warning] * bool(repeated)
