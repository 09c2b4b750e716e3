"""From steps to microbatches on the device."""

import itertools
import signal
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from vivace import randomness
from vivace.algorithms import Plan
from vivace.errors import VivaceError
from vivace.machine import Machine
from vivace.recipe import Recipe
from vivace.source import Batch, Request, Source

CALIBRATION_SAMPLES = 2048
# Python's default would pickle the data set for each worker, and run the user's script again.
START_METHOD = "fork" if sys.platform == "linux" else None


class Work(NamedTuple):
    """This process's part of one step."""

    plan: Plan
    samples: int  # in the whole step, over all processes
    first: int  # the place of its first microbatch in the global batch
    idle: bool  # the step has fewer samples than processes: this one only keeps the others company
    batches: list[Batch]

    def parts(self) -> list["Work"]:
        """The work of each of the step's updates."""
        each, samples = len(self.batches) // self.plan.updates, self.samples // self.plan.updates
        starts = range(0, len(self.batches), each)
        return [Work(self.plan, samples, self.first + at, self.idle, self.batches[at : at + each]) for at in starts]


def to_device(value: Any, device: torch.device) -> Any:
    if device.type == "cpu":
        return value
    if isinstance(value, Tensor):
        return value.to(device, non_blocking=device.type == "cuda")
    if isinstance(value, dict):
        return {key: to_device(item, device) for key, item in value.items()}
    return type(value)(to_device(item, device) for item in value) if type(value) in (list, tuple) else value


