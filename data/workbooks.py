"""The sheets of an Excel workbook, as rows of cells."""

import re
import warnings
import zipfile
import zlib
from collections.abc import Iterable, Sequence
from contextlib import closing
from typing import Any

from data.rows import Row
from vivace.errors import VivaceError, check, require

LARGEST = 1 << 30  # bytes, unpacked


def text_of(value: Any) -> str:
    # Excel's name for a carriage return, which openpyxl leaves in.
    return "" if value is None else re.sub("_x000D_\n?", "\n", str(value)).strip()


def rows_of(values: Iterable[Sequence[Any]]) -> list[Row]:
    rows = []
    for number, row in enumerate(values, 1):
        cells = list(map(text_of, row))
        while cells and not cells[-1]:  # formatting alone can reach the sheet's last column
            cells.pop()
        if cells:
            rows.append((number, cells))
    width = max((len(cells) for _, cells in rows), default=0)
    return [(number, cells + [""] * (width - len(cells))) for number, cells in rows]


def read_sheets(file: str) -> dict[str, list[Row]]:
    """The visible sheets that hold anything. A formula gives the value that was saved with it."""
    openpyxl = require("openpyxl", "text")
    try:
        with zipfile.ZipFile(file) as archive:
            size = sum(member.file_size for member in archive.infolist())
        check(size <= LARGEST, f"{file} unpacks to over 1 GiB. Save the sheet as CSV.")
        # It warns of each style and extension that it skips.
        with (
            warnings.catch_warnings(action="ignore"),
            closing(openpyxl.load_workbook(file, True, data_only=True)) as book,
        ):
            visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
            for sheet in visible:
                sheet.reset_dimensions()  # some programs state them wrongly
            return {sheet.title: rows for sheet in visible if (rows := rows_of(sheet.values))}
    except VivaceError:
        raise
    except (zipfile.BadZipFile, zlib.error, OSError, LookupError, TypeError, ValueError, SyntaxError) as error:
        raise VivaceError(f"{file} cannot be read as a workbook ({error}). Save it again, with no password.") from error
