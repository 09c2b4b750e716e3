"""Delimited text files, such as CSV and TSV, split into rows of cells."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from vivace.errors import VivaceError

Row = tuple[int, list[str]]  # the line it starts on, and its cells

SEPARATORS = ("\t", ",", ";", "|")
LONGEST_CELL = 1 << 24


def read_text(path: str | Path) -> str:
    """The file's text, with every line ending in \\n."""
    try:
        return Path(path).read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise VivaceError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from error
    except OSError as error:
        raise VivaceError(f"{path} cannot be read ({error.strerror}). Check the path and its permissions.") from error


def read_rows(path: str | Path, separator: str | None = None, quoted: bool = True) -> list[Row]:
    """The line number and cells of each row that is not empty. Cells lose the spaces around them.

    The separator is found from the file. Quotes group text as in CSV, unless `quoted` is false.
    """
    text = read_text(path)
    if hint := re.match(r"sep=(.)\n", text, re.IGNORECASE):  # Excel's way of naming the separator
        separator, text = hint[1], text[hint.end() - 1 :]
    separator = separator or max(SEPARATORS, key=lambda candidate: regularity(text, candidate))
    if quoted and separator == "\t":
        # Many tab-separated files are written with no quoting. Their quotes then fail to pair, or pair across rows.
        with suppress(csv.Error):
            rows = list(split(text, separator, quoted=True))
            if not any("\n" in cell and "\t" in cell for _, cells in rows for cell in cells):
                return rows
        quoted = False
    try:
        return list(split(text, separator, quoted))
    except csv.Error as error:
        raise VivaceError(
            f"{path}, line {error.args[0]}: a cell opens with a quote and does not end with one, or is longer than "
            f'{LONGEST_CELL:,} characters. Put the whole cell in quotes, and write each quote inside it twice ("").'
        ) from error


def split(text: str, separator: str, quoted: bool, strict: bool = True) -> Iterator[Row]:
    csv.field_size_limit(max(LONGEST_CELL, csv.field_size_limit()))
    reader = csv.reader(
        io.StringIO(text),
        delimiter=separator,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=strict,
    )
    line = 1
    try:
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            if any(cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise csv.Error(line) from error


def regularity(text: str, separator: str) -> float:
    """The share of the first rows that a separator cuts into one and the same number of cells.

    csv.Sniffer counts characters instead, and so takes the commas of ordinary prose for separators.
    """
    shares = []
    for quoted in (True, False) if separator == "\t" else (True,):
        widths = [len(cells) for _, cells in islice(split(text[: 1 << 20], separator, quoted, strict=False), 200)]
        shares.append(max(Counter(width for width in widths if width > 1).values(), default=0) / max(1, len(widths)))
    return max(shares)
