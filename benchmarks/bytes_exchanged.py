"""The bytes that each process sends in a step, as a multiple of the weights' bytes.

    torchrun --standalone --nproc-per-node 2 benchmarks/bytes_exchanged.py

They are counted on the loopback interface, so nothing else should use it. Figures go to results/bytes_exchanged.json.
"""

import json
from pathlib import Path

import psutil
import torch

import vivace
from models import gpt2
from vivace.machine import find_machine
from vivace.tasks import CausalLM

CASES = {
    "ddp": {},
    "ddp, compressed": {"compress_gradients": True},
    "ddp, averaging every 8 steps": {"average_every": "8ba", "average_after": "0ba"},
    "fsdp": {"parallel": "fsdp"},
    "fsdp, compressed": {"parallel": "fsdp", "compress_gradients": True},
}
FIRST, LAST = 2, 10


class Counting(vivace.Callback):
    def __init__(self) -> None:
        self.sent: dict[int, int] = {}

    def on_step(self, step: int, progress: float) -> None:
        self.sent[step] = psutil.net_io_counters(pernic=True)["lo"].bytes_sent


def main() -> None:
    machine, result = find_machine("cpu"), {}
    tokens = torch.arange(64 * 9).view(64, 9) % 256
    rows = torch.utils.data.TensorDataset(tokens, tokens)
    recipe = vivace.Recipe(duration=f"{LAST + 1}ba", batch_size=machine.world)
    for name, options in CASES.items():
        model, counting = gpt2.GPT2(gpt2.SIZES["nano"]), Counting()
        weights = sum(p.nbytes for p in model.parameters())
        parts = {"model": model, "task": CausalLM(), "callbacks": [counting]}
        how = {"smoke": True, "quiet": True, "device": "cpu", "precision": "fp32", "eval_every": "99ba"}
        vivace.Trainer(recipe, vivace.Data(rows, rows), **parts, **how, **options).fit()
        if machine.rank == 0:
            sent = (counting.sent[LAST] - counting.sent[FIRST]) / (LAST - FIRST) / machine.world
            result[name] = round(sent / weights, 2)
    if machine.rank == 0:
        text = json.dumps({"processes": machine.world, "times_the_weights": result}, indent=1)
        print(text)
        (Path(__file__).parent / "results" / "bytes_exchanged.json").write_text(text + "\n")


if __name__ == "__main__":
    main()
