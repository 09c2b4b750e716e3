"""A recipe is a value: every setting that changes the result, and how to build the data, model and task."""

from __future__ import annotations

import enum
import functools
import math
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, TypeVar

from vivace import settings
from vivace.algorithms import Algorithm
from vivace.algorithms.base import refuse_conflicts
from vivace.duration import parse
from vivace.errors import VivaceError, check
from vivace.schedules import Cosine, Schedule

if TYPE_CHECKING:
    from torch import nn

    from vivace.serving.server import Server
    from vivace.source import Data
    from vivace.task import Task

# What the data says about the model, such as its class names. It is saved as JSON.
Info = Mapping[str, Any]


class Builtin(enum.StrEnum):
    """Data that needs no --data."""

    DEMO = "demo"
    SMOKE = "smoke"


class Change(NamedTuple):
    """A new value for a setting, taken only if the user left that setting alone."""

    setting: str
    value: Any
    reason: str


@dataclass(frozen=True)
class Origin:
    """Where a recipe came from. Whatever differs from `pinned`, or is named in `given`, is the user's choice."""

    module: str
    variant: str
    pinned: Mapping[str, Any]
    given: frozenset[str] = frozenset()
    recorded: bool = False  # `pinned` holds an earlier run's settings, which the rules have already shaped


