"""Timing the steps of a run, in Vivace or in Composer."""

import itertools
import time
from typing import Any

import torch

import vivace


class Stopwatch(vivace.Callback):
    """`on_gpu` times by events on the device. `skips_scoring` raises InterruptedError after the last step."""

    def __init__(self, on_gpu: bool = False, skips_scoring: bool = False) -> None:
        self.on_gpu, self.skips_scoring = on_gpu, skips_scoring
        self.marks: list[Any] = []

    def on_step(self, step: int, progress: float) -> None:
        if self.on_gpu:
            self.marks.append(torch.cuda.Event(enable_timing=True))
            self.marks[-1].record()
        else:
            self.marks.append(time.perf_counter())
        if self.skips_scoring and progress == 1:
            raise InterruptedError

    def for_composer(self) -> Any:
        import composer

        mark = self.on_step

        class Marks(composer.Callback):
            def batch_end(self, state: Any, logger: Any) -> None:
                mark(0, 0)

        return Marks()

    def steps(self) -> list[float]:
        """The seconds of each step but the first."""
        if self.on_gpu:
            torch.cuda.synchronize()
        return [a.elapsed_time(b) / 1000 if self.on_gpu else b - a for a, b in itertools.pairwise(self.marks)]
