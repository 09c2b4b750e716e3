"""How the processes of a run share a step. The base class is a process that works alone."""

from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

from torch.optim import Optimizer

if TYPE_CHECKING:
    from vivace.setup import Setup


class Team:
    # Whether each process has only a part of the weights, so that all must join in every forward pass.
    sharded = False
    # Whether each process has weights and optimizer state of its own, which a checkpoint must then hold.
    apart = False

    def __init__(self, setup: "Setup") -> None:
        self.model, self.machine, self.options = setup.model, setup.machine, setup.options
        self.skips = setup.task.skips_parameters or any(each.skips_parameters for each in setup.recipe.algorithms)

    def optimizer(self, optimizer: Optimizer) -> Any:
        return optimizer

    def wrap(self, runner: Any, again: bool = False) -> Any:
        """What the forward pass calls. With `again`, a step was broken off in every process."""
        return runner

    def shares_gradients(self, step: int) -> bool:
        return self.machine.world > 1

    def microbatch(self, runner: Any, shares: bool) -> AbstractContextManager[object]:
        """Around one forward and backward pass. With `shares`, the gradients must be everyone's mean afterwards."""
        return nullcontext()

    def after_backward(self) -> None:
        """After a step's last microbatch."""

    def after_step(self, step: int) -> None:
        """After the optimizer and the algorithms."""

    def evaluating(self) -> AbstractContextManager[object]:
        """Within this, all processes hold the same network."""
        return nullcontext()

    def after_forward(self) -> None:
        """After forward passes that no backward pass follows."""

    def groups(self) -> Collection[Any] | None:
        """The process groups that a step uses, or None if a step that was broken off cannot be repeated."""
        return ()


def form_team(setup: "Setup") -> Team:
    if setup.options.is_sharded(setup.machine.world):
        from vivace.parallel.fsdp import Sharded

        return Sharded(setup)
    if setup.machine.world > 1:
        from vivace.parallel.ddp import LocalSGD, Replicated

        return (LocalSGD if setup.options.average_every else Replicated)(setup)
    return Team(setup)
