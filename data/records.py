"""Encoded pictures, each in a file of its own or as a record in a larger one."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from data import decode


class Store(Protocol):
    """Files that hold many pictures each. A row says where one is."""

    @property
    def paths(self) -> Sequence[str]: ...

    def read(self, row: Any) -> bytes: ...

    def name(self, row: Any) -> str: ...


@dataclass(frozen=True)
class Records:
    """Stands where an array of paths would."""

    store: Store
    rows: np.ndarray
    ndim = 1

    @property
    def shape(self) -> tuple[int, ...]:
        return self.rows.shape

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, chosen: Any) -> Any:
        return Records(self.store, self.rows[chosen])


def encoded(pictures: np.ndarray | Records, index: int) -> decode.Encoded:
    if isinstance(pictures, Records):
        row = pictures.rows[index]
        return decode.Encoded(pictures.store.read(row), pictures.store.name(row))
    path = os.fsdecode(pictures[index])
    try:
        with open(path, "rb", buffering=0) as file:
            content = file.read()
    except OSError as error:
        raise decode.unreadable(path, error.strerror) from error
    return decode.Encoded(content, path)
