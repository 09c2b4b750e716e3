"""A server joins a trained network to raw inputs: what `predict` reads and answers, and what `export` writes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from vivace.errors import VivaceError, check
from vivace.machine import Machine
from vivace.recipe import Info, Recipe
from vivace.serving import graphs
from vivace.serving.query import Query
from vivace.source import Batch

# One answer, as a line of a table.
Row = dict[str, Any]
# The arguments of an exported network by name, in order.
Feed = dict[str, Tensor]
Network = Callable[..., Any]


def ranked(values: Tensor, name_of: Callable[[int], str], top: int, kind: str, measure: str) -> list[Row]:
    """The largest of each row of values, in columns such as label, probability, label_2 and probability_2."""
    best = values.topk(min(top, values.shape[1]))
    endings = ["", *(f"_{rank}" for rank in range(2, best.values.shape[1] + 1))]
    return [
        {
            key: cell
            for ending, value, index in zip(endings, *row, strict=True)
            for key, cell in ((kind + ending, name_of(index)), (measure + ending, round(value, 6)))
        }
        for row in zip(best.values.tolist(), best.indices.tolist(), strict=True)
    ]


def likeliest(logits: Tensor, classes: Sequence[str], top: int) -> list[Row]:
    return ranked(logits.float().softmax(1), classes.__getitem__, top, "label", "probability")


@dataclass
class Server:
    """As it stands, it serves any network that maps one tensor to another. The zoo's servers override it."""

    recipe: Recipe
    info: Info

    # The hub's name for the task.
    task: ClassVar[str] = "other"
    outputs: ClassVar[tuple[str, ...]] = ("logits",)
    # The axis of the first output along which the network chooses.
    class_axis: ClassVar[int] = 1
    suits_integer_kernels: ClassVar[bool] = True
    # Whether the tables in an input folder are inputs too.
    reads_tables: ClassVar[bool] = False

    def predict(self, model: nn.Module, inputs: Sequence[Any], query: Query, machine: Machine) -> Iterator[Row]:
        """The rows for these inputs, in order. Here each is an array or a .npy file, with a sample in each row."""
        classes = self.info.get("classes")
        for number, given in enumerate(inputs):
            is_file = isinstance(given, str | Path)
            samples, name = torch.as_tensor(read_array(given) if is_file else given), given if is_file else number
            samples = samples.float() if samples.is_floating_point() else samples
            places = (f"{name}, row {row}" for row in itertools.count())
            for part in samples.to(machine.device).split(query.batch_size or 32):
                try:
                    outputs = model(part)
                except (RuntimeError, ValueError, IndexError) as error:
                    raise VivaceError(
                        f"The network cannot take input {name}, of shape {tuple(samples.shape)} ({error}). "
                        "Give an array with one sample in each row, prepared as in training."
                    ) from error
                if classes and outputs.shape[1:] == (len(classes),):
                    rows = likeliest(outputs, classes, query.top)
                else:
                    rows = [{"output": output} for output in outputs.tolist()]
                yield from ({"input": next(places), **row} for row in rows)

    def decode(self, ids: Sequence[int]) -> str:
        """Tokens as text, for a report."""
        return "".join(f"{token} " for token in ids)

    def rehearsal(self, model: nn.Module) -> Sequence[Any]:
        """Arguments for one cheap pass through the network, which shows what can be folded."""
        return list((self.example(model, 1) or {}).values())

    def example(self, model: nn.Module, count: int) -> Feed | None:
        """Made-up arguments for `count` samples, with the free axes sized by `count` too. None asks for real data."""
        return None

    def feed(self, batch: Batch) -> Feed:
        """The arguments in one batch of the evaluation."""
        return {"inputs": batch["inputs"]}

    def free_axes(self) -> Mapping[int, str]:
        """The axes of each argument that may have any size."""
        return {0: "batch"}

    def for_format(self, format: str) -> Server:
        """The server to export with, where one format needs other inputs than the rest."""
        return self

    def exported(self, model: nn.Module) -> nn.Module:
        """The network with the arguments and outputs that an export has."""
        return model

    def describe(self) -> dict[str, Any]:
        """What a reader of the export must know, as JSON: its "preprocessing", "classes" and so on."""
        classes = {"classes": list(self.info["classes"])} if self.info.get("classes") else {}
        return {"preprocessing": {"steps": "Prepare the inputs as in training."}, **classes}

    def usage(self, format: str) -> str:
        """Python for the model card. For onnx and torch it may use `about`, and `run(**arrays)` for the outputs."""
        return ""

    def save_beside(self, folder: Path, prefix: str) -> None:
        """Write what a graph needs beside it, such as a tokenizer, under names that begin with `prefix`."""

    def save_onnx(self, model: nn.Module, feed: Feed, path: Path) -> None:
        graphs.save_onnx(model, feed, self.free_axes(), self.outputs, path)

    def save_program(self, model: nn.Module, feed: Feed, path: Path) -> None:
        torch.export.save(graphs.trace(model, feed, self.free_axes()), path)

    def save_stock(self, model: nn.Module, library: str, folder: Path) -> Network:
        """Fill a folder that timm or transformers loads, and return the network that it loads from there."""
        raise VivaceError(f"{library} has no network like this run's. Export it with --format onnx or --format torch.")

    def difference(self, expected: Sequence[Tensor], found: Sequence[Tensor]) -> float:
        """How far an export's outputs are from the trained network's."""
        return float(torch.stack([(a.float() - b).abs().max() for a, b in zip(expected, found, strict=True)]).max())

    def agreement(self, expected: Sequence[Tensor], found: Sequence[Tensor]) -> Tensor:
        """For each answer in a batch, whether an int8 export gives the trained network's."""
        a, b = expected[0], found[0]
        if a.ndim > 1 and a.shape[self.class_axis] > 1:
            return (a.argmax(self.class_axis) == b.argmax(self.class_axis)).flatten()
        return ((a - b).abs() <= 0.1 * self.info.get("std", a.abs().mean())).flatten()


def read_array(path: str | Path) -> np.ndarray:
    check(
        Path(path).suffix.lower() == ".npy",
        f"This recipe has no make_server method, so it reads .npy files alone, and {path} is not one. "
        "docs/using.md says how to add the method.",
    )
    try:
        return np.load(path, allow_pickle=False)
    except (ValueError, EOFError) as error:
        raise VivaceError(f"{path} is no plain array of numbers. Save it again with numpy.save.") from error
