"""Running out of memory: undoing the step, and repeating it in smaller microbatches."""

import copy
from collections import defaultdict
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from vivace.errors import VivaceError, check
from vivace.loader import Work
from vivace.machine import Machine
from vivace.setup import Setup


class StartAgain(VivaceError):
    """The step cannot be repeated in this process, but the run can resume with the smaller microbatch."""

    status = 75  # EX_TEMPFAIL, on which --devices starts the processes again


def ran_out(error: Exception) -> bool:
    words = ("out of memory", "can't allocate memory", "not enough memory", "ALLOC_FAILED")
    is_torchs = isinstance(error, RuntimeError) and any(word in str(error) for word in words)
    return is_torchs or isinstance(error, torch.OutOfMemoryError | MemoryError)


class Undo:
    """What a forward pass can change: buffers such as BatchNorm's, and the algorithms' state and counts."""

    def __init__(self, model: nn.Module, mappings: list[dict[str, Any]]) -> None:
        saved = model.state_dict().keys()
        alike: dict[torch.dtype, list[Tensor]] = defaultdict(list)  # one kernel copies all of a type
        for name, buffer in model.named_buffers():
            if name in saved:
                alike[buffer.dtype].append(buffer)
        self.buffers = [(live, [buffer.clone() for buffer in live]) for live in alike.values()]
        self.mappings, self.copies = mappings, [{} for _ in mappings]  # type: ignore[var-annotated]

    def mark(self) -> None:
        for live, copies in self.buffers:
            torch._foreach_copy_(copies, live)
        self.copies = [{key: kept(value) for key, value in mapping.items()} for mapping in self.mappings]

    def restore(self) -> None:
        for live, copies in self.buffers:
            torch._foreach_copy_(live, copies)
        for mapping, earlier in zip(self.mappings, self.copies, strict=True):
            mapping.clear()
            dict.update(mapping, earlier)


def kept(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, Tensor) else copy.copy(value)


def smaller(microbatch: int, work: Work, setup: Setup) -> int:
    least = 2 if any(isinstance(layer, _BatchNorm) and layer.training for layer in setup.model.modules()) else 1
    size = min(microbatch, -(-work.samples // (setup.machine.world * len(work.batches))))
    check(
        size > least,
        f"Out of memory even with microbatches of {size}. Try --activation-checkpointing, --parallel fsdp on more "
        "devices or with --cpu-offload, or a smaller network or input.",
    )
    return max(least, (size + 1) // 2)


def all_ran_out_together(machine: Machine, groups: Collection[Any] | None, step: int) -> bool:
    """Whether every process is here too, with no collective left that another has begun and this one has not."""
    if groups is None or machine.world == 1:
        return groups is not None
    counts = [group._get_backend(machine.device)._get_sequence_number_for_group() for group in groups]
    return machine.agree_soon(step, *counts)
