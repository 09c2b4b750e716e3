"""vivace benchmark: the time of a network's forward and backward pass."""

import importlib
import statistics
import time
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from vivace import flops, lookup, process, randomness, winograd
from vivace.choices import autocast, best_precision
from vivace.errors import VivaceError, check
from vivace.inspecting.layers import layer_times
from vivace.loader import to_device
from vivace.machine import Machine, pick_device
from vivace.memory import ran_out
from vivace.options import Options, Precision
from vivace.setup import place

FEWEST_STEPS, MOST_STEPS, SECONDS = 3, 50, 5


def benchmark(
    model: str,
    *,
    size: str | None = None,
    batch_size: int | None = None,
    image_size: int | None = None,
    length: int | None = None,
    layers: bool = False,
    depth: int = 2,
    device: str | None = None,
    precision: Precision | None = None,
    compile: bool = False,
) -> dict[str, Any]:
    """The median step of a fresh network on random inputs, set up as for training. The flags are the keywords."""
    for name, value in {"batch-size": batch_size, "image-size": image_size, "length": length, "depth": depth}.items():
        check(value is None or 1 <= value <= 1 << 16, f"--{name} must be from 1 to 65,536, not {value}.")
    check(not (layers and compile), "Compiling fuses layers, so they cannot be timed apart. Leave one of the two out.")
    machine = Machine(pick_device(device))
    precision, threads = precision or best_precision(machine), min(torch.get_num_threads(), machine.cores)
    lookup.zoo()  # names a clash with the user's own `recipes`
    with randomness.undisturbed():
        specimen = importlib.import_module("recipes._specimens").specimen(model, size, image_size, length)
        batch_size = batch_size or specimen.batch_size * (8 if machine.device.type == "cuda" else 1)
        arguments = to_device(specimen.arguments(batch_size), machine.device)
    network = place(specimen.model, machine, Options()).train()
    runner: Any = torch.compile(network) if compile else network
    wide_layers = winograd.candidates(network, machine.device, precision, compile)

    def forward(runner: Any = runner) -> Any:
        with autocast(machine.device, precision):
            return sum(output.float().mean() for output in tree_leaves(runner(*arguments)))

    def step() -> tuple[float, float]:
        network.zero_grad()
        began = time.perf_counter()
        with winograd.used_by(wide_layers):
            loss = forward()
        flops.finish_work(machine.device)
        turned = time.perf_counter()
        loss.backward()
        flops.finish_work(machine.device)
        return turned - began, time.perf_counter() - turned

    with process.tuned(threads, same_shapes=True):
        try:
            step()  # picks kernels, and faults memory in
        except (RuntimeError, ValueError, MemoryError) as error:
            advice = "Lower --batch-size." if ran_out(error) else "Check --batch-size and --image-size."
            raise VivaceError(f"{model} cannot take this batch ({str(error)[:200]}). {advice}") from error
        steps: list[tuple[float, float]] = []
        while len(steps) < FEWEST_STEPS or (len(steps) < MOST_STEPS and sum(map(sum, steps)) < SECONDS):
            steps.append(step())
        peak_memory = process.peak_memory(machine.device)
        seconds, work = statistics.median(map(sum, steps)), 3 * flops.count(lambda: forward(network))
        return {
            "model": model,
            "parameters": sum(p.numel() for p in network.parameters()),
            "input": [batch_size, *arguments[0][0].shape],
            "hardware": machine.describe(),
            "precision": precision,
            "steps": len(steps),
            "forward_seconds": statistics.median(pair[0] for pair in steps),
            "backward_seconds": statistics.median(pair[1] for pair in steps),
            "samples_per_second": batch_size / seconds,
            "flops_per_second": work / seconds,
            "mfu": work / seconds / flops.peak(machine, precision, threads),
            "peak_memory_bytes": peak_memory,
            "layers": layer_times(network, step, depth, machine.device) if layers else [],
        }


def describe(result: dict[str, Any]) -> str:
    hardware, layers = result["hardware"], result["layers"]
    width = max((len(layer["name"]) + len(layer["kind"]) + 2 for layer in layers), default=0)
    total = sum(layer["forward_seconds"] + layer["backward_seconds"] for layer in layers)
    lines = [f"{'Layer':{width}}  Forward ms  Backward ms   Share"] * bool(layers)
    for layer in layers:
        title, times = f"{layer['name']}  {layer['kind']}", (layer["forward_seconds"], layer["backward_seconds"])
        lines.append(f"{title:{width}}  {1000 * times[0]:10,.2f}  {1000 * times[1]:11,.2f}  {sum(times) / total:6.1%}")
    return "\n".join(
        [
            *lines,
            f"{result['model']}: {result['parameters']:,} parameters, input {' x '.join(map(str, result['input']))}, "
            f"on {hardware['gpu'] or hardware['cpu']} in {result['precision']}",
            f"Forward {1000 * result['forward_seconds']:,.1f} ms, backward {1000 * result['backward_seconds']:,.1f} ms "
            f"(medians of {result['steps']} steps): {result['samples_per_second']:,.1f} samples/s, "
            f"{result['flops_per_second'] / 1e9:,.0f} GFLOP/s, {result['mfu']:.0%} of the device's peak, "
            f"{result['peak_memory_bytes'] / 1e9:.1f} GB at most",
        ]
    )
