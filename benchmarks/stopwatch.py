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

    def now(self) -> Any:
        if not self.on_gpu:
            return time.perf_counter()
        (event := torch.cuda.Event(enable_timing=True)).record()
        return event

    def on_start(self, *details: Any) -> None:
        self.start = self.now()

    def on_step(self, step: int, progress: float) -> None:
        self.marks.append(self.now())
        if self.skips_scoring and progress == 1:
            raise InterruptedError

    def for_composer(self) -> Any:
        import composer

        watch = self

        class Marks(composer.Callback):
            def fit_start(self, state: Any, logger: Any) -> None:
                watch.on_start()

            def batch_end(self, state: Any, logger: Any) -> None:
                watch.on_step(0, 0)

        return Marks()

    def between(self, first: Any, last: Any) -> float:
        if not self.on_gpu:
            return last - first
        last.synchronize()
        return first.elapsed_time(last) / 1000

    def steps(self) -> list[float]:
        """The seconds of each step but the first."""
        return [self.between(*pair) for pair in itertools.pairwise(self.marks)]

    def whole(self) -> float:
        """The seconds from before the loader starts to the end of the last step."""
        return self.between(self.start, self.marks[-1])
