"""--check: meet everything that a run will meet, in a few steps."""

import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from vivace import checkpoint, files
from vivace.algorithms import Plan
from vivace.choices import Choices
from vivace.evaluation import score
from vivace.loader import training_work
from vivace.meter import Meter
from vivace.options import Options
from vivace.progress import clock_time
from vivace.setup import Setup
from vivace.step import Stepper

POINTS = 200  # where along the run to look for a change of plan


def save_and_reload(stepper: Stepper) -> int:
    """Return the checkpoint's bytes. Each process tries its own part, since they may share no disk."""
    machine, sharded = stepper.machine, stepper.team.sharded
    with tempfile.TemporaryDirectory(prefix="vivace-check-") as folder:
        path = Path(folder, "checkpoint.safetensors")
        checkpoint.save(path, stepper.state_dict())
        if sharded:
            files.read_tensors(path)
        else:
            stepper.load_state_dict(checkpoint.load(path))
        size = torch.tensor(path.stat().st_size)
    return int(machine.sum(size) if sharded or stepper.team.apart else size)


def rehearse(setup: Setup, choices: Choices, options: Options, show: Callable[[str], None]) -> dict[str, Any]:
    timeline, machine, meter = setup.timeline, setup.machine, Meter(setup.machine)
    stepper = Stepper(setup)
    stepper.configure(choices, options.compile_backend)
    # One microbatch a process stands for the whole batch, which can take minutes.
    size = int(min(timeline.samples_per_step, choices.microbatch * machine.world))

    def plan_at(step: int) -> Plan:
        return stepper.plan_at(step / timeline.steps)

    def attempt(step: int) -> float:
        """Seconds a sample."""
        began, stepper.step = time.perf_counter(), step
        where = (setup.data.train, size, setup.recipe, machine)
        (work,) = training_work(*where, choices.microbatch, 0, [step], plan_at)
        # A full run's workers load while the device computes.
        began = began if machine.device.type == "cpu" else time.perf_counter()
        meter.add(step + 1, stepper(work, step / timeline.steps))
        meter.settle()
        return (time.perf_counter() - began) / work.samples

    points = sorted({point * timeline.steps // POINTS for point in range(POINTS)} | {timeline.steps - 1})
    shares = Counter(map(plan_at, points))
    phases = {step for algorithm in setup.recipe.algorithms for step in algorithm.phases(timeline)}
    steps = sorted({*{plan_at(step): step for step in reversed(points)}.values(), *phases} & set(range(timeline.steps)))
    # At a rate of zero: leaping along the schedule could diverge where the real run would not.
    stepper.peak_rates = [0.0] * len(stepper.peak_rates)
    attempt(0)
    costs: dict[Plan, float] = {}
    for step in steps:
        if choices.compile or machine.device.type != "cpu":
            attempt(step)  # compiles, or picks kernels
        costs[plan_at(step)] = min(attempt(step), costs.get(plan_at(step), float("inf")))
    show(f"Tried {len(steps)} of the run's steps, one for each phase.")

    checkpoint_bytes = save_and_reload(stepper)
    with stepper.evaluating() as model:
        score(model, setup.task, setup.data.val, machine, choices.precision, choices.microbatch, 0, most_batches=1)
    show(f"Scored a validation batch. Saved and reloaded a checkpoint of {checkpoint_bytes / 1e6:,.1f} MB.")

    per_sample = sum(costs[plan] * count for plan, count in shares.items()) / len(points)
    seconds = timeline.seconds or per_sample * timeline.samples_per_step * timeline.steps
    show(f"The check passed. The full run should take about {clock_time(seconds)}, not counting evaluation.")
    return {"estimated_seconds": seconds, "steps_tried": steps, "checkpoint_bytes": checkpoint_bytes}
