"""Which text files of a folder belong to which split."""

import re
from pathlib import Path

from data import layout
from data.documents import SUFFIXES
from vivace.errors import check

ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e)(\.\w+)?|(dataset_(infos?|dict)|state)\.json", re.I)


def split_of_file(name: str) -> str:
    return next((layout.SPLITS[word] for word in name.lower().split(".") if word in layout.SPLITS), "train")


def outside_runs(files: list[Path]) -> list[Path]:
    """With --data . the run's own folder lands among the data."""
    runs = {file.parent for file in files if file.name == "recipe.json"}
    return [file for file in files if not runs or runs.isdisjoint(file.parents)]


def find_splits(source: str) -> tuple[dict[str, list[str]], list[str]]:
    """The files of "train", "val" and "test", and notes on what was left out."""
    root = layout.existing(source).resolve()
    if root.is_file():
        return {split_of_file(root.name): [str(root)]}, []
    return sort_out(root, [Path(name) for name in layout.walk(root, ("",))], source)


def sort_out(root: Path, everything: list[Path], source: str) -> tuple[dict[str, list[str]], list[str]]:
    """The same from the visible files' names alone."""
    everything = [file for file in everything if not (file.parent == root and ABOUT_THE_DATA.fullmatch(file.name))]
    everything = outside_runs(everything)
    files = [file for file in everything if file.name.lower().endswith(SUFFIXES)]
    kinds = ", ".join(suffix for suffix in SUFFIXES if suffix.count(".") == 1)
    check(files, f"{source} holds no text files ({kinds}). Give their folder, or a single file of any name.")

    # An archive often unpacks into one folder that holds everything.
    while len(inside := {file.relative_to(root).parts[0] for file in files}) == 1 and files[0].parent != root:
        if min(inside).strip().lower() in layout.SPLITS:
            break
        root /= min(inside)
    # A word inside a name counts only where every file has one. Otherwise it is chance, as in unit-test.md.
    by_word = all(layout.split_in(file.name) for file in files)
    splits: dict[str | None, list[str]] = {}
    for file in files:
        top = file.relative_to(root).parts[0]
        split = layout.SPLITS.get((top.partition(".")[0] if file.parent == root else top).strip().lower())
        splits.setdefault(split or (layout.split_in(file.name) if by_word else None), []).append(str(file))

    left_out, rest = [str(file) for file in sorted(set(everything) - set(files))], splits.pop(None, [])
    if "train" in splits and len(splits) > 1:
        left_out += rest
    elif rest:
        splits["train"] = sorted(splits.get("train", []) + rest)
    notes = [
        f"Files that are not text, or in no split, were left out: {len(left_out)}, such as {name}."
        for name in left_out[:1]
    ]
    return {split: names for split, names in splits.items() if split}, notes
