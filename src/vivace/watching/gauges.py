"""What a training row says beside its losses."""

from typing import Any

from vivace import flops, process
from vivace.choices import Choices
from vivace.evaluation import plain
from vivace.loader import input_size
from vivace.step import Stepper


class Gauges:
    def __init__(self, stepper: Stepper, choices: Choices) -> None:
        self.stepper, probe = stepper, stepper.setup.probe
        self.memory, self.memory_due = 0, -1.0
        trained = sum(p.numel() for p in stepper.parameters) / sum(p.numel() for p in stepper.model.parameters())
        # The backward pass costs two forward ones, for the weights that train.
        work = probe.sample_flops * probe.samples * (1 + 2 * trained) / 3
        self.flops_per_input = work / max(1, int(input_size(probe.batch)))
        self.peak = work and flops.peak(stepper.machine, choices.precision, choices.threads)

    def reset(self, samples: int, seconds: float) -> None:
        self.samples, self.seconds = samples, seconds
        self.stepper.inputs_seen, self.stepper.has_skipped_layers, self.stepper.gradient_norm = 0, False, None

    def read(self, samples: int, seconds: float) -> dict[str, Any]:
        """Rates are over the time since the last reading."""
        stepper, machine, elapsed = self.stepper, self.stepper.machine, max(1e-9, seconds - self.seconds)
        row = {"lr": stepper.optimizer.param_groups[0]["lr"], "samples_per_second": (samples - self.samples) / elapsed}
        if stepper.timeline.tokens_per_sample:
            row["tokens_per_second"] = row["samples_per_second"] * stepper.timeline.tokens_per_sample
        if self.peak and not stepper.has_skipped_layers:
            rate = self.flops_per_input * int(stepper.inputs_seen) / elapsed
            row |= {"flops_per_second": rate * machine.world, "mfu": rate / self.peak}
        if stepper.gradient_norm is not None:
            row["grad_norm"] = plain(stepper.gradient_norm)
        self.reset(samples, seconds)
        if seconds >= self.memory_due:  # asking takes as long as a tiny network's step
            self.memory, self.memory_due = process.memory_in_use(machine.device), seconds + 0.25
        return row | {"memory_bytes": self.memory}
