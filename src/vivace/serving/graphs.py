"""Networks as graphs that run without their source: ONNX and torch.export."""

import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export._patches import register_gru_while_loop_decomposition, register_lstm_while_loop_decomposition

from vivace.errors import require

OPSET = 18


@contextmanager
def hushed() -> Iterator[None]:
    """The exporters remark on their own insides. Whether an export is right is checked afterwards."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


def trace(model: nn.Module, feed: Mapping[str, Tensor], axes: Mapping[int, str]) -> torch.export.ExportedProgram:
    shapes = tuple(dict.fromkeys(axes, torch.export.Dim.DYNAMIC) if value.ndim else None for value in feed.values())
    # By default an LSTM or GRU is unrolled, which fixes the length, and torch remembers that from an earlier export.
    for operator in (torch.ops.aten.lstm.input, torch.ops.aten.gru.input):
        operator._dispatch_cache.clear()
    with register_lstm_while_loop_decomposition(), register_gru_while_loop_decomposition():
        program = torch.export.export(model, tuple(feed.values()), dynamic_shapes=shapes)
    # A file is for sharing. It should hold neither a sample of the data nor the paths of this computer.
    program.example_inputs = None
    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            node.meta.pop("stack_trace", None)
    return program


def save_onnx(
    model: nn.Module, feed: Mapping[str, Tensor], axes: Mapping[int, str], outputs: Sequence[str], path: Path
) -> None:
    require("onnxscript", "onnx")
    program: Any = torch.onnx.export(
        trace(model, feed, axes), input_names=list(feed), output_names=outputs, opset_version=OPSET, verbose=False
    )
    shapes = [value.shape for value in program.model.graph.inputs]
    program.rename_axes({shape[axis].value: name for shape in shapes for axis, name in axes.items()})
    program.save(path)


def open_onnx(path: Path) -> Callable[..., list[Tensor]]:
    runtime = require("onnxruntime", "onnx")
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    session = runtime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    names = [value.name for value in session.get_inputs()]

    def run(*arguments: Tensor) -> list[Tensor]:
        feed = {name: value.contiguous().numpy() for name, value in zip(names, arguments, strict=False)}
        return [torch.from_numpy(output) for output in session.run(None, feed)]

    return run


def open_program(path: Path) -> nn.Module:
    return torch.export.load(path).module()
