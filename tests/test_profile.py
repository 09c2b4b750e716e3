"""--profile, `vivace benchmark` and `vivace env`."""

import json
import runpy
import subprocess
import sys
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from torch import nn
from toys import TokenLoss, fit_scale, plain_sgd, run_module, tokens

import vivace
from recipes._specimens import specimen
from vivace.inspecting.layers import layer_times
from vivace.watching import profiler

PAUSE = 0.1  # far longer than a step of one weight


class SlowRows(torch.utils.data.Dataset):
    def __len__(self):
        return 20

    def __getitem__(self, index):
        time.sleep(PAUSE)
        return torch.ones(1), torch.ones(1)


class SlowTask(TokenLoss):
    def loss(self, outputs, batch):
        time.sleep(PAUSE)
        return super().loss(outputs, batch)


@dataclass(frozen=True, kw_only=True)
class Dawdling(vivace.Algorithm):
    pause: float = 0.0

    def gradients(self, compute, context):
        time.sleep(self.pause)
        compute()


@pytest.mark.parametrize("slow", ["the loader", "the network's", "the algorithm dawdling"])
def test_the_planted_bottleneck_is_named(slow, capsys):
    recipe = plain_sgd(duration="8ba", batch_size=1, algorithms=(Dawdling(pause=PAUSE * ("algorithm" in slow)),))
    rows, task = SlowRows() if "loader" in slow else tokens(*[[1]] * 20), SlowTask() if "network" in slow else None
    _, result = fit_scale(rows, recipe, tokens([1]), task, out="run", profile=True, quiet=False)
    assert f"The bottleneck is {slow}" in capsys.readouterr().out and result["steps"] == 8
    events = json.loads(Path("run/trace.json").read_text())["traceEvents"]
    spans = Counter(event["name"] for event in events if event.get("cat") == "user_annotation")
    assert [spans[name] for name in ("forward", "backward", "optimizer", "algorithm dawdling")] == [5] * 4
    counters = [event for event in events if event["ph"] == "C" and event["name"] == "CPU %"]
    began = min(event["ts"] for event in events if event["name"] == "loader")
    assert counters and all(abs(event["ts"] - began) < 60e6 for event in counters)


def test_a_slow_loader_shows_behind_its_workers_stock():
    recipe = plain_sgd(duration="30ba", batch_size=1)
    fit_scale(SlowRows(), recipe, tokens([1]), out="run", profile=True, workers=2, eval_every="99ba")
    assert "is the loader" in json.loads(Path("run/trace.json").read_text())["bottleneck"]


def test_waiting_for_a_slow_process_is_not_blamed_on_the_others():
    slow, waiting = Counter(loader=9, forward=1, backward=2), Counter(forward=1, backward=11, sending=9)
    assert profiler.parts_of([waiting, slow]) == {"the loader": 9, profiler.NETWORK: 3}
    assert profiler.parts_of([waiting, waiting]) == {profiler.EXCHANGE: 9, profiler.NETWORK: 3}


