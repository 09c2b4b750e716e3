import html
import json
import re
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.metrics import confusion_matrix
from smoke_runs import smoke_run
from torch import nn
from torch.utils.data import TensorDataset
from toys import class_folders, fit_scale, picture, plain_sgd, run_module, tokens

import vivace
from vivace.tasks import Detection
from vivace.watching import curves, examples, report


def page_of(run, *flags):
    assert run_module("vivace", "report", run, "--out", "page.html", *flags) == 0
    return Path("page.html").read_text()


@pytest.mark.parametrize(
    ("recipe", "sign"),
    [
        ("convnet_mnist", "Confusion matrix"),
        ("unet_brats", "mean IoU"),
        ("detection_coco", "missed"),
        ("bert_glue", "predicted: "),
        ("bert_c4", "|"),
        ("gpt2_openwebtext", "generated from its start"),
        ("char_rnn_shakespeare", "generated from its start"),
    ],
)
def test_each_task_has_curves_settings_time_and_errors(recipe, sign):
    top, errors = page_of(smoke_run(recipe), "--samples", 3).split("<h2>Errors</h2>")
    assert all(text in top for text in ("Gradient norm", "Model FLOP utilisation", "Where the time went"))
    assert sign in errors and "<td>batch_size</td>" in errors and 3 < errors.count("<figure") <= 9
    assert ("<img" in errors) != ("<pre" in errors) and not re.search('(src|href)="(?!data:|#)', top + errors)


def test_the_matrix_is_scikit_learns_and_the_wrong_label_comes_first():
    torch.manual_seed(0)
    labels = torch.arange(60) % 3
    x = 2 * torch.eye(3)[labels] + torch.randn(60, 3)
    x[7] = torch.tensor([30.0, 0, 0])
    data = vivace.Data(*[TensorDataset(x, labels)] * 2)
    parts = {"model": nn.Linear(3, 3), "task": vivace.tasks.Classification(3)}
    nn.init.eye_(parts["model"].weight)
    vivace.Trainer(vivace.Recipe(duration="1ba"), data, out="run", quiet=True, **parts).fit()
    page = vivace.report("run", data=data, **parts).read_text()
    cells = [int(cell or 0) for cell in re.findall(r'<td style="background[^>]*>(\d*)<', page)]
    expected = confusion_matrix(labels, parts["model"](x).argmax(1))
    assert cells == expected.flatten().tolist() and (expected != expected.T).any()
    assert re.search(r"<small>(.*?)</small>", page)[1] == "sample 7"


def test_of_many_classes_the_matrix_keeps_the_confused_ones():
    counts = Counter({(label, label): 50 for label in range(1000)} | {(900, 7): 9})
    rows = {label: cells for label, _, cells in report.confusion_matrix(counts, list(map(str, range(1000))))["rows"]}
    assert len(rows) == 20 and rows[900][list(rows).index(7)] == (9, 9 / 59)


def test_a_box_matches_once_and_only_its_own_class():
    truth = torch.tensor([[1, 0, 0, 20, 20, 400, 0], [2, 40, 40, 20, 20, 400, 0], [1, 0, 0, 99, 99, 9801, 1.0]])
    boxes = torch.tensor([[0, 0, 10, 10], [0, 0, 10, 9], [20, 20, 30, 30], [20, 20, 30, 30.0]])
    found = {"boxes": boxes, "labels": torch.tensor([1, 1, 1, 2]), "scores": torch.tensor([0.9, 0.8, 0.7, 0.1])}
    viewer = examples.BoxViewer(None, Detection("ab"), None, None, None)
    assert viewer.errors([found], {"targets": [{"truth": truth, "scale": torch.tensor([2.0, 2.0])}]}) == [1 + 2]


def test_names_stay_text_and_a_run_outlives_its_data():
    name = "<img src=x onerror=alert(1)>"
    picture(class_folders("photos", (name, "dog"), 10) / "dog" / f"{name}.jpg")
    assert run_module("recipes.convnet_mnist", "--data", "photos", "--duration", "2ba", "--out", "run") == 0
    page = page_of("run")
    assert html.escape(name) in page and "<img src=x" not in page and "photos/dog/" in page
    assert "<img" not in page_of("run", "--samples", 0)
    shutil.rmtree("photos")
    with pytest.warns(UserWarning, match="no examples"):
        assert "Gradient norm" in page_of("run")


@pytest.mark.filterwarnings("ignore:The report shows no examples")
def test_an_unfinished_run_and_one_of_the_first_release_have_a_page():
    fit_scale(tokens([1]), plain_sgd(duration="3ba"), out="run")
    Path("run/result.json").unlink()
    with open("run/metrics.jsonl", "a") as log:
        log.write(json.dumps({"format": 1, "step": 4})[:-3])
    for run in ("run", Path(__file__).parent / "cluster/first_release"):
        assert "has not finished" in (page := page_of(run)) and "Learning rate" in page


def test_a_long_log_is_thinned_to_its_means():
    steps, values = curves.thinned([(step, step % 2) for step in range(60_000)])
    assert len(steps) == 300 and np.all(values == 0.5)


@pytest.mark.parametrize(
    ("flags", "message"),
    [("nowhere", "not a run folder"), ("RUN --out RUN/result.json", ".html file"), ("RUN --data gone", "gone")],
)
def test_bad_input_gets_one_message(flags, message, capsys):
    assert run_module("vivace", "report", *flags.replace("RUN", str(smoke_run("convnet_mnist"))).split()) == 1
    assert message in capsys.readouterr().err
