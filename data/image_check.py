"""Decoding and hashing every picture before training, once for each state of the files."""

import hashlib
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from operator import attrgetter
from pathlib import Path

import numpy as np

from data import decode
from data.labelled import Labelled, key_of
from data.records import content_of
from vivace import files
from vivace.downloads import cache_folder
from vivace.errors import VivaceError, check

CHUNK = 256
SIZE_AND_TIME = attrgetter("st_size", "st_mtime_ns")


def key_or_fault(content: bytes, name: str) -> int | str:
    try:
        # By Pillow, which notices data that ends too soon.
        with decode.opened(name, content) as image:
            decode.pixels(image, 1 / 8)
    except VivaceError as error:
        return str(error)
    return key_of(content)


def examine(path: str) -> int | str:
    try:
        return key_or_fault(content_of(path), path)
    except VivaceError as error:
        return str(error)


def cache_file(paths: np.ndarray) -> Path:
    digest = hashlib.sha256(np.ascontiguousarray(paths).data)
    for start in range(0, len(paths), 1 << 14):
        stamps = []
        for path in paths[start : start + (1 << 14)].tolist():
            try:
                stamps.append(b"%d %d " % SIZE_AND_TIME(os.stat(path)))
            except OSError:  # such as a link to nothing, which `examine` reports
                continue
        digest.update(b"".join(stamps))
    return cache_folder("checked") / f"{digest.hexdigest()}.v1.npy"


def examine_all(paths: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """Each file's key, zero where it is broken, and the messages for the broken ones."""

    def chunk(start: int) -> list[int | str]:
        return [examine(os.fsdecode(path)) for path in paths[unknown[start : start + CHUNK]].tolist()]

    # The cache only saves time, so a home folder that is read-only must not stop the run.
    cached, keys = None, np.zeros(len(paths), np.uint64)
    with suppress(OSError, ValueError, EOFError):
        cached = cache_file(paths)
        keys = np.load(cached)
    unknown = np.flatnonzero(keys == 0)
    if len(unknown) > 50_000:
        print(f"Checking {len(unknown):,} pictures. This is done once.", flush=True)
    with ThreadPoolExecutor() as pool:
        found = [outcome for outcomes in pool.map(chunk, range(0, len(unknown), CHUNK)) for outcome in outcomes]
    keys[unknown] = np.array([0 if isinstance(outcome, str) else outcome for outcome in found], np.uint64)
    if cached and found:
        with suppress(VivaceError), files.replacing(cached) as draft, draft.open("wb") as file:
            np.save(file, keys)
    return keys, [outcome for outcome in found if isinstance(outcome, str)]


def report(broken: list[str], skip: bool, notes: list[str]) -> None:
    if broken:
        listed = "\n".join(broken[:10])
        check(skip, f"{listed}\nTo leave out the {len(broken)} broken file(s), give --skip-broken.")
        notes.append(f"Skipped {len(broken)} broken file(s):\n{listed}")


def checked(samples: Labelled, skip: bool, notes: list[str]) -> Labelled:
    """The samples that can be read, with their keys."""
    if samples.keys.all():
        return samples
    keys, broken = examine_all(samples.pictures)
    report(broken, skip, notes)
    check(keys.any(), "\n".join([*broken[:10], f"None of the {len(broken)} images of that split can be read."]))
    return samples._replace(keys=keys).where(keys != 0)
