"""Working on a tensor of which FSDP has left this process some rows. Each function takes a plain tensor too."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn


def is_sharded(tensor: object) -> bool:
    # Not isinstance: importing DTensor would slow the start of every run.
    return hasattr(tensor, "device_mesh")


def local(tensor: Tensor) -> Tensor:
    """This process's rows, as a plain tensor on the same memory. Elementwise maths needs no more."""
    return getattr(tensor, "_local_tensor", tensor)


def group(tensor: Any) -> Any:
    """The processes that hold one copy of a sharded tensor between them."""
    return tensor.device_mesh.get_group(tensor.device_mesh.ndim - 1)


def rows_of(length: int, place: int, places: int) -> slice:
    """As torch.chunk cuts, so the last places may get nothing."""
    each = -(-length // places)
    return slice(min(length, place * each), min(length, (place + 1) * each))


def rows(tensor: Any) -> Any:
    """The index that takes this process's part from a whole tensor of the same shape."""
    if not is_sharded(tensor):
        return ...
    return rows_of(tensor.shape[0], tensor.device_mesh.get_coordinate()[-1], tensor.device_mesh.shape[-1])


def whole(tensor: Any) -> Tensor:
    """All rows. Every process must call this."""
    return tensor.detach().full_tensor() if is_sharded(tensor) else tensor.detach()


def assign(tensor: Tensor, value: Tensor) -> None:
    """Set a tensor from a whole value, which must be the same in every process."""
    local(tensor).detach().copy_(value[rows(tensor)])


def total_norm(tensors: Sequence[Tensor]) -> Tensor:
    """The 2-norm of them all together, as a plain tensor. Every process must call this."""
    sharded = [tensor for tensor in tensors if is_sharded(tensor)]
    if tensors and not sharded:  # as get_total_norm, without its sorting by device
        return torch.linalg.vector_norm(torch.stack(torch._foreach_norm(list(tensors))))
    if not sharded:
        return torch.zeros(())
    square = nn.utils.get_total_norm([local(tensor) for tensor in sharded]).square()
    dist.all_reduce(square, group=group(sharded[0]))
    if plain := [tensor for tensor in tensors if not is_sharded(tensor)]:
        square += nn.utils.get_total_norm(plain).square().to(square.device)
    return square.sqrt()


def gather_weights(model: nn.Module, keep: bool = True) -> dict[str, Tensor]:
    """The whole state dict, a tensor at a time through the device. Every process calls this; few need `keep` it."""
    weights = {}
    for name, value in model.state_dict().items():
        gathered = whole(value)
        if keep:
            weights[name] = gathered.cpu() if is_sharded(value) else gathered
    return weights


def load_weights(model: nn.Module, weights: Mapping[str, Tensor], cut: bool = True) -> None:
    """Load a state dict of whole tensors, or without `cut` one of this process's parts."""
    own = model.state_dict()
    if not any(map(is_sharded, own.values())):
        model.load_state_dict(weights)
        return
    with torch.no_grad():
        for name, tensor in own.items():
            local(tensor).copy_(weights[name][rows(tensor)] if cut else weights[name])
