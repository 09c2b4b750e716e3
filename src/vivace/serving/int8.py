"""Two ways to 8 bits: onnxruntime's integer kernels, and weights that are only stored so."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace

import torch
from torch import Tensor, nn

from vivace.errors import require

SMALLEST = 1024  # fewer weights than this are left as they are


def integer_kernels(path: Path, feeds: Sequence[Mapping[str, Tensor]]) -> None:
    """Rewrite an ONNX file. Convolutions are calibrated on `feeds`; matrix products find their range as they run."""
    quantization, graph = require("onnxruntime.quantization", "onnx"), require("onnx", "onnx").load(path)
    del graph.graph.value_info[:]  # the quantizer infers shapes again, and stops at any that it words differently
    # Weights of 7 bits, since the sums of 8-bit products overflow on CPUs without VNNI.
    shared = {"per_channel": True, "reduce_range": True, "weight_type": quantization.QuantType.QInt8}
    if sum(node.op_type == "Conv" for node in graph.graph.node) > 1:
        arrays = ({name: value.contiguous().numpy() for name, value in feed.items()} for feed in feeds)
        reader = SimpleNamespace(get_next=lambda: next(arrays, None))
        quantization.quantize_static(graph, path, reader, activation_type=quantization.QuantType.QUInt8, **shared)
    else:
        quantization.quantize_dynamic(graph, path, op_types_to_quantize=["MatMul", "Gather", "LSTM"], **shared)


class Rounded:
    """Mixed into a layer whose weight is int8, with a scale for each row."""

    codes: Tensor
    scales: Tensor

    @property
    def weight(self) -> Tensor:
        return self.codes.float() * self.scales


@torch.no_grad()
def round_weights(model: nn.Module) -> None:
    """Keep the large weights as int8. The network still computes in fp32, so it is smaller and no faster."""
    done: dict[Tensor, tuple[Tensor, Tensor]] = {}  # tied weights stay tied
    for layer in model.modules():
        if isinstance(layer, nn.Linear | nn.Embedding | nn.modules.conv._ConvNd) and layer.weight.numel() >= SMALLEST:
            weight = layer.weight
            scales = weight.abs().amax(tuple(range(1, weight.ndim)), keepdim=True).clamp(min=1e-20) / 127
            codes, scales = done.setdefault(weight, ((weight / scales).round().to(torch.int8), scales))
            del layer.weight
            layer.register_buffer("codes", codes)
            layer.register_buffer("scales", scales)
            layer.__class__ = type(type(layer).__name__, (Rounded, type(layer)), {})