def test_two_processes_share_one_trace_and_one_tracker():
    train = [sys.executable, "-m", "recipes.resnet20_cifar10", "mild", "--smoke", "--devices", "2", "--device", "cpu"]
    done = subprocess.run([*train, "--profile", "--track", "mlperf", "--out", "run"], capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.count("The bottleneck is") == 1, done.stderr
    events = json.loads(Path("run/trace.json").read_text())["traceEvents"]
    names = {event["pid"]: event["args"]["name"] for event in events if event["name"] == "process_name"}
    assert set(names.values()) == {f"rank {rank} {part}" for rank in (0, 1) for part in ("host", "system")}
    spans = [[e for e in events if e["name"] == "backward" and names[e["pid"]] == f"rank {r} host"] for r in (0, 1)]
    # Neither can finish a backward pass before the other has begun it.
    for a, b in zip(*(sorted(each, key=lambda event: event["ts"]) for each in spans), strict=True):
        assert max(a["ts"], b["ts"]) < min(a["ts"] + a["dur"], b["ts"] + b["dur"])
    assert spans[0] and Path("run/mlperf.log").read_text().count("run_start") == 1


class Lag(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        time.sleep(PAUSE)
        return gradient


def test_each_layer_gets_its_own_forward_and_backward_time():
    class Layer(nn.Module):
        def __init__(self, work):
            super().__init__()
            self.work = work

        def forward(self, x):
            return self.work(x)

    inner = nn.Sequential(nn.ReLU(inplace=True), Layer(Lag.apply))
    model = nn.Sequential(nn.Linear(2, 2), Layer(lambda x: time.sleep(PAUSE) or x + 1), inner)
    for depth, lagging in ((1, "2"), (2, "2.1")):
        rows = layer_times(model, lambda: model(torch.ones(2)).sum().backward(), depth, torch.device("cpu"))
        for key, name in (("forward_seconds", "1"), ("backward_seconds", lagging)):
            assert [row["name"] for row in rows if row[key] >= PAUSE] == [name]


@pytest.mark.parametrize(
    "words",
    [
        "resnet18 --image-size 32",
        "convnext_atto --image-size 32",
        "models.gpt2.gpt2 --size nano --length 16",
        "BERT --size nano --length 16",
        "char_rnn --length 16",
        "unet --image-size 64",
        "fcos_resnet18_fpn --image-size 64",
    ],
)
def test_a_network_is_timed_by_layer(words, capsys, monkeypatch):
    monkeypatch.setattr("vivace.inspecting.timing.SECONDS", 0)
    assert run_module("vivace", "benchmark", *words.split(), "--batch-size", 2, "--layers", "--out", "t.json") == 0
    result = json.loads(Path("t.json").read_text())
    assert result["flops_per_second"] > 0 and sum(layer["backward_seconds"] > 0 for layer in result["layers"]) > 2
    assert "samples/s" in capsys.readouterr().out


def test_every_network_of_torch_hub_can_be_named():
    for names in runpy.run_path(Path(__file__).parents[1] / "hubconf.py")["_FAMILIES"].values():
        for name in names:
            with torch.device("meta"):
                assert isinstance(specimen(name, None, None, None).model, nn.Module)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("resnet51", "Did you mean"),
        ("gpt2 --size huge", "Choose from"),
        ("gpt2 --size nano --length 999", "at most 128"),
        ("resnet18 --size nano", "are for gpt2"),
        ("resnet18 --batch-size 1 --image-size 32", "cannot take this batch"),
        ("fcos_nothing", "fcos_nothing"),
    ],
)
def test_a_bad_benchmark_gets_one_message(words, message, capsys):
    assert run_module("vivace", "benchmark", *words.split()) == 1
    assert message in capsys.readouterr().err


def test_env_has_the_versions_and_no_secret_and_outlives_torch(monkeypatch, capsys):
    monkeypatch.setenv("HF_TOKEN", "hunter2")
    assert run_module("vivace", "env") == 0
    shown = capsys.readouterr().out
    assert torch.__version__ in shown and "timm 1." in shown and "hunter2" not in shown and "hypothesis" not in shown
    monkeypatch.setitem(sys.modules, "torch", None)
    assert run_module("vivace", "env") == 0
    assert "fails: ModuleNotFoundError" in capsys.readouterr().out


def test_no_help_imports_torch():
    code = """
import runpy, sys, vivace.lookup
names = ["compare", "evaluate", "report", "predict", "export", "benchmark", "env", "-h"]
for module, *words in [["recipes"], *(["vivace", name] for name in names), *([name] for name in vivace.lookup.zoo())]:
    sys.argv = [module, *words, "--help"]
    try:
        runpy.run_module(module, run_name="__main__", alter_sys=True)
    except SystemExit as stop:
        assert not stop.code
    assert "torch" not in sys.modules, sys.argv
"""
    subprocess.run([sys.executable, "-W", "ignore", "-c", code], check=True, stdout=subprocess.DEVNULL)
