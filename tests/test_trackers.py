"""What a run logs, and each tracker's own reading of it."""

import io
import json
import struct
import sys
import threading
import time
import zipfile
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import TensorDataset
from toys import Crash, TokenLoss, fit_scale, log_rows, plain_sgd, run_module, tokens

import vivace
from vivace.algorithms import GradientClipping, ProgressiveResizing
from vivace.watching import trackers, tracking

TRAIN = ["recipes.resnet20_cifar10", "--smoke", "--eval-every", "2ba", "--quiet", "--out", "run"]


@pytest.fixture(autouse=True)
def offline(isolated, monkeypatch):
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(Path("wandb-home").absolute()))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("COMET_START_ONLINE", "0")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{Path('mlflow.db').absolute()}")


def logged(name="train/loss"):
    kind, _, key = name.partition("/")
    return [(row["step"], pytest.approx(row[kind][key] if key else row[kind])) for row in log_rows("run", kind)]


NAMES = ["train/loss", "val/accuracy", "lr", "samples_per_second", "mfu", "memory_bytes", "grad_norm"]


def board():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return EventAccumulator("run/tensorboard").Reload()


def test_tensorboard_reads_back_the_rows_and_pictures():
    assert run_module(*TRAIN, "--track", "TensorBoard") == 0
    events = board()
    for name in NAMES:
        assert [(event.step, event.value) for event in events.Scalars(name)] == logged(name) != []
    assert [(image.step, image.width > 500) for image in events.Images("predictions")] == [(2, True), (4, True)]


def test_a_resumed_run_shows_each_step_once_and_stays_one_run():
    rows, how = (
        tokens(*[[n] for n in range(8)]),
        {"out": "run", "checkpoint_every": "2ba", "track": "tensorboard,mlflow"},
    )
    recipe = plain_sgd(duration="6ba", batch_size=1, lr=0.1)
    with suppress(InterruptedError):
        fit_scale(rows, recipe, callbacks=[Crash(3)], **how)
    time.sleep(1)  # TensorBoard's files are named for the second
    fit_scale(rows, recipe, **how)
    assert [(event.step, event.value) for event in board().Scalars("train/loss")] == logged()
    assert [run.info.status for run in mlflow_runs()[1]] == ["FINISHED"]


def mlflow_runs():
    import mlflow

    client = mlflow.MlflowClient()
    return client, client.search_runs([client.get_experiment_by_name("vivace").experiment_id])


def test_mlflow_reads_back_the_rows_settings_and_pictures():
    assert run_module(*TRAIN, "--track", "mlflow") == 0
    client, (run,) = mlflow_runs()
    assert (run.info.run_name, run.data.params["model"]) == ("run", "resnet20")
    for name in NAMES:
        assert [(each.step, each.value) for each in client.get_metric_history(run.info.run_id, name)] == logged(name)
    assert Image.open(client.download_artifacts(run.info.run_id, "predictions/step-00000004.png", ".")).width > 500


