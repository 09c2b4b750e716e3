"""Any optimizer on sharded weights.

The optimizer never sees a sharded tensor. Where its maths is elementwise, it steps on each process's rows. Where it
needs a whole tensor, as Muon, LARS and LAMB do, one process owns that tensor's state: the rows travel there for the
step, and back.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from vivace import shards
from vivace.checkpoint import Own, Part

ELEMENTWISE = {
    *("SGD", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "Adagrad", "Adadelta", "RMSprop", "Rprop", "ASGD"),
    *("SGDW", "DecoupledAdamW", "AMSGrad", "ScheduleFreeAdamW"),
}


def is_elementwise(optimizer: Optimizer, group: dict[str, Any]) -> bool:
    """In doubt it is not: whole tensors are slower, and always right."""
    return type(optimizer).__name__ in ELEMENTWISE or group.get("hidden") is False


class ShardedOptimizer:
    def __init__(self, inner: Optimizer) -> None:
        self.inner = inner
        self.weights: list[Any] = [p for group in inner.param_groups for p in group["params"]]
        sharded = [p for p in self.weights if shards.is_sharded(p)]
        self.group = shards.group(sharded[0]) if sharded else None
        self.place, self.places = dist.get_rank(self.group), dist.get_world_size(self.group)

        wanted = [p for group in inner.param_groups if not is_elementwise(inner, group) for p in group["params"]]
        self.owners: dict[Tensor, int] = {}
        loads = [0] * self.places
        for p in sorted(filter(shards.is_sharded, wanted), key=lambda p: -p.numel()):
            self.owners[p] = loads.index(min(loads))
            loads[self.owners[p]] += p.numel()

        # What the optimizer holds in place of each sharded weight.
        self.twins = {p: nn.Parameter(shards.local(p)[: 0 if p in self.owners else None]) for p in sharded}
        for group in inner.param_groups:
            group["params"] = [self.twins.get(p, p) for p in group["params"]]
        for p in filter(inner.state.__contains__, sharded):  # some make their state before the first step
            take = shards.whole if p in self.owners else shards.local
            state = {
                key: take(value) if shards.is_sharded(value) else value for key, value in inner.state.pop(p).items()
            }
            if self.owners.get(p, self.place) == self.place:
                inner.state[self.twins[p]] = state

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self.inner.param_groups

    @property
    def state(self) -> Any:
        return self.inner.state

    def owned(self, weights: list[Any], place: int) -> list[Any]:
        return [p for p in weights if self.owners[p] == place]

    def size(self, p: Tensor, place: int) -> int:
        rows = shards.rows_of(p.shape[0], place, self.places)
        return (rows.stop - rows.start) * p.shape[1:].numel()

    def exchange(self, sent: list[list[Tensor]], expected: list[list[int]]) -> list[tuple[Tensor, ...]]:
        """Send each process a list of tensors, and return the flat ones that each has sent here."""
        like = shards.local(next(iter(self.owners)))
        outgoing = torch.cat([like.new_empty(0), *(part.reshape(-1) for parts in sent for part in parts)])
        counts = [sum(sizes) for sizes in expected]
        incoming = outgoing.new_empty(sum(counts))
        dist.all_to_all_single(incoming, outgoing, counts, [sum(map(Tensor.numel, x)) for x in sent], self.group)
        return [flat.split(sizes) for flat, sizes in zip(incoming.split(counts), expected, strict=True)]

    def gather(self, weights: list[Any], gradients: bool = False) -> dict[Tensor, Tensor]:
        """The whole value, or gradient, of those that this process owns."""
        places, mine = range(self.places), self.owned(weights, self.place)
        sent = [[shards.local(p.grad if gradients else p) for p in self.owned(weights, place)] for place in places]
        parts = self.exchange(sent, [[self.size(p, place) for p in mine] for place in places])
        return {p: torch.cat([each[index] for each in parts]).view(p.shape).to(p.dtype) for index, p in enumerate(mine)}

    def scatter(self, weights: list[Any]) -> None:
        if not weights:
            return
        places, mine = range(self.places), self.owned(weights, self.place)
        sent = [[self.twins[p].data[shards.rows_of(len(p), place, self.places)] for p in mine] for place in places]
        theirs = [self.owned(weights, place) for place in places]
        parts = self.exchange(sent, [[self.size(p, self.place) for p in each] for each in theirs])
        for each, values in zip(theirs, parts, strict=True):
            for p, value in zip(each, values, strict=True):
                shards.local(p).view(-1).copy_(value)

    @contextmanager
    def at_their_owners(self, weights: list[Any]) -> Iterator[None]:
        for p, value in (self.gather(weights) if weights else {}).items():
            self.twins[p].data = value
        yield
        self.scatter(weights)
        for p in weights:
            self.twins[p].grad = None
            self.twins[p].data = shards.local(p)[:0]

    @torch.no_grad()
    def step(self) -> None:
        if hasattr(self.inner, "gradient_norm"):  # it clips by the norm of all gradients, and holds only some
            self.inner.gradient_norm = shards.total_norm([p.grad for p in self.weights if p.grad is not None])
        for p, twin in self.twins.items():
            if p not in self.owners and p.grad is not None and twin.numel():
                twin.grad = shards.local(p.grad)
        moving = [p for p in self.owners if p.grad is not None]
        with self.at_their_owners(moving):
            for p, gradient in (self.gather(moving, gradients=True) if moving else {}).items():
                self.twins[p].grad = gradient
            self.inner.step()
        self.inner.zero_grad()

    @contextmanager
    def evaluating(self) -> Iterator[object]:
        weights = list(self.owners) if hasattr(self.inner, "evaluating") else []
        with self.at_their_owners(weights), getattr(self.inner, "evaluating", nullcontext)() as stale:
            self.scatter(weights)
            yield stale

    def state_dict(self) -> dict[str, Any]:
        """Numbered as the plain optimizer's is, so that either loads the other's."""
        saved = self.inner.state_dict()
        for index, state in saved["state"].items():
            p = self.weights[index]
            if p in self.owners:
                saved["state"][index] = Own(state)
            elif p in self.twins:
                shape, start = self.twins[p].shape, shards.rows(p).start
                saved["state"][index] = {
                    key: Part(value, start) if getattr(value, "shape", None) == shape else value
                    for key, value in state.items()
                }
        return saved

    def rows_to_load(self, index: int, shape: torch.Size) -> Any:
        p = self.weights[index]
        if p in self.owners:
            return ... if self.owners[p] == self.place else None
        return shards.rows(p) if shape == p.shape else ...

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        mine = {i: s for i, s in saved["state"].items() if self.owners.get(self.weights[i], self.place) == self.place}
        self.inner.load_state_dict(saved | {"state": mine})
