from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from vivace import functional
from vivace.algorithms.base import Algorithm, Context, Plan, Stage
from vivace.duration import Timeline
from vivace.errors import VivaceError, check

if TYPE_CHECKING:
    from vivace.source import Batch


@dataclass(frozen=True, kw_only=True)
class ProgressiveResizing(Algorithm):
    """Start on small pictures and grow them to full size (fast.ai)."""

    stage = Stage.RESIZE

    initial_scale: float = 0.5
    delay_fraction: float = 0.5
    """The share of the run spent at the initial scale."""
    finetune_fraction: float = 0.2
    """The share of the run spent at full size."""
    size_increment: int = 4
    """Sizes below the full one are multiples of this."""
    min_size: int = 0
    """Pictures are never made smaller than this."""
    mode: Literal["resize", "crop"] = "resize"
    """Shrink the whole picture, or take a random window of it at full scale."""

    def __post_init__(self) -> None:
        check(0 < self.initial_scale <= 1, "progressive_resizing.initial_scale must be above 0 and at most 1.")
        check(self.size_increment >= 1, "progressive_resizing.size_increment must be at least 1.")
        check(
            0 <= self.delay_fraction <= 1 - self.finetune_fraction + 1e-9 and self.finetune_fraction >= 0,
            "progressive_resizing's delay_fraction and finetune_fraction must be shares that add up to at most 1.",
        )

    def width(self, full: int, progress: float) -> int:
        ramp = (self.initial_scale, self.delay_fraction, self.finetune_fraction, self.size_increment)
        return max(min(self.min_size, full), functional.progressive_size(full, progress, *ramp))

    def plan(self, plan: Plan, progress: float, timeline: Timeline) -> Plan:
        if plan.size is None:
            raise VivaceError("progressive_resizing needs pictures of one size: --remove progressive_resizing.")
        return plan._replace(size=self.width(plan.size, progress)) if self.mode == "resize" else plan

    def batch(self, batch: Batch, context: Context) -> Batch:
        width = context.plan.size
        assert width
        if self.mode == "crop":
            width = self.width(width, context.progress)
            inputs, targets = functional.crop_batch(batch["inputs"], batch["targets"], width, context.rng())
        else:  # our own loaders have already decoded at this size, which leaves nothing to do
            inputs, targets = functional.resize_batch(batch["inputs"], batch["targets"], width)
        context.report[f"batches at {width} px"] += 1
        return batch | {"inputs": inputs, "targets": targets}
