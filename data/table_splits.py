"""The splits of a labelled data set: one table, a folder of tables, a URL or a hub name."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from data import layout
from data.hub import HUB_NAME, hub_dataset
from data.tables import SUFFIXES, WORKBOOK, Column, MissingColumn, Record, from_objects, locate, read_table
from data.text_layout import ABOUT_THE_DATA, outside_runs
from vivace.errors import VivaceError, check

Splits = dict[str, list[Record]]


def is_hub_name(source: str) -> bool:
    return not Path(source).expanduser().exists() and bool(HUB_NAME.fullmatch(source)) and not is_table(source)


def is_table(name: str) -> bool:
    return name.lower().endswith((*SUFFIXES, WORKBOOK))


def read_splits(source: str, columns: Sequence[Column]) -> tuple[Splits, list[str]]:
    """The records of each split, with the label in the last column, and notes. One file is the training split."""
    if is_hub_name(source):
        found = {layout.SPLITS.get(key.lower()): (key, split) for key, split in hub_dataset(source).items()}
        found.pop(None, None)
        read = {str(ours): hub_records(split, f"{source} ({key})", columns) for ours, (key, split) in found.items()}
        left_out = [f"The {ours} split has no labels, and is left out." for ours in read if not read[ours]]
        return {ours: records for ours, records in read.items() if records}, left_out
    path = layout.existing(source)
    files, notes = ({"train": [path]}, []) if path.is_file() else split_files(path)
    splits = {}
    for split, names in files.items():
        try:
            splits[split] = [record for name in names for record in read_table(name, columns)]
        except MissingColumn as error:
            if split != "test" or len(files) == 1:
                raise
            notes.append(f"The test split is left out. {error}")
    return splits, notes


def split_files(folder: Path) -> tuple[dict[str, list[Path]], list[str]]:
    """A table's split is named by a folder above it or by a word of its name, as in reviews_train.csv."""
    files = [Path(name) for name in layout.walk(folder, SUFFIXES) if not ABOUT_THE_DATA.fullmatch(Path(name).name)]
    files = outside_runs(files)
    check(files, f"{folder} holds no tables ({', '.join(SUFFIXES)}). Check the path given to --data.")
    splits: dict[str, list[Path]] = {}
    for file in files:
        above = [layout.SPLITS.get(part.strip().lower()) for part in file.relative_to(folder).parent.parts]
        splits.setdefault(next(filter(None, above), None) or layout.split_in(file.name) or "", []).append(file)
    rest = splits.pop("", [])
    if rest and "train" not in splits:
        splits["train"], rest = rest, []
    for split, names in splits.items():
        # Shards lie side by side in one format. Anything else is likelier a second copy, or another data set.
        others = [
            name for name in names if (name.parent, name.suffix.lower()) != (names[0].parent, names[0].suffix.lower())
        ]
        for other in others:
            raise VivaceError(f"{names[0]} and {other} could each be the {split} split. Move one, or give one file.")
    return splits, [f"Tables that name no split were left out: {len(rest)}, such as {name}." for name in rest[:1]]


def hub_records(split: Any, name: str, columns: Sequence[Column]) -> list[Record]:
    """Labels come under the names that the data set gives them. The hub marks a row that has none with -1."""
    keys = [split.column_names[place] for place in locate(split.column_names, columns, name)]
    classes = getattr(split.features[keys[-1]], "names", None)
    rows = enumerate(split.select_columns(keys).to_list(), 1)
    if classes:
        rows = ((n, row | {keys[-1]: classes[row[keys[-1]]]}) for n, row in rows if row[keys[-1]] not in (-1, None))  # type: ignore[assignment]
    return from_objects(name, "row", rows, columns)


def fingerprint(splits: Splits) -> str:
    digest = hashlib.sha256()
    for split in ("train", "val"):
        for record in splits.get(split, ()):
            digest.update("\0".join((split, *record.cells, "")).encode())
    return digest.hexdigest()[:16]
