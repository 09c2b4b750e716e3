"""Local copies of data at a URL. They stay in the cache until this process ends, since training reads them."""

import threading
from collections.abc import Iterable
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path

from vivace import downloads
from vivace.errors import VivaceError
from vivace.storage import Entry, Store, Unreachable

HELD: dict[Path, ExitStack] = {}
LOCK = threading.Lock()


def hold(copy: AbstractContextManager[Path]) -> Path:
    with ExitStack() as stack:
        path = stack.enter_context(copy)
        with LOCK:
            if path not in HELD:
                HELD[path] = stack.pop_all()
    return path


def mirror(url: str) -> Path:
    return hold(Store(url).mirrored())


def has(store: Store, name: str) -> bool:
    """False too where the store refuses the question, as it may if the URL is a file's."""
    try:
        return bool(store.stat(name))
    except Unreachable:
        raise
    except VivaceError:
        return False


def fits(files: Iterable[Entry]) -> bool:
    return sum(file.size or 0 for file in files) <= downloads.limit()
