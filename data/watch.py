"""What a reader has looked at, so that its result can be kept until one of those things changes."""

import hashlib
import os
import stat
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

ABSENT = "absent"
SEEN: ContextVar[dict[str, str] | None] = ContextVar("seen", default=None)


def stamp(path: str, names: Iterable[str] | None = None) -> str:
    try:
        found = os.stat(path)
        if not stat.S_ISDIR(found.st_mode):
            return f"{found.st_size} {found.st_mtime_ns} {found.st_ctime_ns}"
        # Its time alone would not do: mounted buckets and some removable disks never move a folder's.
        listing = os.fsencode("\0".join(os.listdir(path) if names is None else names))
        return f"{found.st_mtime_ns} {hashlib.sha256(listing).hexdigest()[:32]}"
    except OSError:
        return ABSENT


def note(path: str | Path, names: Iterable[str] | None = None) -> None:
    """Call before reading a file, or with the `names` that a folder was found to hold, in the system's order."""
    seen = SEEN.get()
    if seen is not None and str(path) not in seen:
        seen[str(path)] = stamp(str(path), names)


@contextmanager
def watching() -> Iterator[dict[str, str]]:
    token = SEEN.set(seen := dict[str, str]())
    try:
        yield seen
    finally:
        SEEN.reset(token)


def unchanged(seen: Mapping[str, str]) -> bool:
    return all(stamp(path) == before for path, before in seen.items())
