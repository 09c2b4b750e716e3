"""Predictions as a table for the terminal, as CSV and as JSON Lines."""

import csv
import json
from collections.abc import Iterable, Mapping
from typing import IO, Any

from rich.cells import cell_len, set_cell_size

from vivace.errors import printable

Rows = Iterable[Mapping[str, Any]]
FORMULA_SIGNS = ("=", "+", "-", "@", "＝", "＋", "－", "＠")  # noqa: RUF001
WIDEST_TEXT = 60


def inert(cell: Any) -> Any:
    """A spreadsheet shows a cell that starts with an apostrophe as text."""
    if not isinstance(cell, str):
        return cell
    is_risky = cell.lstrip().startswith(FORMULA_SIGNS) or cell.startswith(("\t", "\r"))
    return f"'{cell}" if is_risky else cell


def write_csv(rows: Rows, file: IO[str]) -> None:
    # Quoted, since a spreadsheet that splits at semicolons could otherwise find a formula in the midst of a text.
    writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    for number, row in enumerate(rows):
        if not number:
            writer.writerow(map(inert, row))
        writer.writerow(map(inert, row.values()))


def write_jsonl(rows: Rows, file: IO[str]) -> None:
    for row in rows:
        file.write(json.dumps(row) + "\n")


def shown(name: str, cell: Any) -> str:
    if isinstance(cell, float):
        return f"{cell:.1%}" if name.startswith(("probability", "share", "score")) else f"{cell:.6g}"
    text = printable("" if cell is None else cell).replace("\n", " ")
    is_long = name in ("text", "pair") and cell_len(text) > WIDEST_TEXT
    return set_cell_size(text, WIDEST_TEXT - 1) + "…" if is_long else text


def write_table(rows: Rows, file: IO[str]) -> None:
    """Not rich's table, which takes seconds over a few thousand rows."""
    rows = list(rows)
    if rows and "generated" in rows[0]:  # paragraphs, which columns would only cut up
        print("\n\n---\n\n".join(printable((row["text"] + row["generated"]).expandtabs()) for row in rows), file=file)
        return
    lines = [list(map(printable, row)) for row in rows[:1]] + [[shown(*pair) for pair in row.items()] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(set_cell_size, line, widths)).rstrip(), file=file)


WRITERS = {"table": write_table, "csv": write_csv, "jsonl": write_jsonl}
