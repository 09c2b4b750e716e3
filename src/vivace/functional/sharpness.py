"""Sharpness-aware minimisation."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from vivace import shards
from vivace.functional.averaging import keeping_buffers


@contextmanager
def ascended(model: nn.Module, rho: float = 0.05, epsilon: float = 1e-12) -> Iterator[None]:
    """Within this, the weights are `rho` further along their gradient, which is cleared: compute it again there.

    Afterwards the weights and BatchNorm's statistics are exactly as they were, and the new gradient stays.
    """
    parameters = [p for p in model.parameters() if p.grad is not None]
    weights = [shards.local(p).detach() for p in parameters]
    gradients = [p.grad for p in parameters if p.grad is not None]
    norm, gradients = shards.total_norm(gradients), [shards.local(gradient) for gradient in gradients]
    saved = [weight.clone() for weight in weights]
    torch._foreach_mul_(gradients, rho / (norm + epsilon))
    torch._foreach_add_(weights, gradients)
    del gradients
    for parameter in parameters:
        parameter.grad = None
    try:
        with keeping_buffers(model):
            yield
    finally:
        torch._foreach_copy_(weights, saved)
