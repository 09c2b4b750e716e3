"""A run's folder: its record, log, checkpoints and result."""

import errno
import fcntl
import json
import os
import re
import warnings
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import IO, Any

from vivace import files, settings
from vivace.errors import VivaceError, check
from vivace.urls import is_url

CHECKPOINT = re.compile(r"step-(\d+)(\.safetensors|\.[0-9a-f]{6})")
SHARD = re.compile(r"shard-\d+-of-(\d+)\.safetensors")


class RunFolder:
    is_remote = False

    def __init__(self, path: Path | str) -> None:
        self.path = Path(path).expanduser()
        self.place: Path | str = self.path  # as the user knows it
        self.record = self.path / "recipe.json"
        self.log = self.path / "metrics.jsonl"
        self.result = self.path / "result.json"
        self.weights = self.path / "model.safetensors"
        self.checkpoints = self.path / "checkpoints"
        self.best = self.checkpoints / "best.safetensors"
        self.lock: IO[bytes] | None = None

    def has(self, path: Path) -> bool:
        return path.is_file()

    def read_json(self, path: Path) -> dict[str, Any]:
        return files.read_json(path)

    def fetching(self, path: Path) -> AbstractContextManager[Path]:
        """Within this, one of the run's files or folders is on the local disk."""
        return nullcontext(path)

    def publish(self, *paths: Path) -> None:
        """Make files that were just written part of the run."""

    def write_record(self, record: Mapping[str, Any]) -> None:
        files.write_json(self.record, record)
        self.publish(self.record)

    def take_lock(self) -> None:
        if self.lock:
            return
        check(not self.path.is_file(), f"{self.path} is a file. Give --out a folder.")
        with files.writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            lock = (self.path / ".lock").open("ab")
            try:
                # Unlike flock, this lock does not pass to loader workers, which can outlive a killed run.
                fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno in (errno.EACCES, errno.EAGAIN):
                    lock.close()
                    message = f"{self.place} is in use by another process. Wait for it to end, or give another --out."
                    raise VivaceError(message) from error
                warnings.warn(f"{self.path} cannot be locked: let no other process write there.", stacklevel=1)
            self.lock = lock

    def claim(self, record: Mapping[str, Any]) -> dict[str, Any] | None:
        """Take the folder for this run. Return its earlier record if the same run has been here before."""
        self.take_lock()
        if self.record.exists():
            earlier = files.read_json(self.record)
            self.refuse_another_run(earlier, record)
            for leftover in [
                *self.path.glob(".*.part"),
                *self.checkpoints.rglob(".*.part"),
                *self.checkpoints.rglob(".tmp*"),
            ]:
                leftover.unlink()
            return earlier
        for path in (self.log, self.result, self.weights, self.checkpoints):
            check(not path.exists(), f"{path} is there already and belongs to no Vivace run. Give another --out.")
        files.write_json(self.record, record)
        return None

    def release(self) -> None:
        if self.lock:
            self.lock.close()

    def refuse_another_run(self, earlier: Mapping[str, Any], record: Mapping[str, Any]) -> None:
        shared = [each.get("cooperation", {}) for each in (earlier, record)]
        off = dict.fromkeys(shared[0] | shared[1], "off")
        found = settings.differences(earlier["settings"] | off | shared[0], record["settings"] | off | shared[1])
        if earlier["recipe"] != record["recipe"]:
            found.insert(0, f"the recipe is {earlier['recipe']} there and {record['recipe']} here")
        if earlier["data"]["fingerprint"] != record["data"]["fingerprint"]:
            found.insert(0, f"the data differs from what it was trained on ({earlier['data']['source']})")
        if not found and earlier["network"] != record["network"]:
            found.append("the network has other layers")
        check(
            not found,
            f"{self.place} holds another run: {'; '.join(found)}. "
            "Repeat its command to resume it, or give another --out to start a new run.",
        )

    def hurrying(self) -> AbstractContextManager[None]:
        """Within this, nothing waits for a store that is away."""
        return nullcontext()

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step-{step:08d}.safetensors"

    def shard(self, step: int, start: str, rank: int, world: int) -> Path:
        return self.checkpoints / f"step-{step:08d}.{start}" / f"shard-{rank:05d}-of-{world:05d}.safetensors"

    def files(self) -> Iterable[str]:
        """The names of those under checkpoints/."""
        return [
            Path(folder, name).relative_to(self.checkpoints).as_posix()
            for folder, _, names in os.walk(self.checkpoints)
            for name in names
        ]

    def remove(self, names: list[str]) -> None:
        for path in map(self.checkpoints.joinpath, names):
            path.unlink(missing_ok=True)
            if path.parent != self.checkpoints:
                with suppress(OSError):  # it is not empty yet, or another process has removed it
                    path.parent.rmdir()

    def survey(self) -> list[tuple[int, str, bool, list[str]]]:
        """Each checkpoint's step, name, whether all of its files are there, and those files. Newest first."""
        members: dict[tuple[int, str], list[str]] = {}
        for name in self.files():
            if found := CHECKPOINT.fullmatch(name.partition("/")[0]):
                members.setdefault((int(found[1]), found[0]), []).append(name)
        rows = []
        for (step, name), names in sorted(members.items(), reverse=True):
            counts = [int(found[1]) for each in names if (found := SHARD.fullmatch(each.partition("/")[2]))]
            is_whole = len(counts) == counts[0] if counts else names == [name] and name.endswith(".safetensors")
            if is_whole or names != [name]:
                rows.append((step, name, is_whole, names))
        return rows

    def saved(self) -> list[tuple[int, Path]]:
        """The checkpoints that every process finished, newest first."""
        return [(step, self.checkpoints / name) for step, name, is_whole, _ in self.survey() if is_whole]

    def rotate(self, step: int, keep: int) -> None:
        # Counted from the step just saved: a damaged file with a later number must not push it out.
        found = [row for row in self.survey() if row[0] <= step]
        kept = sorted({saved for saved, _, is_whole, _ in found if is_whole})[-keep:]
        for saved, _, _, names in found:
            if kept and saved < kept[-1] and saved not in kept:
                self.remove(names)

    def best_so_far(self) -> dict[str, Any] | None:
        try:
            return files.read_tensors(self.best, details_only=True)[1]["best"] if self.best.exists() else None
        except files.DamagedFile as error:
            warnings.warn(f"{error} The next evaluation will replace it.", stacklevel=1)
            return None

    def append(self, row: Mapping[str, Any]) -> None:
        with files.writing(self.log), open(self.log, "a") as log:
            log.write(json.dumps({"format": files.FORMAT, **row}) + "\n")

    def log_size(self) -> int:
        return self.log.stat().st_size if self.log.exists() else 0

    def rewind_log(self, size: int) -> None:
        """Drop the rows of steps that are about to be repeated."""
        if self.log_size() > size:
            with files.writing(self.log), open(self.log, "rb+") as log:
                log.truncate(size)


def open_folder(place: Path | str) -> RunFolder:
    """The run folder at a path or a URL."""
    if not is_url(place):
        return RunFolder(place)
    from vivace.remote_folder import RemoteFolder

    return RemoteFolder(str(place))


def run_record(source: str) -> dict[str, Any] | None:
    """The recipe.json of a run folder, or None where `source` is something else."""
    record = RunFolder(source).record
    return files.read_json(record) if record.is_file() else None
