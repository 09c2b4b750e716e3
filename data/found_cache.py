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
from data.labelled import Found, Labelled
from data.survey import digest
from vivace import files
from vivace.downloads import cache_folder

VERSION = 2
FEWEST = 2000  # pictures. Fewer are read again in no time.
ALIGNMENT = 64


def save(path: Path, found: Found, seen: dict[str, str], version: str) -> None:
    """A line of JSON, then each array's bytes."""
    shapes = {
        split: [(np.lib.format.dtype_to_descr(column.dtype), column.shape) for column in samples]
        for split, samples in found.splits.items()
    }
    with files.replacing(path) as draft, draft.open("wb") as file:
        file.write(json.dumps([version, seen, vars(found) | {"splits": shapes}]).encode() + b"\n")
        for column in (column for samples in found.splits.values() for column in samples):
            file.write(bytes(-file.tell() % ALIGNMENT))
            file.write(np.ascontiguousarray(column).view(np.uint8).data)


def load(path: Path, version: str) -> Found | None:
    with path.open("rb") as file:
        (saved, seen, fields), at = json.loads(file.readline()), file.tell()
        if saved != version or not watch.unchanged(seen):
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


def file_for(key: Any) -> Path:
    return cache_folder("found") / digest([VERSION, key])


def recalled(key: Any, version: Any = None) -> Found | None:
    # The cache only saves time, so one that is damaged or read-only must not stop the run.
    with suppress(OSError, ValueError):
        return load(file_for(key), digest(version))
    return None


def read_and_keep(key: Any, read: Callable[[], Found], version: Any = None, fewest: int | None = None) -> Found:
    with watch.watching() as seen:
        found = read()
    if sum(len(samples.labels) for samples in found.splits.values()) >= (FEWEST if fewest is None else fewest):
        with suppress(OSError, ValueError):
            save(file_for(key), found, seen, digest(version))
    return found


def remembered(key: Any, read: Callable[[], Found], version: Any = None, fewest: int | None = None) -> Found:
    """What `read` returns. It runs again when `version` changes, or something that it gave to `watch.note`."""
    return recalled(key, version) or read_and_keep(key, read, version, fewest)
