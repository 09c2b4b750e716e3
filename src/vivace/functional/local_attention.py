"""Starting a transformer with heads that already look at neighbouring tokens."""

import math
from typing import Any

import torch
from torch import nn

# How far back each of a layer's first heads looks. An encoder looks ahead too.
BEHIND = ((1, 2, 3, 4), (1, 2, 3, 5), (1, 2, 4, 8), (1, 2, 3, 0))
AROUND = ((1, -1, 2, -2), (1, -1, 3, -3), (1, -1, 2, -2), (1, -1, 2, -2))
FASTEST_WAVE = 2.4  # radians a token


@torch.no_grad()
def init_local_attention(model: nn.Module, layers: int = 4, sharpness: float = 8.0, scale: float = 0.7) -> int:
    """Write waves into a slice of the position embedding, and aim up to four heads a layer at fixed offsets.

    A head's query is the waves turned back by its offset and its key is the waves themselves, so its score peaks
    there, at `sharpness`. A token's embedding gets the length `scale`. Only initial values change. It knows
    `models.gpt2` and `models.bert`, and returns how many layers it aimed.
    """
    is_encoder = hasattr(model, "encoder")
    body: Any = getattr(model, "encoder", model)
    if not isinstance(getattr(body, "positions", None), nn.Embedding):
        return 0
    (context, width), heads = body.positions.weight.shape, body.blocks[0].attention.heads
    head_width = width // heads
    waves = min(head_width, width // 4) // 2
    rates = torch.logspace(math.log10(FASTEST_WAVE), math.log10(min(1, 4 / context)), waves)
    angles, std = torch.arange(context)[:, None] * rates, scale / math.sqrt(width)
    body.tokens.weight.normal_(std=std)[:, : 2 * waves] = 0
    body.positions.weight.zero_()[:, : 2 * waves] = torch.cat([angles.cos(), angles.sin()], 1) * std * math.sqrt(2)
    if is_encoder:
        body.segments.weight.zero_()

    gain = math.sqrt(sharpness * math.sqrt(head_width) / (2 * waves))  # each wave has a squared length of 2 when normed
    aimed = list(zip(body.blocks[:layers], AROUND if is_encoder else BEHIND, strict=False))
    for block, offsets in aimed:
        queries, keys, _ = block.attention.qkv.weight.view(3, heads, head_width, width)[..., : 2 * waves, : 2 * waves]
        for query, key, offset in zip(queries, keys, offsets, strict=False):
            cos, sin = (rates * offset).cos().diag(), (rates * offset).sin().diag()
            query += gain * torch.cat([torch.cat([cos, sin], 1), torch.cat([-sin, cos], 1)])
            key += gain * torch.eye(2 * waves)
    return len(aimed)
