"""Folders of images and masks, ADE20K and Pascal VOC among them."""

import os
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from data import decode, holdout, label_values, layout, pairs, survey
from data.mask_source import MaskSource, read_mask
from data.orientation import DrawnOn, Photo, label_turns
from data.pairs import Case
from vivace.errors import check
from vivace.source import Data

ADE20K_CLASSES = 150
# The published recipe trains without these.
ADE20K_LEFT_OUT = {f"ade_train_{number:08}" for number in (1701, 3020, 8455, 13508)}


class Facts(NamedTuple):
    orientation: int  # the photo's, or 1 where the mask has a tag of its own
    size: tuple[int, int]
    mask_size: tuple[int, int]
    values: list[int]
    checksum: int


def inspect(case: Case) -> Facts:
    orientation, size = decode.inspect(case.images[0])
    mask, tagged = read_mask(case.label)
    photo = Photo(case.images[0], 1 if tagged else orientation, size, (mask.shape[1], mask.shape[0]))
    check(
        photo.labelled_size in (size, photo.stored_size),
        f"{case.label} is {mask.shape[1]}x{mask.shape[0]}, but its image {photo.path} is {size[0]}x{size[1]}. "
        "Save the mask at the image's size.",
    )
    checksum = zlib.crc32(mask.tobytes(), os.path.getsize(photo.path))
    return Facts(photo.orientation, size, mask.shape[::-1], label_values.values_in(mask, case.label), checksum)


def inspect_all(cases: Sequence[Case]) -> list[Facts]:
    key = survey.stamp(path for case in cases for path in (*case.images, case.label))
    return survey.remembered("masks", key, list[Facts], lambda: survey.in_threads(inspect, cases))


def ade20k_names(root: Path) -> dict[int, str]:
    """The challenge's table has a row for each class: its value first and its synonyms last."""
    names = {value: str(value) for value in range(1, ADE20K_CLASSES + 1)}
    if (table := root / "objectInfo150.txt").is_file():
        rows = (line.split(maxsplit=4) for line in table.read_text("utf-8-sig", errors="replace").splitlines())
        names |= {int(row[0]): row[-1].split(",")[0].strip() for row in rows if row and row[0].isdecimal()}
    return names


def load_masks(
    source: str | Path,
    resolution: tuple[int, int],
    labels: Sequence[int] | None = None,
    ignore_label: int | None = None,
    drawn_on: DrawnOn | None = None,
    trained: Mapping[str, Any] | None = None,
    plain_epochs: int = 0,
) -> Data:
    """`resolution` is (height, width), and `labels` are the mask values that are classes."""
    root = layout.existing(source)
    check(root.is_dir(), f"{root} is a file. Give the folder that holds the images and masks.")
    root = pairs.unwrap(root)
    given = pairs.find_cases(root, decode.SUFFIXES)
    check(
        given,
        f"Found no images with masks in {root}. Put them in images/ and masks/ under the same names, "
        "as in images/train/a.jpg and masks/train/a.png.",
    )
    names = label_values.listed_names(root)
    if all(case.name.startswith(("ade_train_", "ade_val_")) for cases in given.values() for case in cases):
        names, ignore_label = ade20k_names(root), ignore_label or 0
        given = {split: [case for case in cases if case.name not in ADE20K_LEFT_OUT] for split, cases in given.items()}
    splits, notes = holdout.settle_splits(given, root, trained)

    cases = [case for members in splits.values() for case in members]
    facts = dict(zip(cases, inspect_all(cases), strict=True))
    photos = [Photo(case.images[0], fact.orientation, fact.size, fact.mask_size) for case, fact in facts.items()]
    turns = dict(zip(facts, label_turns(photos, drawn_on), strict=True))
    found = {case.label: fact.values for case, fact in facts.items()}
    if trained is None:
        seen = {case.label: found[case.label] for case in given.get("train") or given[holdout.UNSPLIT]}
        info = label_values.describe(seen, names, labels, ignore_label)
        info |= {"channels": 3, "kind": "pictures", "witnesses": holdout.witnesses(splits["train"])}
        notes.append(label_values.note(info, found))
    else:
        info = dict(trained)
        check(info["kind"] == "pictures", f"This run was trained on volumes, and {root} holds pictures.")
    label_values.check_range(found, info)

    table = label_values.lookup(info)
    sources = {
        split: MaskSource(members, [turns[case] for case in members], table, resolution, plain_epochs)
        for split, members in splits.items()
    }
    contents = [(split, case.name, facts[case].checksum) for split, members in splits.items() for case in members]
    return Data(sources.get("train"), sources.get("val"), sources.get("test"), info, survey.digest(contents), notes)
