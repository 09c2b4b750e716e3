"""From the values in masks to class indices."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from data import layout
from data.rows import read_text
from vivace.errors import VivaceError, check
from vivace.tasks.segmentation import IGNORE

LARGEST = 65535
MOST_CLASSES = 4096
VOID = 255
# The values in each file of labels, by its path.
Found = Mapping[str, Sequence[int]]


def values_in(mask: np.ndarray, path: str) -> list[int]:
    whole = mask.dtype.kind != "f" or bool((mask == mask.round()).all())
    check(whole, f"{path} holds fractions, so it is no mask of labels. If it was resized, use nearest neighbours.")
    check(mask.min() >= 0 and mask.max() <= LARGEST, f"{path} has labels outside 0 to {LARGEST}. Renumber them.")
    flat = mask.ravel("K")
    # Masks are long runs of one value, so look only where it changes.
    return np.unique(np.append(flat[1:][flat[1:] != flat[:-1]], flat[0])).astype(int).tolist()


def listed_names(root: Path) -> dict[int, str] | None:
    """A classes.txt names the values 0, 1, 2 and so on, one a line."""
    for entry in layout.entries(root):
        if entry.name.lower() == "classes.txt":
            return dict(enumerate(filter(None, map(str.strip, read_text(entry.path).splitlines()))))
    return None


def consecutive(found: Found, ignore_label: int | None) -> list[int]:
    """The values present, provided that they count up from 0 or 1. One beyond a gap may well be a mistake."""
    values = sorted(set().union(*found.values()) - {ignore_label})
    if values == [0, VOID]:
        return values
    expected = [value for value in range(int(0 not in values), len(values) + 2) if value != ignore_label]
    for value, wanted in zip(values, expected, strict=False):
        if value != wanted:
            path = next(path for path, present in found.items() if value in present)
            raise VivaceError(
                f"{path} has the label {value}, but no training mask has {wanted}. Correct the file if that is a "
                f"mistake. Otherwise give --ignore-label {value} if it means unlabelled, --num-classes N if the "
                "classes are 0 to N-1, or --labels with the value of each class."
            )
    return values


def describe(
    found: Found, names: Mapping[int, str] | None, values: Iterable[int] | None, ignore_label: int | None
) -> dict[str, Any]:
    """The "classes", the mask value of each ("values") and the "ignore_label".

    The classes are the `values` that the user gave, or else those that the data set `names`, or else those found.
    """
    declared = None if values is None and names is None else sorted(set(values or names or ()))
    if ignore_label is None:
        is_class = set().union(*found.values()) == {0, VOID} if declared is None else VOID in declared
        if names and len(names) == 2 and values is None and set().union(*found.values()) == {0, VOID}:
            names, declared, is_class = dict(zip((0, VOID), names.values(), strict=True)), [0, VOID], True
        ignore_label = None if is_class else VOID
    kept = consecutive(found, ignore_label) if declared is None else [v for v in declared if v != ignore_label]
    check(
        2 <= len(kept) <= MOST_CLASSES,
        f"Segmentation needs from 2 to {MOST_CLASSES} classes, background included, and the masks give {len(kept)}. "
        "Check the masks and --ignore-label.",
    )
    classes = [(names or {}).get(value, str(value)) for value in kept]
    classes = [f"{name} ({v})" if classes.count(name) > 1 else name for name, v in zip(classes, kept, strict=True)]
    return {"classes": classes, "values": kept, "ignore_label": ignore_label}


def check_range(found: Found, info: Mapping[str, Any]) -> None:
    values = info["values"]
    allowed = {*values, info["ignore_label"]}
    for path, present in found.items():
        if strays := set(present) - allowed:
            known = " ".join(map(str, values)) if len(values) < 8 else f"{values[0]} to {values[-1]}"
            raise VivaceError(
                f"{path} has the label {min(strays)}, and the classes are {known}. Correct the file. "
                "For a new run, --num-classes, --labels and --ignore-label say what the values mean."
            )


def lookup(info: Mapping[str, Any]) -> np.ndarray:
    """The class index of each mask value."""
    table = np.full(LARGEST + 1, IGNORE, np.int16)
    table[info["values"]] = range(len(info["values"]))
    return table


def note(info: Mapping[str, Any], found: Found) -> str:
    values, ignore = info["values"], info["ignore_label"]
    text = f"The masks hold {len(values)} classes, valued {values[0]} to {values[-1]}."
    if any(ignore in present for present in found.values()):
        return f"{text} Pixels valued {ignore} are ignored."
    return f"{text} If one of these values means unlabelled, give it as --ignore-label."
