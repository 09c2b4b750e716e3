"""Small runs for several processes, and ways to start them."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import TensorDataset

import vivace
from models import gpt2
from vivace.tasks import CausalLM, Classification

HERE = Path(__file__).parent
RANK = int(os.environ.get("RANK", 0))
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]


def environment(**more):
    path = [HERE, HERE.parent, HERE.parent / "algorithms", os.environ.get("PYTHONPATH", "")]
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(str, path)), "GLOO_SOCKET_IFNAME": "lo"} | more


def torchrun(ranks, script, *arguments, cwd=".", check=True):
    launch = [*TORCHRUN, "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", str(ranks)]
    command = [*launch, HERE / script, *arguments]
    done = subprocess.run(command, cwd=cwd, env=environment(), capture_output=True, text=True, timeout=1500)
    assert not check or done.returncode == 0, done.stderr[-8000:]
    return done


@dataclass(frozen=True, kw_only=True)
class Text(vivace.Recipe):
    """No BatchNorm and no dropout. Neither 2 nor 3 divides its vocabulary, its batch or its validation split."""

    duration: str = "6ba"
    batch_size: int = 7
    lr: float = 0.01
    eps: float | None = 1e-4  # Adam would turn the rounding in a gradient that is truly zero into whole steps
    weight_decay: float = 0.01
    width: int = 16

    def load_data(self, source, trained=None):
        rows = torch.randint(11, (35, 9), generator=torch.Generator().manual_seed(0))
        return vivace.Data(TensorDataset(rows, rows), TensorDataset(rows[:5], rows[:5]))

    def make_model(self, info):
        return gpt2.GPT2(gpt2.Config(2, self.width, 2, vocab_size=11, context=8, dropout=0.0))

    def make_task(self, info):
        return CausalLM(fused=True)


class Net(nn.Module):
    """With a scalar weight, which cannot be sharded, and a head of fewer rows than three processes."""

    def __init__(self, norm):
        super().__init__()
        self.blocks = nn.Sequential(
            *(nn.Sequential(nn.Conv2d(c, 5, 3, padding=1, bias=False), norm(5), nn.ReLU()) for c in (3, 5))
        )
        self.head, self.gain = nn.Linear(5, 2), nn.Parameter(torch.ones(()))

    def forward(self, x):
        return self.head(self.blocks(x).mean((2, 3))) * self.gain


@dataclass(frozen=True, kw_only=True)
class Pictures(vivace.Recipe):
    duration: str = "6ba"
    batch_size: int = 16
    optimizer: str = "sgdw"
    lr: float = 0.1
    batch_norm: bool = True

    def load_data(self, source, trained=None):
        pixels = torch.randn(32, 3, 4, 4, generator=torch.Generator().manual_seed(0))
        return vivace.Data(*(TensorDataset(pixels[:n], torch.arange(n) % 2) for n in (32, 7)))

    def make_model(self, info):
        return Net(nn.BatchNorm2d if self.batch_norm else nn.Identity)

    def make_task(self, info):
        return Classification(2)


def fit(recipe, out, **options):
    defaults = {"quiet": True, "precision": "fp32", "device": "cpu", "threads": 1, "log_every": "1ba"}
    trainer = vivace.Trainer(recipe, "toy", out=out, **defaults | options)
    trainer.fit()
    return trainer


class Stop(vivace.Callback):
    def __init__(self, after, number=signal.SIGTERM):
        self.after, self.number = after, number

    def on_step(self, step, progress):
        if step == self.after - 1:  # the loop sees it after the next step
            os.kill(os.getpid(), self.number)


def fit_until(step, recipe, out, **options):
    with suppress(vivace.Interrupted):
        fit(recipe, out, **{"callbacks": [Stop(step)]} | options)
        raise AssertionError("The run did not stop.")


def note(name, value):
    Path(f"{name}-{RANK}.json").write_text(json.dumps(value))


def read(path):
    return json.loads(Path(path).read_text())


def losses(folder):
    rows = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    return [row["train"]["loss"] for row in rows if "train" in row]


class Hungry(Classification):
    """Runs out of memory on more than four samples, in the forward or the backward pass."""

    def __init__(self, backward=False, ranks=range(64)):
        super().__init__(2)
        self.backward, self.ranks = backward, ranks

    def forward(self, model, batch):
        def run_out(*_):
            if self.training and len(batch["inputs"]) > 4 and RANK in self.ranks:
                raise torch.OutOfMemoryError("out of memory")

        inputs = batch["inputs"].detach().requires_grad_()
        inputs.register_hook(run_out)  # at the very end, when gradients have been made and sent
        outputs = model(inputs)
        self.backward or run_out()
        return outputs
