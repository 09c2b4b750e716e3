"""The GPU rows: python -m benchmarks.gpu [ROW...]. It needs no network, and writes results/gpu/.

Each contender trains a brief run through its whole schedule, in a fresh process. Steps are timed by events on the
device, and those that compile or start the loader count as a median step. Photos are imagenette's or the ones in
--photos, and tokens are random. Without CIFAR-10, its row times the same schedule on noise, and says so.
--tiny shrinks everything, to try this script on a CPU, and writes nothing.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

import vivace
from benchmarks import running, sources
from benchmarks.stopwatch import Stopwatch
from data.pictures import Pictures
from models import gpt2
from vivace import lookup, settings
from vivace.flops import PUBLISHED
from vivace.machine import find_machine

ROWS = {"resnet50": ("vivace", "composer"), "gpt2": ("vivace", "composer"), "cifar": ("vivace",)}
SECONDS_EACH = 90  # five of these and the tests fit in ten minutes
H100_PEAK = PUBLISHED["H100"] * 1e12
MILD = ["channels_last", "blurpool", "ema", "label_smoothing", "progressive_resizing"]


def mean_step(watch: Stopwatch) -> float:
    usual = statistics.median(steps := watch.steps())
    return statistics.mean(step if step < 50 * usual else usual for step in steps)


class Tokens(vivace.Source):
    wants_workers = False

    def __init__(self, rows: int, config: gpt2.Config) -> None:
        self.rows, self.tokens_per_sample = torch.randint(config.vocab_size, (rows, config.context + 1)), config.context

    def __len__(self) -> int:
        return len(self.rows)

    def fetch(self, request: vivace.Request) -> vivace.Batch:
        return dict.fromkeys(("inputs", "targets"), self.rows[request.indices])


def photo_files(folder: Path | None, scratch: Path) -> tuple[list[bytes], str]:
    folder = folder or sources.present("imagenet-photos") or sources.present("imagenette")
    if folder:
        return [bytes(path) for path in sorted(folder.rglob("*.JPEG"))], folder.name
    for seed in range(64):
        noise = np.random.default_rng(seed).integers(0, 256, (94, 125, 3), np.uint8)
        Image.fromarray(noise).resize((500, 375), Image.Resampling.BICUBIC).save(scratch / f"{seed}.jpg", quality=92)
    return [bytes(path) for path in scratch.glob("*.jpg")], "generated JPEGs"


def case(row: str, ours: bool, args: argparse.Namespace, scratch: Path) -> tuple[Any, vivace.Data, dict[str, Any]]:
    """The recipe, its data, and what to record about them."""
    if row == "gpt2":
        config = gpt2.SIZES["nano" if args.tiny else "125m"]
        config, batch = replace(config, dropout=0.0), 2 if args.tiny else 128
        recipe = lookup.find("gpt2_openwebtext", "fast" if ours else "baseline")
        # At full depth throughout, as nearly all of a real run is.
        kept = tuple(each for each in recipe.algorithms if each.name != "progressive_depth")
        recipe = replace(recipe, duration="5ba" if args.tiny else "24ba", batch_size=batch, algorithms=kept)
        info = {"gpt2": settings.plain(config), "context": config.context, "tokenizer": {}}
        weights = 12 * config.layers * config.width**2 + config.vocab_size * config.width
        flops = config.context * (6 * weights + 12 * config.layers * config.width * config.context)
        return recipe, vivace.Data(Tokens(32 * batch, config), Tokens(2, config), info=info), {"flops_a_sample": flops}
    if row == "resnet50":
        recipe = lookup.find("resnet50_imagenet", "fast" if ours else "mild")
        small = {"width": 8, "duration": "5ba", "batch_size": 4} if args.tiny else {}
        kept = tuple(each for each in recipe.algorithms if each.name != "progressive_depth")
        recipe = settings.assign(
            replace(recipe, algorithms=kept), {"plain_epochs": 0, "duration": "150ba", "batch_size": 512} | small
        )
        paths, name = photo_files(args.photos, scratch)
        paths = np.resize(np.array(paths), 200 * recipe.batch_size)
        sides = [Pictures(paths[:count], np.arange(count) % 1000, recipe.framing()) for count in (len(paths), 4)]
        return recipe, vivace.Data(*sides, info={"classes": list(map(str, range(1000)))}), {"data": name}
    recipe = lookup.find("resnet20_cifar10", "speedrun94")
    recipe = settings.assign(recipe, {"width": 8, "duration": "5ba", "batch_size": 8} if args.tiny else {})
    if not args.tiny and (found := sources.present("cifar10")):
        return recipe, recipe.load_data(str(found)), {"data": "CIFAR-10"}
    noise = np.random.default_rng(0).integers(0, 256, (50_000, 32, 32, 3), np.uint8)
    sides = [Pictures(noise[:count], np.arange(count) % 10, recipe.framing()) for count in (len(noise), 16)]
    return recipe, vivace.Data(*sides, info={"classes": list("0123456789")}), {"data": "noise in CIFAR-10's shape"}


def measure(row: str, contender: str, args: argparse.Namespace, scratch: Path) -> dict[str, Any]:
    recipe, data, about = case(row, contender == "vivace", args, scratch)
    watch, on_gpu = Stopwatch(torch.cuda.is_available()), not args.tiny
    if contender == "vivace":
        options = {
            "out": scratch / "run",
            "quiet": True,
            "eval_every": "100dur",
            "compile": on_gpu and row != "resnet50",
        }
        result = vivace.Trainer(recipe, data, callbacks=[watch], **options).fit()
        steps = result["steps"]
        if about.get("data") == "CIFAR-10":
            about["accuracy"] = result["metrics"]["accuracy"]
    else:
        from benchmarks import composer_peer

        steps, more = int(recipe.duration.removesuffix("ba")), {"callbacks": [watch.for_composer()]}
        if row == "gpt2" and on_gpu:
            more |= {"device_train_microbatch_size": 32, "compile_config": {}}
        workers = {"workers": (find_machine().cores - 1) * on_gpu * (row == "resnet50")}
        methods = MILD if row == "resnet50" else ["gradient_clipping"]
        composer_peer.train(replace(recipe, warmup="1ba"), data, methods, steps, workers, **more)
    about |= {"samples_per_second": recipe.batch_size / mean_step(watch), "seconds": steps * mean_step(watch)}
    if "H100" in (find_machine().describe()["gpu"] or "") and "flops_a_sample" in about:
        about["model_flop_utilisation"] = about["flops_a_sample"] * about["samples_per_second"] / H100_PEAK
    return about


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", choices=[[], *ROWS], metavar="ROW", help=", ".join(ROWS))
    parser.add_argument("--photos", type=Path)
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        with tempfile.TemporaryDirectory() as scratch:
            return print(json.dumps(measure(*args.child, args, Path(scratch))))
    if not (args.tiny or torch.cuda.is_available()):
        sys.exit("There is no CUDA device here. --tiny tries the script on a CPU.")

    for row in args.rows or ROWS:
        results = {"hardware": find_machine().describe(), "torch": version("torch")}
        for contender in ROWS[row]:
            python = shutil.which(running.PEER_PYTHON) if contender == "composer" else None
            command = [python or sys.executable, "-m", "benchmarks.gpu", *sys.argv[1:], "--child", row, contender]
            try:
                output = subprocess.run(command, stdout=subprocess.PIPE, timeout=SECONDS_EACH, check=True).stdout
                found = json.loads(output.splitlines()[-1])
            except subprocess.SubprocessError as error:
                found = {"failed": type(error).__name__}
            results[contender] = found
            print(row, contender, found, flush=True)
            if not args.tiny:
                running.save("gpu", row, results)


if __name__ == "__main__":
    main()
