"""A network's repeated blocks: what FSDP gathers at one time, and what activation checkpointing runs again."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, noop_context_fn

from vivace import functional
from vivace.errors import check

LISTS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


def find_blocks(model: nn.Module) -> list[nn.Module]:
    """The outermost members of its lists that have layers of their own and share no weight with the rest."""

    def uses(module: nn.Module) -> Counter[nn.Parameter]:
        return Counter(p for _, p in module.named_parameters(remove_duplicate=False))

    def is_block(module: nn.Module) -> bool:
        layers = [child for name, child in module.named_children() if name != "parametrizations"]
        has_layers = any(True for layer in layers for _ in layer.parameters())
        return has_layers and all(count == everywhere[p] for p, count in uses(module).items())

    def within(parent: nn.Module) -> Iterator[nn.Module]:
        for child in parent.children():
            if isinstance(parent, LISTS) and not isinstance(child, LISTS) and is_block(child):
                yield child
            elif deeper := list(within(child)):
                yield from deeper
            elif isinstance(parent, LISTS) and isinstance(child, nn.Sequential) and is_block(child):
                yield child

    everywhere = uses(model)
    return list(within(model))


def recomputed(block: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)

    def contexts() -> tuple[Any, Any]:  # the second pass must not count in BatchNorm's statistics
        return nullcontext(), functional.keeping_buffers(block)

    around = noop_context_fn if torch.compiler.is_compiling() else contexts
    return checkpoint(forward, *args, use_reentrant=False, context_fn=around, **kwargs)


def checkpoint_activations(model: nn.Module) -> None:
    """Have each block keep only its inputs, and run again in the backward pass. No weight is renamed."""
    blocks = find_blocks(model)
    check(blocks, f"--activation-checkpointing found no list of blocks in this {type(model).__name__}. Leave it out.")
    for block in blocks:
        block.forward = functools.partial(recomputed, block, block.forward)
