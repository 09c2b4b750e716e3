"""A comparison for the terminal, for a pull request and for a browser. Names from users stay text in each."""

import re
from collections.abc import Iterable
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from vivace import drawing, files
from vivace.comparing import plots, words
from vivace.comparing.words import Summary
from vivace.errors import printable


def show(summary: Summary) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    for table in words.tables(summary):
        drawn = Table(box=box.SIMPLE_HEAD, show_edge=False)
        for name in table.head:
            drawn.add_column(Text(printable(name)), overflow="fold")
        for row in table.rows:
            drawn.add_row(*(Text(printable(cell)) for cell in row))
        console.print(f"\n{table.title}", drawn, sep="\n")
    names = [f"{side['letter']}: {side['name']}" for side in summary["sides"]]
    console.print(printable("\n".join(["", *names, *summary["notes"], "", *words.headlines(summary)])), soft_wrap=True)


def escaped(text: str) -> str:
    """Markdown that shows the text as it is. Neither markup nor a mention, issue or web address comes alive."""
    text = " ".join(printable(text).split())
    if not re.search(r"[\\`*_{}\[\]<>#|~&$@!]|://|www\.|:\w", text):
        return text
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}"


def markdown(summary: Summary) -> str:
    def line(cells: Iterable[str]) -> str:
        return "| " + " | ".join(escaped(cell).replace("|", r"\|") for cell in cells) + " |"

    parts = [f"**{escaped(text)}**" for text in words.headlines(summary)]
    parts.append("\n".join(f"- {side['letter']}: {escaped(side['name'])}" for side in summary["sides"]))
    parts += map(escaped, [*summary["notes"], words.setting(summary)])
    for table in words.tables(summary):
        parts += [f"### {table.title}", "\n".join(map(line, [table.head, ["---"] * len(table.head), *table.rows]))]
    command = "\n".join(f"    {text}" for text in printable(summary["command"]).splitlines())
    return "\n\n".join([*parts, "### To repeat it", command]) + "\n"


def page(summary: Summary) -> str:
    has_runs = any(side["curve"] for side in summary["sides"])
    bars = {side["letter"]: side["seconds"] for side in summary["sides"] if side["seconds"]}
    return drawing.render(
        "comparing/report.html",
        summary=summary,
        headlines=words.headlines(summary),
        setting=words.setting(summary),
        tables=words.tables(summary),
        colour=drawing.colour,
        curves=has_runs and plots.curves(summary),
        breakdown=has_runs and drawing.breakdown(bars),
    )


def write(summary: Summary, out: Path) -> None:
    files.write_json(out / "compare.json", summary)
    files.write_text(out / "summary.md", markdown(summary))
    files.write_text(out / "report.html", page(summary))
