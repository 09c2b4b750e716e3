"""BatchNorm over the microbatches of all processes together."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules._functions import SyncBatchNorm
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from vivace.errors import check
from vivace.recipe import Recipe
from vivace.task import Task


class SumOverProcesses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        tensor = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(tensor)
        return tensor

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return SumOverProcesses.apply(gradient)


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Takes the place of F.batch_norm in training. torch's own synchronised kernel is for GPUs only."""
    if input.is_cuda:
        group, world = dist.group.WORLD, dist.get_world_size()
        return SyncBatchNorm.apply(input, weight, bias, running_mean, running_var, eps, momentum, group, world)
    x, shape = input.float(), (-1, *[1] * (input.ndim - 2))
    # In fp64, the mean of squares less the squared mean loses nothing.
    variance, mean = (part.double() for part in torch.var_mean(x, (0, *range(2, x.ndim)), correction=0))
    moments = torch.stack([torch.ones_like(mean), mean, variance + mean.square()])
    count, total, squares = SumOverProcesses.apply(moments * (x.numel() // x.shape[1]))
    mean = total / count
    variance = squares / count - mean.square()
    if running_mean is not None and running_var is not None:
        with torch.no_grad():
            running_mean.lerp_(mean.to(running_mean.dtype), momentum)
            running_var.lerp_((variance * count / (count - 1)).to(running_var.dtype), momentum)
    scale = (variance + eps).rsqrt().float() * (1 if weight is None else weight)
    y = (x - mean.float().view(shape)) * scale.view(shape)
    return (y if bias is None else y + bias.view(shape)).to(input.dtype)


class Synchronised(TorchFunctionMode):
    """Replacing the call, and not the layer, keeps what a subclass adds, such as timm's activation."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (batch_norm if func is F.batch_norm else func)(*args, **kwargs or {})


def synchronised(layer: nn.Module, forward: Callable[..., Tensor], *args: Any) -> Tensor:
    # Without gradients, the processes are scoring or selecting, and need not make the same number of passes.
    if not (layer.training and torch.is_grad_enabled()):
        return forward(*args)
    with Synchronised():
        return forward(*args)


def sync_batch_norm(model: nn.Module, recipe: Recipe, task: Task) -> None:
    layers = [layer for layer in model.modules() if isinstance(layer, _BatchNorm) and layer.training]
    check(layers, f"This {type(model).__name__} has no BatchNorm that trains. Leave --sync-batch-norm out.")
    # Frozen layers are the same ones in every process, and still run.
    names = [each.name for each in recipe.algorithms if each.skips_parameters and each.name != "layer_freezing"]
    names += [each.name for each in recipe.algorithms if each.name == "ghost_batch_norm"]
    names += ["this task"] * task.skips_parameters
    check(
        not names,
        f"With {' and '.join(names)}, the processes may not run the same BatchNorm calls, and would wait for each "
        "other for ever. Leave that or --sync-batch-norm out.",
    )
    for layer in layers:
        layer.forward = functools.partial(torch.compiler.disable(synchronised), layer, layer.forward)  # type: ignore[method-assign]
