"""This process's device, and the other processes that torchrun started beside it."""

import atexit
import functools
import gc
import os
import platform
import re
import signal
import sys
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from vivace import process
from vivace.errors import VivaceError, check, is_bad_input

T = TypeVar("T")
# How long a process waits for one that prepares data or saves, and for the others to run out of memory too.
PATIENT, BRIEF = timedelta(days=1), timedelta(seconds=15)


def system_file(path: str) -> str:
    return Path(path).read_text() if os.path.exists(path) else ""


@dataclass(frozen=True)
class Machine:
    device: torch.device
    rank: int = 0
    world: int = 1
    local_world: int = 1  # how many processes share this computer

    @property
    def cores(self) -> int:
        usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        return max(1, usable // self.local_world)

    @property
    def memory(self) -> int:
        """The device's bytes in all, not those free at the moment, so that a choice made from it repeats."""
        if self.device.type == "cuda":
            return torch.cuda.get_device_properties(self.device).total_memory
        total, container = psutil.virtual_memory().total, system_file("/sys/fs/cgroup/memory.max").strip()
        return min(total, int(container) if container.isdigit() else total) // self.local_world

    @property
    def has_bf16(self) -> bool:
        """In hardware. Emulated, it is many times slower than fp32."""
        if self.device.type == "cuda":
            return torch.cuda.is_bf16_supported(including_emulation=False)
        is_wide = self.device.type == "cpu" and torch.backends.cpu.get_cpu_capability() == "AVX512"
        return is_wide and bool(re.search("avx512_bf16|amx_bf16", system_file("/proc/cpuinfo")))

    def describe(self) -> dict[str, Any]:
        cpu = re.search(r"model name\s*: (.*)", system_file("/proc/cpuinfo"))
        return {
            "device": self.device.type,
            "processes": self.world,
            "gpu": torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else None,
            "cpu": cpu[1] if cpu else platform.processor(),
            "cpu_capability": torch.backends.cpu.get_cpu_capability(),
            "cores": self.cores * self.local_world,
            "memory_gib": round(self.memory / 2**30, 1),
            "system": platform.system(),
        }

    def sum(self, tensor: Tensor) -> Tensor:
        """Summed in place over all processes."""
        if self.world > 1:
            dist.all_reduce(tensor)
        return tensor

    def largest(self, *values: float) -> tuple[float, ...]:
        """Each value's maximum over all processes. It travels by CPU, so no GPU has to wait."""
        if self.world == 1:
            return values
        tensor = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return tuple(tensor.tolist())

    def meet(self) -> None:
        """Wait for all processes, for as long as they take."""
        if self.world > 1:
            dist.all_reduce(torch.zeros(1), group=side_groups(dist.group.WORLD)[PATIENT])

    def agree_soon(self, *values: float) -> bool:
        """Whether all processes come here within seconds, with the same values. If they do not, the job must end."""
        tensor = torch.tensor([*values, *(-value for value in values)], dtype=torch.float64)
        try:
            dist.all_reduce(tensor, dist.ReduceOp.MAX, side_groups(dist.group.WORLD)[BRIEF])
        except RuntimeError:
            return False
        return not tensor.view(2, -1).sum(0).any()

    def on_first(self, work: Callable[[], T]) -> T:
        """Do the work in the first process alone. All get its result, or its refusal."""
        if self.world == 1:
            return work()
        outcome: list[Any] = [None]
        if self.rank == 0:
            try:
                outcome = [work()]
            except Exception as error:
                if not is_bad_input(error):
                    raise
                outcome = [VivaceError(str(error))]
        dist.broadcast_object_list(outcome, 0, side_groups(dist.group.WORLD)[PATIENT], torch.device("cpu"))
        if isinstance(outcome[0], VivaceError):
            raise outcome[0]
        return outcome[0]

    def gather(self, value: T) -> list[T]:
        """Every process's value, in the first process. The others get an empty list."""
        if self.world == 1:
            return [value]
        values: list[Any] = [None] * (0 if self.rank else self.world)
        dist.gather_object(value, values or None, 0, side_groups(dist.group.WORLD)[PATIENT])
        return values

    def first_then_rest(self, work: Callable[[], T]) -> T:
        """Do the work in every process, letting the first one fill the caches."""
        results = []
        self.on_first(lambda: results.append(work()))
        result = results[0] if results else work()
        self.meet()
        return result


def pick_device(name: str | None) -> torch.device:
    present = torch.accelerator.current_accelerator(check_available=True)
    name = (name or (present.type if present else "cpu")).lower()
    check(re.fullmatch(r"cpu|mps|cuda(:\d+)?", name), f"--device must be cpu, cuda, cuda:N or mps, not {name}.")
    device = torch.device(name)
    check(name == "cpu" or (present and present.type == device.type), f"No {name} device is here. Use --device cpu.")
    if device.type == "cuda":
        index = int(os.environ.get("LOCAL_RANK", 0)) if device.index is None else device.index
        count = torch.cuda.device_count()
        check(index < count, f"GPU {index} is wanted, but this computer has {count}. Start fewer processes.")
        device = torch.device("cuda", index)
        torch.cuda.set_device(device)
    return device


@functools.cache
def side_groups(world: Any) -> dict[timedelta, Any]:
    """Groups on the CPU beside the one that trains, each with a time limit of its own."""
    # The patient one first: connecting counts against the limit, and it brings the processes into step.
    return {limit: dist.new_group(backend="gloo", timeout=limit) for limit in (PATIENT, BRIEF)}


def fresh_store(store: Any, rank: int, world: int) -> Any:
    """A part of torchrun's store that no earlier attempt has used.

    The store outlives a restart, and a process that found an old address in it would connect to a dead one.
    Each process shows a ticket, until the first one has answered it with the name of the new part.
    """
    ticket = uuid.uuid4().hex
    if rank:
        store.set(f"vivace/ticket/{rank}", ticket)
        ticket = store.get(f"vivace/answer/{ticket}").decode()
        store.set(f"{ticket}/heard/{rank}", "")
    deadline = time.monotonic() + store.timeout.total_seconds()
    for other in range(1, world) if rank == 0 else ():
        while not store.check([f"{ticket}/heard/{other}"]):
            check(time.monotonic() < deadline, f"Process {other} never joined the job.")
            store.set(f"vivace/answer/{store.get(f'vivace/ticket/{other}').decode()}", ticket)
            time.sleep(0.002)
    return dist.PrefixStore(ticket, store)


def leave_group() -> None:
    if hasattr(sys, "last_value"):  # after an error, NCCL can wait for ever for the others to leave too
        signal.alarm(10)
    # gloo's threads need the GIL to free their last tensors, and can abort the process if Python is shutting down.
    time.sleep(0.2)
    side_groups.cache_clear()
    gc.collect()  # a DDP wrapper would keep the group and its threads alive
    if dist.is_initialized():
        dist.destroy_process_group()


def join_group(device: torch.device) -> None:
    if dist.is_initialized():
        return
    timeout = timedelta(seconds=float(os.environ.get("VIVACE_RANK_TIMEOUT", 900)))
    store, rank, world = dist.HashStore(), 0, 1
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        process.follow_launcher()
        store, rank, world = next(dist.rendezvous("env://", timeout=timeout))
        store = fresh_store(store, rank, world)
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=world, timeout=timeout)
    # Kept until exit, so that one program can train and score several times.
    atexit.register(leave_group)


def find_machine(device_name: str | None = None) -> Machine:
    """The machine, connected to the other processes if torchrun started any."""
    device = pick_device(device_name)
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        join_group(device)
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return Machine(device)
    side_groups(dist.group.WORLD)
    return Machine(device, dist.get_rank(), dist.get_world_size(), int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
