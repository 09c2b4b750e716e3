"""What tar files and LMDB databases share: checking their samples, and sorting the files into splits."""

import itertools
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from data import layout
from data.image_check import key_or_fault, report
from data.labelled import Found, Labelled, numbered
from data.records import Container, Records
from vivace.errors import check

BATCH = 256


class Sample(NamedTuple):
    row: tuple[Any, ...]  # where to find it again. The first field, the file's number, is filled in later.
    content: bytes
    label: str
    name: str


def examined(samples: Iterable[Sample | str], row: np.dtype) -> Found:
    """The readable samples of one file under "all", with rows for pictures. The notes are the faults of the others."""
    parts, faults, remaining = [], [], iter(samples)

    def outcome(sample: Sample | str) -> int | str:
        return sample if isinstance(sample, str) else key_or_fault(sample.content, sample.name)

    with ThreadPoolExecutor() as pool:
        while batch := list(itertools.islice(remaining, BATCH)):
            outcomes = list(zip(batch, pool.map(outcome, batch), strict=True))
            faults += [fault for _, fault in outcomes if isinstance(fault, str)]
            if good := [(s.row, s.label, key) for s, key in outcomes if isinstance(s, Sample) and isinstance(key, int)]:
                rows, labels, keys = map(list, zip(*good, strict=True))
                parts.append((np.array(rows, row), np.array(labels), np.array(keys, np.uint64)))
    return Found({"all": Labelled(*map(np.concatenate, zip(*parts, strict=True)))} if parts else {}, notes=faults)


def split_of(name: str) -> str | None:
    """By the file's own name, as in imagenet-val-003.tar, or else by the nearest folder that names one."""
    return next(filter(None, map(layout.split_in, reversed(PurePosixPath(name).parts))), None)


def joined(container: Container, names: Sequence[str], parts: Sequence[Found], skip: bool) -> Found:
    """One data set from what `examined` gave for each of the container's files."""
    splits = [split_of(name) if len(names) > 1 else None for name in names]
    named, notes = set(splits) - {None}, list[str]()
    if "train" in named and None in splits:
        notes.append(f"Left out {splits.count(None)} file(s) that name no split, such as {names[splits.index(None)]}.")
    grouped: dict[str, list[Labelled]] = {}
    faults = []
    for number, (split, part) in enumerate(zip(splits, parts, strict=True)):
        if split == "test" and not part.splits and len(named) > 1:  # test pictures often have no labels
            notes.append(f"Left out {names[number]}, which has no labelled pictures.")
        elif split or "train" not in named:
            faults += part.notes
            for samples in part.splits.values():
                samples.pictures["shard"] = number
                grouped.setdefault(split or ("train" if named else "all"), []).append(samples)
    check(grouped, "\n".join([*faults[:3], "The data holds no labelled pictures. Check the path given to --data."]))
    report(faults, skip, notes)
    found = Found({}, notes=notes)
    for split, members in grouped.items():
        rows, labels, keys = map(np.concatenate, zip(*members, strict=True))
        found.splits[split] = Labelled(Records(container, rows), labels, keys)
    if train := found.splits.get("train") or found.splits.get("all"):
        classes = numbered(train.labels)[0]
        # Numbered classes keep their order, as the network that the numbers were made for has it.
        found.classes = sorted(classes, key=int) if all(map(str.isdecimal, classes)) else classes
    return found
