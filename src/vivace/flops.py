"""How many operations a network needs, and how many a device can do."""

import functools
import math
import timeit
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count

from vivace.machine import Machine
from vivace.options import Precision

# NVIDIA's figures for dense 16-bit products, in TFLOP/s. The first name that a GPU's own contains is its row.
PUBLISHED = {"B200": 2250, "H200 NVL": 835, "H200": 989, "H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "A100": 312}


def recurrent(inputs: torch.Size, weights: Sequence[torch.Size]) -> int:
    return 2 * math.prod(inputs[:-1]) * sum(math.prod(shape) for shape in weights if len(shape) == 2)


def counter() -> FlopCounterMode:
    """Within this, the FLOPs of matrix products, convolutions and attention are counted."""
    aten = torch.ops.aten
    unknown_to_torch: dict[Any, Any] = {
        aten._scaled_dot_product_flash_attention_for_cpu: lambda q, k, v, *rest, **more: sdpa_flop_count(q, k, v),
        aten.mkldnn_rnn_layer: lambda inputs, *weights, **more: recurrent(inputs, weights[:2]),
        aten._cudnn_rnn: lambda inputs, weights, *rest, **more: recurrent(inputs, weights),
    }
    return FlopCounterMode(display=False, custom_mapping=unknown_to_torch)


def count(forward: Callable[[], object]) -> int:
    with counter() as counted:
        forward()
    return counted.get_total_flops()


def finish_work(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize()


def convolution_rate(device: torch.device, dtype: torch.dtype, batch: int, channels: int, side: int) -> float:
    """FLOPs a second in a lone 3x3 convolution, which on a CPU is faster than a matrix product."""
    x, filters = (
        torch.ones(shape, dtype=dtype, device=device).contiguous(memory_format=torch.channels_last)
        for shape in ((batch, channels, side, side), (channels, channels, 3, 3))
    )

    def convolve() -> None:
        F.conv2d(x, filters, padding=1)
        finish_work(device)

    return 2 * 9 * channels * x.numel() / min(timeit.repeat(convolve, number=1, repeat=5))


def published_peak(device: torch.device, precision: Precision) -> float | None:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" and precision != "fp32" else ""
    known = (rate * 1e12 for model, rate in PUBLISHED.items() if f"NVIDIA {model}" in name and "MIG" not in name)
    return next(known, None)


@functools.cache
def peak(machine: Machine, precision: Precision, threads: int) -> float:
    """FLOPs a second: the maker's figure where that is known, and otherwise measured with the `threads` now set."""
    device, on_cpu = machine.device, machine.device.type == "cpu"
    if known := published_peak(device, precision):
        return known
    half = torch.bfloat16 if machine.has_bf16 else torch.float32 if on_cpu else torch.float16
    shape = (2 * threads, 128, 28) if on_cpu else (64, 512, 28)
    return convolution_rate(device, torch.float32 if precision == "fp32" else half, *shape)
