"""Each layer's share of a step, from torch's profiler. Backward hooks would refuse layers that work in place."""

import functools
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from vivace.watching.traces import recorder

MARK = "layer:"
BACKWARD = "autograd::engine::evaluate_function"


def layer_times(model: nn.Module, step: Callable[[], object], depth: int, device: torch.device) -> list[dict[str, Any]]:
    """For the modules down to `depth`, in the order that they run. A module's time leaves out that of those listed."""
    modules = {name: module for name, module in model.named_modules() if name.count(".") < depth}
    spans: list[Any] = []

    def enter(name: str, *_: Any) -> None:
        spans.append(torch.profiler.record_function(MARK + name))
        spans[-1].__enter__()

    def leave(*_: Any) -> None:
        spans.pop().__exit__(None, None, None)

    with ExitStack() as hooks, recorder(device) as profile:
        for name, module in modules.items():
            hooks.enter_context(module.register_forward_pre_hook(functools.partial(enter, name)))
            hooks.enter_context(module.register_forward_hook(leave))
        step()

    def owner(event: Any) -> str | None:
        while (event := event.cpu_parent) and not event.name.startswith(MARK):
            pass
        return event and event.name.removeprefix(MARK)

    forward, backward = Counter[Any](), Counter[Any]()
    makers: dict[int, str | None] = {}  # an operation and its gradient have one sequence number
    on_host = (event for event in profile.events() or () if event.device_type.name == "CPU")
    for event in sorted(on_host, key=lambda event: event.time_range.start):
        seconds = (event.device_time_total if device.type == "cuda" else event.cpu_time_total) / 1e6
        if event.name.startswith(MARK):
            forward[event.name.removeprefix(MARK)] += seconds
            forward[owner(event)] -= seconds
        elif event.name.startswith(BACKWARD):
            backward[makers.get(event.sequence_nr)] += seconds
        elif event.sequence_nr >= 0 and not backward:
            makers[event.sequence_nr] = owner(event)
    return [
        {"name": name or "(the rest)", "kind": type(modules[name]).__name__}
        | {"forward_seconds": max(0.0, forward[name]), "backward_seconds": backward[name]}
        for name in sorted(forward.keys() - {None}, key=lambda name: (not name, list(forward).index(name)))
    ]
