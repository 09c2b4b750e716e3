"""Saving in the background. Training waits only while its state is copied in memory."""

import secrets
import warnings
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from vivace import checkpoint, files, shards
from vivace.machine import Machine
from vivace.parallel.team import Team
from vivace.run_folder import RunFolder
from vivace.staging import Stage
from vivace.storage import Unreachable


class Saver:
    """The processes never wait for each other to save: a checkpoint counts once all of its files are there."""

    def __init__(self, folder: RunFolder, machine: Machine, team: Team, keep: int) -> None:
        self.folder, self.machine, self.keep = folder, machine, keep
        self.layout = None if machine.world == 1 else "rows" if team.sharded else "copies" if team.apart else None
        # Names this start, so that files from two starts can never make up one checkpoint.
        self.start = machine.on_first(lambda: secrets.token_hex(3))
        meshes: list[Any] = [p.device_mesh for p in team.model.parameters() if shards.is_sharded(p)]  # type: ignore[attr-defined]
        self.in_first_copy = not meshes or not any(meshes[0].get_coordinate()[:-1])
        # Two threads, so that a store which is away cannot keep a checkpoint off the local disk.
        self.writer, self.sender = ThreadPoolExecutor(1, "write"), ThreadPoolExecutor(1, "send")
        self.stage, self.step = Stage(), -1
        self.writing: Future[None] | None = None
        self.sending: list[Future[None]] = []

    def save(self, step: int, state: Mapping[str, Any], last: bool = False) -> None:
        """With `last`, nothing will be saved later to make up for this one."""
        machine = self.machine
        if machine.rank and not self.layout:
            return
        if self.writing:
            self.writing.result()
        if step == self.step and self.sending:  # its file is about to be written again
            self.sending[-1].result()
        self.step = step
        common = machine.rank == 0 or self.layout == "copies"
        checkpoint.snapshot(self.stage, state, self.layout, common, self.in_first_copy)
        path = self.folder.shard(step, self.start, machine.rank, machine.world) if self.layout else None
        path = path or self.folder.checkpoint(step)
        self.writing = self.writer.submit(self.write, path, step)
        if self.folder.is_remote:
            self.sending.append(self.sender.submit(self.send, self.writing, path, step, last))

    def write(self, path: Path, step: int) -> None:
        with files.writing(path):
            self.folder.checkpoints.mkdir(parents=self.folder.is_remote, exist_ok=True)
        self.stage.write(path)
        if not self.folder.is_remote:
            self.folder.rotate(step, self.keep)

    def send(self, written: Future[None], path: Path, step: int, last: bool) -> None:
        written.result()
        try:
            self.folder.publish(path)
            self.folder.rotate(step, self.keep)
        except Unreachable as error:
            if last:
                raise
            warnings.warn(f"{error} Training goes on, and the next checkpoint will try again.", stacklevel=1)

    def poll(self) -> bool:
        """Raise what went wrong in the background. Return whether a checkpoint is still on its way to a store."""
        if self.writing and self.writing.done():
            self.writing.result()
        while self.sending and self.sending[0].done():
            self.sending.pop(0).result()
        return bool(self.sending)

    def wait(self) -> None:
        """Until every process has saved. torchrun ends them all as soon as one exits."""
        for job in filter(None, (self.writing, *self.sending)):
            job.result()
        self.machine.meet()

    def close(self) -> None:
        """Even after a failure, the checkpoint that is under way is finished."""
        self.writer.shutdown()
        with self.folder.hurrying():
            self.sender.shutdown()
        self.stage = Stage()
