"""The eight GLUE tasks (Wang et al. 2019), from the files as distributed or from the hub."""

import re
from pathlib import Path
from typing import NamedTuple

from data import layout
from data.hub import hub_dataset, name_and_config
from data.rows import read_rows
from data.table_splits import Splits, hub_records, is_hub_name
from data.tables import Column, Record, from_rows, read_table
from vivace.errors import VivaceError, check
from vivace.urls import is_url, redact

HUB = "nyu-mll/glue"
PAIR = ("sentence1", "sentence2")
ENTAILMENT = ("entailment", "not_entailment")


class GlueTask(NamedTuple):
    columns: tuple[Column, ...]  # the texts and then the label, as the files and the hub name them
    classes: tuple[str, ...] | None  # in the hub's order
    metrics: tuple[str, ...]  # the task's score is their mean


TASKS = {
    "cola": GlueTask((("sentence", "text"), "label"), ("unacceptable", "acceptable"), ("matthews",)),
    "sst2": GlueTask((("sentence", "text"), "label"), ("negative", "positive"), ("accuracy",)),
    "mrpc": GlueTask(
        (("#1 String", "sentence1"), ("#2 String", "sentence2"), ("Quality", "label")),
        ("not_equivalent", "equivalent"),
        ("accuracy", "f1"),
    ),
    "stsb": GlueTask((*PAIR, ("score", "label")), None, ("pearson", "spearman")),
    "qqp": GlueTask(
        ("question1", "question2", ("is_duplicate", "label")), ("not_duplicate", "duplicate"), ("accuracy", "f1")
    ),
    "mnli": GlueTask(
        (("sentence1", "premise"), ("sentence2", "hypothesis"), ("gold_label", "label")),
        ("entailment", "neutral", "contradiction"),
        ("accuracy",),
    ),
    "qnli": GlueTask(("question", "sentence", "label"), ENTAILMENT, ("accuracy",)),
    "rte": GlueTask((*PAIR, "label"), ENTAILMENT, ("accuracy",)),
}
# GLUE's test labels are secret, so MNLI's second validation set can take the place of the test split.
SPLITS = {"train": "train", "dev": "val", "validation": "val"}
SPLITS |= {
    f"{name}_{kind}matched": ours for name in ("dev", "validation") for kind, ours in (("", "val"), ("mis", "test"))
}
FILE = re.compile(rf"({'|'.join(SPLITS)})(-\d+-of-\d+)?\.(tsv|csv|jsonl|parquet)", re.IGNORECASE)
COLA_HEADER = ["source", "label", "mark", "sentence"]


def task_named(name: str) -> str | None:
    key = re.sub(r"[-_ ]", "", name.lower())
    return key if key in TASKS else None


def task_of(source: str) -> str | None:
    """The task that --data names, as glue/SST-2 and nyu-mll/glue:sst2 do."""
    if is_hub_name(source):
        return task_named(name_and_config(source)[1])
    path = layout.existing(source) if is_url(source) else Path(source).expanduser().absolute()
    return task_named(path.name) if path.is_dir() else None


def tasks_in(source: str) -> dict[str, str]:
    """Each task that a GLUE folder or hub name holds, and where."""
    if is_hub_name(source):
        return {task: f"{name_and_config(source)[0]}:{task}" for task in TASKS}
    root = layout.existing(source)
    found = (
        {task_named(entry.name): entry.path for entry in layout.entries(root) if entry.is_dir()}
        if root.is_dir()
        else {}
    )
    return {task: found[task] for task in TASKS if task in found}


def read_glue(source: str, name: str) -> Splits:
    """The records of each split that has labels, with every class under its name."""
    task, source = TASKS[name], tasks_in(source).get(name, source)
    splits: Splits = {}
    if is_hub_name(source):
        for key, split in hub_dataset(source).items():
            if key in SPLITS:
                splits[SPLITS[key]] = hub_records(split, f"{source} ({key})", task.columns)
    elif (folder := layout.existing(source)).is_dir():
        matches = [match for entry in layout.entries(folder) if (match := FILE.fullmatch(entry.name))]
        for match in matches:
            if match[3].lower() != matches[0][3].lower():
                raise VivaceError(f"{folder} holds both {matches[0][0]} and {match[0]}. Keep the files of one format.")
            splits.setdefault(SPLITS[match[1].lower()], []).extend(read_file(folder / match[0], name))
    check(
        splits,
        f"{redact(source)} does not hold the GLUE task {name}. Give the folder of its train.tsv and dev.tsv, or {HUB}.",
    )
    names = {str(index): label for index, label in enumerate(task.classes or ())}
    return {
        split: [r._replace(cells=(*r.cells[:-1], names.get(r.cells[-1], r.cells[-1]))) for r in records]
        for split, records in splits.items()
    }


def read_file(path: Path, name: str) -> list[Record]:
    columns = TASKS[name].columns
    if path.suffix.lower() != ".tsv":
        return read_table(path, columns)
    rows = read_rows(path, "\t", quoted=False)  # quotes are part of the text, and often unpaired
    if name == "cola" and rows and "label" not in map(str.lower, rows[0][1]):
        rows.insert(0, (0, COLA_HEADER))
    records = from_rows(str(path), rows, columns)
    check(records, f"{path} has no rows of data.")
    return records
