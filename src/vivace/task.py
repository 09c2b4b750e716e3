"""A task joins a network to its data: the forward pass, the loss and the metrics."""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor, nn

from vivace.source import Batch

if TYPE_CHECKING:
    from torchmetrics import Metric


class Loss(NamedTuple):
    """A sum with its count of samples, tokens or pixels. The trainer divides, once it has the whole batch."""

    total: Tensor
    samples: Tensor | float
    # Other means to log while training, each as (sum, count). Every batch must give the same names.
    logged: Mapping[str, tuple[Tensor, Tensor | float]] = MappingProxyType({})


class Task(nn.Module):
    """Override `loss`, and whatever else differs. Buffers move to the device; parameters belong in the model."""

    # The metric that picks the best checkpoint.
    monitor = "loss"
    higher_is_better = False
    # Whether some trainable parameters may get no gradient in a step, which DDP must be told.
    skips_parameters = False
    # Whether batches repeat a few shapes, so that a GPU should pick kernels for each and a long run should compile.
    compiles = True
    # Whether a compiled run should compile `loss` too, because it is a large part of the step.
    compiles_loss = False

    def forward(self, model: nn.Module, batch: Batch) -> Any:
        """Call the model itself, not its methods: it may be wrapped for compiling or for several devices."""
        return model(batch["inputs"])

    def loss(self, outputs: Any, batch: Batch) -> Loss:
        """Also called for validation, when `self.training` is false. A count of 0 there reports no loss."""
        raise NotImplementedError

    def metrics(self) -> dict[str, Metric]:
        """Fresh torchmetrics for one evaluation."""
        return {}

    def update(self, metrics: Mapping[str, Metric], outputs: Any, batch: Batch) -> None:
        for metric in metrics.values():
            metric.update(outputs, batch["targets"])

    def summarize(self, values: dict[str, Any]) -> dict[str, Any]:
        """From the computed metrics and "loss" to what is reported: numbers, and tables under other names."""
        return values
