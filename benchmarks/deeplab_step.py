"""A training step of DeepLab beside torchvision's DeepLabV3.

    python benchmarks/deeplab_step.py [--cases small large] [--device cuda]

A step is forward, cross-entropy, backward and fused SGD, in fp32 on a CPU and bf16 on a GPU, without compiling.
Every network has a ResNet-50 at stride 8, a head of 256 channels (the only size that torchvision has), no
auxiliary head, channels-last weights and the trainer's allocator setting. Each time is the best of steps taken in
turn, after one to warm up. The figures are merged into results/deeplab_step.json.
"""

import timeit
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
import tyro
from torchvision.models.segmentation import deeplabv3_resnet50

from benchmarks.running import merge_case
from models.deeplab import deeplabv3
from vivace import process
from vivace.machine import find_machine
from vivace.tasks.segmentation import Segmentation

NETWORKS = ("torchvision", "v3", "v3+")


class Case(NamedTuple):
    pictures: int
    side: int
    classes: int
    timed_steps: int


CASES = {"small": Case(2, 128, 11, 3), "large": Case(2, 320, 150, 2), "ade20k": Case(16, 512, 150, 10)}


def make_step(network: str, case: Case, device: torch.device) -> Callable[[], None]:
    if network == "torchvision":
        model = deeplabv3_resnet50(weights_backbone=None, num_classes=case.classes)
    else:
        model = deeplabv3(case.classes, backbone="resnet50", width=256, plus=network == "v3+")
    model.to(device, memory_format=torch.channels_last)
    optimizer, task = torch.optim.SGD(model.parameters(), 1e-3, 0.9, fused=True), Segmentation(case.classes)
    pictures = torch.randn(case.pictures, case.side, case.side, 3, device=device).permute(0, 3, 1, 2)
    batch = {"inputs": pictures, "targets": torch.randint_like(pictures[:, 0].contiguous(), case.classes).long()}

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            if network == "torchvision":
                loss = F.cross_entropy(model(pictures)["out"], batch["targets"])
            else:
                total, pixels, _ = task.loss(task(model, batch), batch)
                loss = total / pixels
        loss.backward()
        optimizer.step()
        loss.item()  # waits for the device

    return step


def main(cases: tuple[str, ...] = ("small", "large"), device: str = "cpu") -> None:
    machine = find_machine(device)
    for name in cases:
        with process.tuned(machine.cores):
            steps = {network: make_step(network, CASES[name], machine.device) for network in NETWORKS}
            rounds = [[timeit.timeit(s, number=1) for s in steps.values()] for _ in range(1 + CASES[name].timed_steps)]
        seconds = dict(zip(NETWORKS, (round(min(times), 4) for times in zip(*rounds[1:], strict=True)), strict=True))
        speed = {network: round(seconds["torchvision"] / seconds[network], 2) for network in NETWORKS[1:]}
        figures = {**CASES[name]._asdict(), "seconds": seconds, "times_as_fast": speed}
        print(name, figures, flush=True)
        merge_case("deeplab_step", device, ("torch", "torchvision"), name, figures)


if __name__ == "__main__":
    tyro.cli(main)
