"""Holding an export against the trained network."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from vivace.errors import check
from vivace.serving.server import Feed, Network, Server
from vivace.source import Request
from vivace.trained import data_source

TRACED_SIZE, CHECKED_SIZES = 2, (1, 3)
# fp32 rounds large outputs more coarsely, so beyond 10 the limit grows with them.
TOLERANCE = 1e-3
INT8_BATCHES, INT8_BATCH_SIZE = 32, 4


def outputs_of(network: Network, feed: Feed) -> list[Tensor]:
    return [output.detach() for output in tree_leaves(network(*feed.values()))]


def real_feeds(server: Server, record: Mapping[str, Any], data: Path | str | None, batches: int) -> list[Feed]:
    """Batches from all over the validation split, prepared as for scoring."""
    check(
        data or record["data"]["source"], "This run's data was built in Python. Give example=, a batch of its inputs."
    )
    source = data_source(record, data)
    loaded = server.recipe.load_data(source, record["data"]["info"])
    split = loaded.val or loaded.test
    check(split, f"{source} has no validation or test split. Give another --data.")
    size = min(INT8_BATCH_SIZE, len(split.eval_batches(INT8_BATCH_SIZE)[0]))  # some data is scored a sample at a time
    order = np.resize(np.random.default_rng(0).permutation(len(split)), (min(batches, -(-len(split) // size)), size))
    return [server.feed(split.finish(split.fetch(Request(indices, split.plan)))) for indices in order]


def resized(feed: Feed, count: int) -> Feed:
    return {name: value[torch.arange(count) % len(value)] for name, value in feed.items()}


def make_feeds(
    server: Server,
    model: nn.Module,
    record: Mapping[str, Any],
    data: Path | str | None,
    example: Tensor | None,
    int8: bool,
) -> tuple[Feed, list[Feed], list[Feed]]:
    """The arguments to trace with, those to check on, and real ones where they are needed."""
    sizes = (TRACED_SIZE, *CHECKED_SIZES)
    torch.default_generator.manual_seed(0)
    made_up = [feed for count in sizes if (feed := server.example(model, count))]
    real = [] if example is None else [{"inputs": part} for part in example.split(INT8_BATCH_SIZE)]
    if not real and (int8 or not made_up):
        real = real_feeds(server, record, data, 2 * INT8_BATCHES if int8 else 1)
    traced, *checked = made_up or [resized(real[0], count) for count in sizes]
    return traced, checked, real


class Trial:
    """The trained network's outputs for some inputs, to hold an export against."""

    def __init__(self, server: Server, model: nn.Module, feeds: Sequence[Feed]) -> None:
        self.server, self.feeds = server, feeds
        self.expected = [outputs_of(model, feed) for feed in feeds]
        check(
            all(output.isfinite().all() for outputs in self.expected for output in outputs),
            "The trained network gives NaN or infinite outputs, so nothing was exported. Train it with a lower --lr.",
        )

    def pairs(self, network: Network) -> Iterator[tuple[list[Tensor], list[Tensor]]]:
        for feed, expected in zip(self.feeds, self.expected, strict=True):
            found = outputs_of(network, feed)
            shapes = [[tuple(output.shape) for output in outputs] for outputs in (found, expected)]
            check(shapes[0] == shapes[1], f"The export gives {shapes[0]} in place of {shapes[1]}, so it was not kept.")
            yield expected, found

    def difference(self, network: Network) -> float:
        largest = 0.0
        for expected, found in self.pairs(network):
            difference = self.server.difference(expected, found)
            limit = TOLERANCE * max(1.0, float(expected[0].abs().max()) / 10)
            check(
                difference <= limit,
                f"The export's outputs differ from the trained network's by {difference:.2g}, and {limit:.2g} is "
                "allowed, so it was not kept. Try another --format.",
            )
            largest = max(largest, difference)
        return largest


def agreement(server: Server, model: nn.Module, feeds: Sequence[Feed], network: Network) -> dict[str, Any]:
    """A batch at a time, since the logits of all of them can take many gigabytes."""
    pairs = (pair for feed in feeds for pair in Trial(server, model, [feed]).pairs(network))
    answers = torch.cat([server.agreement(*pair) for pair in pairs])
    check(len(answers), "The network finds nothing in this data, so int8 cannot be checked. Leave --int8 out.")
    return {"agreement": float(answers.float().mean()), "answers": len(answers)}
