"""Reading a sharded checkpoint on any number of processes, with torch's distributed checkpoint."""

import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from vivace.checkpoint import Keys, Wanted


class Recutter(dcp.DefaultLoadPlanner):
    """Plans the reads that fill plain tensors, each standing for some rows of a saved one."""

    def __init__(self, folder: Path, wanted: Wanted) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        # This reader takes its index from the files' JSON headers.
        self.reader, self.wanted = dcp.HuggingFaceStorageReader(str(folder)), wanted
        self.index: dict[str, Any] = self.reader.read_metadata().state_dict_metadata
        self.blanks: dict[str, Tensor] = {}
        self.reads: list[dcp.ReadItem] = []

    def blank(self, name: str, keys: Keys) -> Tensor | None:
        """A tensor for `read` to fill."""
        saved = self.index[name]
        if (rows := self.wanted(keys, saved.size)) is None:
            return None
        offsets, sizes = [0] * len(saved.size), list(saved.size)
        if isinstance(rows, slice):
            offsets[0], sizes[0] = rows.start, rows.stop - rows.start
        self.blanks[name] = torch.empty(sizes, dtype=saved.properties.dtype)
        if self.blanks[name].numel():
            chunk = dcp.ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes))
            self.reads += create_read_items_for_chunk_list(name, saved, [chunk])
        return self.blanks[name]

    def read(self) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")  # each process reads for itself
            dcp.load(self.blanks, storage_reader=self.reader, planner=self, no_dist=True)

    def create_local_plan(self) -> dcp.LoadPlan:
        return dcp.LoadPlan(self.reads)

    def lookup_tensor(self, index: Any) -> Tensor:
        return self.blanks[index.fqn]
