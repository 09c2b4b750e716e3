from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from vivace import functional
from vivace.algorithms.base import Algorithm, Stage
from vivace.errors import check

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True, kw_only=True)
class LocalAttention(Algorithm):
    """Start with heads that look at neighbouring tokens, which a fresh transformer takes hundreds of steps to learn."""

    stage = Stage.LAYERS
    initialises = True
    conflicts = (("alibi", "ALiBi removes the position embedding that it writes to"),)

    layers: int = 4
    """How many of the first layers are aimed, up to 4."""
    sharpness: float = 8.0
    """A head's score for the token that it is aimed at."""
    scale: float = 0.7
    """The length of a token's embedding."""

    def __post_init__(self) -> None:
        check(1 <= self.layers <= 4, "local_attention.layers must be from 1 to 4.")
        check(self.sharpness >= 0 and self.scale > 0, "local_attention's sharpness and scale must be above zero.")

    def model(self, model: nn.Module) -> int:
        return functional.init_local_attention(model, self.layers, self.sharpness, self.scale)
