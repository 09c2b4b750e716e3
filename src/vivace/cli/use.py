"""The commands that use a trained run. torch is imported late, so that --help is quick."""

import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import tyro

from vivace.errors import printable
from vivace.serving.destination import Format, local
from vivace.serving.query import Query

Run = Annotated[str, tyro.conf.arg(metavar="RUN")]


def counted(rows: Iterable[Any]) -> Iterator[Any]:
    from rich.console import Console

    with Console(stderr=True).status("Predicting") as status:  # shown on a terminal alone
        for count, row in enumerate(rows, 1):
            if count % 16 == 0:
                status.update(f"{count:,} answers")
            yield row


def predict(
    run: Run,
    inputs: Annotated[list[str], tyro.conf.arg(metavar="INPUT...")],
    /,
    out: Path | None = None,
    format: Literal["table", "csv", "jsonl"] | None = None,
    query: tyro.conf.OmitArgPrefixes[Query] = Query(),  # noqa: B008
    recipe: str | None = None,
    weights: Literal["final", "best"] = "final",
    device: str | None = None,
) -> None:
    """Give a run's answers for pictures, scans, tables or text.

    Args:
        run: A run folder.
        inputs: Files, folders or texts.
        out: Write the answers to this .csv or .jsonl file.
        format: By default, as --out ends; without --out, a table.
        query: What to answer.
        recipe: The file with your own recipe.
        weights: The weights at the run's end, or those of its best validation.
        device: cpu, cuda, cuda:1 or mps. By default, the fastest one present.
    """
    from vivace.serving import predicting, tables

    rows = predicting.answers(run, inputs, query, recipe, weights, device, out=local(out) if out else None)
    if out:
        predicting.save(counted(rows), local(out), predicting.format_of(local(out), inputs, format))
        print(printable(f"Wrote {out}."))
    elif format in (None, "table"):
        tables.write_table(counted(rows), sys.stdout)
    else:
        tables.WRITERS[format](rows, sys.stdout)


def export(
    run: Run,
    /,
    out: Path,
    format: Format | None = None,
    int8: bool = False,
    data: str | None = None,
    recipe: str | None = None,
    weights: Literal["final", "best"] = "final",
) -> None:
    """Write a run's network for use without Vivace, and check it against the trained one.

    Args:
        run: A run folder.
        out: A .onnx or .pt2 file, or a folder to upload to the hub.
        format: torch is torch.export's. By default torch for a .pt2 file, and otherwise onnx.
        int8: A quarter of the size, for onnx and torch.
        data: The data to calibrate and check int8 on. By default, what the run was trained on.
        recipe: The file with your own recipe.
        weights: The weights at the run's end, or those of its best validation.
    """
    from rich.filesize import decimal

    from vivace.serving import card, exporting

    done = exporting.export(run, out, format, int8=int8, data=data, recipe=recipe, weights=weights)
    lines = [f"  {path}  ({decimal(path.stat().st_size)})" for path in done["files"]]
    print(printable("\n".join([f"Exported as {done['format']}. {card.describe_check(done['check'])}", *lines])))
