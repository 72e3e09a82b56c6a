"""What every kind of catalogue shares: finding its columns, and checking each cell."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from sbi_lens.errors import InputError, some_of
from sbi_lens.io.column_names import column_key, is_misspelt, match_columns, suggest, unit_in
from sbi_lens.io.tables import RawTable, TableLike, as_given, read_table, to_numbers, to_text
from sbi_lens.io.units import converted, is_remark, parsed
from sbi_lens.runtime.files import Place, locate

MAX_LENSES = 200_000

Limits = Mapping[str, tuple[float, float, str]]  # a column's range, and its meaning
Problem = tuple[np.ndarray, str, str]  # which rows, our column, and a message for the cell's value

_ORDER_DOUBT = 5.0  # errors by which a measured source may lie before its lens
_TOTALS = ("total", "sum", "mean", "average")

REDSHIFTS = {
    "z_lens": (0.001, 10, "the lens's redshift"),
    "z_source": (0.001, 20, "the source's redshift"),
}


def check_no_renames(renames: Mapping[str, str], store: object) -> None:
    if renames:
        raise InputError(f"--column is for tables, and {store} is a store. Leave it out.")


def given(values: Mapping[str, np.ndarray], name: str) -> np.ndarray:
    """Which rows have something in a column, which may be absent."""
    column = values.get(name, np.full(len(next(iter(values.values()))), np.nan))
    return column != "" if column.dtype == object else ~np.isnan(column)


def names_a_store(source: TableLike) -> bool:
    """A plain file is told apart first, so that reading a table does not wait for Zarr."""
    if not isinstance(source, str | Place) or locate(source).is_file():
        return False
    from sbi_lens.runtime import store

    return store.is_group(locate(source))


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

    def convert(self, wanted: Mapping[str, str], from_kpc: Callable | None = None) -> None:
        """Puts every number into our unit, or none. `from_kpc` turns lengths into arcsec."""
        for name in (name for name, values in self.values.items() if values.dtype != object):
            column, unit = self.theirs[name], wanted.get(name, "")
            place = f"{self.raw.origin}, column {column}"
            units = [u for u in (self.raw.units.get(column), unit_in(column)) if u is not None]
            remarks = [stated for stated in units if is_remark(stated, unit)]
            self.warnings.extend(f"Column {column}: {r} was read as no unit." for r in remarks)
            versions = [
                _in_unit(self.values[name], stated, unit, place, from_kpc)
                for stated in units
                if not any(stated is remark for remark in remarks)
            ]
            if len(versions) > 1 and not np.allclose(versions[0], versions[1], equal_nan=True):
                raise InputError(f"{place}: the file says that its unit is {units[0]}. Mend one.")
            self.values[name] = versions[0] if versions else self.values[name]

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
    # A column that only counts beside another. An error needs it; any other is left unused.
    serves: Mapping[str, str] = field(default_factory=dict)
    # Optional columns that seldom matter: a misspelling is refused, but not another name.
    minor: tuple[str, ...] = ()
    # Columns that would change the answer, and cannot yet: why, and the remedy.
    refused: Mapping[str, str] = field(default_factory=dict)
    carries: bool = False  # whether other columns go into the result, and rows may share a name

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
        return read_table(source, [*self.columns, *filter(None, renames.values())], MAX_LENSES)

    def parse(self, raw: RawTable, renames: dict[str, str]) -> Parsed:
        theirs = self._find_columns(raw, renames)
        texts = {
            name: to_text(raw.cells[theirs[name]]).to_numpy(object, copy=True)
            for name in ("name", *self.texts)
            if name in theirs
        }
        named = texts.pop("name", [""] * len(raw.cells))
        names = [name or str(row) for row, name in enumerate(named, 1)]
        totals = np.array([name.casefold() in _TOTALS for name in names])
        values, problems = {}, [(totals, "name", "{!r} is no lens. Remove this row")]
        for name in (name for name in self.numbers if name in theirs):
            values[name], unreadable = to_numbers(raw.cells[theirs[name]])
            problems.append((unreadable, name, "{!r} is not a number"))
        unused = some_of(list(_spare(raw, theirs).values()), len(raw.cells.columns))
        fate = ", but are carried into lenses.csv" * self.carries
        warnings = raw.warnings + [f"These columns were not used{fate}: {unused}."] * bool(unused)
        warnings += [] if self.carries else repeats(names)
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
            errors = (np.nan_to_num(values.get(f"{name}_err", 0.0)) for name in REDSHIFTS)
            yield (
                values["z_source"] + _ORDER_DOUBT * np.hypot(*errors) <= values["z_lens"],
                "z_source",
                "at {} the source is not behind the lens. Check both redshifts",
            )

    def _find_columns(self, raw: RawTable, renames: dict[str, str]) -> dict[str, str]:
        """The file's name for each of our columns that it has, if none is lacking or in doubt."""
        present = list(raw.cells.columns)
        theirs = match_columns(present, self.columns, renames, raw.origin)
        needed = {name: other for name, other in renames.items() if other}
        for name, main in self.serves.items():
            if name in theirs and main not in theirs:
                if name.endswith(("_err", "_plus", "_minus")) and main not in renames:
                    needed[main] = f"{main}, to go with {theirs[name]}"
                else:
                    del theirs[name]
        needed, spare = self.needed(theirs) | needed, _spare(raw, theirs)
        numeric = {name: _is_numeric(raw.cells.iloc[:, n]) for n, name in spare.items()}
        errors = []
        for ours in (name for name in self.columns if name not in theirs):
            if ours in needed:
                errors.append(
                    f"{raw.origin} has no column {needed[ours]}. If it has another name, add "
                    f"--column {ours}={suggest(ours, numeric) or 'NAME'}"
                )
            elif ours not in ("name", *renames) and self.serves.get(ours, "") in ("", *theirs):
                errors += self._near_miss(ours, numeric, raw.origin)
        for name, reason in self.refused.items():
            if close := suggest(name, (k for k in numeric if numeric[k]), surely=True):
                errors.append(f"{raw.origin}, column {close}: {reason}")
        if errors:
            raise InputError("\n".join([*errors, f"Its columns are: {some_of(present, 40)}"]))
        return theirs

    def _near_miss(self, ours: str, numeric: dict[str, bool], origin: str) -> list[str]:
        alike = (name for name in numeric if numeric[name] == (ours in self.numbers))
        close = suggest(ours, alike, surely=True)
        if not close or (ours in self.minor and not is_misspelt(ours, close)):
            return []
        meaning = f" ({self.numbers[ours][2]})" if ours in self.numbers else ""
        return [
            f"{origin} has a column {close}, and none called {ours}{meaning}. If it is that, add "
            f"--column {ours}={close} and if not, --column {ours}="
        ]