def wandb_records(path):
    """Its offline file is a LevelDB log of protobuf records: 32 KiB blocks, and a 7-byte header before each part."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, parts = path.read_bytes(), 7, b""
    while at + 7 <= len(content):
        _, length, kind = struct.unpack_from("<IHB", content, at)
        parts, at = parts + content[at + 7 : at + 7 + length], at + 7 + length
        at += -at % 32768 if -at % 32768 < 7 else 0
        if kind in (1, 4):
            yield Record.FromString(parts)
            parts = b""


def test_wandb_keeps_the_rows_and_pictures_offline_and_no_command_line(monkeypatch):
    assert run_module(*TRAIN, "--track", "wandb", "--data", "https://me:hunter2@example.invalid/x") == 0
    (path,) = Path("run/wandb").glob("offline-run-*/*.wandb")
    rows = [
        {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in record.history.item}
        for record in wandb_records(path)
    ]
    for name in NAMES:
        assert [(row["step"], row[name]) for row in rows if name in row] == logged(name)
    assert len(list(path.parent.glob("files/media/images/predictions*.png"))) == 2
    assert not any(b"hunter2" in file.read_bytes() for file in path.parent.rglob("*") if file.is_file())


def test_comet_keeps_the_rows_and_pictures_offline_and_no_command_line():
    assert run_module(*TRAIN, "--track", "comet", "--data", "https://me:hunter2@example.invalid/x") == 0
    (path,) = Path("run/comet").glob("*.zip")
    with zipfile.ZipFile(path) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    messages = [json.loads(line)["payload"] for line in files["messages.json"].splitlines()]
    metrics = [message["metric"] for message in messages if message.get("metric")]
    for name in NAMES:
        assert [(m["step"], m["metricValue"]) for m in metrics if m["metricName"] == name] == logged(name)
    assert [Image.open(io.BytesIO(file)).width > 500 for file in files.values() if file[1:4] == b"PNG"] == [True] * 2
    assert not any(b"hunter2" in file for file in files.values())


@pytest.mark.parametrize(("target", "status"), [(0, "success"), (1, "aborted")])
def test_mlperfs_parser_reads_the_log(target, status):
    from mlperf_logging.compliance_checker.mlp_parser import parse_file

    assert run_module(*TRAIN, "--track", "mlperf", "--stop-at", target) == 0
    lines, errors = parse_file("run/mlperf.log", "5.0.0")
    keys, rows = [line.key for line in lines], log_rows("run", "val")
    block = ["block_start", "block_stop", "eval_start", "eval_accuracy", "eval_stop"]
    assert not errors and keys[keys.index("init_stop") :] == ["init_stop", "run_start", *block * len(rows), "run_stop"]
    assert [line.value["value"] for line in lines if line.key == "eval_accuracy"] == [
        r["val"]["accuracy"] for r in rows
    ]
    assert lines[-1].value["metadata"]["status"] == status
    assert sorted(times := [line.timestamp for line in lines]) == times


@pytest.mark.parametrize("trouble", ["start", "log", "exit", "hang"])
def test_a_tracker_that_fails_or_hangs_ends_no_run(trouble, monkeypatch):
    class Troubled(trackers.Tracker):
        def __init__(self, run):
            if trouble == "start":
                raise ConnectionError("no server")

        def log(self, row, moment):
            threading.Event().wait() if trouble == "hang" else sys.exit(1) if trouble == "exit" else 1 / 0

    monkeypatch.setitem(tracking.TRACKERS, "wandb", Troubled)
    monkeypatch.setattr(tracking, "SECONDS_TO_CLOSE", 1)
    with pytest.warns(UserWarning, match="The tracker wandb") as said:
        _, result = fit_scale(tokens([1]), plain_sgd(duration="5ba"), out="run", track=["wandb", "mlperf"])
    assert (result["steps"], len(said)) == (5, 1) and "run_stop" in Path("run/mlperf.log").read_text()


def test_a_wrong_or_missing_tracker_is_refused_before_training(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "wandb", None)
    for name, message in {"wand": "Did you mean wandb?", "wandb": 'pip install ".[wandb]"'}.items():
        assert run_module(*TRAIN, "--track", name) == 1
        assert message in capsys.readouterr().err and not Path("run").exists()


def test_text_samples_stay_text_in_tensorboard():
    assert run_module("recipes.bert_c4", "--smoke", "--quiet", "--out", "run", "--track", "tensorboard") == 0
    text = board().Tensors("predictions/text_summary")[-1].tensor_proto.string_val[0].decode()
    assert "[" in text and all(line.startswith("    ") for line in text.splitlines() if line.strip())


def test_tracking_and_profiling_change_no_weight():
    from toys import same_weights, saved_weights

    train = ["recipes.gpt2_openwebtext", "--smoke", "--quiet", "--dropout", "0.2", "--eval-every", "2ba"]
    assert run_module(*train, "--out", "run", "--track", "tensorboard", "--profile") == 0
    assert run_module(*train, "--out", "plain") == 0
    assert same_weights(saved_weights("run"), saved_weights("plain"))
    assert b"generated" in board().Tensors("predictions/text_summary")[-1].tensor_proto.string_val[0]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("clipping", [(), (GradientClipping(threshold=0.5),)])
def test_the_gradients_norm_is_unscaled_and_unclipped(precision, clipping):
    recipe = plain_sgd(batch_size=2, algorithms=clipping)
    fit_scale(tokens([4], [2, 2, 2]), recipe, out="run", precision=precision, microbatch=1)
    assert log_rows("run")[0]["grad_norm"] == pytest.approx(2.5)


def test_flops_follow_the_pictures_size_and_own_values_are_logged():
    class Own(vivace.Callback):
        def values_to_log(self):
            return {"answer": torch.tensor(42.0)}

    rows = TensorDataset(torch.randn(8, 3, 16, 16), torch.arange(8) % 4)
    model = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    recipe = vivace.Recipe(duration="10ba", batch_size=4, algorithms=(ProgressiveResizing(),))
    how = {"task": vivace.tasks.Classification(4), "callbacks": [Own()], "out": "run", "quiet": True}
    vivace.Trainer(recipe, vivace.Data(rows, rows), model=model, **how).fit()
    first, *_, last = log_rows("run")
    for row, side in ((first, 8), (last, 16)):
        assert row["flops_per_second"] / row["samples_per_second"] == pytest.approx(3 * 2 * 27 * 4 * side**2)
    assert 0 < last["mfu"] < 1 and last["own"] == {"answer": 42} and last["memory_bytes"] > 1e7


def test_padding_adds_no_flops():
    def row(length):
        return {"inputs": torch.ones(8, 2), "mask": torch.arange(8) < length, "targets": torch.ones(8, 1)}

    rows = [row(8), row(2), row(2), row(8)]  # the first and the last are the ones that are counted
    how = {"model": nn.Linear(2, 1), "task": TokenLoss(), "out": "run", "quiet": True}
    vivace.Trainer(plain_sgd(batch_size=4), vivace.Data(rows, rows), **how).fit()
    (logged,) = log_rows("run")
    assert logged["flops_per_second"] / logged["samples_per_second"] == pytest.approx(3 * 2 * 2 * 5)


def test_the_flops_of_attention_and_lstms_are_counted():
    from vivace import flops

    x, lstm = torch.randn(2, 4, 16, 8, requires_grad=True), nn.LSTM(8, 32, batch_first=True)
    assert flops.count(lambda: nn.functional.scaled_dot_product_attention(x, x, x)) == 2 * 2 * 8 * 16 * 16 * 8
    assert flops.count(lambda: lstm(x[0])) == 2 * 64 * 4 * 32 * (8 + 32)


def test_a_notebook_gets_one_bar_that_fills():
    import nbclient
    import nbformat

    code = "import vivace, recipes.convnet_mnist as r; vivace.Trainer(r.baseline(), smoke=True).fit();"
    book = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)])
    nbclient.NotebookClient(book, timeout=300).execute()
    (bar,) = [output.data["text/html"] for output in book.cells[0].outputs if output.output_type == "display_data"]
    assert bar.startswith('<progress value="1.0000">') and "samples/s" in bar
