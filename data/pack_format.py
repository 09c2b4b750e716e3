"""Reading the folder that `python -m data.pack` writes. docs/data-formats.md describes it.

The index says where each picture lies in the Arrow files, so reading needs no Arrow library and maps no shard.
"""

import io
from pathlib import Path
from typing import Literal

import msgspec
import numpy as np

from data.found_cache import remembered
from data.labelled import Found, Labelled
from data.records import Records
from data.shards import ROW, Shards
from vivace.errors import VivaceError, check
from vivace.storage import Store

FORMAT = 1
MANIFEST = "pack.json"
INDEX = np.dtype([("row", ROW), ("label", "<u4"), ("key", "<u8")])


class Split(msgspec.Struct):
    pictures: int
    labels: list[str]
    shards: list[int] = []  # the bytes of each, once they are written


class Manifest(msgspec.Struct, kw_only=True):
    format: int = FORMAT
    complete: bool = False
    source: str  # a fingerprint of the pictures and labels that were packed
    size: int | None  # the shorter side of those that were shrunk; None if none was
    quality: int
    pixels: tuple[int, int] | None  # the height and width, where all are raw pixels in PPM files
    classes: list[str] | None
    scores_on_test: bool
    splits: dict[Literal["train", "val", "test", "all"], Split]


def shard_name(split: str, number: int) -> str:
    return f"{split}-{number:05}.arrow"


def index_name(split: str) -> str:
    return f"{split}.index.npy"


def content_of(root: Path | Store, name: str) -> bytes:
    return (root / name).read_bytes() if isinstance(root, Path) else root.read(name)


def read_manifest(root: Path | Store) -> Manifest:
    content = content_of(root, MANIFEST)
    try:
        version = msgspec.json.decode(content, type=msgspec.defstruct("Versioned", [("format", int)]))
        check(version.format <= FORMAT, f"{root} was packed by a later Vivace. Upgrade to open it.")  # type: ignore[attr-defined]
        return msgspec.json.decode(content, type=Manifest)
    except msgspec.DecodeError as error:
        raise VivaceError(f"{root}/{MANIFEST} is damaged or is not Vivace's ({error}). Pack the data again.") from error


def read_index(root: Path | Store, name: str, split: Split) -> np.ndarray:
    damaged = f"{root}/{index_name(name)} is missing or damaged. Copy or pack the data again."
    try:
        index = np.load(io.BytesIO(content_of(root, index_name(name))), allow_pickle=False)
    except (ValueError, EOFError, FileNotFoundError) as error:
        raise VivaceError(f"{damaged} ({error})") from error
    check(index.dtype == INDEX and index.shape == (split.pictures,) and split.pictures, damaged)
    rows = index["row"]
    check(index["label"].max() < len(split.labels) and rows["shard"].max() < len(split.shards), damaged)
    check((rows["start"] + rows["size"] <= np.array(split.shards)[rows["shard"]]).all(), damaged)
    return index


def read_pack(root: Path | Store) -> Found:
    manifest = read_manifest(root)
    check(manifest.complete, f"Packing {root} did not finish. Run the same `python -m data.pack` command again.")
    sizes = {
        shard_name(name, n): size for name, split in manifest.splits.items() for n, size in enumerate(split.shards)
    }
    shards = Shards(root, list(sizes))
    for shown, size, actual in zip(shards.shown, sizes.values(), shards.sizes(), strict=True):
        check(actual in (size, None), f"{shown} has {actual} bytes and should have {size}. Copy the data again.")

    def read() -> Found:
        splits, first = {}, 0
        for name, split in manifest.splits.items():
            index = read_index(root, name, split)
            rows = index["row"].copy()
            rows["shard"] += first
            first += len(split.shards)
            pictures = unpacked(shards, rows, *manifest.pixels) if manifest.pixels else Records(shards, rows)
            splits[str(name)] = Labelled(pictures, np.array(split.labels)[index["label"]], index["key"].copy())
        return Found(splits, manifest.classes, manifest.scores_on_test)

    found = remembered(["pack", shards.shown, manifest], read, shards.versions) if manifest.pixels else read()
    found.notes += shards.notes()
    if manifest.size:
        found.shrunk_to, found.altered = manifest.size, f"{manifest.size} {manifest.quality}"
    return found


def unpacked(shards: Shards, rows: np.ndarray, height: int, width: int) -> np.ndarray:
    pixels = np.empty((len(rows), height * width * 3), np.uint8)
    for place, row in enumerate(rows):
        pixels[place] = np.frombuffer(shards.read(row)[0], np.uint8)[-pixels.shape[1] :]
    return pixels.reshape(-1, height, width, 3)
