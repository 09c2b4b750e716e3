"""Training images a second, Vivace beside Composer, with the same maths.

    python benchmarks/throughput.py --peer-python .venv-peers/bin/python --cifar DIR --photos DIR

Both train the same network in fp32, with the same batch, augmentation, decoupled SGD and schedule, loading included.
Each contender runs in a fresh process; the figure is the median step after warming up. Composer runs three ways: plain,
with ChannelsLast, and with Vivace's allocator setting too. Figures go to results/throughput.json.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.stopwatch import Stopwatch

RESULTS = Path(__file__).parent / "results" / "throughput.json"
ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}
LR = 0.05


class Case(NamedTuple):
    recipe: str
    batch: int
    warmup: int
    steps: int


CASES = {
    "resnet20": Case("resnet20_cifar10", 1024, 2, 3),  # the published batch
    "resnet20-batch128": Case("resnet20_cifar10", 128, 4, 20),
    "resnet50": Case("resnet50_imagenet", 32, 2, 3),
}
CONTENDERS = ("vivace", "composer", "composer+channels_last", "composer+channels_last+allocator")


def recipe_for(case: Case) -> Any:
    from vivace import lookup, schedules

    steps = case.warmup + case.steps
    fixed = {"lr": LR, "weight_decay": 1e-4, "warmup": "0ba", "schedule": schedules.Cosine()}
    return replace(lookup.find(case.recipe), duration=f"{steps}ba", batch_size=case.batch, **fixed)


def train_vivace(case: Case, data: str, watch: Stopwatch) -> None:
    import vivace

    with tempfile.TemporaryDirectory() as out, contextlib.suppress(InterruptedError):
        options = {"precision": "fp32", "microbatch": case.batch, "quiet": True, "eval_every": "99ep"}
        vivace.Trainer(recipe_for(case), data, callbacks=[watch], out=out, winograd=False, **options).fit()


def train_composer(case: Case, data: str, watch: Stopwatch, channels_last: bool, workers: int) -> None:
    import composer.algorithms
    from torch.utils.data import DataLoader

    from benchmarks.composer_peer import Pictures

    recipe = recipe_for(case)
    loaded = recipe.load_data(data)
    model = composer.models.ComposerClassifier(recipe.make_model(loaded.info), len(loaded.info["classes"]))
    composer.Trainer(
        model=model,
        train_dataloader=DataLoader(Pictures(recipe, loaded.train), case.batch, shuffle=True, num_workers=workers),
        max_duration=recipe.duration,
        optimizers=composer.optim.DecoupledSGDW(model.parameters(), LR, recipe.momentum, weight_decay=1e-4),
        schedulers=composer.optim.CosineAnnealingScheduler(),
        algorithms=[composer.algorithms.ChannelsLast()] * channels_last,
        callbacks=[watch.for_composer()],
        precision="fp32",
        progress_bar=False,
    ).fit()


def measure(args: argparse.Namespace) -> None:
    (name,), (contender,), watch = args.cases, args.contenders, Stopwatch(skips_scoring=True)
    case, data = CASES[name], args.cifar if name.startswith("resnet20") else args.photos
    if contender == "vivace":
        train_vivace(case, data, watch)
    else:
        train_composer(case, data, watch, "channels_last" in contender, args.peer_workers)
    print(case.batch / statistics.median(watch.steps()[case.warmup - 1 :]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag in ("--peer-python", "--cifar", "--photos"):
        parser.add_argument(flag, required=True)
    parser.add_argument("--cases", nargs="+", default=list(CASES), choices=CASES)
    parser.add_argument("--contenders", nargs="+", default=CONTENDERS, choices=CONTENDERS)
    parser.add_argument("--peer-workers", type=int, default=0, help="loader processes for Composer")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        return measure(args)

    from vivace.machine import find_machine

    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    for name in args.cases:
        rates = {}
        for contender in args.contenders:
            python = sys.executable if contender == "vivace" else args.peer_python
            command = [python, __file__, *sys.argv[1:], "--child", "--cases", name, "--contenders", contender]
            env = os.environ | (ALLOCATOR if "allocator" in contender else {})
            rates[contender] = round(float(subprocess.check_output(command, env=env).split()[-1]), 2)
            print(f"{name} {contender}: {rates[contender]} images/s", flush=True)
        about = {"batch": CASES[name].batch, "hardware": find_machine().describe(), "torch": version("torch")}
        results[name] = {"images_per_second": rates, **about}
        RESULTS.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
