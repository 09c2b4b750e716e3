"""The GPU rows: python -m benchmarks.gpu [ROW...]. It needs no network, and writes results/gpu/.

resnet50  Pictures a second over a brief run's whole schedule, with loading, after a run that warms up.
gpt2      Rows of random tokens a second, after the steps that compile.
cifar     The time and accuracy of `speedrun94`, after a run that compiles. Without CIFAR-10 it trains on noise.

Each contender has a fresh process. --tiny shrinks everything, to try this script on a CPU, and writes nothing.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

import vivace
from benchmarks import running, sources
from benchmarks.stopwatch import Stopwatch
from data.pictures import Pictures
from models import gpt2
from vivace import flops, lookup, process, settings
from vivace.choices import autocast, best_precision
from vivace.loader import fetch_all
from vivace.machine import find_machine

SECONDS_EACH = 150
MILD = ["channels_last", "blurpool", "ema", "label_smoothing", "progressive_resizing"]
SEEDS = 5


class Tokens(vivace.Source):
    wants_workers = False

    def __init__(self, rows: int, config: gpt2.Config) -> None:
        self.rows, self.tokens_per_sample = torch.randint(config.vocab_size, (rows, config.context + 1)), config.context

    def __len__(self) -> int:
        return len(self.rows)

    def fetch(self, request: vivace.Request) -> vivace.Batch:
        return dict.fromkeys(("inputs", "targets"), self.rows[request.indices])


def at_full_depth(recipe: Any) -> Any:
    """As nearly all of a full-length run is."""
    return replace(recipe, algorithms=tuple(each for each in recipe.algorithms if each.name != "progressive_depth"))


def train_ours(recipe: Any, data: vivace.Data, **options: Any) -> tuple[Stopwatch, dict[str, Any], torch.nn.Module]:
    watch = Stopwatch(torch.cuda.is_available())
    with tempfile.TemporaryDirectory() as out:
        trainer = vivace.Trainer(recipe, data, callbacks=[watch], out=out, quiet=True, eval_every="100dur", **options)
        return watch, trainer.fit(), trainer.model


def train_composer(recipe: Any, data: vivace.Data, methods: list[str], workers: int, **more: Any) -> Stopwatch:
    from benchmarks import composer_peer

    watch, steps = Stopwatch(torch.cuda.is_available()), int(recipe.duration.removesuffix("ba"))
    more["callbacks"] = [watch.for_composer()]
    with process.tuned(torch.get_num_threads(), same_shapes=True):
        composer_peer.train(replace(recipe, warmup="1ba"), data, methods, steps, {"workers": workers}, **more)
    return watch


def photo_files(folder: Path | None, scratch: Path) -> tuple[list[bytes], str]:
    folder = folder or sources.present("imagenet-photos") or sources.present("imagenette")
    if folder:
        paths = sorted(folder.rglob("*.JPEG"))
        return list(map(bytes, paths)), f"{len(paths)} files of {folder.name}"
    for seed in range(64):
        noise = np.random.default_rng(seed).integers(0, 256, (94, 125, 3), np.uint8)
        Image.fromarray(noise).resize((500, 375), Image.Resampling.BICUBIC).save(scratch / f"{seed}.jpg", quality=92)
    return [bytes(path) for path in scratch.glob("*.jpg")], "generated JPEGs"


def resnet50_row(ours: bool, args: argparse.Namespace) -> dict[str, Any]:
    sizes = {"plain_epochs": 0, "batch_size": 512} | ({"width": 8, "batch_size": 4} if args.tiny else {})
    recipe = settings.assign(at_full_depth(lookup.find("resnet50_imagenet", "fast" if ours else "mild")), sizes)
    with tempfile.TemporaryDirectory() as scratch:
        paths, name = photo_files(args.photos, Path(scratch))
        paths = np.resize(np.array(paths), 200 * recipe.batch_size)
        sides = [Pictures(paths[:count], np.arange(count) % 1000, recipe.framing()) for count in (len(paths), 4)]
        data = vivace.Data(*sides, info={"classes": list(map(str, range(1000)))})
        for steps in (3, 5) if args.tiny else (60, 150):
            recipe = settings.assign(recipe, {"duration": f"{steps}ba"})
            if ours:
                watch = train_ours(recipe, data, compile=False, log_every="20ba")[0]
            else:
                watch = train_composer(recipe, data, MILD, find_machine().cores * (not args.tiny))
    return {"data": name, "samples_per_second": steps * recipe.batch_size / watch.whole()}


def gpt2_row(ours: bool, args: argparse.Namespace) -> dict[str, Any]:
    config, batch = replace(gpt2.SIZES["nano" if args.tiny else "125m"], dropout=0.0), 2 if args.tiny else 512
    recipe = at_full_depth(lookup.find("gpt2_openwebtext", "fast" if ours else "baseline"))
    recipe = replace(recipe, duration="8ba", batch_size=batch)
    info = {"gpt2": settings.plain(config), "context": config.context, "tokenizer": {}}
    data = vivace.Data(Tokens(32 * batch, config), Tokens(2, config), info=info)
    if ours:
        watch = train_ours(recipe, data, compile=not args.tiny, log_every="20ba")[0]
    else:
        more = {} if args.tiny else {"device_train_microbatch_size": 32, "compile_config": {}}
        watch = train_composer(recipe, data, ["gradient_clipping"], 0, **more)
    found = {"samples_per_second": batch / statistics.mean(watch.steps()[2:]), "step_seconds": watch.steps()}
    if peak := flops.published_peak(find_machine().device, "bf16"):
        # As the PaLM paper counts them (Chowdhery et al. 2022, appendix B).
        weights = 12 * config.layers * config.width**2 + config.vocab_size * config.width
        each = config.context * (6 * weights + 12 * config.layers * config.width * config.context)
        found["model_flop_utilisation"] = each * found["samples_per_second"] / peak
    return found


@torch.no_grad()
def augmented_accuracy(model: torch.nn.Module, source: Any) -> float:
    """Scored as the records are: each picture, two copies moved by a pixel, and the mirror images of the three."""
    machine, right = find_machine(), 0
    for batch in fetch_all(
        source, [vivace.Request(part, source.plan) for part in source.eval_batches(2500)], 0, machine
    ):
        padded = F.pad(inputs := source.finish(batch)["inputs"], (1, 1, 1, 1), "reflect")
        views = ((inputs, 2), (padded[..., :-2, :-2], 1), (padded[..., 2:, 2:], 1))
        with autocast(machine.device, best_precision(machine)):
            logits = sum(weight * (model(view).float() + model(view.flip(3))) for view, weight in views)
        right += (logits.argmax(1) == batch["targets"]).sum()
    return int(right) / len(source)


def cifar_row(ours: bool, args: argparse.Namespace) -> dict[str, Any]:
    recipe = lookup.find("resnet20_cifar10", "speedrun94")
    recipe = settings.assign(recipe, {"width": 8, "duration": "5ba", "batch_size": 8} if args.tiny else {})
    if found := not args.tiny and sources.present("cifar10"):
        data = recipe.load_data(str(found))
    else:
        noise = np.random.default_rng(0).integers(0, 256, (50_000, 32, 32, 3), np.uint8)
        counts = (len(noise), 16 if args.tiny else 10_000)
        sides = [Pictures(noise[:count], np.arange(count) % 10, recipe.framing()) for count in counts]
        data = vivace.Data(*sides, info={"classes": list("0123456789")})
    runs = []
    for seed in range(1 + SEEDS):
        began = time.perf_counter()
        watch, result, model = train_ours(replace(recipe, seed=seed), data, compile=not args.tiny)
        fitted = time.perf_counter()
        scores = {"accuracy": result["metrics"]["accuracy"], "augmented_accuracy": augmented_accuracy(model, data.val)}
        seconds = {"seconds": watch.whole() + time.perf_counter() - fitted, "seconds_of_fit": fitted - began}
        runs.append(seconds | (scores if found else {}))
    about = {
        "data": "CIFAR-10" if found else "noise",
        "duration": recipe.duration,
        "first_fit": runs[0]["seconds_of_fit"],
    }
    return about | {name: [run[name] for run in runs[1:]] for name in runs[0]}


ROWS = {"resnet50": resnet50_row, "gpt2": gpt2_row, "cifar": cifar_row}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", choices=[[], *ROWS], metavar="ROW", help=", ".join(ROWS))
    parser.add_argument("--photos", type=Path, help="a folder of .JPEG files")
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        return print(json.dumps(ROWS[args.child[0]](args.child[1] == "vivace", args)))
    if not (args.tiny or torch.cuda.is_available()):
        sys.exit("There is no CUDA device here. --tiny tries the script on a CPU.")

    for row in args.rows or ROWS:
        results = {"hardware": find_machine().describe(), "versions": {"torch": version("torch")}}
        for contender in ("vivace",) if row == "cifar" else ("vivace", "composer"):
            python = shutil.which(running.PEER_PYTHON) if contender == "composer" else None
            command = [python or sys.executable, "-m", "benchmarks.gpu", *sys.argv[1:], "--child", row, contender]
            try:
                output = subprocess.run(command, stdout=subprocess.PIPE, timeout=SECONDS_EACH, check=True).stdout
                results[contender] = json.loads(output.splitlines()[-1])
            except subprocess.SubprocessError as error:
                results[contender] = {"failed": type(error).__name__}
            print(row, contender, results[contender], flush=True)
            if not args.tiny:
                running.save("gpu", row, results)


if __name__ == "__main__":
    main()