def divide(indices: np.ndarray, microbatch: int, world: int) -> list[np.ndarray]:
    """Near-equal microbatches, as many for each process. None holds a single sample if that can be avoided."""
    each = -(-len(indices) // (world * microbatch))
    if microbatch > 1:
        each = min(each, max(1, len(indices) // (2 * world)))
    return [indices] if world * each == 1 else np.array_split(indices, world * each)


def default_workers(source: Source, machine: Machine) -> int:
    # On a CPU, workers would only take cores from the model. macOS spawns them, which a script must be written for.
    return min(16, machine.cores - 1) if source.wants_workers and machine.device.type == "cuda" else 0


class Fetcher(Dataset[Any]):
    def __init__(self, source: Source) -> None:
        self.source = source

    def __getitem__(self, request: Request) -> Batch | VivaceError:
        try:
            return self.source.fetch(request)
        except VivaceError as error:
            return error  # raised here, it would reach the user wrapped in the worker's traceback


def ignore_signals(worker: int) -> None:
    # A terminal or a scheduler signals the whole group, and the main process still needs its workers to save.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)


def unchanged(value: Any) -> Any:
    return value


def fetch_all(source: Source, requests: Iterable[Request], workers: int | None, machine: Machine) -> Generator[Batch]:
    """The batch for each request, in order, on the device."""
    if not overlaps(machine.device):
        with closing(on_host(source, requests, workers, machine)) as batches:
            yield from (to_device(batch, machine.device) for batch in batches)
        return
    remaining = iter(requests)
    for first in itertools.islice(remaining, 1):
        source = source.placed(machine, first)
        with closing(on_host(source, itertools.chain([first], remaining), workers, machine)) as batches:
            yield from one_ahead(batches, source, machine.device)


def overlaps(device: torch.device) -> bool:
    return device.type == "cuda"


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


def input_size(batch: Batch) -> Tensor | int:
    """The pixels or real tokens, which a network's work is about in proportion to."""
    if "mask" in batch and isinstance(batch["mask"], Tensor):
        return batch["mask"].count_nonzero()
    inputs = batch.get("inputs", batch)
    return inputs.numel() if type(inputs) is Tensor else sum(map(Tensor.numel, tensors_in(inputs)))


def one_ahead(batches: Iterable[Batch], source: Source, device: torch.device) -> Iterator[Batch]:
    """Each batch is copied and worked on in a stream of its own, while the device trains on the one before."""
    module: Any = torch.get_device_module(device)
    side, waiting = module.Stream(), None
    side.wait_stream(module.current_stream())  # for what `placed` has put on the device
    for batch in itertools.chain(batches, [None]):
        ready, main = waiting, module.current_stream()
        # The device waits here, not the host. The next batch is queued after this, so it is not waited for.
        main.wait_stream(side)
        if batch is not None:
            with module.stream(side):
                waiting = source.arrive(to_device(batch, device))
        if ready is not None:
            for tensor in tensors_in(ready):
                if not tensor.is_cpu:
                    tensor.record_stream(main)  # or its memory could go to a later batch while the step reads it
            yield ready


def on_host(source: Source, requests: Iterable[Request], workers: int | None, machine: Machine) -> Generator[Batch]:
    workers = default_workers(source, machine) if workers is None else workers
    pin = machine.device.type == "cuda"
    batches: Iterable[Any] = map(source.fetch, requests)
    if workers or pin:
        batches = DataLoader(
            Fetcher(source),
            batch_size=None,
            sampler=requests,
            num_workers=workers,
            collate_fn=unchanged,
            pin_memory=pin,
            worker_init_fn=ignore_signals,
            multiprocessing_context=START_METHOD if workers else None,
        )
    iterator = iter(batches)
    try:
        for batch in iterator:
            if isinstance(batch, VivaceError):
                raise batch
            yield batch
    finally:
        # A traceback would keep the workers alive, and at exit they ignore the signal that should end them.
        if workers:
            iterator._shutdown_workers()  # type: ignore[attr-defined]


def training_work(
    source: Source,
    batch_size: int,
    recipe: Recipe,
    machine: Machine,
    microbatch: int,
    workers: int | None,
    steps: Iterable[int],
    plan_at: Callable[[int], Plan],
) -> Generator[Work]:
    """The work of each of those steps. It depends on the step alone, so it can start anywhere."""
    hooks = tuple(algorithm for algorithm in recipe.algorithms if algorithm.overrides("sample"))
    per_epoch = source.steps_per_epoch(batch_size)
    # Workers run ahead: this holds the steps that have been asked for and not yet handed out.
    asked: deque[tuple[Work, int]] = deque()

    def requests() -> Iterator[Request]:
        for epoch, within in itertools.groupby(steps, lambda step: step // per_epoch):
            rng = np.random.default_rng(randomness.derive(recipe.seed, "order", epoch))
            order = source.train_batches(batch_size, rng)
            for step in within:
                indices, plan = order[step % per_epoch], plan_at(step)
                if plan.updates > 1:  # each process needs two samples for each update
                    plan = plan._replace(updates=max(1, min(plan.updates, len(indices) // (2 * machine.world))))
                pieces = divide(indices, microbatch, machine.world * plan.updates)
                each = len(pieces) // machine.world
                first = machine.rank * each
                asked.append((Work(plan, len(indices), first, not len(pieces[first]), []), each))
                for piece in pieces[first : first + each]:
                    yield Request(piece if len(piece) else indices[:2], plan, True, recipe.seed, epoch, hooks)

    with closing(fetch_all(source, requests(), workers, machine)) as batches:
        for batch in batches:
            work, each = asked[0]
            work.batches.append(batch)
            if len(work.batches) == each:
                yield asked.popleft()[0]


def calibration_batches(source: Source, recipe: Recipe, machine: Machine, microbatch: int) -> Iterator[Batch]:
    """Full-size training batches that no algorithm has altered, the same ones each time, to measure BatchNorm on."""
    size, seed = min(microbatch, recipe.batch_size), randomness.derive(recipe.seed, "calibration")
    order = source.train_batches(size, np.random.default_rng(seed))[: max(1, min(64, CALIBRATION_SAMPLES // size))]
    for indices in order:
        yield source.finish(to_device(source.fetch(Request(indices, source.plan, True, seed)), machine.device))
