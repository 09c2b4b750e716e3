from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from vivace import functional
from vivace.algorithms.base import Algorithm, Context, Plan, Stage
from vivace.duration import EPSILON, Timeline
from vivace.errors import check

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True, kw_only=True)
class ProgressiveDepth(Algorithm):
    """Train a shallow network first, and let its other residual blocks join in two halves (after Gong et al. 2019)."""

    stage = Stage.LAYERS
    initialises = True
    skips_parameters = True

    half: float = 0.4
    """The share of the run after which half of the skipped blocks join."""
    full: float = 0.6
    """The share of the run after which all take part."""
    most_steps: int = 2000
    """All take part by this step at the latest: a long run needs its depth sooner."""
    gain: float = 0.3
    """The last layer of a skipped block starts at this multiple of its usual weights."""
    first: Literal["alternate", "last"] = "alternate"
    """Which blocks join first: every second one, or the last ones, which in a ResNet hold most of the weights."""
    initial: float = 0.0
    """The share of the blocks that take part from the start."""

    def __post_init__(self) -> None:
        check(0 <= self.half <= self.full < 1, "progressive_depth needs 0 <= half <= full < 1.")
        check(0 <= self.initial <= 0.5, "progressive_depth.initial must be from 0 to 0.5.")
        check(self.most_steps >= 1 and self.gain >= 0, "progressive_depth's most_steps and gain must be above zero.")

    def model(self, model: nn.Module) -> int:
        blocks = functional.skippable_blocks(model)
        functional.init_near_identity(blocks, self.gain)
        return len(blocks)

    def start(self, context: Context) -> None:
        context.cache["blocks"] = functional.skippable_blocks(context.model, self.first == "last")

    def plan(self, plan: Plan, progress: float, timeline: Timeline) -> Plan:
        # The last step always has every block, however short the run.
        latest = min(self.most_steps, timeline.steps - 1) / timeline.steps
        passed = progress * max(1, self.full / max(latest, EPSILON)) + EPSILON
        if passed >= self.full or not latest:
            return plan._replace(depth=1.0)
        return plan._replace(depth=0.5 if passed >= self.half else self.initial)

    def gradients(self, compute: Callable[[], None], context: Context) -> None:
        blocks = context.cache["blocks"]
        skipped = blocks[round(context.plan.depth * len(blocks)) :]
        context.report["blocks skipped"] += len(skipped)
        with functional.skipping(skipped):
            compute()
