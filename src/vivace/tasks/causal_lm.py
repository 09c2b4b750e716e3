"""Predicting each token from those before it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from vivace.functional.fused_loss import linear_cross_entropy
from vivace.functional.labels import Labels, SoftLabels, cross_entropy
from vivace.source import Batch
from vivace.task import Loss, Task

if TYPE_CHECKING:
    from torchmetrics import Metric

IGNORE = -100


def next_tokens(targets: Labels) -> Labels:
    """The labels from the second position on, as one flat list."""
    if isinstance(targets, SoftLabels):
        return replace(targets, parts=tuple((labels[:, 1:].flatten(), share) for labels, share in targets.parts))
    return targets[:, 1:].flatten()


class CausalLM(Task):
    """Reports the loss in nats a token, and the perplexity.

    "inputs" and "targets" are the same tokens (N, L), not shifted: a row gives L - 1 predictions. Padding goes on
    the right, where no real token can see it, and is -100 in "targets".

    The model returns logits, or an object with `.logits` as transformers' do. With `fused`, it is called with
    `project=False` and returns its final states and output matrix instead.
    """

    def __init__(self, fused: bool = False) -> None:
        super().__init__()
        self.fused = self.compiles_loss = fused

    def forward(self, model: nn.Module, batch: Batch) -> Tensor | tuple[Tensor, Tensor]:
        inputs = batch["inputs"][:, :-1]
        if not self.fused:
            outputs = model(inputs)
            return getattr(outputs, "logits", outputs)
        hidden, weight = model(inputs, project=False)
        device = hidden.device.type
        return hidden.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else hidden, weight

    def loss(self, outputs: Tensor | tuple[Tensor, Tensor], batch: Batch) -> Loss:
        targets = next_tokens(batch["targets"])
        if isinstance(outputs, Tensor):
            return Loss(*cross_entropy(outputs.flatten(0, 1), targets, IGNORE))
        hidden, weight = outputs
        return Loss(*linear_cross_entropy(hidden.flatten(0, 1), weight, targets, ignore_index=IGNORE))

    def summarize(self, values: dict[str, Any]) -> dict[str, Any]:
        return {**values, "perplexity": math.exp(min(float(values["loss"]), 700))}


class CharacterLM(CausalLM):
    """For byte tokens. It also reports bits per character, where one character may be several bytes."""

    def metrics(self) -> dict[str, Metric]:
        from torchmetrics.aggregation import SumMetric

        return {name: SumMetric() for name in ("bytes", "characters")}

    def update(self, metrics: Mapping[str, Metric], outputs: Any, batch: Batch) -> None:
        targets = batch["targets"][:, 1:]
        scored = targets != IGNORE
        metrics["bytes"].update(scored.sum())
        metrics["characters"].update((scored & (targets >> 6 != 0b10)).sum())  # 10xxxxxx continues a character

    def summarize(self, values: dict[str, Any]) -> dict[str, Any]:
        bytes_per_character = float(values.pop("bytes")) / max(1.0, float(values.pop("characters")))
        bits = float(values["loss"]) / math.log(2) * bytes_per_character
        return {"bits_per_character": bits, **super().summarize(values)}
