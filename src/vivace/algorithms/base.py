"""The hooks of an algorithm. Nothing in this package imports torch: the maths is in vivace.functional."""

from __future__ import annotations

import enum
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from vivace.component import Component
from vivace.duration import Timeline
from vivace.errors import check

if TYPE_CHECKING:
    from numpy.random import Generator
    from torch import Tensor, nn

    from vivace.setup import Setup
    from vivace.source import Batch
    from vivace.task import Loss, Task


class Stage(enum.IntEnum):
    """Within each hook, algorithms run in this order, and then by name."""

    LAYERS = 10  # change a layer
    WRAP = 20  # add something around a layer
    FACTOR = 23  # split a layer
    WEIGHTS = 26  # work a layer's weight out from other parameters
    LAYOUT = 30
    RESIZE = 40
    AUGMENT = 50
    SELECT = 60
    MIX = 70
    SMOOTH = 80
    LOSS = 90
    GRADIENTS = 100
    CLIP = 110
    AVERAGE = 120


class Plan(NamedTuple):
    """The shape of a step's work. The loader sees it in advance, and each distinct plan may compile a graph."""

    size: int | None = None  # the width of a picture
    length: int | None = None  # the most tokens in a row
    frozen: float = 0.0  # the share of the layers that gets no gradient
    updates: int = 1  # how many optimizer updates the step's batch is split into
    depth: float = 1.0  # the share of the skippable residual blocks that take part


class Context(NamedTuple):
    """What one algorithm may know during one step."""

    step: int  # how many steps came before this one
    progress: float
    plan: Plan
    timeline: Timeline
    model: nn.Module
    task: Task
    setup: Setup  # the rest of the run: its recipe, data and machine
    state: dict[str, Tensor]  # its own, saved with each checkpoint
    cache: dict[str, Any]  # its own and not saved: for what it can make again
    report: Counter[str]  # what it has done, for result.json
    stream: tuple[int, str, int]  # the run's seed, its name, and the microbatch's place in the global batch

    def rng(self) -> Generator:
        """A fresh generator that depends on the seed, the algorithm, the step and the microbatch alone."""
        from numpy.random import default_rng

        from vivace.randomness import derive

        return default_rng(derive(*self.stream, self.step))


@dataclass(frozen=True, kw_only=True)
class Algorithm(Component):
    """A frozen dataclass that overrides one or two hooks. Every field needs a default."""

    stage: ClassVar[Stage] = Stage.AUGMENT
    # Whether the trained weights need this algorithm's `model` hook in order to run.
    changes_network: ClassVar[bool] = False
    # Whether some trainable parameters may get no gradient in a step, which DDP must be told.
    skips_parameters: ClassVar[bool] = False
    # Whether it sets the initial weights. A variant then leaves it out for pretrained ones.
    initialises: ClassVar[bool] = False
    # Why it cannot work on weights that FSDP has sharded, if it cannot. See vivace.shards for the means to.
    needs_whole_weights: ClassVar[str] = ""
    # Whether its `batch` hook writes into "inputs". The trainer then sees that they are nobody else's.
    writes_inputs: ClassVar[bool] = False
    # The algorithms that it cannot run with, each as (name, reason).
    conflicts: ClassVar[tuple[tuple[str, str], ...]] = ()

    def model(self, model: nn.Module) -> int:
        """Alter the network in place, before the optimizer exists. Return how many layers changed."""
        return 0

    def suits(self, model: nn.Module, batch: Batch) -> bool:
        """Whether it can work on this network and data. If not, and it `initialises`, a variant leaves it out."""
        return True

    def start(self, context: Context) -> None:
        """Check the settings against this run and fill `context.state`. A checkpoint is restored after this."""

    def plan(self, plan: Plan, progress: float, timeline: Timeline) -> Plan:
        return plan

    def before_step(self, context: Context) -> None:
        """Runs before a step's first microbatch."""

    def rate(self, multiplier: float, context: Context) -> float:
        """The learning rate as a multiple of its peak, given the schedule's."""
        return multiplier

    def sample(self, picture: Tensor) -> Tensor:
        """Alter one uint8 picture (3, H, W) in the loader. torch's global generator is seeded for this call."""
        return picture

    def batch(self, batch: Batch, context: Context) -> Batch:
        """Return a new microbatch, on the device. The one given must stay as it is, but see `writes_inputs`."""
        return batch

    def loss(self, loss: Loss, outputs: Any, batch: Batch, context: Context) -> Loss:
        return loss

    def gradients(self, compute: Callable[[], None], context: Context) -> None:
        """Each call of `compute` sets `.grad` to the gradient of the global batch's mean loss, unscaled."""
        compute()

    def after_step(self, context: Context) -> None:
        """Runs after the optimizer's update."""

    def evaluating(self, context: Context) -> AbstractContextManager[object]:
        """Within this, the model holds the weights to score and to publish.

        Yield True to have BatchNorm's statistics measured anew for them.
        """
        return nullcontext()

    def phases(self, timeline: Timeline) -> Iterable[int]:
        """A step from each stretch in which the algorithm acts differently, for --check to try."""
        return ()

    def overrides(self, hook: str) -> bool:
        return getattr(type(self), hook) is not getattr(Algorithm, hook)


def refuse_conflicts(algorithms: Iterable[Algorithm]) -> None:
    present = {algorithm.name: algorithm for algorithm in algorithms}
    for name, algorithm in present.items():
        for other, reason in algorithm.conflicts:
            check(other not in present, f"{name} and {other} conflict: {reason}. Leave one out: --remove {other}.")
