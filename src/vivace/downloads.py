"""The cache of files from URLs. Past its limit, what was used longest ago and is not in use now is deleted."""

import fcntl
import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs

from vivace.errors import check


def cache_folder(name: str) -> Path:
    """A folder under $VIVACE_CACHE, or under the user's cache folder."""
    folder = Path(os.environ.get("VIVACE_CACHE") or platformdirs.user_cache_dir("vivace")) / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def limit() -> int:
    return int(float(os.environ.get("VIVACE_CACHE_GB", 50)) * 1e9)


@contextmanager
def locked(folder: Path, how: int) -> Iterator[None]:
    handle = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(handle, how)
        yield
    finally:
        os.close(handle)


def size_of(folder: Path) -> int:
    """A name says 0 where the server gave no size. Drafts are hidden, and may vanish while they are measured."""
    named = int(folder.name.rpartition("-")[2])
    return named or sum(path.stat().st_size for path in folder.rglob("[!.]*") if path.is_file())


def make_room(root: Path) -> None:
    folders = sorted(root.glob("[0-9a-f]" * 24 + "-[0-9]*"), key=lambda folder: folder.stat().st_mtime_ns)
    sizes = {folder: size_of(folder) for folder in folders}
    excess = sum(sizes.values()) - limit()
    for folder in folders:
        if excess <= 0:
            return
        try:
            with locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB):
                shutil.rmtree(folder)
        except BlockingIOError:
            continue
        excess -= sizes[folder]


@contextmanager
def holding(url: str, version: object, size: int) -> Iterator[Path]:
    """A folder for `size` bytes from this URL, or 0 if not known. No process deletes it until the block ends."""
    check(
        size <= limit(),
        f"{url} holds {size / 1e9:,.2f} GB, and the cache takes {limit() / 1e9:g} GB. Raise VIVACE_CACHE_GB.",
    )
    root = cache_folder("remote")
    # The size is in the name, so that the cache is measured without a walk through it.
    folder = root / f"{hashlib.sha256(repr((url, version)).encode()).hexdigest()[:24]}-{size}"
    handle = None
    try:
        with locked(root, fcntl.LOCK_EX):
            is_new = not folder.exists()
            (folder / "files").mkdir(parents=True, exist_ok=True)
            os.utime(folder)
            handle = os.open(folder, os.O_RDONLY)
            fcntl.flock(handle, fcntl.LOCK_SH)
            if is_new:
                make_room(root)
        yield folder / "files"
    finally:
        if handle is not None:
            os.close(handle)


@contextmanager
def filling(folder: Path) -> Iterator[None]:
    """One process downloads while the others wait."""
    with locked(folder, fcntl.LOCK_EX):
        yield
    if folder.parent.name.endswith("-0"):  # only now can it be measured
        with locked(folder.parents[1], fcntl.LOCK_EX):
            make_room(folder.parents[1])
