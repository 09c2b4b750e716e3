"""A run's answers for raw inputs."""

import copy
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from vivace import files, process
from vivace.errors import check
from vivace.machine import Machine, pick_device
from vivace.options import Options
from vivace.recipe import Recipe
from vivace.serving.destination import local
from vivace.serving.folding import fold
from vivace.serving.query import Query
from vivace.serving.server import Row
from vivace.serving.tables import WRITERS
from vivace.setup import place
from vivace.trained import Weights, open_run


def paths_among(inputs: Sequence[Any]) -> list[Path]:
    names = (os.path.expanduser(given) for given in inputs if isinstance(given, str | Path))
    return [Path(name).resolve() for name in names if os.path.exists(name)]


def answers(
    run: Path | str,
    inputs: Sequence[Any],
    query: Query,
    recipe: Recipe | Path | str | None = None,
    weights: Weights = "final",
    device: str | None = None,
    model: nn.Module | None = None,
    out: Path | None = None,
) -> Iterator[Row]:
    """The rows, as they are worked out. `out` is where the caller will write them."""
    check(len(inputs), "Nothing was given to predict on. Add files, folders or texts after the run.")
    query.refuse_bad_values()
    machine = Machine(pick_device(device))
    found, record, model = open_run(run, recipe, weights, copy.deepcopy(model))
    server = found.make_server(record["data"]["info"])
    if server.reads_tables and out and out.exists():
        check(
            not any(map(out.resolve().is_relative_to, paths_among(inputs))),
            f"{out} lies in an input folder, so it would be read and then replaced. Give another --out.",
        )
    with process.tuned(min(torch.get_num_threads(), machine.cores)), torch.no_grad():
        if arguments := server.rehearsal(model):
            fold(model, arguments)
        yield from server.predict(place(model, machine, Options()), inputs, query, machine)


def format_of(out: Path, inputs: Sequence[Any], format: str | None = None) -> str:
    """How `out` is to be written. Whatever would stop that is refused here, before any work."""
    format = format or out.suffix.lower().removeprefix(".")
    check(
        format in WRITERS and not out.is_dir(),
        f"--out takes a file that ends in .csv or .jsonl, not {out}. A folder for masks is given as --masks.",
    )
    is_input = out.exists() and any(map(out.samefile, paths_among(inputs)))
    check(not is_input, f"{out} is one of the inputs. Give another --out.")
    return format


def save(rows: Iterable[Row], out: Path, format: str) -> None:
    # Excel reads a CSV as UTF-8 only if it begins with this mark.
    encoding = "utf-8-sig" if format == "csv" else "utf-8"
    with files.writing(out):
        out.parent.mkdir(parents=True, exist_ok=True)
    with files.replacing(out) as draft, draft.open("w", encoding=encoding, errors="backslashreplace") as file:
        WRITERS[format](rows, file)


def predict(
    run: Path | str,
    inputs: Any,
    *,
    out: Path | str | None = None,
    recipe: Recipe | Path | str | None = None,
    weights: Weights = "final",
    device: str | None = None,
    model: nn.Module | None = None,
    **query: Any,
) -> list[Row]:
    """A dict for each answer. `inputs` is a file, a folder or a text, or a list of them.

    `out` names a .csv or .jsonl file to write too. `recipe`, `weights` and `model` are as in `load`, and the other
    keywords are the flags of `vivace predict`.
    """
    inputs = list(inputs) if isinstance(inputs, list | tuple | Iterator) else [inputs]
    path = local(out) if out else None
    format = path and format_of(path, inputs)
    rows = list(answers(run, inputs, Query(**query), recipe, weights, device, model, path))
    if path and format:
        save(rows, path, format)
    return rows
