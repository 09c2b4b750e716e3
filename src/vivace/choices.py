"""What a run chooses for itself. The choices affect rounding, so they are recorded and reused on resuming."""

import math
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from vivace.duration import Timeline
from vivace.machine import Machine
from vivace.options import Options, Precision
from vivace.probe import Probe

# A CPU is fastest when a microbatch's activations are about this large, or when it has this many samples.
CPU_ACTIVATION_BYTES = 256 << 20
CPU_SAMPLES = {"with BatchNorm": 32, "without": 16}
# Compiling takes a few minutes and saves about a fifth of a GPU's time. On a CPU it saves nothing.
SECONDS_THAT_REPAY_COMPILING = 15 * 60


@dataclass(frozen=True)
class Choices:
    precision: Precision
    microbatch: int
    compile: bool
    threads: int


def best_precision(machine: Machine) -> Precision:
    return "bf16" if machine.has_bf16 else "fp16" if machine.device.type == "cuda" else "fp32"


def autocast(device: torch.device, precision: Precision, cache: bool = True) -> AbstractContextManager[object]:
    if precision == "fp32":
        return nullcontext()
    return torch.autocast(device.type, torch.bfloat16 if precision == "bf16" else torch.float16, cache_enabled=cache)


def best_microbatch(probe: Probe, machine: Machine, precision: Precision) -> int:
    on_gpu = machine.device.type == "cuda"
    # Each weight comes with a gradient and up to three more copies, for the optimizer and averaging.
    room = machine.memory * (0.85 if on_gpu else 0.5) - 5 * probe.weight_bytes
    # The probe ran in fp32, and saw no temporaries.
    size = room / (probe.sample_bytes * (1.5 if precision == "fp32" else 1.0))
    has_batch_norm = any(isinstance(layer, _BatchNorm) for layer in probe.model.modules())
    if not on_gpu:
        enough = CPU_SAMPLES["with BatchNorm" if has_batch_norm else "without"]
        size = min(size, max(enough, CPU_ACTIVATION_BYTES / probe.sample_bytes))
    return 2 ** int(math.log2(min(4096, max(2 if has_batch_norm else 1, size))))


def choose(options: Options, machine: Machine, probe: Probe, timeline: Timeline) -> Choices:
    precision = options.precision or best_precision(machine)
    if precision == "fp16" and options.parallel != "ddp":
        precision = "fp32"  # loss scaling does not span shards
    compiled = options.compile
    if compiled is None:
        samples = timeline.steps * timeline.samples_per_step
        suits = machine.device.type == "cuda" and probe.task.compiles
        compiled = suits and samples / probe.nominal_rate() > SECONDS_THAT_REPAY_COMPILING
    return Choices(
        precision,
        options.microbatch or best_microbatch(probe, machine, precision),
        compiled,
        options.threads or min(torch.get_num_threads(), machine.cores),
    )


def reuse(record: Mapping[str, Any], fresh: Choices, options: Options, machine: Machine) -> tuple[Choices, list[str]]:
    """An earlier start's choices, where the user and the hardware allow them, and the names of the others."""
    earlier = Choices(**record["choices"])
    names = [field.name for field in fields(Choices)]
    anew = {name for name in names if getattr(options, name) is not None}
    hardware = machine.describe()
    if record["hardware"]["device"] != hardware["device"]:
        anew.update(names)
    if earlier.precision == "bf16" and not machine.has_bf16:
        anew.add("precision")
    if earlier.precision == "fp16" and options.parallel != "ddp":
        anew.add("precision")
    if hardware["memory_gib"] < 0.9 * record["hardware"]["memory_gib"] and fresh.microbatch < earlier.microbatch:
        anew.add("microbatch")
    if record["hardware"]["cores"] > hardware["cores"] and earlier.threads > machine.cores:
        anew.add("threads")
    chosen = replace(earlier, **{name: getattr(fresh, name) for name in anew})
    if "microbatch_limit" in record and hardware["memory_gib"] <= record["hardware"]["memory_gib"]:
        chosen = replace(chosen, microbatch=min(chosen.microbatch, record["microbatch_limit"]))
    return chosen, [name for name in names if getattr(chosen, name) != getattr(earlier, name)]
