"""Whether a run's memory stays flat: 10,000 steps of the small convnet, on Fashion-MNIST and on ten copies of it.

    python benchmarks/memory_growth.py FASHION_MNIST

The runs log, score and save as they go. Figures, in MiB of resident memory, go to results/memory_growth.json.
"""

import gzip
import json
import multiprocessing
import shutil
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil

import vivace
from recipes.convnet_mnist import baseline

STEPS, EVERY = 10_000, 1000


def repeat(source: Path, target: Path, times: int) -> None:
    for path in source.glob("*.gz"):
        if not path.name.startswith("train"):
            shutil.copy(path, target)
            continue
        content = gzip.decompress(path.read_bytes())
        head, count = 4 + 4 * content[3], int.from_bytes(content[4:8])
        (target / path.stem).write_bytes(
            content[:4] + (count * times).to_bytes(4) + content[8:head] + content[head:] * times
        )


def measure(data: str) -> dict[str, Any]:
    resident = {}

    class Watching(vivace.Callback):
        def on_step(self, step: int, progress: float) -> None:
            if step % EVERY == 0:
                resident[step] = round(psutil.Process().memory_info().rss / 2**20, 1)

    recipe = replace(baseline(), duration=f"{STEPS}ba", batch_size=8)
    how = {"checkpoint_every": "200ba", "eval_every": "1900ba", "quiet": True, "device": "cpu"}
    vivace.Trainer(recipe, data, out=Path(data, "..", "run"), callbacks=[Watching()], **how).fit()
    # From after the first evaluation and the first saves, which allocate what the later ones use again.
    return {"resident": resident, "growth": round(resident[STEPS] - resident[2 * EVERY], 1)}


def main() -> None:
    result = {}
    for times in (1, 10):
        with tempfile.TemporaryDirectory() as folder, multiprocessing.get_context("spawn").Pool(1) as fresh:
            Path(folder, "data").mkdir()
            repeat(Path(sys.argv[1]), Path(folder, "data"), times)
            result[f"{60_000 * times} pictures"] = fresh.apply(measure, [f"{folder}/data"])
    print(json.dumps(result, indent=1))
    (Path(__file__).parent / "results" / "memory_growth.json").write_text(json.dumps(result, indent=1) + "\n")


if __name__ == "__main__":
    main()
