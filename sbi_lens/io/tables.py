"""Reads tables as astronomers keep them, into cells that remember where they came from."""

import csv
import gzip
import io
import re
import warnings
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from sbi_lens.errors import InputError, some_of
from sbi_lens.io.column_names import column_key

TableLike = Any  # a path, a pandas or astropy table, or a mapping of names to arrays

_ASTROPY_FORMATS = {
    ".ecsv": "ascii.ecsv",
    ".mrt": "ascii.mrt",
    **dict.fromkeys((".fits", ".fit"), "fits"),
    **dict.fromkeys((".vot", ".votable", ".xml"), "votable"),
}
_DELIMITERS = (",", ";", "\t", "|", " ")
_HEADER_SEARCH_LINES, _TITLE_LINES = 2000, 200
_RULE = re.compile(r"[-=:+ ]*")  # a cell of a line drawn under a header
_MAX_TEXT_BYTES = 500 * 10**6
_MISSING = ("", "nan", "na", "n/a", "#n/a", "null", "none", "-", "--", "...")


@dataclass(frozen=True)
class RawTable:
    origin: str
    cells: pd.DataFrame  # under the file's own column names
    units: dict[str, Any] = field(default_factory=dict)
    lines: list[int] | None = None  # of each row, in a text file
    warnings: list[str] = field(default_factory=list)
    folder: Path = Path()  # that the files it names are relative to


def read_table(source: TableLike, expected: Iterable[str], max_rows: int) -> RawTable:
    """The header of a text file is the line with the most of the expected column names."""
    if isinstance(source, RawTable):
        return source
    if isinstance(source, str | Path):
        table = _read_file(Path(source), {column_key(name) for name in expected}, max_rows)
        table = replace(table, folder=Path(source).parent)
    elif hasattr(source, "colnames"):
        table = _from_astropy(source, "the table", max_rows)
    elif any(hasattr(column, "unit") for _, column in source.items()):
        from astropy.table import Table

        table = _from_astropy(Table(dict(source)), "the table", max_rows)
    else:
        table = RawTable(
            "the table", pd.DataFrame(source).rename(columns=str).reset_index(drop=True)
        )
    check_rows(len(table.cells), max_rows, table.origin)
    return table


def check_rows(rows: int, max_rows: int, origin: object) -> None:
    if rows == 0:
        raise InputError(f"{origin} has no rows.")
    if rows > max_rows:
        raise InputError(f"{origin} has more than {max_rows:,} rows, which is the limit.")


def to_text(cells: pd.Series) -> pd.Series:
    return cells.astype(object).where(cells.notna(), "").astype(str).str.strip()


