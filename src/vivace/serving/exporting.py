"""Writing a run's network for use elsewhere. Nothing is put in place before it has given the trained outputs."""

import copy
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from vivace import files, randomness
from vivace.errors import VivaceError, check, is_bad_input, require
from vivace.recipe import Builtin, Recipe
from vivace.run_folder import RunFolder
from vivace.serving import graphs
from vivace.serving.card import model_card
from vivace.serving.destination import Destination
from vivace.serving.folding import fold
from vivace.serving.int8 import integer_kernels, round_weights
from vivace.serving.server import Feed, Network, Server
from vivace.source import Request
from vivace.trained import Weights, open_run

Format = Literal["onnx", "torch", "timm", "transformers"]
TRACED_SIZE, CHECKED_SIZES = 2, (1, 3)
# fp32 rounds large outputs more coarsely, so beyond 10 the limit grows with them.
TOLERANCE = 1e-3
INT8_BATCHES, INT8_BATCH_SIZE, INT8_AGREEMENT = 32, 4, 0.95


def outputs_of(network: Network, feed: Feed) -> list[Tensor]:
    return [output.detach() for output in tree_leaves(network(*feed.values()))]


def real_feeds(server: Server, record: Mapping[str, Any], data: Path | str | None, batches: int) -> list[Feed]:
    """Batches from all over the validation split, prepared as for scoring."""
    recorded = record["data"]
    source = str(data or "") or (Builtin(recorded["source"]) if recorded["builtin"] else recorded["source"])
    check(source, "This run's data was built in Python. Give example=, a batch of its inputs.")
    loaded = server.recipe.load_data(source, recorded["info"])
    split = loaded.val or loaded.test
    check(split, f"{source} has no validation or test split. Give another --data.")
    size = min(INT8_BATCH_SIZE, len(split.eval_batches(INT8_BATCH_SIZE)[0]))  # some data is scored a sample at a time
    order = np.resize(np.random.default_rng(0).permutation(len(split)), (min(batches, -(-len(split) // size)), size))
    return [server.feed(split.finish(split.fetch(Request(indices, split.plan)))) for indices in order]


def resized(feed: Feed, count: int) -> Feed:
    return {name: value[torch.arange(count) % len(value)] for name, value in feed.items()}


@contextmanager
def converting(format: str) -> Iterator[None]:
    try:
        with graphs.hushed():
            yield
    except Exception as error:  # the exporters and runtimes share no base class
        if is_bad_input(error):
            raise
        cause = str(error.__cause__ or error).strip().partition("\n")[0][:300]
        raise VivaceError(
            f"This network cannot be exported as {format} ({cause}). Try another --format; "
            "VIVACE_TRACEBACK=1 shows the details."
        ) from error


class Trial:
    """The trained network's outputs for some inputs, to hold an export against."""

    def __init__(self, server: Server, model: nn.Module, feeds: Sequence[Feed]) -> None:
        self.server, self.feeds = server, feeds
        self.expected = [outputs_of(model, feed) for feed in feeds]
        check(
            all(output.isfinite().all() for outputs in self.expected for output in outputs),
            "The trained network gives NaN or infinite outputs, so nothing was exported. Train it with a lower --lr.",
        )

    def pairs(self, network: Network) -> Iterator[tuple[list[Tensor], list[Tensor]]]:
        for feed, expected in zip(self.feeds, self.expected, strict=True):
            found = outputs_of(network, feed)
            shapes = [[tuple(output.shape) for output in outputs] for outputs in (found, expected)]
            check(shapes[0] == shapes[1], f"The export gives {shapes[0]} in place of {shapes[1]}, so it was not kept.")
            yield expected, found

    def difference(self, network: Network) -> float:
        largest = 0.0
        for expected, found in self.pairs(network):
            difference = self.server.difference(expected, found)
            limit = TOLERANCE * max(1.0, float(expected[0].abs().max()) / 10)
            check(
                difference <= limit,
                f"The export's outputs differ from the trained network's by {difference:.2g}, and {limit:.2g} is "
                "allowed, so it was not kept. Try another --format.",
            )
            largest = max(largest, difference)
        return largest

    def agreement(self, network: Network) -> float:
        answers = torch.cat([self.server.agreement(*pair) for pair in self.pairs(network)])
        check(len(answers), "The network finds nothing in this data, so int8 cannot be checked. Leave --int8 out.")
        return float(answers.float().mean())


def write_graph(server: Server, model: nn.Module, feed: Feed, format: str, path: Path) -> Network:
    (server.save_onnx if format == "onnx" else server.save_program)(model, feed, path)
    return (graphs.open_onnx if format == "onnx" else graphs.open_program)(path)


def write_int8(
    server: Server, model: nn.Module, feed: Feed, format: str, path: Path, calibration: Sequence[Feed], trial: Trial
) -> dict[str, Any]:
    """Turn the fp32 graph at `path` into the fastest int8 one that keeps the answers."""
    if format == "onnx" and server.suits_integer_kernels:
        integer_kernels(path, calibration)
        if (agreement := trial.agreement(graphs.open_onnx(path))) >= INT8_AGREEMENT:
            return {"int8": "weights and activations", "agreement": agreement}
    round_weights(model)
    agreement = trial.agreement(write_graph(server, model, feed, format, path))
    check(
        agreement >= INT8_AGREEMENT,
        f"In int8 only {agreement:.0%} of the answers stay the same, and {INT8_AGREEMENT:.0%} must, so the export "
        "was not kept. Leave --int8 out.",
    )
    return {"int8": "weights", "agreement": agreement}


@torch.no_grad()
def export(
    run: Path | str,
    out: Path | str,
    format: Format | None = None,
    *,
    int8: bool = False,
    data: Path | str | None = None,
    recipe: Recipe | Path | str | None = None,
    weights: Weights = "final",
    model: nn.Module | None = None,
    example: Tensor | None = None,
) -> dict[str, Any]:
    """Write a run's network with its preprocessing, classes and model card. Return the "files" and the "check".

    The keywords are the flags of `vivace export`. For a run made from Python objects, give a fresh `model` as in
    `load`, and a batch of real inputs as `example`.
    """
    destination = Destination(Path(out).expanduser(), format)
    format, is_graph = destination.format, destination.graph is not None
    check(is_graph or not int8, "--int8 is for --format onnx and --format torch. Leave it out.")
    if format == "onnx":
        require("onnxruntime", "onnx")
    found, record, model = open_run(run, recipe, weights, copy.deepcopy(model))
    surgery = [algorithm.name for algorithm in found.algorithms if algorithm.changes_network]
    check(
        is_graph or not surgery,
        f"{' and '.join(surgery)} changed this run's network, so {format} cannot build it. Export it with --format "
        f"onnx or --format torch, or train again with --remove {' '.join(surgery)}.",
    )
    server = found.make_server(record["data"]["info"])

    with randomness.undisturbed(), tempfile.TemporaryDirectory(prefix="vivace-export-") as name:
        draft, network = Path(name), server.exported(model).to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
        torch.manual_seed(0)
        made_up = [server.example(network, count) for count in (TRACED_SIZE, *CHECKED_SIZES)]
        real = [] if example is None else [{"inputs": part} for part in example.split(INT8_BATCH_SIZE)]
        if not real and (int8 or None in made_up):
            real = real_feeds(server, record, data, 2 * INT8_BATCHES if int8 else 1)
        feed, *feeds = (
            filter(None, made_up) if all(made_up) else (resized(real[0], n) for n in (TRACED_SIZE, *CHECKED_SIZES))
        )
        # Before the network is altered in any way.
        trial, int8_trial = Trial(server, network, feeds), Trial(server, network, real[::2] if int8 else [])

        with converting(format):
            if destination.graph:
                fold(network, list(feeds[0].values()))
                path = draft / destination.graph
                checked: dict[str, Any] = {
                    "difference": trial.difference(write_graph(server, network, feed, format, path))
                }
                if int8:
                    checked = write_int8(server, network, feed, format, path, real[1::2] or real, int8_trial)
                server.save_beside(draft, destination.prefix)
            else:
                checked = {"difference": trial.difference(server.save_stock(model, format, draft))}

        axes = server.free_axes()
        about = {
            "task": server.task,
            "export": format,
            "inputs": {
                name: {
                    "type": str(value.dtype).removeprefix("torch."),
                    "shape": [axes.get(axis, size) for axis, size in enumerate(value.shape)],
                }
                for name, value in feed.items()
            },
            "outputs": server.outputs,
            **server.describe(),
            "check": checked,
        }
        files.write_json(draft / destination.about, about)
        result = RunFolder(run).result
        scores = files.read_json(result) if weights == "final" and result.is_file() else None
        card = model_card(server, record, scores, about, destination)
        (draft / destination.card).write_text(card, "utf-8", "backslashreplace")
        return {"files": destination.take(draft), "format": format, "check": checked}
