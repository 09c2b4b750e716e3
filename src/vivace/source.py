"""What the trainer asks of data."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import TensorDataset, default_collate

from vivace import randomness
from vivace.algorithms import Algorithm, Plan
from vivace.errors import check

if TYPE_CHECKING:
    from vivace.machine import Machine

# By convention it has "inputs" and "targets", which is where algorithms look.
Batch = dict[str, Any]


class Request(NamedTuple):
    """An order for one microbatch. Its result must depend on nothing but these fields."""

    indices: np.ndarray
    plan: Plan
    train: bool = False
    seed: int = 0
    epoch: int = 0
    algorithms: tuple[Algorithm, ...] = ()  # those with a `sample` hook

    def uniform(self, purpose: str, draws: int) -> np.ndarray:
        """Numbers in [0, 1) for augmenting, one row a sample."""
        return randomness.uniform(randomness.derive(self.seed, purpose, self.epoch), self.indices, draws)

    def sample_seed(self, purpose: str, index: int) -> int:
        return randomness.derive(self.seed, purpose, self.epoch, int(index))

    def augment(self, picture: Tensor, index: int) -> Tensor:
        """Pass one uint8 picture (3, H, W) through the algorithms' `sample` hooks."""
        for algorithm in self.algorithms:
            torch.default_generator.manual_seed(self.sample_seed(algorithm.name, index))
            picture = algorithm.sample(picture)
        return picture


class Source:
    """One split. Any microbatch can be fetched at any time, so resuming replays nothing."""

    plan = Plan()  # at full size
    tokens_per_sample: float | None = None
    wants_workers = True  # false where fetching is only a look-up in memory
    augments = False  # whether `fetch` calls `request.augment`

    def __len__(self) -> int:
        raise NotImplementedError

    def fetch(self, request: Request) -> Batch:
        """Runs on the CPU, perhaps in a worker. Keep pictures as uint8."""
        raise NotImplementedError

    def placed(self, machine: "Machine", request: Request) -> "Source":
        """What the loader asks instead on a GPU, for requests like this one: a source that works in `arrive`."""
        return self

    def arrive(self, batch: Batch) -> Batch:
        """Runs once on the device, beside the step before, and gives what the original source's `fetch` would."""
        return batch

    def finish(self, batch: Batch) -> Batch:
        """Runs on the device: the place to turn uint8 into normalised floats."""
        return batch

    def name_of(self, index: int) -> str:
        """How a report names a sample."""
        return f"sample {index}"

    def largest(self) -> np.ndarray:
        """Two of the samples that need the most memory. The microbatch is sized by them."""
        return np.array([0, len(self) - 1])

    def steps_per_epoch(self, batch_size: int) -> int:
        return max(1, len(self) // batch_size)

    def train_batches(self, batch_size: int, rng: np.random.Generator) -> Sequence[np.ndarray] | np.ndarray:
        """The indices of each step of one epoch. The few samples left over differ from epoch to epoch."""
        steps = self.steps_per_epoch(batch_size)
        return rng.permutation(len(self))[: steps * batch_size].reshape(steps, -1)

    def eval_batches(self, size: int) -> Sequence[np.ndarray]:
        """Every index once."""
        return np.split(np.arange(len(self)), range(size, len(self), size))


def as_batch(value: Any) -> Batch:
    if isinstance(value, Mapping):
        return dict(value)
    check(
        isinstance(value, list | tuple) and len(value) == 2,
        "Each sample of a dataset must be an (input, target) pair or a dict. Return one of those from __getitem__.",
    )
    return {"inputs": value[0], "targets": value[1]}


class DatasetSource(Source):
    """Any map-style torch dataset. torch, NumPy and `random` are seeded for each sample that it makes."""

    def __init__(self, dataset: Any) -> None:
        check(hasattr(dataset, "__getitem__") and len(dataset), "A dataset needs __getitem__ and at least one sample.")
        self.dataset = dataset
        self.wants_workers = type(dataset) is not TensorDataset
        first = self.fetch(Request(np.arange(1), self.plan))
        inputs = first.get("inputs")
        if isinstance(inputs, Tensor) and inputs.ndim == 4:
            self.plan = Plan(size=inputs.shape[-1])

    def __len__(self) -> int:
        return len(self.dataset)

    def fetch(self, request: Request) -> Batch:
        if not self.wants_workers:
            indices = torch.from_numpy(request.indices)
            return as_batch([tensor.index_select(0, indices) for tensor in self.dataset.tensors])
        samples = []
        for index in request.indices.tolist():
            randomness.seed_host(request.sample_seed("dataset", index))
            samples.append(self.dataset[index])
        return as_batch(default_collate(samples))


@dataclass
class Data:
    """The splits, each a Source or a map-style torch dataset."""

    train: Any
    val: Any
    test: Any = None
    info: dict[str, Any] = field(default_factory=dict)  # what the model and task need to know, as JSON
    fingerprint: str = ""  # changes when the data does, so that a run never resumes on other data
    notes: Sequence[str] = ()  # what the user should hear, such as how validation was split off

    def __post_init__(self) -> None:
        for name in ("train", "val", "test"):
            split = getattr(self, name)
            if split is not None and not isinstance(split, Source):
                setattr(self, name, DatasetSource(split))
        self.fingerprint = self.fingerprint or spot_check([self.train, self.val])


def spot_check(sources: Sequence[Source | None]) -> str:
    """A fingerprint from the length and a few samples of each split, for data that brings none."""
    digest = hashlib.sha256()
    for source in filter(None, sources):
        digest.update(str(len(source)).encode())
        for value in source.fetch(Request(np.linspace(0, len(source) - 1, 4, dtype=int), source.plan)).values():
            if isinstance(value, Tensor):
                digest.update(value.flatten().contiguous().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()[:16]
