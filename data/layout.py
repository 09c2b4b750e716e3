"""Finding files and splits in a folder, as people have it."""

import hashlib
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter
from pathlib import Path

import numpy as np

from data import remote, watch
from vivace.errors import VivaceError, check
from vivace.urls import is_url

SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"} | dict.fromkeys(
    ("val", "valid", "validation", "dev"), "val"
)
SYSTEM_ENTRIES = {"__macosx", "@eadir", "$recycle.bin", "thumbs.db", "desktop.ini", "system volume information"}
DEEPEST = 16
NAME, PATH = attrgetter("name"), attrgetter("path")


def existing(source: str | Path) -> Path:
    """The path, or the local copy of a URL."""
    if is_url(source):
        return remote.mirror(str(source))
    path = Path(source).expanduser()
    check(path.exists(), f"{source} does not exist. Check the path given to --data.")
    return path


def listing(folder: str | Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as scan:
        found = list(scan)
    watch.note(folder, map(NAME, found))
    return found


def is_visible(name: str) -> bool:
    return name[0] != "." and name.lower() not in SYSTEM_ENTRIES


def entries(folder: str | Path) -> list[os.DirEntry[str]]:
    """A folder's contents by name, without hidden entries and what operating systems leave behind."""
    return sorted((entry for entry in listing(folder) if is_visible(entry.name)), key=NAME)


def walk(folder: str | Path, suffixes: tuple[str, ...], depth: int = 0) -> Iterator[str]:
    """Every visible file below a folder that ends, in any letter case, with one of the lower-case suffixes."""
    check(depth <= DEEPEST, f"{folder} is nested more than {DEEPEST} folders deep. Look for a link that loops.")
    found = listing(folder)
    # The usual folder holds files of one kind and nothing else, and is dealt with without a loop in Python.
    names = "\0" + "\0".join(map(NAME, found)).lower() + "\0"
    kind = names[names.rfind(".") : -1]
    is_uniform = kind in suffixes and "\0." not in names and names.count(kind + "\0") == len(found)
    if is_uniform and not any(map(os.DirEntry.is_dir, found)):
        yield from sorted(map(PATH, found))
        return
    for entry in sorted((entry for entry in found if is_visible(entry.name)), key=NAME):
        if entry.is_dir():
            yield from walk(entry.path, suffixes, depth + 1)
        elif entry.name.lower().endswith(suffixes):
            yield entry.path
        elif entry.is_symlink():
            watch.note(entry.path)  # it may come to point at a folder


def holds(folder: str | Path, suffixes: tuple[str, ...]) -> bool:
    """Whether `walk` would find anything. A large folder is not read to its end."""
    with os.scandir(folder) as scan:
        first = next((e for e in scan if e.name[0] != "." and e.name.lower().endswith(suffixes)), None)
    if first and first.is_file():
        watch.note(first.path)
        return True
    return next(walk(folder, suffixes), None) is not None


def split_in(name: str) -> str | None:
    """The one split that a name such as seg_train, test1 or ValSet mentions."""
    found = {SPLITS.get(re.sub("(set|data)$", "", word)) for word in re.findall("[a-z]+", name.lower())} - {None}
    return found.pop() if len(found) == 1 else None


def by_split(paths: Iterable[Path]) -> dict[str, Path]:
    """The folders or files that are named for a split, under "train", "val" and "test"."""
    found: dict[str, Path] = {}
    for path in paths:
        if split := SPLITS.get((path.name if path.is_dir() else path.name.partition(".")[0]).strip().lower()):
            if split in found:
                raise VivaceError(f"{found[split]} and {path} both name the {split} split. Rename or move one.")
            found[split] = path
    return found


def split_folders(folder: Path) -> dict[str, Path]:
    return by_split(Path(entry) for entry in entries(folder) if entry.is_dir())


def held_count(count: int, share: float) -> int:
    """How many of a group to validate on: at least one, and never the last one."""
    return min(count - 1, max(1, round(share * count)))


def held_out(names: Sequence[str], share: float, groups: np.ndarray | None = None) -> np.ndarray:
    """A mask of the samples to validate on: that share of each group, always leaving one to train on.

    It follows from the samples' names alone, so every seed, machine and recipe validates on the same ones.
    """
    ranks = np.array([hashlib.blake2b(name.encode(errors="replace"), digest_size=8).digest() for name in names])
    groups = np.zeros(len(names), int) if groups is None else groups
    order = np.lexsort((ranks, groups))
    mask = np.zeros(len(names), bool)
    for members in np.split(order, np.unique(groups[order], return_index=True)[1][1:]):
        mask[members[: held_count(len(members), share)]] = True
    return mask
