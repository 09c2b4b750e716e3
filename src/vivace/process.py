"""Settings of the whole process that hold during a run and are put back after it."""

import ctypes
import os
import platform
import resource
import signal
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

import psutil
import torch

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4
PR_SET_PDEATHSIG = 1


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """Stop glibc from handing large blocks back to the kernel: faulting them in again can take half of each step."""
    if platform.libc_ver()[0] != "glibc" or "MALLOC_MMAP_MAX_" in os.environ:
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_MAX, 0)
    libc.mallopt(M_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        libc.mallopt(M_MMAP_MAX, 65536)
        libc.mallopt(M_TRIM_THRESHOLD, 64 << 20)
        libc.malloc_trim(0)


@contextmanager
def tuned(threads: int, deterministic: bool = False, same_shapes: bool = False) -> Iterator[None]:
    """With `same_shapes`, cuDNN times its kernels for each new shape, which takes as long as many steps."""
    with ExitStack() as undo:
        undo.enter_context(keeping_freed_memory())
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(threads)
        undo.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
        torch.backends.cudnn.benchmark = same_shapes and not deterministic
        if deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            undo.callback(torch.use_deterministic_algorithms, torch.are_deterministic_algorithms_enabled())
            torch.use_deterministic_algorithms(True)
        yield


def peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def memory_in_use(device: torch.device) -> int:
    return torch.cuda.memory_reserved(device) if device.type == "cuda" else psutil.Process().memory_info().rss


def follow_launcher() -> None:
    """Get SIGTERM when torchrun dies. A process that trained on alone would keep its GPU and the run folder."""
    if sys.platform == "linux" and "TORCHELASTIC_RUN_ID" in os.environ:
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGTERM)


class StopSignal:
    """Holds back signals until the loop can save. A second Ctrl-C quits at once."""

    def __init__(self, numbers: Iterable[int]) -> None:
        self.numbers, self.pid = numbers, os.getpid()
        self.number = 0
        self.since = 0.0

    def receive(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self.pid:  # a loader worker
            return
        if not self.number:
            self.number, self.since = number, time.monotonic()
            if os.environ.get("RANK", "0") == "0":
                os.write(2, b"\nStopping: this step will finish and be saved. Press Ctrl-C again to quit now.\n")
        # Launchers pass a signal on, so one key press can arrive twice.
        elif number == signal.SIGINT and time.monotonic() - self.since > 0.5:
            raise KeyboardInterrupt

    @contextmanager
    def listening(self) -> Iterator[None]:
        with ExitStack() as undo:
            if threading.current_thread() is threading.main_thread():
                for number in self.numbers:
                    undo.callback(signal.signal, number, signal.signal(number, self.receive) or signal.SIG_DFL)
            yield
