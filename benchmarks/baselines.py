"""Is each baseline that serves as a rival as quick as Composer? .venv-peers/bin/python -m benchmarks.baselines

Both take the same steps with the same network, loss, batch and optimizer, so the time of a step decides. Composer gets
channels-last weights and our allocator setting. It loads photos with torchvision, and the rest with our readers.
"""

import contextlib
import shlex
import statistics
import tempfile
from collections.abc import Iterator
from importlib.metadata import version
from typing import Any

import composer
import numpy as np
import torch
from torch.utils.data import DataLoader

import vivace
from benchmarks import composer_peer, running, sources
from benchmarks.rows import ROWS, Row
from benchmarks.stopwatch import Stopwatch
from vivace import lookup, optim, process
from vivace.cli.train import parse
from vivace.machine import find_machine
from vivace.options import Options
from vivace.setup import Setup, prepare

STEPS, ROUNDS = 12, 2


class Network(composer.ComposerModel):
    def __init__(self, setup: Setup) -> None:
        super().__init__()
        self.network, self.task = setup.model, setup.task

    def forward(self, batch: Any) -> Any:
        return self.task.forward(self.network, batch)

    def loss(self, outputs: Any, batch: Any) -> torch.Tensor:
        loss = self.task.loss(outputs, batch)
        return loss.total / loss.samples


def batches(setup: Setup) -> Iterator[vivace.Batch]:
    source, size = setup.data.train, setup.recipe.batch_size
    if hasattr(source, "pictures"):
        for inputs, targets in DataLoader(composer_peer.Pictures(setup.recipe, source), size, shuffle=True):
            yield {"inputs": inputs, "targets": targets}
    else:
        for indices in np.random.default_rng(0).integers(len(source), size=(STEPS, size)):
            yield source.finish(source.fetch(vivace.Request(indices, source.plan, train=True)))


def train_composer(setup: Setup, watch: Stopwatch) -> None:
    recipe = setup.recipe
    options = {name: getattr(recipe, name) for name in ("lr", "momentum", "betas", "eps", "weight_decay")}
    with process.tuned(torch.get_num_threads()):
        composer.Trainer(
            model=Network(setup),
            train_dataloader=composer.DataSpec(
                batches(setup),
                split_batch=lambda batch, size: [batch],
                get_num_samples_in_batch=lambda batch: len(batch["inputs"]),
            ),
            device_train_microbatch_size=recipe.batch_size,
            max_duration=f"{STEPS}ba",
            optimizers=optim.make_optimizer(recipe.optimizer, setup.model, True, **options, **recipe.optimizer_options),
            algorithms=[composer_peer.METHODS[each.name](STEPS) for each in recipe.algorithms],
            callbacks=[watch.for_composer()],
            precision="fp32",
            progress_bar=False,
        ).fit()


def measure(row: Row) -> dict[str, float]:
    words = [*shlex.split(f"baseline {row.flags}"), "--duration", row.lengths[1]]
    recipe, data = parse(lookup.module_named(row.recipe), words).recipe, sources.find(row.data)
    setup = prepare(recipe, data, None, None, Options(), find_machine("cpu"))
    brief = parse(
        lookup.module_named(row.recipe), [*words[:-1], f"{STEPS}ba", f"--batch-size={setup.recipe.batch_size}"]
    )
    steps: dict[str, list[float]] = {"vivace": [], "composer": []}
    for _ in range(ROUNDS):
        ours, theirs = Stopwatch(skips_scoring=True), Stopwatch()
        with tempfile.TemporaryDirectory() as out, contextlib.suppress(InterruptedError):
            options = {"device": "cpu", "precision": "fp32", "eval_every": "100dur", "quiet": True}
            vivace.Trainer(brief.recipe, setup.data, callbacks=[ours], out=out, **options).fit()
        train_composer(setup, theirs)
        steps["vivace"] += ours.steps()
        steps["composer"] += theirs.steps()
    return {"batch": setup.recipe.batch_size} | {name: statistics.median(times) for name, times in steps.items()}


if __name__ == "__main__":
    about = {"hardware": find_machine("cpu").describe(), "versions": {x: version(x) for x in ("torch", "mosaicml")}}
    for name, row in ROWS.items():
        if not row.is_composer:
            running.save("baselines", name, (seconds := measure(row)) | about)
            print(name, seconds, flush=True)
