"""What one sample costs, found by counting and never by timing, so that every start gets the same answer."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress

import torch
from torch import Tensor, nn

from vivace import flops, randomness, shards
from vivace.loader import to_device
from vivace.machine import Machine
from vivace.source import Request, Source
from vivace.task import Loss, Task

# Typical rates while training. They only turn a duration in wall time into a rough number of steps, and back.
NOMINAL_FLOPS = {"cpu": 2e11, "mps": 2e12, "cuda": 5e13}


class Probe:
    def __init__(self, model: nn.Module, task: Task, source: Source, machine: Machine) -> None:
        self.model, self.task, self.machine = model, task, machine
        indices = source.largest()
        self.samples = len(indices)
        self.batch = source.finish(to_device(source.fetch(Request(indices, source.plan, train=True)), machine.device))
        weights = {p.untyped_storage().data_ptr(): p.nbytes for p in map(shards.local, model.parameters())}
        kept: dict[int, int] = {}

        def keep(tensor: Tensor) -> Tensor:
            # Under FSDP, the weights in a forward pass are gathered copies.
            is_weight = isinstance(tensor, nn.Parameter) or isinstance(tensor._base, nn.Parameter)
            if tensor.layout == torch.strided and not is_weight and tensor.untyped_storage().data_ptr() not in weights:
                kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor.detach()

        def forward(counting: AbstractContextManager[object]) -> Loss:
            kept.clear()
            with self.leaving_no_trace(), torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x), counting:
                return task.loss(task(model, self.batch), self.batch)

        loss, self.sample_flops = None, 0.0
        with suppress(Exception):  # a network that torch cannot count still trains, and any other fault comes again
            loss = forward(counter := flops.counter())
            self.sample_flops = 3 * counter.get_total_flops() / self.samples  # forward and backward
        loss = loss or forward(nullcontext())
        self.weight_bytes = sum(weights.values())
        # A frozen network keeps nothing for the backward pass, but still needs room to work.
        inputs = sum(value.nbytes for value in self.batch.values() if isinstance(value, Tensor))
        self.sample_bytes = max(sum(kept.values()), 32 * inputs, 1) / self.samples
        # A power of two, so that dividing by it changes no bit but the exponent.
        self.count_per_sample = 2.0 ** round(math.log2(max(1.0, float(loss.samples) / self.samples)))

    @contextmanager
    def leaving_no_trace(self) -> Iterator[None]:
        buffers = {name: buffer.clone() for name, buffer in self.model.named_buffers()}
        randomness.seed_torch(0, self.machine.device)
        try:
            yield
        finally:
            for name, buffer in self.model.named_buffers():
                if name in buffers:
                    buffer.copy_(buffers[name])

    def nominal_rate(self) -> float:
        """Samples a second, over all processes."""
        return NOMINAL_FLOPS[self.machine.device.type] * self.machine.world / max(self.sample_flops, 1e7)
