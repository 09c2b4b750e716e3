from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from vivace import functional
from vivace.algorithms.base import Algorithm, Context, Stage
from vivace.errors import check

if TYPE_CHECKING:
    from torch import nn

    from vivace.source import Batch

PIXELS = 1 << 18  # enough to estimate a patch's covariance


@dataclass(frozen=True, kw_only=True)
class Whitening(Algorithm):
    """Start the first convolution as a whitening of the training pictures' patches (Page 2019)."""

    stage = Stage.LAYERS
    initialises = True
    conflicts = tuple((name, "the filters would be rescaled") for name in ("weight_norm", "weight_standardization"))

    eps: float = 0.01
    """Added to each component's variance, which limits how much faint ones are amplified."""

    def __post_init__(self) -> None:
        check(self.eps > 0, "whitening.eps must be above zero.")

    def suits(self, model: nn.Module, batch: Batch) -> bool:
        layer = functional.first_convolution(model)
        return layer is not None and getattr(batch.get("inputs"), "shape", ())[1:2] == (layer.in_channels,)

    def start(self, context: Context) -> None:
        import numpy as np

        from vivace import shards
        from vivace.source import Request

        source, layer = context.setup.data.train, functional.first_convolution(context.model)
        side = source.plan.size
        check(
            side and self.suits(context.model, context.setup.probe.batch),
            "whitening needs pictures of one size, and a first convolution that reads them: --remove whitening.",
        )
        assert layer and side
        indices = context.rng().permutation(np.arange(len(source)))[: max(16, PIXELS // side**2)]
        pictures = source.finish(source.fetch(Request(indices, source.plan, train=True)))["inputs"]
        filters, weight = functional.whitening_filters(layer, pictures, self.eps), shards.whole(layer.weight).detach()
        weight = weight.clone()
        weight[: len(filters)] = filters.to(weight.device)
        shards.assign(layer.weight, weight)
        context.report["filters"] = len(filters)
