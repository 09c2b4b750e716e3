"""Keeping what a reader of pictures found, so that the next start maps one file instead."""

import json
import math
import mmap
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from data import watch
from data.cache import cache_folder
from data.labelled import Found, Labelled
from data.survey import digest
from vivace import files

VERSION = 1
FEWEST = 2000  # pictures. Fewer are read again in no time.
ALIGNMENT = 64


def save(path: Path, found: Found, seen: dict[str, str]) -> None:
    """A line of JSON, then each array's bytes."""
    shapes = {
        split: [(np.lib.format.dtype_to_descr(column.dtype), column.shape) for column in samples]
        for split, samples in found.splits.items()
    }
    with files.replacing(path) as draft, draft.open("wb") as file:
        file.write(json.dumps([seen, vars(found) | {"splits": shapes}]).encode() + b"\n")
        for column in (column for samples in found.splits.values() for column in samples):
            file.write(bytes(-file.tell() % ALIGNMENT))
            file.write(np.ascontiguousarray(column).view(np.uint8).data)


def load(path: Path) -> Found | None:
    with path.open("rb") as file:
        (seen, fields), at = json.loads(file.readline()), file.tell()
        if not watch.unchanged(seen):
            return None
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    for split, shapes in fields["splits"].items():
        columns = []
        for kind, shape in shapes:
            at += -at % ALIGNMENT
            columns.append(
                np.frombuffer(mapped, np.lib.format.descr_to_dtype(kind), math.prod(shape), at).reshape(shape)
            )
            at += columns[-1].nbytes
        fields["splits"][split] = Labelled(*columns)
    return Found(**fields)


def remembered(key: Any, read: Callable[[], Found]) -> Found:
    """What `read` returns. It runs again when a file or folder that it gave to `watch.note` has changed."""
    # The cache only saves time, so one that is damaged or read-only must not stop the run.
    path = None
    with suppress(OSError, ValueError):
        path = cache_folder("found") / digest([VERSION, key])
        if found := load(path):
            return found
    with watch.watching() as seen:
        found = read()
    if path and sum(len(samples.labels) for samples in found.splits.values()) >= FEWEST:
        with suppress(OSError, ValueError):
            save(path, found, seen)
    return found
