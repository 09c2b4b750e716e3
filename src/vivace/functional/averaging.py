"""Averages of a network's weights."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from vivace.shards import local


def live_weights(model: nn.Module) -> dict[str, Tensor]:
    """The floating-point parameters and buffers, BatchNorm's statistics among them."""
    tensors = chain(model.named_parameters(), model.named_buffers())
    return {name: tensor.detach() for name, tensor in tensors if tensor.is_floating_point()}


def copy_weights(model: nn.Module) -> dict[str, Tensor]:
    return {name: tensor.clone() for name, tensor in live_weights(model).items()}


def parts(weights: Mapping[str, Tensor], names: Iterable[str]) -> list[Tensor]:
    return [local(weights[name]) for name in names]


def update_average(average: Mapping[str, Tensor], model: nn.Module, decay: float) -> None:
    """average = decay * average + (1 - decay) * weights, in place. Start with `copy_weights(model)`."""
    live = live_weights(model)
    torch._foreach_lerp_(parts(average, live), parts(live, live), 1 - decay)


@contextmanager
def using_weights(model: nn.Module, weights: Mapping[str, Tensor]) -> Iterator[None]:
    """Within this the model holds `weights`; afterwards it has its own again."""
    live, own = live_weights(model), copy_weights(model)
    torch._foreach_copy_(parts(live, live), parts(weights, live))
    try:
        yield
    finally:
        torch._foreach_copy_(parts(live, live), parts(own, live))


@contextmanager
def keeping_buffers(model: nn.Module) -> Iterator[None]:
    """Forward passes within this leave BatchNorm's statistics as they were."""
    buffers = list(model.buffers())
    saved = [buffer.clone() for buffer in buffers]
    try:
        yield
    finally:
        for buffer, value in zip(buffers, saved, strict=True):
            buffer.copy_(value)


@torch.no_grad()
def recalibrate_batch_norm(
    model: nn.Module, batches: Iterable[Any], forward: Callable[[Any], object] | None = None
) -> None:
    """Measure BatchNorm's statistics anew, as plain means over `forward(batch)`, by default `model(batch)`.

    Unlike torch's update_bn, it spares the layers that are in eval mode, whose statistics are frozen.
    """
    momenta = {layer: layer.momentum for layer in model.modules() if isinstance(layer, _BatchNorm) and layer.training}
    try:
        for layer in momenta:
            layer.reset_running_stats()
            layer.momentum = None
        for batch in batches if momenta else ():
            (forward or model)(batch)
    finally:
        for layer, momentum in momenta.items():
            layer.momentum = momentum
