"""Training a shallow network first: its other residual blocks start as the identity, and are skipped."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from vivace.functional.stochastic_depth import branch_ends


def has_plain_shortcut(block: nn.Module) -> bool:
    projection, shortcut = getattr(block, "downsample", None), getattr(block, "shortcut", nn.Identity())
    return isinstance(projection, nn.Identity | None) and isinstance(shortcut, nn.Identity)


def skippable_blocks(model: nn.Module, last_first: bool = False) -> list[nn.Module]:
    """The residual blocks whose output is shaped like their input, in the order in which they should join.

    That is every second block and then the others, unless `last_first`. A transformer always keeps its first and last.
    """
    blocks = [block for block in model.modules() if branch_ends(block)]
    blocks = [
        block
        for index, block in enumerate(blocks)
        if has_plain_shortcut(block)
        and (len(branch_ends(block)) == 1 or 0 < index < len(blocks) - 1)
        and not type(block).__module__.startswith("transformers")  # whose blocks return other things than they take
    ]
    return blocks[::-1] if last_first else blocks[::2] + blocks[1::2]


@torch.no_grad()
def init_near_identity(blocks: Sequence[nn.Module], gain: float = 0.0) -> None:
    """Multiply the last layer of each branch by `gain`, so that the block disturbs little when it joins."""
    for block in blocks:
        for end in branch_ends(block):
            # A branch may end on a layer with no weights, such as DropPath: then the one before it counts.
            layers = list(block.modules())
            before = layers[: layers.index(list(end.modules())[-1]) + 1]
            last = next(layer for layer in reversed(before) if list(layer.parameters(recurse=False)))
            for parameter in last.parameters(recurse=False):
                parameter.mul_(gain)


def pass_through(x: Tensor, *others: Any, **more: Any) -> Tensor:
    return x


@contextmanager
def skipping(blocks: Sequence[nn.Module]) -> Iterator[None]:
    """Within this, the blocks return their input and do no work."""
    overridden = [vars(block).get("forward") for block in blocks]
    for block in blocks:
        block.forward = pass_through
    try:
        yield
    finally:
        for block, forward in zip(blocks, overridden, strict=True):
            del block.forward
            if forward:
                block.forward = forward
