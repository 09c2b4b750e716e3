"""Limiting the size of gradients. Call it after `backward`, on unscaled gradients."""

from collections.abc import Iterable
from typing import Literal

import torch
from torch import Tensor

from vivace import shards
from vivace.errors import unknown

# Without this floor on a weight's norm, one that starts at zero could never move (Brock et al. 2021).
SMALLEST_WEIGHT_NORM = 1e-3


def unit_norms(tensor: Tensor) -> Tensor:
    """The norm of each output unit's weights. A bias or a gain counts as one unit."""
    if tensor.ndim <= 1:
        return torch.linalg.vector_norm(shards.whole(tensor), keepdim=True)
    return torch.linalg.vector_norm(shards.local(tensor), dim=tuple(range(1, tensor.ndim)), keepdim=True)


@torch.no_grad()
def clip_gradients(
    parameters: Iterable[Tensor], kind: Literal["norm", "value", "adaptive"] = "norm", threshold: float = 1.0
) -> None:
    """Limit the norm of all gradients together, each value, or each unit's norm as a share of its weights' norm."""
    pairs = [(p, p.grad) for p in parameters if p.grad is not None]
    if not pairs:
        return
    weights, gradients = map(list, zip(*pairs, strict=True))
    parts = [shards.local(gradient) for gradient in gradients]
    if kind == "norm":
        torch._foreach_mul_(parts, (threshold / (shards.total_norm(gradients) + 1e-6)).clamp(max=1.0))
    elif kind == "value":
        torch._foreach_clamp_min_(parts, -threshold)
        torch._foreach_clamp_max_(parts, threshold)
    elif kind == "adaptive":
        factors, norms = [unit_norms(w) for w in weights], [unit_norms(g) for g in gradients]
        torch._foreach_clamp_min_(factors, SMALLEST_WEIGHT_NORM)
        torch._foreach_mul_(factors, threshold)
        torch._foreach_div_(factors, norms)
        torch._foreach_clamp_max_(factors, 1.0)
        torch._foreach_mul_(parts, factors)
    else:
        raise unknown("kind of clipping", kind, ("norm", "value", "adaptive"))