def to_numbers(cells: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    """The values, with NaN for empty cells, and which cells hold something that is no number."""
    if pd.api.types.is_numeric_dtype(cells):
        return cells.to_numpy(float, na_value=np.nan, copy=True), np.zeros(len(cells), bool)
    text = to_text(cells).str.casefold()
    # A comma is a decimal mark. Only distances reach 1000, and their lower limit refuses 5,156.
    numbers = pd.to_numeric(
        text.str.replace(",", ".").str.replace("\N{MINUS SIGN}", "-"), errors="coerce"
    )
    return numbers.to_numpy(float, copy=True), (numbers.isna() & ~text.isin(_MISSING)).to_numpy()


def as_given(cells: pd.Series) -> pd.Series:
    """Numbers, unless some cell is text or an identifier: one with a leading 0 or many digits."""
    if pd.api.types.is_numeric_dtype(cells):
        return cells
    text, (numbers, unreadable) = to_text(cells), to_numbers(cells)
    if unreadable.any() or text.str.fullmatch(r"0\d+|-?\d{16,}").any():
        return text.astype(object).replace("", None)
    whole = text[np.isfinite(numbers)].str.fullmatch(r"-?\d+").all()
    return pd.Series(numbers, cells.index).astype("Int64" if whole else float)


def _read_file(path: Path, expected: set[str], max_rows: int) -> RawTable:
    if not path.is_file():
        raise InputError(f"{path} is not a file." if path.exists() else f"{path} does not exist.")
    file_format = _ASTROPY_FORMATS.get(Path(path.name.lower().removesuffix(".gz")).suffix)
    if file_format == "fits":
        return _read_with_astropy(path, path, file_format, max_rows)
    content = _content(path)
    if file_format == "votable":
        check_rows(max(content.count(b"<TR"), 1), max_rows, path)
        return _read_with_astropy(path, io.BytesIO(content), file_format, max_rows)
    try:
        lines = io.TextIOWrapper(io.BytesIO(content), "utf-8-sig").read().split("\n")
    except UnicodeDecodeError:
        raise InputError(
            f"{path} is not UTF-8 text. Save it as CSV in UTF-8, ECSV or FITS."
        ) from None
    if file_format := _announced_format(lines) or file_format:
        # astropy would take minutes over millions of lines
        check_rows(max(len(lines) - _HEADER_SEARCH_LINES, 1), max_rows, path)
        return _read_with_astropy(path, "\n".join(lines).rstrip() + "\n", file_format, max_rows)
    try:
        return _read_text(str(path), lines, expected, max_rows)
    except csv.Error as error:
        raise InputError(f"{path} cannot be read as a table: {error}.") from None


def _content(path: Path) -> bytes:
    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
            content = file.read(_MAX_TEXT_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path} cannot be read: {error}.") from None
    if len(content) > _MAX_TEXT_BYTES:
        raise InputError(
            f"{path} is larger than {_MAX_TEXT_BYTES // 10**6} MB, the limit for text. Keep only "
            "the columns that are needed, or save it as FITS."
        )
    return content


def _announced_format(lines: list[str]) -> str | None:
    """Archives and journals give these any name, such as .txt."""
    opening = [line for line in lines[:_HEADER_SEARCH_LINES] if line.strip()]
    if lines[0].startswith("# %ECSV"):
        return "ascii.ecsv"
    if any(line.startswith("Byte-by-byte Description") for line in opening):
        return "ascii.mrt"
    # IPAC's header alone has bars.
    body = [line for line in opening if not line.startswith("\\")]
    return "ascii.ipac" if body and body[0].startswith("|") and "|" not in body[-1] else None


def _read_with_astropy(path: Path, source: Any, file_format: str, max_rows: int) -> RawTable:
    from astropy.io import fits
    from astropy.table import Table
    from astropy.utils.exceptions import AstropyWarning

    try:
        with warnings.catch_warnings(action="ignore", category=AstropyWarning):
            if file_format == "fits":
                with fits.open(path) as hdus:
                    sizes = (hdu.header["NAXIS2"] for hdu in hdus if "TFIELDS" in hdu.header)
                    check_rows(next(sizes, 1), max_rows, path)
            table = Table.read(source, format=file_format)
    except InputError:
        raise
    except Exception as error:  # astropy's readers have many kinds
        raise InputError(f"{path} cannot be read as {file_format}: {error}") from None
    return _from_astropy(table, str(path), max_rows)


def _from_astropy(table: Any, origin: str, max_rows: int) -> RawTable:
    from astropy.table import Table

    check_rows(len(table), max_rows, origin)
    table = Table(table)
    table.convert_bytestring_to_unicode()
    for name in (name for name in table.colnames if table[name].ndim > 1):
        table[name] = [str(cell.tolist()) for cell in table[name]]
    units = {
        name: column.unit for name, column in table.columns.items() if getattr(column, "unit", None)
    }
    return RawTable(origin, table.to_pandas(index=False), units)


def _read_text(origin: str, lines: list[str], expected: set[str], max_rows: int) -> RawTable:
    header_line, delimiter, header = _find_header(origin, lines, expected)
    rows, numbers, commented, units = list[list[str]](), list[int](), [], dict[str, str]()
    for number, cells in _records(lines[header_line:], delimiter):
        number += header_line
        if not any(cells) or cells == header:
            continue
        if lines[number - 1].lstrip().startswith("#"):
            if len(cells) >= len(header) and sum(c[-1:].isdigit() for c in cells) > len(header) / 2:
                commented.append(str(number))
            continue
        if all(map(_RULE.fullmatch, cells)):
            if len(rows) == 1 and not np.isfinite(to_numbers(pd.Series(rows[0]))[0]).any():
                # VizieR has a row of units between the names and the line.
                units = {name: unit for name, unit in zip(header, rows.pop(), strict=True) if unit}
                numbers.pop()
            continue
        if any(cells[len(header) :]) or (delimiter == " " and len(cells) < len(header)):
            raise InputError(
                f"{origin}, line {number}: {len(cells)} values under a header of {len(header)} "
                "names. Quote text that holds the separator, and write nan for an empty value."
            )
        rows.append((cells + [""] * len(header))[: len(header)])
        numbers.append(number)
        check_rows(len(rows), max_rows, origin)
    note = (
        f"Lines that look like lenses but start with # were read as comments: {some_of(commented)}."
    )
    return RawTable(
        origin, pd.DataFrame(rows, columns=header), units, numbers, [note] if commented else []
    )


def _find_header(origin: str, lines: list[str], expected: set[str]) -> tuple[int, str, list[str]]:
    """The header's line number, the delimiter, and the column names."""
    candidates = [
        (number, delimiter, cells)
        for number, line in enumerate(_opening(lines), 1)
        for delimiter in _DELIMITERS
        for _, cells in _records([line.lstrip("# ")], delimiter, strict=False)
        if any(cells)
    ]
    if not candidates:
        raise InputError(f"{origin} is empty.")

    def merit(candidate: tuple[int, str, list[str]]) -> tuple[int, int]:
        number, _, cells = candidate
        known = len(expected & {column_key(cell) for cell in cells})
        return known, number if known else len(cells)

    return max(candidates, key=merit)


def _opening(lines: list[str]) -> list[str]:
    """Where a header may be. Archives put hundreds of lines of comments above it."""
    comments = len(list(takewhile(lambda line: line[:1] in "#", lines[:_HEADER_SEARCH_LINES])))
    return lines[: comments + _TITLE_LINES]


def _records(
    lines: list[str], delimiter: str, strict: bool = True
) -> Iterator[tuple[int, list[str]]]:
    """The cells of each record, with the number of its first line."""
    # A stray quote in a comment must not swallow the rows after it.
    lines = [line.replace('"', "") if line.lstrip().startswith("#") else line for line in lines]
    if delimiter == " ":
        lines = [line.replace("\t", " ").strip() for line in lines]
    ended = (line.rstrip(" ") + "\n" for line in lines)
    reader, start = csv.reader(ended, delimiter=delimiter, skipinitialspace=True, strict=strict), 1
    for cells in reader:
        yield start, [cell.strip() for cell in cells]
        start = reader.line_num + 1
