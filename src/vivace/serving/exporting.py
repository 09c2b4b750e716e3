"""Writing a run's network for use elsewhere. Nothing is put in place before it has given the trained outputs."""

import copy
import functools
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from vivace import files, randomness
from vivace.errors import VivaceError, check, is_bad_input, require
from vivace.recipe import Recipe
from vivace.run_folder import open_folder
from vivace.serving import graphs
from vivace.serving.card import model_card
from vivace.serving.destination import Destination, Format, local
from vivace.serving.folding import fold
from vivace.serving.int8 import integer_kernels, round_weights
from vivace.serving.server import Feed, Network, Server
from vivace.serving.trial import Trial, agreement, make_feeds
from vivace.trained import Weights, open_run

INT8_AGREEMENT = 0.95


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


def write_graph(server: Server, model: nn.Module, feed: Feed, format: str, path: Path) -> Network:
    (server.save_onnx if format == "onnx" else server.save_program)(model, feed, path)
    return (graphs.open_onnx if format == "onnx" else graphs.open_program)(path)


def write_int8(
    server: Server,
    model: nn.Module,
    feed: Feed,
    format: str,
    path: Path,
    calibration: Sequence[Feed],
    judge: Callable[[Network], dict[str, Any]],
) -> dict[str, Any]:
    """Turn the fp32 graph at `path` into the fastest int8 one that keeps the answers."""
    if format == "onnx" and server.suits_integer_kernels:
        integer_kernels(path, calibration)
        if (found := judge(graphs.open_onnx(path)))["agreement"] >= INT8_AGREEMENT:
            return {"int8": "weights and activations", **found}
    round_weights(model)
    found = judge(write_graph(server, model, feed, format, path))
    check(
        found["agreement"] >= INT8_AGREEMENT,
        f"In int8 only {found['agreement']:.0%} of the answers stay the same, and {INT8_AGREEMENT:.0%} must, so the "
        "export was not kept. Leave --int8 out.",
    )
    return {"int8": "weights", **found}


def description(server: Server, feed: Feed, format: str, checked: Mapping[str, Any]) -> dict[str, Any]:
    axes = server.free_axes()
    return {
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
    destination = Destination(local(out), format)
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
    server = found.make_server(record["data"]["info"]).for_format(format)

    with randomness.undisturbed(), tempfile.TemporaryDirectory(prefix="vivace-export-") as name:
        draft, network = Path(name), server.exported(model).to(memory_format=torch.contiguous_format)
        feed, feeds, real = make_feeds(server, network, record, data, example, int8)
        # Before the network is altered in any way.
        trial = Trial(server, network, feeds)

        with converting(format):
            if destination.graph:
                fold(network, list(feeds[0].values()))
                unrounded = copy.deepcopy(network) if int8 else network
                path = draft / destination.graph
                difference = trial.difference(write_graph(server, network, feed, format, path))
                checked: dict[str, Any] = {"difference": difference}
                if int8:
                    judge = functools.partial(agreement, server, unrounded, real[::2])
                    checked = write_int8(server, network, feed, format, path, real[1::2] or real, judge)
                server.save_beside(draft, destination.prefix)
            else:
                checked = {"difference": trial.difference(server.save_stock(model, format, draft))}

        about = description(server, feed, format, checked)
        files.write_json(draft / destination.about, about)
        folder = open_folder(run)
        scores = folder.read_json(folder.result) if weights == "final" and folder.has(folder.result) else None
        card = model_card(server, record, scores, about, destination)
        (draft / destination.card).write_text(card, "utf-8", "backslashreplace")
        return {"files": destination.take(draft), "format": format, "check": checked}
