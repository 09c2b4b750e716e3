import io

import numpy as np
import pytest
import torch
from sklearn import metrics
from test_corpus_streams import hub, server  # noqa: F401

from data import glue
from data.labelled_text import targets_of
from data.table_splits import read_splits
from vivace.errors import VivaceError
from vivace.tasks.text_classification import TextClassification, TextRegression

A, B = '"An open quote, null', 'A "second" text'
MNLI = (
    "index\tpromptID\tpairID\tgenre\tsentence1_binary_parse\tsentence2_binary_parse\tsentence1_parse\tsentence2_parse"
)
# Each task's folder, its header and one row as distributed, and that row's target.
LAYOUTS = {
    "cola": ("CoLA", "", f"gj04\t0\t*\t{A}", 0),
    "sst2": ("SST-2", "sentence\tlabel", f"{A} \t1", 1),
    "mrpc": ("MRPC", "\ufeffQuality\t#1 ID\t#2 ID\t#1 String\t#2 String", f"1\t7\t8\t{A}\t{B}", 1),
    "stsb": ("STS-B", "index\tgenre\tsentence1\tsentence2\tscore", f"0\tnews\t{A}\t{B}\t4.750", 4.75),
    "qqp": ("QQP", "id\tqid1\tqid2\tquestion1\tquestion2\tis_duplicate", f"5\t6\t7\t{A}\t{B}\t0", 0),
    "mnli": (
        "MNLI",
        f"{MNLI}\tsentence1\tsentence2\tlabel1\tgold_label",
        f"0\t1\t1n\tfiction\t( a )\t( b )\t(ROOT)\t(ROOT)\t{A}\t{B}\tneutral\tcontradiction",
        2,
    ),
    "qnli": ("QNLI", "index\tquestion\tsentence\tlabel", f"0\t{A}\t{B}\tnot_entailment", 1),
    "rte": ("RTE", "index\tsentence1\tsentence2\tlabel", f"0\t{A}\t{B}\tentailment", 0),
}


def write_glue(root, tasks=LAYOUTS):
    for task in tasks:
        name, header, row, _ = LAYOUTS[task]
        (root / name).mkdir(parents=True)
        sizes = {"train": 4, **({"dev_matched": 2, "dev_mismatched": 3} if task == "mnli" else {"dev": 2})}
        for split, size in sizes.items():
            (root / name / f"{split}.tsv").write_text("\n".join([header, *[row] * size]), "utf-8")
        (root / name / "test.tsv").write_text("index\tsentence\n0\tno label")
        (root / name / "dev_ids.tsv").write_text("1\t2")
    return root


@pytest.mark.parametrize("task", glue.TASKS)
def test_each_task_is_read_as_distributed(tmp_path, task):
    folder, _, _, target = LAYOUTS[task]
    splits = glue.read_glue(str(write_glue(tmp_path / "glue")), task)
    assert {split: len(rows) for split, rows in splits.items()} == {"train": 4, "val": 2} | (
        {"test": 3} if task == "mnli" else {}
    )
    assert splits["val"][0].cells[:-1] == ((A,) if task in ("cola", "sst2") else (A, B))
    assert targets_of(splits["val"], {"classes": glue.TASKS[task].classes}).tolist() == [target] * 2
    assert glue.task_of(f"{tmp_path}/glue/{folder}/") == task


def test_a_label_out_of_range_names_its_file_and_line(tmp_path):
    (tmp_path / "train.tsv").write_text("sentence\tlabel\nfine\t1\nodd\t2\n")
    with pytest.raises(VivaceError, match=r"train\.tsv, line 3: the label '2' is not one of"):
        targets_of(glue.read_glue(str(tmp_path), "sst2")["train"], {"classes": glue.TASKS["sst2"].classes})


def test_the_hub_gives_a_task_and_any_table_with_its_class_names(hub):  # noqa: F811
    import datasets

    def parquet(labels):
        rows = {"premise": [A] * len(labels), "hypothesis": [B] * len(labels), "label": labels}
        kinds = datasets.ClassLabel(names=list(glue.TASKS["mnli"].classes))
        datasets.Dataset.from_dict(rows).cast_column("label", kinds).to_parquet(file := io.BytesIO())
        return file.getvalue()

    labels = {"train": [0, 2, 1], "validation_matched": [1], "validation_mismatched": [2, 2], "test": [-1]}
    listing = "".join(f"  - {{split: {split}, path: {split}-*}}\n" for split in labels)
    hub.files = {f"{split}-00000-of-00001.parquet": parquet(values) for split, values in labels.items()}
    hub.files["README.md"] = f"---\nconfigs:\n- config_name: mnli\n  data_files:\n{listing}---\n".encode()
    splits, info = glue.read_glue("some/text", "mnli"), {"classes": glue.TASKS["mnli"].classes}
    found = {split: targets_of(records, info).tolist() for split, records in splits.items()}
    assert found == {"train": [0, 2, 1], "val": [1], "test": [2, 2]}
    assert glue.task_of("some/text:mnli") == "mnli"
    assert read_splits("some/text:mnli", ("premise", "label"))[0]["train"][1].cells == (A, "contradiction")
    assert "test" not in read_splits("some/text:mnli", ("premise", "label"))[0]


def test_a_url_gives_its_table(server):  # noqa: F811
    server.files = {"t.csv": b"text,label\nnull,1\n"}
    assert read_splits(f"{server.url}/t.csv", ("text", "label"))[0]["train"][0].cells == ("null", "1")
    with pytest.raises(VivaceError, match="does not exist"):
        read_splits(f"{server.url}/other.csv", ("text", "label"))


def summary(task, outputs, targets):
    meters = task.metrics()
    for part in torch.arange(len(targets)).split(7):
        task.update(meters, outputs[part], {"targets": targets[part]})
    return task.summarize({name: meter.compute() for name, meter in meters.items()})


@pytest.mark.parametrize(("classes", "bias"), [(2, 0), (3, 0), (2, 100)])
def test_class_metrics_are_those_of_scikit_learn(classes, bias):
    torch.manual_seed(0)
    targets = torch.randint(classes, (50,))
    outputs = torch.randn(50, classes) + torch.eye(classes)[targets] + bias * torch.eye(classes)[1]
    scores = summary(TextClassification(classes, ("accuracy", "matthews")), outputs, targets)
    pair = targets, outputs.argmax(1)
    assert scores["matthews"] == pytest.approx(metrics.matthews_corrcoef(*pair))
    assert scores["score"] == pytest.approx((metrics.accuracy_score(*pair) + metrics.matthews_corrcoef(*pair)) / 2)
    assert scores.get("f1") == (pytest.approx(metrics.f1_score(*pair)) if classes == 2 else None)


def test_correlations_are_taken_over_the_whole_split():
    targets = torch.arange(20.0)
    scores = summary(TextRegression(), targets**3, targets)
    assert scores == pytest.approx({"pearson": np.corrcoef(targets**3, targets)[0, 1], "spearman": 1})
    assert summary(TextRegression(), torch.ones(20), targets) == {"pearson": 0, "spearman": 0}


@pytest.mark.real
def test_the_distributed_files_give_their_published_row_counts(shared):
    tasks = glue.tasks_in(str(shared / "glue"))
    assert {task: [len(glue.read_glue(tasks[task], task)[split]) for split in ("train", "val")] for task in tasks} == {
        "cola": [8551, 1043],
        "sst2": [67349, 872],
        "mrpc": [3668, 408],
        "stsb": [5749, 1500],
    }