def _spare(raw: RawTable, theirs: dict[str, str]) -> dict[int, str]:
    """The columns that hold something and are not ours, by their place."""
    names = enumerate(raw.cells.columns)
    others = ((n, name) for n, name in names if name not in theirs.values())
    return {
        n: name or f"number {n + 1}" for n, name in others if _holds_values(raw.cells.iloc[:, n])
    }


def _holds_values(cells: pd.Series) -> bool:
    numbers, unreadable = to_numbers(cells)
    return bool(unreadable.any() or not np.isnan(numbers).all())


def _is_numeric(cells: pd.Series) -> bool:
    numbers, unreadable = to_numbers(cells)
    return bool(np.isfinite(numbers).sum() > unreadable.sum())


def _in_unit(
    values: np.ndarray, stated: Any, wanted: str, place: str, from_kpc: Callable | None
) -> np.ndarray:
    if from_kpc and wanted == "arcsec" and not parsed(stated).is_equivalent(wanted):
        if parsed(stated).is_equivalent("kpc"):
            return from_kpc(converted(values, stated, "kpc", place))
        if str(parsed(stated)):
            raise InputError(f"{place}: the unit {stated} is neither an angle nor a length.")
    return converted(values, stated, wanted, place)


def repeats(names: list[str]) -> list[str]:
    """A warning, if any name is used twice, in whatever letter case and spacing."""
    spellings = defaultdict(list)
    for name in names:
        spellings["".join(name.casefold().replace("\N{MINUS SIGN}", "-").split())].append(name)
    repeated = [" = ".join(dict.fromkeys(same)) for same in spellings.values() if len(same) > 1]
    warning = f"Every row counts as a lens of its own, but names repeat: {some_of(repeated)}."
    return [warning] * bool(repeated)
