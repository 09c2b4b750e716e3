"""Scaled dot-product attention: torch's fused kernel, except where a CPU trains faster without it."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

MOST_KEYS = 1024  # Beyond this, keeping every weight would take more memory than the rest of a layer.


def attend(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None, dropout: float = 0.0, causal: bool = False
) -> Tensor:
    """For (N, heads, length, size). `bias` is added to the scores, and is not for use with `causal`."""
    # On a CPU, torch has no fused kernel with dropout, and its bf16 kernel's backward pass is slow.
    is_slow = dropout or (q.dtype == torch.bfloat16 and q.requires_grad and k.shape[2] <= MOST_KEYS)
    if not is_slow or q.device.type != "cpu" or torch.compiler.is_compiling():
        return F.scaled_dot_product_attention(q, k, v, bias, dropout, is_causal=causal)
    scores = (q * q.shape[-1] ** -0.5) @ k.mT
    bias = q.new_full(scores.shape[2:], -math.inf).triu(1) if causal else bias
    weights = (scores if bias is None else scores.add_(bias)).softmax(-1)
    if not dropout:
        return weights @ v
    # torch's random draws cost more than the attention itself. Here each 64-bit draw serves four weights.
    draws = torch.empty(-(-weights.numel() // 4), dtype=torch.int64).random_(-(2**63), None).view(torch.int16)
    kept = draws[: weights.numel()].view_as(weights).ge_(int(dropout * 2**16) - 2**15).to(weights.dtype)
    return (weights * kept) @ v / (1 - dropout)
