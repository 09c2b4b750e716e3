"""Named columns from CSV, TSV, JSON Lines, Parquet and Excel files, as text. Every row remembers where it came from."""

import functools
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from data.rows import Row, read_rows, read_text
from data.workbooks import read_sheets
from vivace.errors import VivaceError, check, require

DELIMITED = (".csv", ".tsv", ".tab", ".txt")
JSON = (".jsonl", ".ndjson", ".json")
SUFFIXES = (*DELIMITED, *JSON, ".parquet")
# Read only where it is named: in a folder, it is likely to lie beside its own copy as CSV.
WORKBOOK = ".xlsx"
HEADER_WITHIN = 30  # rows

# The names that a column may have. The first one present is taken.
Column = str | tuple[str, ...]


class Record(NamedTuple):
    file: str
    unit: str  # "line" or "row"
    number: int
    cells: tuple[str, ...]  # "" where there is no value

    @property
    def place(self) -> str:
        return f"{self.file}, {self.unit} {self.number}"


class MissingColumn(VivaceError):
    """The table lacks one of the columns asked for."""


def read_table(path: str | Path, columns: Sequence[Column]) -> list[Record]:
    """The cells of those columns, whose names match in any letter case. No value is ever taken to mean "missing"."""
    file, suffix = str(path), Path(path).suffix.lower()
    known = (*SUFFIXES, WORKBOOK)
    check(suffix in known, f"{file} is not a table. Give a file that ends in one of: {', '.join(known)}.")
    if suffix == WORKBOOK:
        records = from_workbook(file, columns)
    elif suffix in DELIMITED:
        rows = read_rows(file)
        if len(columns) == 1 and rows and len(rows[0][1]) == 1 and matches(rows[0][1], columns[0]):
            rows = read_rows(file, "\t")  # one column, so what looks like a separator is text
        records = from_rows(file, rows, columns)
    elif suffix in JSON:
        records = from_json(file, columns)
    else:
        records = from_objects(file, "row", enumerate(parquet_objects(file, columns), 1), columns)
    check(records, f"{file} has no rows of data.")
    return records


def tidy(text: str) -> str:
    """Text that looks the same is the same, whichever program saved it."""
    return text.strip() if text.isascii() else unicodedata.normalize("NFC", text).replace("\xa0", " ").strip()


def matches(names: Sequence[str], column: Column) -> list[int]:
    for wanted in (column,) if isinstance(column, str) else column:
        exact = [index for index, name in enumerate(names) if name == wanted]
        if found := exact or [i for i, name in enumerate(names) if tidy(name).casefold() == tidy(wanted).casefold()]:
            return found
    return []


def locate(names: Sequence[str], columns: Sequence[Column], place: str) -> list[int]:
    """Where each column is among the names."""
    places = []
    for column in columns:
        found, name = matches(names, column), column if isinstance(column, str) else column[0]
        if not found:
            raise MissingColumn(
                f"{place}: there is no column named {name}, only {', '.join(filter(None, names))!r:.200}. "
                "Name the columns so in the file, or choose yours with --text-column and --label-column."
            )
        check(len(found) == 1, f"{place}: {len(found)} columns are named {name}. Rename all but one.")
        places.append(found[0])
    return places


def from_rows(file: str, rows: Sequence[Row], columns: Sequence[Column], unit: str = "line") -> list[Record]:
    """The rows below the header, which is the first one to name the columns. Titles above it are passed over."""
    check(rows, f"{file} is empty.")
    top = [(sum(bool(matches(cells, column)) for column in columns), len(cells)) for _, cells in rows[:HEADER_WITHIN]]
    start = max(range(len(top)), key=lambda index: (top[index][0], top[index][1] > 1))
    line, header = rows[start]
    places = locate(header, columns, f"{file}, {unit} {line}")
    width = max(index for index, name in enumerate(header) if name) + 1
    records = []
    for line, cells in rows[start + 1 :]:
        if unit == "line" and (len(cells) < width or any(cells[width:])):  # a sheet's cells cannot shift
            raise VivaceError(
                f"{file}, {unit} {line}: the header has {width} cells, and this row has {len(cells)}: {cells!r:.120}. "
                "Complete or remove the row. Put quotes round any text that holds the separator or a line break."
            )
        if cells != header:  # which comes again where files were joined
            records.append(Record(file, unit, line, tuple(tidy(cells[place]) for place in places)))
    return records


def from_workbook(file: str, columns: Sequence[Column]) -> list[Record]:
    """From the one sheet that has the columns."""
    found, missing = {}, []
    for name, rows in read_sheets(file).items():
        try:
            found[name] = from_rows(f"{file} ({name})", rows, columns, "row")
        except MissingColumn as error:
            missing.append(error)
    if missing and not found:
        raise missing[0]
    check(
        len(found) <= 1, f"{file}: the sheets {' and '.join(found)} each have these columns. Save the one to use alone."
    )
    return next(iter(found.values()), [])


def from_json(file: str, columns: Sequence[Column]) -> list[Record]:
    def decode(text: str, place: str) -> Any:
        try:
            return msgspec.json.decode(text)
        except (msgspec.DecodeError, RecursionError) as error:
            raise VivaceError(
                f"{place}: {text.strip()!r:.60} is not valid JSON ({error}). Write one whole object on each line."
            ) from error

    text = read_text(file)
    if text.lstrip().startswith("["):
        return from_objects(file, "row", enumerate(decode(text, file), 1), columns)
    # Not splitlines(), which also breaks at separators that a JSON string may hold as they are.
    lines = ((number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip())
    return from_objects(file, "line", ((n, decode(line, f"{file}, line {n}")) for n, line in lines), columns)


def parquet_objects(file: str, columns: Sequence[Column]) -> Iterator[Mapping[str, Any]]:
    parquet = require("pyarrow.parquet", "text")
    try:
        with parquet.ParquetFile(file) as table:
            names = table.schema_arrow.names
            for batch in table.iter_batches(columns=[names[place] for place in locate(names, columns, file)]):
                yield from batch.to_pylist()
    except VivaceError:
        raise
    except (OSError, ValueError) as error:
        raise VivaceError(f"{file} cannot be read as Parquet ({error}). Repair it or fetch it again.") from error


def from_objects(file: str, unit: str, objects: Iterable[tuple[int, Any]], columns: Sequence[Column]) -> list[Record]:
    """Records from numbered mappings, such as the rows of a hub data set."""

    @functools.cache
    def keys(names: tuple[str, ...]) -> list[str]:
        return [names[place] for place in locate(names, columns, f"{file}, {unit} {number}")]

    def cell(value: Any) -> str:
        if isinstance(value, list | dict | bytes):
            raise VivaceError(f"{file}, {unit} {number}: {value!r:.60} is not one text or number. Give one value.")
        return "" if value is None else tidy(str(value))

    records = []
    for number, row in objects:
        if not isinstance(row, dict):
            raise VivaceError(f"{file}, {unit} {number}: {row!r:.60} is not an object with named values.")
        records.append(Record(file, unit, number, tuple(cell(row[key]) for key in keys(tuple(row)))))
    return records
