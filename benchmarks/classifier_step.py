"""A training step of ResNet-50, EfficientNet-B0 and ViT-S/16, beside timm's and torchvision's.

    python benchmarks/classifier_step.py [--models resnet50] [--size 224] [--batch 8] [--rounds 6] [--device cuda]

A step is forward, loss, backward and fused SGD, in fp32 on a CPU and bf16 on a GPU. Every library gets channels-last
tensors, the trainer's allocator setting, and the same dropout. They take turns, in an order that rotates, and the
ratio is the median over the rounds of our time over the peer's. The figures are merged into
results/classifier_step.json.
"""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import timm
import torch
import torch.nn.functional as F
import torchvision
import tyro
from torch import nn

from benchmarks.running import merge_case
from models import efficientnet, resnet, vit
from vivace import process


def contenders(size: int) -> dict[str, dict[str, Callable[[], nn.Module]]]:
    return {
        "resnet50": {
            "vivace": resnet.resnet50,
            "timm": partial(timm.create_model, "resnet50", zero_init_last=False),
            "torchvision": torchvision.models.resnet50,
        },
        "efficientnet_b0": {
            "vivace": efficientnet.efficientnet_b0,
            "timm": partial(timm.create_model, "efficientnet_b0", drop_rate=0.2, drop_path_rate=0.2),
            "torchvision": torchvision.models.efficientnet_b0,
        },
        "vit_small_patch16": {
            "vivace": partial(vit.vit_small_patch16, image_size=size),
            "timm": partial(timm.create_model, "vit_small_patch16_224", img_size=size),
            "torchvision": partial(torchvision.models.VisionTransformer, size, 16, 12, 6, 384, 1536),
        },
    }


def timed_step(model: nn.Module, batch: int, size: int, device: str) -> Callable[[], float]:
    model.to(device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
    optimizer = torch.optim.SGD(model.parameters(), 1e-4, momentum=0.9, fused=True)
    pictures = torch.randn(batch, size, size, 3, device=device).permute(0, 3, 1, 2)
    labels = torch.randint(1000, (batch,), device=device)

    def step() -> float:
        start = time.perf_counter()
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = F.cross_entropy(model(pictures), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()  # waits for a GPU
        return time.perf_counter() - start

    return step


def race(steps: dict[str, Callable[[], float]], rounds: int) -> dict[str, Any]:
    names = list(steps)
    seconds: dict[str, list[float]] = {name: [] for name in names}
    for name in names:
        steps[name]()
    for turn in range(rounds):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            seconds[name].append(steps[name]())
    ratios = {
        name: [ours / theirs for ours, theirs in zip(seconds["vivace"], seconds[name], strict=True)]
        for name in names[1:]
    }
    return {
        "rounds": rounds,
        "step_seconds": {name: round(statistics.median(values), 4) for name, values in seconds.items()},
        "ratio": {name: round(statistics.median(values), 3) for name, values in ratios.items()},
        "ratio_range": {name: [round(min(values), 3), round(max(values), 3)] for name, values in ratios.items()},
    }


def main(
    models: tuple[str, ...] = ("resnet50", "efficientnet_b0", "vit_small_patch16"),
    size: tuple[int, ...] = (64, 224),
    batch: int = 8,
    rounds: int = 6,
    device: Literal["cpu", "cuda"] = "cpu",
) -> None:
    torch.manual_seed(0)
    for model in models:
        for side in size:
            steps = {name: timed_step(make(), batch, side, device) for name, make in contenders(side)[model].items()}
            with process.tuned(torch.get_num_threads()):
                figures = race(steps, rounds)
            case = f"{model}, {batch} pictures of {side} pixels"
            print(case, figures, flush=True)

            merge_case("classifier_step", device, ("torch", "timm", "torchvision"), case, figures)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
