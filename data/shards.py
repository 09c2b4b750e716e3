"""Large files that hold pictures at known places, on a disk or at a URL."""

import os
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from data import remote, watch
from vivace.errors import VivaceError
from vivace.storage import TRANSFERS, Entry, Store

ROW = np.dtype([("shard", "<u4"), ("start", "<u8"), ("size", "<u4"), ("crc", "<u4")])
REQUESTS = 16  # in flight from each process, for shards that are read where they are


class Shards:
    """Remote ones are downloaded if the cache takes them all. If not, each picture is a request for its bytes."""

    def __init__(self, root: Path | Store, names: Sequence[str], listing: dict[str, Entry] | None = None) -> None:
        self.names, self.readers = names, 0
        self.shown = [f"{root}/{name}".rstrip("/") for name in names]
        self.store = root if isinstance(root, Store) else None
        self.paths: list[Path] = []
        if isinstance(root, Path):
            self.paths = [root / name for name in names]
            self.versions: list[Any] = [watch.stamp(str(path)) for path in self.paths]
            self.require([version != watch.ABSENT for version in self.versions])
            return
        with ThreadPoolExecutor(TRANSFERS) as pool:
            self.versions = list(pool.map(listing.get if listing else root.stat, names))
            self.require(self.versions)
            if remote.fits(self.versions):
                folder = remote.hold(root.copies(dict(zip(names, self.versions, strict=True))))
                self.paths = [folder / name for name in names]
            else:
                self.readers = REQUESTS

    def require(self, present: Sequence[object]) -> None:
        for name, found in zip(self.shown, present, strict=True):
            if not found:
                raise VivaceError(f"{name} does not exist. Check --data, or copy the data again.")

    def sizes(self) -> list[int | None]:
        return [path.stat().st_size for path in self.paths] or [entry.size for entry in self.versions]

    def notes(self) -> list[str]:
        remark = "The data is larger than VIVACE_CACHE_GB, so each picture is fetched whenever it is used."
        return [] if self.paths else [remark]

    @contextmanager
    def whole(self, shard: int) -> Iterator[Path]:
        if self.store and not self.paths:
            with self.store.cached(self.names[shard], self.versions[shard]) as path:
                yield path
        else:
            yield self.paths[shard]

    def read(self, row: Any) -> tuple[bytes, str]:
        shard, start, size, crc = row.item()
        if self.store and not self.paths:
            content = self.store.read(self.names[shard], start, start + size)
        else:
            handle = os.open(self.paths[shard], os.O_RDONLY)
            try:
                content = os.pread(handle, size, start)
            finally:
                os.close(handle)
        name = f"{self.shown[shard]} (byte {start})"
        if zlib.crc32(content) != crc:
            ranges = "" if self.paths else ", or its server cannot send a part of a file"
            raise VivaceError(f"{name} is damaged or has changed{ranges}. Copy the data again.")
        return content, name
