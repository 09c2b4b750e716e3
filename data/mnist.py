"""MNIST (LeCun et al. 1998), Fashion-MNIST (Xiao et al. 2017), and other pictures in their IDX files."""

import gzip
import math
import re
import shutil
import struct
import zlib
from pathlib import Path

import numpy as np

from data import layout, remote, watch
from data.download import download
from data.labelled import Found, in_memory
from data.pack_format import MANIFEST
from vivace import files
from vivace.downloads import cache_folder
from vivace.errors import VivaceError, check
from vivace.storage import Store
from vivace.urls import is_url

FILES = [f"{split}-{kind}-ubyte.gz" for split in ("train", "t10k") for kind in ("images-idx3", "labels-idx1")]
# Each set's address, and the MD5 of each of FILES.
DOWNLOADS = {
    "mnist": (
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        "f68b3c2dcbeaaa9fbdd348bbdeb94873",
        "d53e105ee54ea40749a09fcbcd1e9432",
        "9fb629c4189551a2d022fa330f9573f3",
        "ec29112dd5afa0611ce80d1b7f02629c",
    ),
    "fashionmnist": (
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
        "25c81989df183df01b3e8a0aad5dffbe",
        "bef4ecab320f06d8554ea6380940ec79",
        "bb300cfdad3c16e7a12a480ee83cd310",
    ),
}
SPLITS = layout.SPLITS | {"t10k": "test"}
NAME = re.compile(
    rf"(?P<prefix>|.*[-_. ])(?P<split>{'|'.join(SPLITS)})[-_. ](?P<kind>image|label)s?"
    r"(?=[-_. ].)(?:[-_. ]idx\d?)?(?:[-_. ]ubyte)?(?: ?\(\d+\))?(?:\.gz)?",
    re.IGNORECASE,
)
DIMENSIONS = {"image": 3, "label": 1}
UNSIGNED_BYTES = 8
LARGEST_FILE = 2 << 30


def idx_files(folder: Path) -> list[Path]:
    """Some archivers unpack each file into a folder of the same name."""
    named = [Path(entry) for entry in layout.entries(folder) if NAME.fullmatch(entry.name)]
    inner = [Path(entry) for path in named if path.is_dir() for entry in layout.entries(path)]
    return [path for path in named + inner if NAME.fullmatch(path.name) and path.is_file()]


def places(folder: Path, depth: int = 2) -> list[Path]:
    """The folders with IDX files: this one, or those below it that are named as in torchvision's MNIST/raw."""
    if idx_files(folder):
        return [folder]
    likely = [Path(e) for e in layout.entries(folder) if re.search("mnist|^raw$", e.name, re.I) and e.is_dir()]
    return [place for inner in likely if depth for place in places(inner, depth - 1)]


def fetch(name: str) -> Path:
    address, *checksums = DOWNLOADS[name]
    folder = cache_folder(name)
    for file, md5 in zip(FILES, checksums, strict=True):
        if not (folder / file).exists():
            with files.replacing(folder / file) as draft:
                shutil.move(download(address + file, md5), draft)
    return folder


def locate(source: str) -> Path | None:
    """The folder with IDX files, or one such file, if `source` is, holds or names that."""
    if is_url(source):
        store = Store(source)
        is_other = store.url.lower().endswith(".tar") or remote.has(store, MANIFEST) or store.stat()
        is_idx = not is_other and any(NAME.fullmatch(name.rpartition("/")[2]) for name in store.list())
        return locate(str(layout.existing(source))) if is_idx else None
    path = Path(source).expanduser()
    if not path.exists():
        name = re.sub("[-_]", "", source.lower())
        return fetch(name) if name in DOWNLOADS else None
    if path.is_file():
        return path if NAME.fullmatch(path.name) else None
    found = places(path)
    check(len(found) < 2, f"{source} holds several sets of IDX files. Give --data one: {', '.join(map(str, found))}.")
    return found[0] if found else None


def read_idx(path: Path, kind: str) -> np.ndarray:
    dimensions = DIMENSIONS[kind]
    watch.note(path)
    try:
        with path.open("rb") as raw:
            # Browsers unpack a download and keep its name, so the name does not tell.
            file = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            magic, *shape = struct.unpack(f">{1 + dimensions}I", file.read(4 + 4 * dimensions))
            check(magic == UNSIGNED_BYTES << 8 | dimensions, f"{path} is not an IDX file of 8-bit {kind}s. Replace it.")
            size = math.prod(shape)
            check(0 < size <= LARGEST_FILE, f"{path} declares {size:,} values. An IDX file may have 1 to 2 GiB.")
            return np.frombuffer(file.read(size + 1), np.uint8).reshape(shape)
    except VivaceError:
        raise
    except (OSError, EOFError, ValueError, struct.error, zlib.error) as error:
        raise VivaceError(f"{path} is cut short or damaged ({error}). Download it again.") from error


def parts_of(path: Path) -> dict[tuple[str, str], list[Path]]:
    """The copies of each file, by split and kind. One file stands for all those beside it that begin as it does."""
    given = NAME.fullmatch(path.name) if path.is_file() else None
    parts: dict[tuple[str, str], list[Path]] = {}
    for file in idx_files(path.parent if given else path):
        name = NAME.fullmatch(file.name)
        if name and (not given or name["prefix"].lower() == given["prefix"].lower()):
            parts.setdefault((SPLITS[name["split"].lower()], name["kind"].lower()), []).append(file)
    return parts


def read_part(path: Path, split: str, kind: str) -> tuple[Path, np.ndarray]:
    copies = parts_of(path).get((split, kind), [])
    check(copies, f"{path} lacks the IDX file of the {split} {kind}s. Put it beside the others.")
    values = read_idx(copies[0], kind)
    for other in copies[1:]:
        check(
            np.array_equal(values, read_idx(other, kind)),
            f"{copies[0]} and {other} differ, and both hold the {split} {kind}s. Move one away or, where their "
            "names begin differently, give --data the one to use.",
        )
    return copies[0], values


def training_size(path: Path) -> int:
    return len(read_part(path, "train", "label")[1]) if ("train", "label") in parts_of(path) else 0


def read_mnist(path: Path) -> Found:
    """The classes are the labels' numbers, since IDX files hold no names."""
    splits, names = {}, [str(number) for number in range(256)]
    for split in dict.fromkeys(split for split, _ in parts_of(path)):
        (image_file, images), (label_file, labels) = (read_part(path, split, kind) for kind in DIMENSIONS)
        check(
            len(images) == len(labels),
            f"{image_file} has {len(images):,} images and {label_file} has {len(labels):,} labels. "
            "Take both from the same set.",
        )
        is_by_column = image_file.name.lower().startswith("emnist")
        splits[split] = in_memory(images.swapaxes(1, 2) if is_by_column else images, labels, names)
    classes = sorted(np.unique(splits["train"].labels).tolist(), key=int) if "train" in splits else None
    return Found(splits, classes, scores_on_test="test" in splits and "val" not in splits)
