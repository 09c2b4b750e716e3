"""How near training comes to this machine's limits: python -m benchmarks.limits [ROW...]

arithmetic  FLOPs a second while ResNet-50 trains, over the best rate of a lone 3x3 convolution
90, 94      the time for CIFAR-10 to reach that accuracy, with one seed and no test-time augmentation
"""

import statistics
import sys
import tempfile
from dataclasses import replace
from typing import Any

import torch

import vivace
from benchmarks import running, sources
from benchmarks.rows import ROWS
from benchmarks.stopwatch import Stopwatch
from vivace import flops, lookup, process
from vivace.machine import find_machine

# Runs are tried in this order until one reaches the accuracy.
ATTEMPTS = {
    "90": tuple(f"speedrun94 --duration {epochs}ep" for epochs in (3, 4, 6)),
    "94": ("speedrun94",),
}


def convolution_peak() -> float:
    machine = find_machine("cpu")
    dtype = torch.bfloat16 if machine.has_bf16 else torch.float32
    with process.tuned(machine.cores):
        return max(
            flops.convolution_rate(machine.device, dtype, 32, *shape) for shape in ((64, 56), (128, 28), (256, 14))
        )


def arithmetic() -> dict[str, Any]:
    found: dict[str, Any] = {"peak_flops": convolution_peak()}
    for name, data, batch, steps in (
        ("resnet20_cifar10", "cifar10", 128, 24),
        ("resnet50_imagenet", "imagenette", 32, 4),
    ):
        recipe = replace(lookup.find(name), duration=f"{steps}ba", batch_size=batch, lr=1e-3)
        watch = Stopwatch(skips_scoring=True)
        with tempfile.TemporaryDirectory() as out:
            trainer = vivace.Trainer(recipe, sources.find(data), callbacks=[watch], out=out, device="cpu", quiet=True)
            try:
                trainer.fit()
            except InterruptedError:
                with flops.counter() as counter:
                    trainer.model(torch.randn(2, 3, recipe.train_size, recipe.train_size)).sum().backward()
        rate = counter.get_total_flops() / 2 * batch / statistics.median(watch.steps())
        found[name] = {"flops": rate, "share_of_peak": rate / found["peak_flops"]}
    return found | {"hardware": find_machine("cpu").describe(), "versions": {"torch": torch.__version__}}


def time_to(percent: str) -> dict[str, Any]:
    runs = []
    for words in ATTEMPTS[percent]:
        out = sources.WORK / "limits" / running.folder_name(words)
        result = running.train(ROWS["cifar"], words, ["--data", str(sources.find("cifar10"))], out)
        assert result
        runs.append({"command": words, "accuracy": running.quality(result), "seconds": result["train_seconds"]})
        if 100 * runs[-1]["accuracy"] >= float(percent):
            break
    return {"runs": runs, **running.about(out)}


if __name__ == "__main__":
    for row in sys.argv[1:] or ("arithmetic", *ATTEMPTS):
        found = arithmetic() if row == "arithmetic" else time_to(row)
        running.save("limits", f"{row}-{found['hardware']['cpu_capability'].lower()}", found)
        print(row, found)
