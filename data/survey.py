"""Reading every file once before training, so that a bad one stops the run at its start."""

import hashlib
import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import msgspec

from vivace import files
from vivace.downloads import cache_folder

T = TypeVar("T")
R = TypeVar("R")
VERSION = 1


def digest(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def stamp(paths: Iterable[str]) -> str:
    """A cache key that changes when one of the files does."""
    stats = ((os.path.abspath(path), os.stat(path)) for path in paths)
    return digest([VERSION, *((path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in stats)])


def in_threads(work: Callable[[T], R], items: Sequence[T]) -> list[R]:
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        return list(pool.map(work, items))


def remembered(name: str, key: str, kind: Any, make: Callable[[], R]) -> R:
    """What `make` returns, kept as JSON in the cache."""
    file = cache_folder(name) / f"{key}.json"
    if file.exists():
        return msgspec.json.decode(file.read_bytes(), type=kind)
    value = make()
    with files.replacing(file) as draft:
        draft.write_bytes(msgspec.json.encode(value))
    return value
