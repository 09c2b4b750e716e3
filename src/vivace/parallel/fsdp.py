"""Weights, gradients and optimizer state split by rows among the processes, on torch's FSDP2."""

import functools
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.optim import Optimizer

from vivace import shards
from vivace.errors import VivaceError, check
from vivace.machine import Machine, join_group
from vivace.options import Options
from vivace.parallel.blocks import find_blocks
from vivace.parallel.optimizer import ShardedOptimizer
from vivace.parallel.team import Team
from vivace.probe import Probe
from vivace.recipe import Recipe
from vivace.setup import Setup
from vivace.source import Source
from vivace.task import Task
from vivace.tasks import Classification

T = TypeVar("T")


@functools.cache
def mesh_of(device: str, shape: tuple[int, ...], world: Any) -> DeviceMesh:
    return init_device_mesh(device, shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])


def find_mesh(machine: Machine, options: Options) -> DeviceMesh:
    check(machine.device.type != "mps", "FSDP does not run on mps. Use --parallel ddp.")
    join_group(machine.device)  # a process that is alone has none yet
    size = options.shard_size or machine.local_world if options.parallel == "hybrid" else machine.world
    size = min(size, machine.world)
    check(machine.world % size == 0, f"--shard-size {size} does not divide the {machine.world} processes.")
    shape = (machine.world // size, size) if size < machine.world else (size,)
    return mesh_of(machine.device.type, shape, dist.group.WORLD)


def build_on_meta(build: Callable[[], T]) -> T:
    """Build a network with shapes and no values. `shard` fetches those from the first process."""
    try:
        with torch.device("meta"), warnings.catch_warnings(action="ignore"):
            return build()
    except (RuntimeError, TypeError) as error:
        reason = str(error).partition("\n")[0]
        raise VivaceError(f"Building this network reads its weights ({reason}). Leave --meta-init out.") from error


def fetch(tensor: Tensor, device: torch.device) -> None:
    """Give it the first process's values, on the device and row by row, as FSDP needs. Tied weights stay tied."""
    if tensor.is_meta:
        values = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
        is_weight = isinstance(tensor, nn.Parameter)
        torch.utils.swap_tensors(tensor, nn.Parameter(values, tensor.requires_grad) if is_weight else values)
    else:
        tensor.data = tensor.data.to(device).clone(memory_format=torch.contiguous_format)
    dist.broadcast(tensor.data, 0)


def shard(model: nn.Module, recipe: Recipe, task: Task, source: Source, machine: Machine, options: Options) -> Probe:
    """Move the network to the devices a block at a time, so that none ever holds all of it, and measure it there."""
    for algorithm in recipe.algorithms:
        check(
            not algorithm.needs_whole_weights,
            f"{algorithm.name} does not work on sharded weights: {algorithm.needs_whole_weights}. "
            f"Use --parallel ddp, or --remove {algorithm.name}.",
        )
    check(
        isinstance(task, Classification) or all(each.name != "selective_backprop" for each in recipe.algorithms),
        "On this task selective_backprop runs each sample alone, and FSDP needs as many passes in each process. "
        "Use --parallel ddp, or --remove selective_backprop.",
    )
    for name, layer in model.named_modules():
        for key in (key for key, value in vars(layer).items() if isinstance(value, Tensor) and value.is_meta):
            raise VivaceError(f"The tensor {name}.{key} is neither a parameter nor a buffer. Leave --meta-init out.")
    skippers = [each.name for each in recipe.algorithms if each.skips_parameters] + ["the task"] * task.skips_parameters
    check(
        not skippers or hasattr(FSDPModule, "set_reduce_scatter_unused_params"),
        f"{', '.join(skippers)} leaves some weights without a gradient, which this torch's FSDP cannot handle. "
        "Upgrade torch, or use --parallel ddp.",
    )

    scalars = {p for p in model.parameters() if p.ndim == 0}  # they have no rows to split
    how: dict[str, Any] = {"mesh": find_mesh(machine, options), "ignored_params": scalars}
    if options.compress_gradients:
        how["mp_policy"] = MixedPrecisionPolicy(reduce_dtype=torch.bfloat16)
    if options.cpu_offload:
        how["offload_policy"] = CPUOffloadPolicy(pin_memory=machine.device.type == "cuda")
    # A block that one process never calls would leave the others waiting to gather it.
    units = [*([] if task.skips_parameters else find_blocks(model)), model]
    for tensor in chain(model.buffers(), (p for p in model.parameters() if p.ndim == 0)):
        fetch(tensor, machine.device)
    for unit in units:
        for parameter in unit.parameters():
            if parameter.ndim and not shards.is_sharded(parameter):
                fetch(parameter, machine.device)
        fully_shard(unit, **how)
        if skippers:
            unit.set_reduce_scatter_unused_params(True)  # type: ignore[operator]
    # Only writing into such a view would harm. No task writes into a network's outputs, and what a skipped block
    # returns is its input, with no weights behind it to gather.
    harmless = ".*" if skippers else type(model).__name__
    warnings.filterwarnings("ignore", rf"FSDP2-wrapped module \({harmless}\) returned a view")
    try:
        probe = Probe(model, task, source, machine)
    except RuntimeError as error:
        if "DTensor" not in str(error):
            raise
        reason = "uses a block's weights without calling that block, so FSDP cannot gather them"
        raise VivaceError(f"This {type(model).__name__} {reason}. Use --parallel ddp.") from error
    reshard(model)
    return probe


def reshard(model: nn.Module) -> None:
    """The outermost weights stay gathered after a forward pass, in wait for a backward one."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def gathered(model: Any) -> Iterator[tuple[str, nn.Parameter]]:
    """The whole weights that forward passes use, one block at a time. FSDP keeps these objects from step to step."""
    for prefix, module in model.named_modules():
        if hasattr(module, "unshard"):
            module.unshard()
            yield from ((name, p) for name, p in module.named_parameters(prefix) if not shards.is_sharded(p))
            module.reshard()


class Sharded(Team):
    sharded = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.trained = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
        self.scalars = [p for p in self.trained.values() if p.ndim == 0]
        self.used: set[str] = set()
        for name, p in gathered(self.model) if self.skips else ():
            if p.requires_grad:
                p.register_post_accumulate_grad_hook(lambda _, name=name: self.used.add(name))

    def optimizer(self, optimizer: Optimizer) -> Any:
        return ShardedOptimizer(optimizer)

    def wrap(self, runner: Any, again: bool = False) -> Any:
        if again:
            self.model.reset_iter_state()  # type: ignore[operator]
            self.used.clear()
            for _, p in gathered(self.model):
                p.grad = None
        return runner

    def after_backward(self) -> None:
        for p in self.scalars:
            p.grad = self.machine.sum(torch.zeros_like(p) if p.grad is None else p.grad) / self.machine.world
        if self.skips:
            # FSDP gives zeros to a weight that no process used. Momentum and decay would then move it.
            anywhere = self.machine.largest(*(name in self.used for name in self.trained))
            for p, is_used in zip(self.trained.values(), anywhere, strict=True):
                p.grad = p.grad if is_used else None
            self.used.clear()

    def after_forward(self) -> None:
        reshard(self.model)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        yield
        reshard(self.model)

    def groups(self) -> Collection[Any] | None:
        mesh = find_mesh(self.machine, self.options)
        return [dist.group.WORLD, *mesh.get_all_groups()] if hasattr(FSDPModule, "reset_iter_state") else None
