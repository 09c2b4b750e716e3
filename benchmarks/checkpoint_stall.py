"""How long saving a checkpoint holds up GPT-2 125M's training, here and in Composer.

    python benchmarks/checkpoint_stall.py --peer-python .venv-peers/bin/python

Both train the same network with fused AdamW on one short row, so that a step is brief and the saves stand out. A
stall is the time that all steps from a save to the next one took, less as many median steps. That counts what a
background writer takes from the steps that run beside it. Figures go to results/checkpoint_stall.json.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from contextlib import suppress
from importlib.metadata import version
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from models import gpt2

PERIOD, SAVES = 9, 5
STEPS = PERIOD * (SAVES + 1)
ROWS = torch.randint(50_000, (2 * STEPS, 9))
calls: list[float] = []


class Enough(Exception):
    pass


def network() -> gpt2.GPT2:
    def note(*_: object) -> None:
        calls.append(time.perf_counter())
        if len(calls) == STEPS:
            raise Enough

    model = gpt2.GPT2(gpt2.SIZES["125m"])
    model.register_forward_pre_hook(note)
    return model


def with_vivace(out: str) -> None:
    import vivace
    from vivace.tasks import CausalLM

    class Starting(vivace.Callback):
        def on_start(self, *_: Any) -> None:
            calls.clear()  # of the passes that measured the network

    rows = torch.utils.data.TensorDataset(ROWS, ROWS)
    how = {"out": out, "quiet": True, "precision": "fp32", "device": "cpu", "checkpoint_every": f"{PERIOD}ba"}
    parts = {"model": network(), "task": CausalLM(), "callbacks": [Starting()]}
    vivace.Trainer(vivace.Recipe(batch_size=1, lr=1e-4), vivace.Data(rows, rows), **parts, **how).fit()


def with_composer(out: str) -> None:
    import composer

    from vivace.process import keeping_freed_memory

    class Model(composer.ComposerModel):
        def __init__(self) -> None:
            super().__init__()
            self.network = network()

        def forward(self, batch: Tensor) -> Tensor:
            return self.network(batch[:, :-1])

        def loss(self, outputs: Tensor, batch: Tensor) -> Tensor:
            return F.cross_entropy(outputs.flatten(0, 1), batch[:, 1:].flatten())

    model = Model()
    with keeping_freed_memory():
        composer.Trainer(
            model=model,
            train_dataloader=torch.utils.data.DataLoader(ROWS, 1),
            optimizers=torch.optim.AdamW(model.parameters(), 1e-4, fused=True),
            max_duration="1ep",
            device="cpu",
            progress_bar=False,
            save_folder=out,
            save_interval=f"{PERIOD}ba",
            save_num_checkpoints_to_keep=2,
        ).fit()


def measure(side: str) -> dict[str, Any]:
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory(dir=".") as out, suppress(Enough):
        {"vivace": with_vivace, "composer": with_composer}[side](out)
    steps = [after - before for before, after in pairwise(calls)]
    usual = statistics.median(steps[1 : PERIOD - 1])  # before the first save
    starts = range(PERIOD - 1, STEPS - 1, PERIOD)
    return {
        "step_seconds": round(usual, 3),
        "stall_seconds": [round(sum(steps[at : at + PERIOD]) - PERIOD * usual, 3) for at in starts],
        "of_that_in_the_saving_step": [round(steps[at] - usual, 3) for at in starts],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", default=sys.executable)
    parser.add_argument("--side", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.side:
        return print(json.dumps(measure(given.side)))
    from vivace.machine import find_machine

    result: dict[str, Any] = {}
    for side, python in {"vivace": sys.executable, "composer": given.peer_python}.items():
        result[side] = json.loads(subprocess.check_output([python, __file__, "--side", side]).splitlines()[-1])
    for name in ("stall_seconds", "of_that_in_the_saving_step"):
        ours, theirs = result["vivace"][name], result["composer"][name]
        result[f"ratio_of_{name}"] = {"sums": round(sum(ours) / sum(theirs), 3)}
        result[f"ratio_of_{name}"]["medians"] = round(statistics.median(ours) / statistics.median(theirs), 3)
    result |= {"torch": version("torch"), "hardware": find_machine("cpu").describe()}
    print(json.dumps(result, indent=1))
    (Path(__file__).parent / "results" / "checkpoint_stall.json").write_text(json.dumps(result, indent=1) + "\n")


if __name__ == "__main__":
    main()
