"""Loading data, each row beside its peer in the same process.

    python -m benchmarks.loading --photos DIR --text DIR [--rows loader scan tokenize memory]

--photos holds full-size JPEGs at any depth, and --text holds .txt files. Figures go to results/loading.json, a row at
a time. docs/data-formats.md says what each row measures.
"""

import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import tyro
from torchvision import datasets, transforms

from data import image_check, layout, pictures
from data.image_formats import find
from data.pack import pack
from data.pictures import Framing, Pictures
from vivace import process
from vivace.loader import fetch_all
from vivace.machine import find_machine
from vivace.source import Request

RESULTS = Path(__file__).parent / "results" / "loading.json"
LIBRARIES = ("torch", "torchvision", "pillow", "simplejpeg", "numpy", "datasets", "tokenizers")
BATCH = 50
Row = Literal["loader", "scan", "tokenize", "memory"]


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def linked(photos: Path, folder: Path, count: int) -> str:
    """That many links to the photos, in two classes."""
    paths = itertools.cycle(layout.walk(photos.resolve(), (".jpg", ".jpeg")))
    for number, path in zip(range(count), paths, strict=False):
        (folder / str(number % 2)).mkdir(parents=True, exist_ok=True)
        (folder / str(number % 2) / f"{number}.jpg").symlink_to(path)
    return str(folder)


def loader(photos: Path, scratch: Path, rounds: int = 9) -> dict[str, Any]:
    """Normalised 224-pixel training batches on one thread. The contenders take turns, an epoch each."""
    count, machine, framing = 250, find_machine("cpu"), Framing()
    folder = linked(photos, scratch / "photos", count)
    pack(folder, str(scratch / "packed"))
    pictures.KEPT_BYTES = 0  # as for a data set of full size: every use of a picture decodes it

    def ours(source: str) -> Iterator[None]:
        split = Pictures(find(source, (), False).splits["all"].pictures, np.zeros(count), framing)
        for epoch in itertools.count():
            order = split.train_batches(BATCH, np.random.default_rng(epoch))
            for batch in fetch_all(split, [Request(part, split.plan, True, 0, epoch) for part in order], 0, machine):
                split.finish(batch)
            yield

    def theirs(*last: Any) -> Iterator[None]:
        steps = transforms.Compose([transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip(), *last])
        batches = torch.utils.data.DataLoader(datasets.ImageFolder(folder, steps), BATCH, shuffle=True)
        while True:
            for _ in batches:
                pass
            yield

    contenders = {
        "torchvision": theirs(transforms.ToTensor(), transforms.Normalize(framing.mean, framing.std)),
        "torchvision, left as uint8": theirs(transforms.PILToTensor()),
        "vivace": ours(folder),
        "vivace, packed": ours(str(scratch / "packed")),
    }
    with process.tuned(threads=1):  # with a run's allocator setting, which helps the peer too
        taken = [[seconds(epochs.__next__) for epochs in contenders.values()] for _ in range(1 + rounds)][1:]
    rates = {name: count / statistics.median(column) for name, *column in zip(contenders, *taken, strict=True)}
    ratios = {name: round(rate / rates["torchvision"], 2) for name, rate in rates.items()}
    return {"images_per_second": {name: round(rate) for name, rate in rates.items()}, "times_torchvision": ratios}


def scan(scratch: Path, names: int) -> dict[str, Any]:
    """Empty files named as ImageNet's are, in 1,000 classes, with the system's cache warm."""
    root = scratch / f"names-{names}"
    if not root.exists():
        for label in range(1000):
            (folder := scratch / "draft" / f"n{label:08}").mkdir(parents=True, exist_ok=True)
            for number in range(names // 1000):
                os.close(os.open(f"{folder}/n{label:08}_{number}.JPEG", os.O_CREAT | os.O_WRONLY))
        (scratch / "draft").rename(root)
    taken = {
        "torchvision": min(seconds(lambda: datasets.ImageFolder(root)) for _ in range(2)),
        "vivace": seconds(lambda: find(str(root), (), False)),
        "vivace, cached": seconds(lambda: find(str(root), (), False)),
    }
    paths = find(str(root), (), False).splits["all"].pictures
    taken["vivace, seeing that no file has changed"] = seconds(lambda: image_check.cache_file(paths))
    return {"names": names, "seconds": {name: round(value, 2) for name, value in taken.items()}}


def tokenize(text: Path, megabytes: int) -> dict[str, Any]:
    from benchmarks.text_speed import BPE, HubTokenizer, read_text, tokenizing

    content, tokenizer = read_text(text), HubTokenizer(BPE)
    tokenizing(content[:100_000], tokenizer)  # warms both up
    content = (content * (1 + megabytes * 10**6 // len(content)))[: megabytes * 10**6]
    return {"million_characters": megabytes, "seconds": tokenizing(content, tokenizer)}


EPOCH = """
import sys
from data import images, pictures
from vivace import Request
pictures.KEPT_BYTES = 0
train = images.load_images(sys.argv[1], pictures.Framing()).train
for indices in train.eval_batches(50):
    train.finish(train.fetch(Request(indices, train.plan, True)))
print(next(line for line in open("/proc/self/status") if "VmHWM" in line).split()[1])
"""


def memory(photos: Path, scratch: Path) -> dict[str, Any]:
    """The peak of a fresh process that opens a pack and loads one epoch."""
    peaks = {}
    for count in (500, 5000):
        pack(linked(photos, scratch / f"{count}", count), target := str(scratch / f"{count}-packed"))
        peaks[f"{count} pictures"] = round(int(subprocess.check_output([sys.executable, "-c", EPOCH, target])) / 1024)
    return {"peak_mib": peaks}


def main(
    photos: Path,
    text: Path,
    rows: tuple[Row, ...] = ("loader", "scan", "tokenize", "memory"),
    names: int = 1_300_000,
    megabytes: int = 100,
    keep_names: Path | None = None,
) -> None:
    """
    Args:
        keep_names: A folder in which to keep the scan's empty files for next time, since they are slow to make.
    """
    for row in rows:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["VIVACE_CACHE"], scratch = f"{folder}/cache", Path(folder)
            work: dict[str, tuple[Any, ...]] = {
                "loader": (loader, photos, scratch),
                "scan": (scan, keep_names or scratch, names),
                "tokenize": (tokenize, text, megabytes),
                "memory": (memory, photos, scratch),
            }
            figures = work[row][0](*work[row][1:])
        print(row, json.dumps(figures, indent=1), flush=True)
        about = {"hardware": find_machine("cpu").describe(), "versions": {name: version(name) for name in LIBRARIES}}
        results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
        RESULTS.write_text(json.dumps(results | {row: figures | about}, indent=1) + "\n")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
