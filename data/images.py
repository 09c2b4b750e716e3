"""Any labelled pictures as `vivace.Data`: one list of classes, a validation split, and no broken file."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from data.image_check import checked
from data.image_formats import find
from data.label_table import folded
from data.labelled import Found, Labelled, numbered
from data.layout import held_count
from data.pictures import Framing, Pictures
from vivace.errors import VivaceError, check
from vivace.recipe import Builtin
from vivace.source import Data

VALIDATION_SHARE = 0.1
WITNESSES = 16


def pictures(samples: Labelled, split: str, classes: Sequence[str], framing: Framing, notes: list[str]) -> Pictures:
    """Every split is numbered by the one list of classes, whichever of them it has."""
    known = {folded(name): index for index, name in enumerate(classes)} | {n: i for i, n in enumerate(classes)}
    names, places = numbered(samples.labels)
    indices = [known.get(name, known.get(folded(name))) for name in names]
    if "0" in names and set(indices) == {None} and all(n.isdecimal() and int(n) < len(classes) for n in names):
        notes.append(f"The {split} labels are numbers, read as places in the sorted classes: 0 is {classes[0]}.")
        indices = [int(name) for name in names]
    strangers = [name for name, index in zip(names, indices, strict=True) if index is None]
    if strangers:
        raise VivaceError(
            f"The {split} images have {len(strangers)} class(es) that training lacks: {', '.join(strangers[:10])}. "
            f"The classes are {', '.join(classes[:10])}{' and more' * (len(classes) > 10)}. "
            "Rename or remove them, or add training images for them."
        )
    return Pictures(samples.pictures, np.array(indices)[places], framing)


def thresholds(samples: Labelled, share: float) -> dict[str, int]:
    """For each class, the key up to which its pictures are held out: that share, always leaving one to train on.

    Going by content, the cut is the same for every seed, path and machine, and copies stay on one side of it.
    """
    names, places = numbered(samples.labels)
    distinct = map(np.unique, np.split(samples.keys[np.argsort(places)], np.bincount(places).cumsum()[:-1]))
    return {
        name: int(keys[held_count(len(keys), share) - 1])
        for name, keys in zip(names, distinct, strict=True)
        if len(keys) > 1
    }


def cut(samples: Labelled, limits: Mapping[str, int], notes: list[str]) -> dict[str, Labelled]:
    names, places = numbered(samples.labels)
    held = samples.keys <= np.array([limits.get(name, 0) for name in names], np.uint64)[places]
    if not limits:
        _, first, counts = np.unique(places, return_index=True, return_counts=True)
        check(counts.max() > 1, "Each class has one image, so none can be kept for validation. Add more.")
        held[first[counts > 1]] = True
        notes.append("Each class holds copies of one picture, so the validation scores mean nothing.")
    check(held.any(), "The images that this run held out for validation are not there. Give --data other images.")
    notes.append(f"Validating on {held.sum():,} images held out from the {len(held):,} training images.")
    return {"train": samples.where(~held), "val": samples.where(held)}


def for_training(found: Found, framing: Framing, holdout: float | None, skip: bool) -> Data:
    splits, notes = found.splits, found.notes
    check({"train", "all"} & splits.keys(), f"The data has {' and '.join(splits)} but no train split. Add one.")
    train, limits = checked(splits.get("train") or splits["all"], skip, notes), None
    classes = found.classes or numbered(train.labels)[0]
    check(len(classes) > 1, f"The data has only the class {classes[0]}. Give it a folder for each of two or more.")
    if holdout or "val" not in splits:
        limits = thresholds(train, holdout or VALIDATION_SHARE)
        train, val = cut(train, limits, notes).values()
    else:
        val = checked(splits["val"], skip, notes)
        if copies := np.isin(val.keys, train.keys).sum():
            notes.append(f"{copies:,} validation images are also among the training images, which flatters the scores.")
    sources = [pictures(part, name, classes, framing, notes) for name, part in (("train", train), ("val", val))]
    info = {
        "classes": classes,
        "counts": np.bincount(sources[0].targets, minlength=len(classes)).tolist(),
        # Enough to know the training data again, and to find what was held out from it.
        "witnesses": np.sort(train.keys)[-WITNESSES:].tolist(),
        "held_out": limits,
    }
    digest = hashlib.sha256((json.dumps(classes) + found.altered).encode())
    for part, source in zip((train, val), sources, strict=True):
        digest.update(part.keys.tobytes() + source.targets.tobytes())
    return Data(sources[0], sources[1], None, info, digest.hexdigest()[:16], notes)


def for_scoring(found: Found, framing: Framing, trained: Mapping[str, Any], holdout: float | None, skip: bool) -> Data:
    splits, notes, classes = dict(found.splits), found.notes, trained["classes"]
    pool = splits.get("train") or splits.get("all")
    if pool and (holdout or "val" not in splits):
        pool = checked(pool, skip, notes)
        is_own = np.isin(np.array(trained.get("witnesses", []), np.uint64), pool.keys).any()
        if is_own and trained["held_out"] is not None:
            splits["val"] = cut(pool, trained["held_out"], notes)["val"]
        elif is_own or "all" in splits:
            notes += ["The network was trained on these images."] * int(is_own)
            splits = {"val": pool, "test": pool} | splits
        elif "val" not in splits:
            splits["val"] = cut(pool, thresholds(pool, holdout or VALIDATION_SHARE), notes)["val"]
    sources = {}
    for name in sorted(splits.keys() & {"val", "test"}, reverse=True):
        try:
            sources[name] = pictures(checked(splits[name], skip, notes), name, classes, framing, notes)
        except VivaceError as error:
            if not sources:
                raise
            notes.append(f"The test split cannot be scored. {error}")
    return Data(None, sources.get("val"), sources.get("test"), dict(trained), "scored", list(dict.fromkeys(notes)))


def load_images(
    source: str | Builtin | Found,
    framing: Framing,
    trained: Mapping[str, Any] | None = None,
    holdout: float | None = None,
    skip_broken: bool = False,
) -> Data:
    """With `trained`, the info of the network to be scored, its classes are kept and no training split is made."""
    found = source if isinstance(source, Found) else find(source, trained["classes"] if trained else (), skip_broken)
    if 0 < found.shrunk_to < (needed := max(framing.eval_resize, framing.train_size)):
        found.notes.append(
            f"The pictures were packed at {found.shrunk_to} pixels. For full detail, use --size {needed}."
        )
    if found.scores_on_test:
        found.splits["val"] = found.splits["test"]
    if trained:
        return for_scoring(found, framing, trained, holdout, skip_broken)
    return for_training(found, framing, holdout, skip_broken)
