"""Scoring a network on one split. Every sample counts exactly once, on any number of processes."""

import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from vivace import randomness, shards
from vivace.choices import autocast
from vivace.loader import fetch_all
from vivace.machine import Machine
from vivace.meter import numbers
from vivace.options import Precision
from vivace.source import Request, Source
from vivace.task import Task


def plain(value: Any) -> Any:
    """As JSON allows it."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


@torch.no_grad()
def score(
    model: nn.Module,
    task: Task,
    source: Source,
    machine: Machine,
    precision: Precision,
    microbatch: int,
    workers: int | None = None,
    stopped: Callable[[], object] = bool,
    most_batches: int | None = None,
) -> dict[str, Any] | None:
    """{"metrics": numbers, "eval_samples": count} and the task's tables, or None if `stopped` cut it short."""
    model.eval()
    task.eval()
    randomness.seed_torch(0, machine.device)
    metrics = {name: metric.to(machine.device) for name, metric in task.metrics().items()}
    batches = source.eval_batches(microbatch)[:most_batches]
    mine = batches[machine.rank :: machine.world]
    sums: list[Tensor | float] = [0.0, 0.0]
    # Each pass through a sharded network needs every process. One that has run out repeats a batch, unscored.
    in_step = any(map(shards.is_sharded, model.parameters()))
    passes = [*mine, batches[0]] if in_step and len(mine) * machine.world < len(batches) else mine
    fetched = fetch_all(source, [Request(indices, source.plan) for indices in passes], workers, machine)
    for index, batch in enumerate(fetched):
        if machine.largest(bool(stopped()))[0] if in_step else stopped():
            break
        batch = source.finish(batch)
        # A CPU scores in fp32, so that a score does not depend on which kind of CPU it was.
        with autocast(machine.device, precision if machine.device.type == "cuda" else "fp32"):
            outputs = task(model, batch)
            if index == len(mine):
                continue
            sums += task.loss(outputs, batch)[:2]
        task.update(metrics, outputs, batch)
    fetched.close()
    machine.meet()  # their shares of a large split can take very different times
    if machine.largest(bool(stopped()))[0]:
        return None

    total, count = machine.sum(numbers(sums).view(-1, 2).sum(0)).tolist()
    with warnings.catch_warnings():
        # With fewer batches than processes, some have had nothing to score.
        warnings.filterwarnings("ignore", ".*called before the ``update`` method")
        values = {name: metric.compute() for name, metric in metrics.items()}
    summary = plain(task.summarize(values | ({"loss": total / count} if count else {})))
    tables = {name: value for name, value in summary.items() if isinstance(value, dict | list)}
    scores = {name: value for name, value in summary.items() if name not in tables}
    return {"metrics": scores, "eval_samples": sum(map(len, batches)), **tables}
