"""A safetensors file put together in memory, to be written while training goes on.

The library's writer goes through the page cache, which takes a core as long as a plain save would take. From one
aligned block, the disk reads the bytes by itself.
"""

import errno
import json
import mmap
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from vivace import files
from vivace.errors import check

DTYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.uint64: "U64",
    torch.uint32: "U32",
    torch.uint16: "U16",
    torch.bool: "BOOL",
    torch.complex64: "C64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
}
BLOCK, HUGE_PAGE = 4096, 2 << 20


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


class Stage:
    """Holds one file at a time. The memory is used again, since touching new pages takes longer than the copy."""

    def __init__(self) -> None:
        self.memory: mmap.mmap | None = None
        self.size = 0

    def fill(self, tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> None:
        entries, end = {}, 0
        # The widest types first, so that each tensor is aligned with no gap, which the format forbids.
        for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].itemsize):
            check(tensor.dtype in DTYPES, f"{name} is of type {tensor.dtype}, which a checkpoint cannot hold.")
            start, end = end, end + tensor.nbytes
            entries[name] = {"dtype": DTYPES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": [start, end]}
        header = json.dumps({"__metadata__": metadata, **entries}).encode()
        header = header.ljust(round_up(8 + len(header), 64) - 8)
        self.size = 8 + len(header) + end
        if self.memory is None or len(self.memory) < self.size:
            self.memory = mmap.mmap(-1, round_up(self.size + BLOCK, HUGE_PAGE), flags=mmap.MAP_PRIVATE)
            # A fork for loader workers would make the next copy fault every page again.
            for advice in ("MADV_HUGEPAGE", "MADV_DONTFORK"):
                with suppress(AttributeError, OSError):
                    self.memory.madvise(getattr(mmap, advice))
        self.memory[: 8 + len(header)] = len(header).to_bytes(8, "little") + header
        data = torch.frombuffer(self.memory, dtype=torch.uint8)[8 + len(header) :]
        for name, entry in entries.items():
            if (tensor := tensors[name].detach()).numel():
                data[slice(*entry["data_offsets"])].view(tensor.dtype).view(tensor.shape).copy_(tensor)

    def write(self, path: Path) -> None:
        with files.replacing(path) as draft:
            try:
                self.pour(draft, getattr(os, "O_DIRECT", 0))
            except OSError as error:
                if error.errno != errno.EINVAL:  # which is how a file system declines direct writes
                    raise
                self.pour(draft, 0)

    def pour(self, path: Path, flags: int) -> None:
        assert self.memory is not None
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | flags, 0o666), "wb", buffering=0) as file:
            rest = memoryview(self.memory)[: round_up(self.size, BLOCK)]
            while rest:
                rest = rest[file.write(rest[: 1 << 30]) :]
            file.truncate(self.size)
