"""Real child processes, on a toy whose steps take a known time."""

from pathlib import Path

import pytest

import vivace

TOY = """
import time
from dataclasses import dataclass, replace

import torch
import vivace
from vivace.schedules import Linear


class Squares(vivace.Task):
    def __init__(self, sleep):
        super().__init__()
        self.sleep = sleep

    def loss(self, outputs, batch):
        time.sleep(self.sleep * self.training)
        return vivace.Loss((outputs - batch["targets"]).square().sum(), len(outputs))


@dataclass(frozen=True, kw_only=True)
class Toy(vivace.Recipe):
    sleep: float = 0.02

    def load_data(self, source, trained=None):
        x = torch.randn(64, 8, generator=torch.Generator().manual_seed(0))
        samples = torch.utils.data.TensorDataset(x, x.sum(1, keepdim=True))
        return vivace.Data(samples, samples)

    def make_model(self, info):
        return torch.nn.Linear(8, 1)

    def make_task(self, info):
        return Squares(self.sleep)


@vivace.variant
def baseline():
    return Toy(duration="80ba", batch_size=64, optimizer="sgd", lr=0.02, schedule=Linear())
"""


@pytest.fixture(autouse=True)
def toy(isolated):
    Path("toy.py").write_text(TOY)


def test_a_users_file_is_compared_and_a_diverging_copy_is_shown_as_failed():
    found = vivace.compare(
        "toy.py", "toy.py --sleep 0", "toy.py --lr 1e9", data="toy", duration="20ba", seeds=1, lengths=(1,), out="out"
    )
    first, second, third = found["sides"]
    assert first["curve"][0]["quality"] == second["curve"][0]["quality"]
    assert found["speedup"] == pytest.approx(first["runs"][0]["seconds"] / second["runs"][0]["seconds"])
    assert found["differences"]["sleep"][:2] == [0.02, 0]
    assert first["latency_seconds"] > 0
    assert "diverged" in third["runs"][0]["error"]
    assert "diverged" in Path("out/report.html").read_text()


@pytest.mark.long
def test_itself_a_halved_schedule_and_a_known_sleep():
    others = ("toy.py", "toy.py --duration 40ba", "toy.py --sleep 0.08")
    found = vivace.compare("toy.py", *others, data="toy", flags="--sleep 0.04", lengths=(0.5, 1))
    itself, halved, slowed = found["comparisons"]
    assert itself["verdict"] == halved["verdict"] == "cannot tell"
    assert halved["speedup"] == pytest.approx(1, abs=0.1)
    assert (slowed["verdict"], slowed["speedup"]) == ("slower", pytest.approx(0.5, abs=0.08))


@pytest.mark.long
def test_another_number_of_devices_is_refused():
    with pytest.raises(vivace.VivaceError, match="processes: 1 and 2"):
        vivace.compare("toy.py", "toy.py --devices 2")
