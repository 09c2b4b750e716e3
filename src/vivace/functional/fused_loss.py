"""An output layer and its cross-entropy in one, for vocabularies whose logits would outweigh the network."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vivace.functional.labels import Labels, SoftLabels, cross_entropy

# How many logits exist at once. A GPU needs larger chunks to keep it busy.
CPU_CHUNK, GPU_CHUNK = 1 << 24, 1 << 28
GPU_ROWS = 128  # A GPU's fast matrix kernels need aligned sizes, and GPT-2's vocabulary is odd.


def aligned(weight: Tensor, bias: Tensor | None, hidden: Tensor) -> tuple[Tensor, Tensor | None]:
    """In the precision of `hidden`, and on a GPU with rows of zeros added."""
    weight, bias = weight.to(hidden.dtype), None if bias is None else bias.to(hidden.dtype)
    if hidden.is_cpu or not (more := -len(weight) % GPU_ROWS):
        return weight, bias
    return F.pad(weight, (0, 0, 0, more)), None if bias is None else F.pad(bias, (0, more))


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    targets: Labels,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    chunk: int | None = None,
) -> tuple[Tensor, Tensor | float]:
    """`cross_entropy(F.linear(hidden, weight, bias), targets)` for hidden (tokens, width), `chunk` rows at a time.

    The products are in the precision of `hidden`. Each chunk's gradients are worked out while its logits exist,
    so nothing is computed twice. There is no second derivative.
    """
    chunk = chunk or max(1, (CPU_CHUNK if hidden.device.type == "cpu" else GPU_CHUNK) // len(weight))
    with torch.autocast(hidden.device.type, enabled=False):
        # Compiled, the plain form keeps only the logits, in the precision of `hidden`, and is the faster one.
        if len(hidden) <= chunk or torch.compiler.is_compiling():
            logits = F.linear(hidden, *aligned(weight, bias, hidden))[:, : len(weight)]
            return cross_entropy(logits, targets, ignore_index)
        soft = SoftLabels.of(targets)
        labels = torch.stack([labels for labels, _ in soft.parts], 1)
        shares = torch.stack([(labels != ignore_index) * share for labels, share in soft.parts], 1).float()
        labels = labels.masked_fill(labels == ignore_index, 0)
        total = Chunked.apply(hidden, weight, bias, labels, shares, soft.smoothing, chunk, torch.is_grad_enabled())
    return total, shares.sum()


class Chunked(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        shares: Tensor,
        smoothing: float,
        chunk: int,
        differentiate: bool,
    ) -> Tensor:
        """Row n has the share `shares[n, i]` of the label `labels[n, i]`."""
        for_hidden, for_weight, for_bias = (differentiate and needed for needed in ctx.needs_input_grad[:3])
        d_hidden = torch.empty_like(hidden) if for_hidden else None
        classes, (weight, bias) = len(weight), aligned(weight, bias, hidden)
        d_weight = torch.zeros_like(weight, dtype=torch.float32) if for_weight else None
        d_bias = weight.new_zeros(len(weight), dtype=torch.float32) if for_bias else None
        mass = shares.sum(1, keepdim=True)
        peaks = shares / mass.clamp(min=1e-12) * (1 - smoothing)
        losses = torch.empty_like(mass)

        for start in range(0, len(hidden), chunk):
            rows = slice(start, start + chunk)
            logits = F.linear(hidden[rows], weight, bias)
            logits[:, classes:] = -math.inf
            log_p = logits.log_softmax(1, dtype=torch.float32)
            del logits
            losses[rows] = -(log_p.gather(1, labels[rows]) * peaks[rows]).sum(1, keepdim=True)
            if smoothing:
                losses[rows] -= smoothing * log_p[:, :classes].mean(1, keepdim=True)
            if not differentiate:
                continue
            # The gradient of a row's logits is its mass times this. The mass is cheaper to apply to the narrow side.
            error = log_p.exp_().scatter_add_(1, labels[rows], -peaks[rows])
            error = (error.sub_(smoothing / classes) if smoothing else error).to(hidden.dtype)
            if d_hidden is not None:
                d_hidden[rows] = (error @ weight) * mass[rows]
            if d_weight is not None:
                weighted = (hidden[rows] * mass[rows]).to(hidden.dtype)
                if hidden.dtype == torch.float32:
                    d_weight.addmm_(error.T, weighted)
                else:
                    d_weight += error.T @ weighted
            if d_bias is not None:
                d_bias += mass[rows, 0].to(hidden.dtype) @ error
            del log_p, error

        ctx.save_for_backward(d_hidden, *(None if part is None else part[:classes] for part in (d_weight, d_bias)))
        return (losses * mass).sum()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        return *(None if part is None else part * scale for part in ctx.saved_tensors), None, None, None, None, None
