"""Encoded pictures, each in a file of its own or as a record in a larger one."""

import os
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from data import decode


class Container(Protocol):
    """Files that hold many pictures each. A row says where one is."""

    readers: int  # how many threads should read at once, where reading is mostly waiting

    def read(self, row: Any) -> tuple[bytes, str]:
        """The encoded picture, and a name for messages."""


@dataclass(frozen=True)
class Records:
    """Stands where an array of paths would."""

    container: Container
    rows: np.ndarray
    ndim = 1

    @property
    def shape(self) -> tuple[int, ...]:
        return self.rows.shape

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, chosen: Any) -> Any:
        return Records(self.container, self.rows[chosen])


def encoded(pictures: np.ndarray | Records, index: int) -> decode.Encoded:
    if isinstance(pictures, Records):
        return decode.Encoded(*pictures.container.read(pictures.rows[index]))
    path = os.fsdecode(pictures[index])
    return decode.Encoded(content_of(path), path)


def content_of(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except OSError as error:
        raise decode.unreadable(path, error.strerror) from error
