"""CIFAR-10 and CIFAR-100 (Krizhevsky 2009), in the binary or the Python layout, unpacked or not."""

import io
import pickle
import re
import tarfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from data import layout, watch
from data.download import download
from data.labelled import Found, in_memory
from vivace.errors import VivaceError, check

DOWNLOADS = {
    "cifar10": ("https://www.cs.toronto.edu/~kriz/cifar-10-python.tar.gz", "c58f30108f718f92721af3b95e74349a"),
    "cifar100": ("https://www.cs.toronto.edu/~kriz/cifar-100-python.tar.gz", "eb9058c3a382ffc7106e4002c42a8d85"),
}
MEMBER = re.compile(r"(data_batch_\d|test_batch|train|test)(\.bin)?|batches\.meta(\.txt)?|meta|fine_label_names\.txt")
PIXELS = 3 * 32 * 32
LARGEST_FILE = 256 << 20


class PickledArray:
    """Stands in for NumPy's classes while unpickling, and only keeps their state."""

    def __init__(self, *arguments: Any) -> None:
        self.state: Any = None

    def __setstate__(self, state: Any) -> None:
        self.state = state


class PlainUnpickler(pickle.Unpickler):
    """Reads lists, dicts and arrays of bytes. It imports and calls nothing that the file names."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("_codecs", "encode"):  # how Python 3 writes bytes in old protocols
            return lambda text, encoding: text.encode("latin1")
        if module.startswith("numpy") and name in ("_reconstruct", "ndarray", "dtype"):
            return PickledArray
        if module.startswith("numpy") and name == "_frombuffer":
            return lambda buffer, *layout: bytes(buffer)
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, and loading data never runs code")


def unpickled(content: bytes) -> dict[str, Any]:
    found = PlainUnpickler(io.BytesIO(content), encoding="bytes").load()
    return {key.decode() if isinstance(key, bytes) else key: value for key, value in found.items()}


def read_batch(name: str, content: bytes, label_bytes: int) -> tuple[np.ndarray, np.ndarray]:
    if name.endswith(".bin"):
        rows = np.frombuffer(content, np.uint8).reshape(-1, label_bytes + PIXELS)
        pixels, labels = rows[:, label_bytes:], rows[:, label_bytes - 1]
    else:
        batch = unpickled(content)
        labels, raw = np.array(batch.get("labels") or batch["fine_labels"], int), batch["data"]
        pixels = np.frombuffer(raw.state[-1] if isinstance(raw, PickledArray) else raw, np.uint8).reshape(-1, PIXELS)
    return pixels.reshape(len(labels), 3, 32, 32).transpose(0, 2, 3, 1), labels


def class_names(members: dict[str, bytes], count: int) -> list[str]:
    for name, content in members.items():
        if name.endswith(".txt"):
            return content.decode("utf-8-sig").split()
        if name.endswith("meta"):
            meta = unpickled(content)
            return [
                n.decode() if isinstance(n, bytes) else n for n in meta.get("label_names") or meta["fine_label_names"]
            ]
    return [str(index) for index in range(count)]


def members_of(path: Path) -> dict[str, bytes]:
    if path.is_dir():
        files = [
            Path(entry) for entry in layout.entries(path) if entry.is_file() and MEMBER.fullmatch(entry.name.lower())
        ]
        for batch in files:
            watch.note(batch)
        return {file.name.lower(): file.read_bytes() for file in files}
    members = {}
    watch.note(path)
    with tarfile.open(path) as archive:
        for member in archive:
            if MEMBER.fullmatch(name := Path(member.name).name) and (file := archive.extractfile(member)):
                check(member.size <= LARGEST_FILE, f"{member.name} in {path} is too large to be a part of CIFAR.")
                members[name] = file.read()
    return members


def locate(source: str) -> Path | None:
    """The folder or archive with CIFAR's files, if `source` is, holds or names one."""
    path = Path(source).expanduser()
    if not path.exists():
        name = re.sub("[-_]", "", source.lower())
        return download(*DOWNLOADS[name]) if name in DOWNLOADS else None
    if path.is_file():
        return path if path.name.lower().endswith((".tar.gz", ".tgz")) and "cifar" in path.name.lower() else None
    places = [path, *(Path(e) for e in layout.entries(path) if e.is_dir() and e.name.lower().startswith("cifar"))]
    found = [p for p in places if any(e.is_file() and MEMBER.fullmatch(e.name.lower()) for e in layout.entries(p))]
    check(
        len(found) < 2,
        f"{source} holds several copies of CIFAR. Give --data one of them: {', '.join(map(str, found))}.",
    )
    return found[0] if found else None


def read_cifar(path: Path) -> Found:
    name = path.name
    try:
        members = members_of(path)
        hundred = bool({"train", "train.bin"} & members.keys())
        suffix = ".bin" if any(name.endswith(".bin") for name in members) else ""
        parts = (
            {"train": ["train"], "test": ["test"]}
            if hundred
            else {"train": [f"data_batch_{n}" for n in range(1, 6)], "test": ["test_batch"]}
        )
        classes, splits = class_names(members, 100 if hundred else 10), {}
        for split, stems in parts.items():
            batches = []
            for name in (stem + suffix for stem in stems):
                check(
                    name in members, f"{path} lacks {name}. Download CIFAR again, or give --data cifar10 to fetch it."
                )
                batches.append(read_batch(name, members.pop(name), 2 if hundred else 1))
                if not 0 <= batches[-1][1].min() <= batches[-1][1].max() < len(classes):
                    raise ValueError(f"it has labels beyond the {len(classes)} classes")
            pixels, labels = map(np.concatenate, zip(*batches, strict=True))
            splits[split] = in_memory(pixels, labels, classes)
    except VivaceError:
        raise
    except (
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        EOFError,
        pickle.UnpicklingError,
        tarfile.TarError,
        zlib.error,
    ) as error:
        raise VivaceError(f"{name} in {path} is damaged or is not CIFAR's ({error}). Download it again.") from error
    return Found(splits, classes, scores_on_test=True)
