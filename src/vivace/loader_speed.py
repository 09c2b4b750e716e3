"""--time-loader: how fast the data arrives when no network has to be trained."""

import time
from collections.abc import Callable
from contextlib import closing
from typing import Any

from vivace.choices import Choices
from vivace.flops import finish_work
from vivace.loader import training_work
from vivace.options import Options
from vivace.setup import Setup
from vivace.step import Stepper

SECONDS = 10.0
POINTS = 10  # along the run, which the steps take their plans from in turn


def time_loader(setup: Setup, choices: Choices, options: Options, show: Callable[[str], None]) -> dict[str, Any]:
    """Read, augment, move and normalise the run's batches for some seconds, or to its end if that comes sooner."""
    stepper, source, machine, recipe = Stepper(setup), setup.data.train, setup.machine, setup.recipe
    # One microbatch a process stands for the whole batch, which can take minutes.
    size = int(min(setup.timeline.samples_per_step, choices.microbatch * machine.world))
    steps = range(1 + max(POINTS, int(setup.timeline.steps * setup.timeline.samples_per_step / size)))
    plans = [stepper.plan_at((point + 0.5) / POINTS) for point in range(POINTS)]
    how = (choices.microbatch, options.workers, steps, lambda step: plans[step % POINTS])
    with closing(training_work(source, size, recipe, machine, *how)) as loader:
        next(loader)  # starts the workers
        began, samples, seconds = time.perf_counter(), 0, 0.0
        for work in loader:
            for batch in work.batches:
                source.finish(dict(batch))
            finish_work(machine.device)
            samples, (seconds,) = samples + work.samples, machine.largest(time.perf_counter() - began)
            if seconds >= SECONDS:
                break
    show(f"The loader alone gives {samples / seconds:,.1f} samples/s: {samples:,} in {seconds:.2f} s.")
    return {"samples_per_second": samples / seconds, "samples": samples, "seconds": seconds}
