"""A run folder at a URL. The store holds the run; a local folder holds what is on its way there."""

import hashlib
import posixpath
import secrets
import shutil
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from vivace import downloads, files
from vivace.errors import VivaceError, check
from vivace.run_folder import RunFolder
from vivace.storage import WEB, Store, Unreachable


class RemoteFolder(RunFolder):
    is_remote = True

    def __init__(self, url: str) -> None:
        self.store = Store(url)
        super().__init__(downloads.cache_folder("runs") / hashlib.sha256(self.store.url.encode()).hexdigest()[:16])
        self.place = self.store.url
        # A store has no locks. Instead this names the latest start, and an earlier one stops when it sees that.
        self.owner = self.path / ".owner"
        self.sent: dict[Path, int] = {}
        self.one_sender = threading.Lock()

    def name(self, path: Path) -> str:
        return path.relative_to(self.path).as_posix()

    def has(self, path: Path) -> bool:
        return self.store.stat(self.name(path)) is not None

    def read_json(self, path: Path) -> dict[str, Any]:
        return files.parse_json(self.store.read(self.name(path)), f"{self.place}/{self.name(path)}")

    @contextmanager
    def fetching(self, path: Path) -> Iterator[Path]:
        with self.store.within(self.name(path)).mirrored() as local:
            yield local

    def claim(self, record: Mapping[str, Any]) -> dict[str, Any] | None:
        check(self.store.scheme not in WEB, f"{self.place} can only be read. Give --out S3, GCS, Azure or SFTP.")
        check(self.store.stat() is None, f"{self.place} is a file. Give --out a folder.")
        self.take_lock()
        if self.owner.exists() and self.has(self.owner) and self.is_owner():
            self.send(*self.unsent())  # the last start was here, and ended before the store had everything
        for path in self.path.iterdir():
            if path.name != ".lock":
                shutil.rmtree(path) if path.is_dir() else path.unlink()

        small = (self.record, self.log, self.result, self.best)
        if self.has(self.record):
            self.refuse_another_run(self.read_json(self.record), record)
            for path in filter(self.has, small):
                self.store.download(self.name(path), path)
                self.sent[path] = path.stat().st_mtime_ns
        else:
            taken = any(map(self.has, (*small, self.weights))) or self.files()
            check(not taken, f"{self.place} holds files that belong to no Vivace run. Give another --out.")
        if self.result.exists() and self.has(self.weights):
            return files.read_json(self.record)
        earlier = super().claim(record)
        self.owner.write_text(secrets.token_hex(8))
        self.send(self.record, self.owner)
        return earlier

    def is_owner(self) -> bool:
        return self.store.read(self.name(self.owner)) == self.owner.read_bytes()

    def unsent(self) -> list[Path]:
        """With the result last: a run that has one is finished."""
        large = [*(path for path in sorted(self.checkpoints.rglob("*.safetensors")) if path != self.best), self.weights]
        if not any(path.exists() for path in large):
            return []
        return [path for path in (self.record, self.log, self.best, *large, self.result) if path.exists()]

    def send(self, *paths: Path) -> None:
        for path in paths:
            if path in (self.record, self.log, self.best):  # training goes on writing these
                stamp, copy = path.stat().st_mtime_ns, path.with_name(f".{path.name}.sending")
                if self.sent.get(path) != stamp or path == self.log:
                    with self.one_sender:
                        with files.writing(copy):
                            shutil.copyfile(path, copy)
                        self.store.upload(copy, self.name(path))
                        copy.unlink()
                    self.sent[path] = stamp
            else:
                self.store.upload(path, self.name(path))

    def publish(self, *paths: Path) -> None:
        large = [path for path in paths if path.suffix == ".safetensors"]
        for old in (old for path in large for old in self.older_copies(path)):
            old.unlink(missing_ok=True)
        try:
            if self.lock:  # the first process
                check(self.is_owner(), f"Another process has taken over {self.place}, so this one stops.")
                self.send(*(path for path in (self.record, self.log, self.best) if path.exists()))
            self.send(*paths)
        except Unreachable as error:
            kept = f"What it lacks is kept in {self.path}: run the same command on this computer to send it."
            raise Unreachable(f"{error} {kept}") from None
        for path in large:
            path.unlink()

    def older_copies(self, path: Path) -> list[Path]:
        """This process's earlier checkpoints that never reached the store."""
        pattern = f"step-*/{path.name}" if path.name.startswith("shard-") else "step-*.safetensors"
        return [old for old in self.checkpoints.glob(pattern) if path != self.weights and old < path]

    def files(self) -> Iterable[str]:
        return [name.removeprefix("checkpoints/") for name in self.store.list("checkpoints")]

    def remove(self, names: list[str]) -> None:
        for name in names:
            self.store.delete(f"checkpoints/{name}")
        for folder in {posixpath.dirname(name) for name in names} - {""}:
            self.store.delete_folder(f"checkpoints/{folder}")

    @contextmanager
    def hurrying(self) -> Iterator[None]:
        self.store.gives_up = True
        try:
            yield
        finally:
            self.store.gives_up = False

    def is_all_sent(self) -> bool:
        """A run that failed has written more of its log, and perhaps better weights, since its last checkpoint."""
        try:
            with self.hurrying():
                if self.owner.exists() and not self.result.exists() and self.is_owner():
                    self.publish()
        except VivaceError:
            return False
        return not self.unsent()

    def release(self) -> None:
        if self.lock and self.is_all_sent():
            shutil.rmtree(self.path, ignore_errors=True)
        super().release()