@dataclass(frozen=True, kw_only=True)
class Recipe:
    duration: str = "1ep"
    """The length of the run, in ep, ba, sp, tok or wall time (90s, 10min). The whole schedule rescales with it."""
    batch_size: int = 32
    """Samples in one optimizer step, over all devices."""
    optimizer: str = "adamw"
    """Any optimizer of vivace.optim or torch.optim, by name."""
    lr: float = 1e-3
    """The peak learning rate."""
    lr_follows: Literal["batch", "steps"] = "batch"
    """What a pinned rate follows when you change the batch, the duration or the data."""
    weight_decay: float = 0.0
    decay_all: bool = False
    """Decay biases and normalisation gains too."""
    momentum: float | None = None
    betas: tuple[float, float] | None = None
    eps: float | None = None
    optimizer_options: Mapping[str, bool | int | float | str] = field(default_factory=dict)
    """Other arguments for the optimizer, as NAME VALUE pairs."""
    schedule: Schedule = field(default_factory=Cosine)
    warmup: str = "0dur"
    """How long the learning rate takes to rise from zero."""
    algorithms: tuple[Algorithm, ...] = ()
    pretrained: str | None = None
    """Start from these weights: a hub name, a folder, a file or an earlier run."""
    seed: int = 17
    stop_at: float | None = None
    """End the run at the first evaluation whose main score is this good."""
    patience: int | None = None
    """End the run after this many evaluations in a row that have not improved its main score."""
    min_gain: float = 0.0
    """With --patience, what an improvement must be larger than."""

    # These two are not settings. The rules in vivace.rules measure the user's case against them.
    pinned_samples: int | None = field(default=None, compare=False, repr=False)
    origin: Origin | None = field(default=None, compare=False, repr=False)

    # The rules never shrink the batch below this, and multiply the learning rate by this for pretrained weights.
    smallest_batch: ClassVar[int] = 32
    finetune_lr_factor: ClassVar[float] = 1.0
    # Pretrained weights get more epochs, up to 10, where the pinned ones would be fewer steps than this.
    finetune_fewest_steps: ClassVar[int] = 0
    # A variant's algorithms that spoil pretrained weights, and are left out for them unless the user asks.
    finetune_leaves_out: ClassVar[tuple[str, ...]] = ()
    # Whether the learning rate follows the batch in proportion, as SGD's always does, and not by its square root.
    lr_follows_batch_linearly: ClassVar[bool] = False
    # Settings that name code to run. Their values are never taken from a run folder.
    code_settings: ClassVar[tuple[str, ...]] = ()

    def __post_init__(self) -> None:
        amount, unit = parse(self.duration)
        check(
            amount > 0 and unit != "dur", f"--duration must be a length above zero, such as 2ep, not {self.duration}."
        )
        parse(self.warmup)
        check(self.batch_size >= 1, f"--batch-size must be at least 1, not {self.batch_size}.")
        check(0 <= self.lr < math.inf, f"--lr must be a finite number, not below zero; got {self.lr}.")
        check(0 <= self.weight_decay < math.inf, f"--weight-decay must not be below zero; got {self.weight_decay}.")
        check(math.isfinite(self.stop_at or 0), f"--stop-at must be a finite number, not {self.stop_at}.")
        check(self.patience is None or self.patience >= 1, f"--patience must be at least 1, not {self.patience}.")
        check(0 <= self.min_gain < math.inf, f"--min-gain must not be below zero; got {self.min_gain}.")
        names = [algorithm.name for algorithm in self.algorithms]
        for name in names:
            check(names.count(name) == 1, f"The algorithm {name} is listed twice. Keep one.")
        refuse_conflicts(self.algorithms)
        # Stages fix the order, so that two lists of the same algorithms make equal recipes.
        object.__setattr__(self, "algorithms", tuple(sorted(self.algorithms, key=lambda a: (a.stage, a.name))))

    def load_data(self, source: str | Builtin, trained: Info | None = None) -> Data:
        """Read --data. When an earlier run is being scored, `trained` is the info that it was built with."""
        raise VivaceError("This recipe has no load_data method. Add one, or give the Trainer vivace.Data(train, val).")

    def make_model(self, info: Info) -> nn.Module:
        """A freshly initialised network. This must work offline, since loading a run calls it too."""
        raise VivaceError("This recipe has no make_model method. Add one, or pass the network itself as model=.")

    def load_pretrained(self, model: nn.Module, info: Info) -> None:
        """Copy the weights that `self.pretrained` names into the network."""
        raise VivaceError("This recipe has no load_pretrained method, so it cannot take --pretrained.")

    def freeze(self, model: nn.Module) -> None:
        """Fix the parameters that should not train. Called after surgery, so it reaches the layers that adds."""

    def lr_factors(self, model: nn.Module) -> Mapping[nn.Parameter, float]:
        """The parameters that learn at a multiple of `lr`."""
        return {}

    def pretrained_info(self) -> Info | None:
        """What `self.pretrained` was trained to predict, for scoring those weights with no training."""
        raise VivaceError("This recipe cannot score weights that it did not train. Give a run folder.")

    def make_task(self, info: Info) -> Task:
        raise VivaceError("This recipe has no make_task method. Add one, or pass a task as task=.")

    def make_server(self, info: Info) -> Server:
        """What `predict` and `export` know of the task. The default takes arrays that are ready for the network."""
        from vivace.serving.server import Server

        return Server(self, info)

    def enough_steps(self, batch_size: int) -> int:
        """The rules halve a pinned batch of this size if the run would have fewer steps."""
        return 1000

    def shrink(self, builtin: Builtin) -> Mapping[str, Any]:
        """The settings that make a run on built-in data brief."""
        return {"duration": "4ba"}

    def adapt(self, source: str | Builtin | None) -> Iterable[Change]:
        """This recipe's own rules, applied before the data is read: taking the size from pretrained weights, say.

        The general rules then treat these values as the pinned ones.
        """
        return ()


R = TypeVar("R", bound=Recipe)


def variant(make: Callable[[], R]) -> Callable[[], R]:
    """Mark a function as one of its module's variants, and pin the settings that it returns."""

    @functools.wraps(make)
    def pinned() -> R:
        recipe, module = make(), sys.modules[make.__module__]
        name = module.__spec__.name if module.__spec__ else Path(getattr(module, "__file__", "recipe")).stem
        return replace(recipe, origin=Origin(name, make.__name__, settings.flatten(recipe)))

    pinned.is_variant = True  # type: ignore[attr-defined]
    return pinned
