"""Samples of uneven length: buckets, batches under a token budget, and overlapping chunks."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from data.packed import Shuffled
from vivace.source import Source

BUCKET = 8  # tokens

Batching = Literal["samples", "tokens"]
LongTexts = Literal["chunk", "truncate", "drop"]


def bucket_of(lengths: np.ndarray) -> np.ndarray:
    return -(-lengths // BUCKET)


def spans(starts: np.ndarray, lengths: np.ndarray, room: int, long_texts: LongTexts, overlap: int = 0) -> np.ndarray:
    """(start, length) of each sample of at most `room` tokens that those documents give."""
    stride = room - overlap
    counts = (lengths > 0) & ((lengths <= room) | (long_texts != "drop"))
    counts = counts * (np.maximum(1, -((overlap - lengths) // stride)) if long_texts == "chunk" else 1)
    offsets = (np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)) * stride
    return np.stack([starts.repeat(counts) + offsets, np.minimum(room, lengths.repeat(counts) - offsets)], axis=1)


class Uneven(Source):
    """`counts[b]` samples fall in bucket b. `order` lists them from the longest bucket down, unless they lie so.

    Batching by tokens puts samples of like length together, under a budget of `batch_size` times the mean
    length. A step then holds about `batch_size` samples on average, so durations keep their meaning.
    """

    wants_workers = False

    def __init__(self, counts: np.ndarray, batching: Batching, order: np.ndarray | None = None) -> None:
        buckets = np.flatnonzero(counts)[::-1]
        self.widths, self.counts, self.batching, self.order = buckets * BUCKET, counts[buckets], batching, order

    def __len__(self) -> int:
        return int(self.counts.sum())

    def largest(self) -> np.ndarray:
        first = np.arange(2) % len(self)
        return first if self.order is None else self.order[first]

    def budget(self, batch_size: int) -> int:
        return max(int(self.widths[0]), batch_size * int(self.widths @ self.counts) // len(self))

    def runs(self, batch_size: int) -> np.ndarray:
        """(start, rows, steps) for each bucket. A bucket fills its last batch from the next, which is shorter."""
        runs, start = [], 0
        for width, end in zip(self.widths, np.cumsum(self.counts), strict=True):
            rows = self.budget(batch_size) // width
            runs.append((start, rows, steps := max(0, -((start - end) // rows))))
            start += int(rows * steps)
        return np.array(runs)

    def steps_per_epoch(self, batch_size: int) -> int:
        if self.batching == "samples":
            return super().steps_per_epoch(batch_size)
        return int(self.runs(batch_size)[:, 2].sum())

    def train_batches(self, batch_size: int, rng: np.random.Generator) -> Sequence[np.ndarray]:
        if self.batching == "samples":
            return Shuffled(len(self), self.steps_per_epoch(batch_size), batch_size, rng)
        return Bucketed(self, self.runs(batch_size), rng)

    def eval_batches(self, size: int) -> Sequence[np.ndarray]:
        """By length, which saves padding and changes no score."""
        return [batch if self.order is None else self.order[batch] for batch in super().eval_batches(size)]


class Bucketed(Sequence[np.ndarray]):
    """One epoch, worked out on demand. The steps are shuffled, and so are the samples within each bucket."""

    def __init__(self, source: Uneven, runs: np.ndarray, rng: np.random.Generator) -> None:
        self.order, self.runs = source.order, runs
        self.edges, self.first_steps = np.cumsum([0, *source.counts]), np.cumsum([0, *runs[:, 2]])
        self.steps = Shuffled(len(self), len(self), 1, rng)
        self.within = [Shuffled(int(count), 1, 1, rng) for count in source.counts]

    def __len__(self) -> int:
        return int(self.first_steps[-1])

    def __getitem__(self, step: Any) -> Any:
        if isinstance(step, slice):
            return [self[index] for index in range(len(self))[step]]
        drawn = self.steps[step][0]
        run = np.searchsorted(self.first_steps, drawn, side="right") - 1
        start, rows, _ = self.runs[run]
        start += rows * (drawn - self.first_steps[run])
        places = np.arange(start, min(start + rows, self.edges[-1]))
        buckets = np.searchsorted(self.edges, places, side="right") - 1
        for bucket in np.unique(buckets):
            inside, edge = buckets == bucket, self.edges[bucket]
            places[inside] = edge + self.within[bucket].permute(places[inside] - edge)
        return places if self.order is None else self.order[places]
