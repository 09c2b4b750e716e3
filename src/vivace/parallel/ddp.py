"""A whole network in each process, on torch's DistributedDataParallel."""

import inspect
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from vivace import functional
from vivace.errors import check
from vivace.parallel.team import Team
from vivace.setup import Setup

# The same switch, which later versions of torch have renamed.
IS_RENAMED = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
SYNC_BUFFERS = "forward_sync_buffers" if IS_RENAMED else "broadcast_buffers"


def in_bf16(group: Any, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    # DDP refuses torch's hook by its name unless NCCL is in use, though gloo sums bf16 as well.
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook

    return bf16_compress_hook(group, bucket)


class EveryWeight(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self) -> Tensor:
        return torch.stack([p.sum().float() for p in self.model.parameters() if p.requires_grad]).sum()


def settle_buckets(wrapper: DistributedDataParallel) -> None:
    """DDP regroups the gradients after its first pass, which reorders a sum of three or more.

    With that done beforehand, the first step after a resume rounds as it did in the run that never stopped.
    """
    runner, wrapper.module = wrapper.module, EveryWeight(wrapper.module)
    wrapper().backward()
    wrapper.module = runner
    runner.zero_grad()


class Replicated(Team):
    def wrap(self, runner: Any, again: bool = False) -> Any:
        how: Any = {"find_unused_parameters": self.skips, "init_sync": not again, SYNC_BUFFERS: False}
        wrapper = DistributedDataParallel(runner, **how)
        if self.options.compress_gradients:
            wrapper.register_comm_hook(None, in_bf16)
        if self.machine.world > 2 and not self.skips:
            settle_buckets(wrapper)
        return wrapper

    def microbatch(self, runner: Any, shares: bool) -> AbstractContextManager[object]:
        return nullcontext() if shares else runner.no_sync()

    def groups(self) -> Collection[Any]:
        return [dist.group.WORLD]


class LocalSGD(Replicated):
    """Post-local SGD (Lin et al. 2020): after a while, each process steps alone and the weights are averaged."""

    apart = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        timeline, options = setup.timeline, setup.options
        self.begin = round(timeline.to_steps(options.average_after))
        self.period = timeline.interval(options.average_every or "1ba")
        check(self.begin < timeline.steps, f"--average-after {options.average_after} is past the run's end.")

    def shares_gradients(self, step: int) -> bool:
        return step < self.begin

    def average(self) -> None:
        from torch.distributed.algorithms.model_averaging.utils import average_parameters

        trained = [p for p in self.model.parameters() if p.requires_grad]
        # torch's function rebinds each parameter row by row, which would undo a channels-last layout.
        copies = [nn.Parameter(p.detach().contiguous()) for p in trained]
        average_parameters(iter(copies), dist.group.WORLD)  # type: ignore[arg-type]
        with torch.no_grad():
            torch._foreach_copy_(list(trained), list(copies))

    def after_step(self, step: int) -> None:
        if step >= self.begin and (step + 1 - self.begin) % self.period == 0:
            self.average()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        # Put back afterwards, so that how often a run is scored cannot change it.
        with functional.using_weights(self.model, functional.copy_weights(self.model)):
            self.average()
            yield
