import errno
import os
import pickle
import random
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from toys import Crash, Scale, TokenLoss, Watching, fit_scale, log_rows, plain_sgd, same_weights, saved_weights, tokens

import vivace
from models import weights
from vivace import checkpoint, files, meter
from vivace.run_folder import RunFolder
from vivace.staging import Stage
from vivace.tasks import Classification


class Counting(vivace.Callback):
    def __init__(self):
        self.steps = []

    def on_step(self, step, progress):
        self.steps.append(step)


class Ids(torch.utils.data.Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return torch.tensor([float(index)]), torch.ones(1)


def crash(rows, recipe, after, **options):
    with pytest.raises(InterruptedError):
        fit_scale(rows, recipe, out="run", callbacks=[Crash(after)], **{"checkpoint_every": "1ba"} | options)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_resume_in_the_second_epoch_goes_on_with_the_same_samples(workers):
    recipe, whole, resumed = plain_sgd(duration="2ep", batch_size=2, lr=0.01), Watching(), Watching()
    fit_scale(Ids(), recipe, task=whole)
    crash(Ids(), recipe, 8, workers=workers)
    fit_scale(Ids(), recipe, task=resumed, out="run", workers=workers)
    assert resumed.ids[2:] == whole.ids[-8:]  # the first two only measured the network
    assert sorted(whole.ids[-12:]) == list(range(12))
    assert whole.ids[-12:] != whole.ids[-24:-12]


def test_an_epochs_end_is_neither_repeated_nor_skipped():
    rows, recipe = tokens([1], [1], [1], [1]), plain_sgd(duration="2ep", batch_size=1)
    crash(rows, recipe, 4)
    for expected in ([5, 6, 7, 8], []):
        counting = Counting()
        trainer, result = fit_scale(rows, recipe, out="run", callbacks=[counting])
        assert (counting.steps, result["steps"], trainer.model.w.item()) == (expected, 8, -7)
    assert [row["step"] for row in log_rows("run")] == list(range(1, 9))
    assert [row["step"] for row in log_rows("run", "val")] == [4, 8]


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 24

    def __getitem__(self, index):
        return torch.randn(3, 6, 6) + np.random.rand() + random.random(), index % 3


@pytest.mark.parametrize("optimizer", ["sgdw", "decoupled_adamw"])
def test_dropout_mixing_and_a_random_dataset_resume_to_the_bit(optimizer):
    def fit(out, **options):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout(), nn.Flatten(), nn.Linear(64, 3))
        algorithms = (vivace.algorithms.MixUp(), vivace.algorithms.EMA(half_life="2ba"))
        recipe = vivace.Recipe(
            duration="10ba", batch_size=8, optimizer=optimizer, lr=0.01, weight_decay=1e-3, algorithms=algorithms
        )
        options = {"checkpoint_every": "2ba", "quiet": True, "deterministic": True} | options
        vivace.Trainer(
            recipe, vivace.Data(Noisy(), Noisy()), model=model, task=Classification(3), out=out, **options
        ).fit()

    fit("whole", microbatch=4)
    with pytest.raises(InterruptedError):
        fit("broken", microbatch=4, workers=2, callbacks=[Crash(4)])
    fit("broken", workers=1, eval_every="1ba")  # the microbatch comes from the record
    assert same_weights(saved_weights("whole"), saved_weights("broken"))
    assert [row["train"] for row in log_rows("whole")] == [row["train"] for row in log_rows("broken")]


def test_time_and_rate_carry_across_a_resume(monkeypatch):
    class Ticking(TokenLoss):
        def loss(self, outputs, batch):
            self.calls = getattr(self, "calls", 0) + 1
            time[0] += 0 if self.calls == 1 else 1 if self.training else 1000
            return super().loss(outputs, batch)

    time = [0.0]
    monkeypatch.setattr(meter, "now", lambda: time[0])
    rows = vivace.source.DatasetSource(tokens([1]))
    rows.tokens_per_sample = 100
    recipe = plain_sgd(duration="1100tok", batch_size=1)
    crash(rows, recipe, 10, task=Ticking())
    time[0] += 5000
    _, result = fit_scale(rows, recipe, task=Ticking(), out="run")
    assert (log_rows("run")[-1]["tokens_per_second"], result["train_seconds"]) == (100, 11)


def test_a_run_in_wall_time_completes_its_schedule(monkeypatch):
    class Ticking(vivace.Callback):
        def on_step(self, step, progress):
            time[0] += 2

    time = [0.0]
    monkeypatch.setattr(meter, "now", lambda: time[0])
    recipe = plain_sgd(duration="1min", schedule=vivace.schedules.Linear(), lr=1.0)
    trainer, result = fit_scale(tokens([1]), recipe, callbacks=[Ticking()], log_every="1ba")
    assert result["train_seconds"] == pytest.approx(60, abs=2)
    assert log_rows(trainer.folder)[-1]["lr"] == pytest.approx(0, abs=0.04)


class Scripted(TokenLoss):
    monitor, higher_is_better = "accuracy", True

    def __init__(self, *scores):
        super().__init__()
        self.scores = list(scores)

    def summarize(self, values):
        return {"accuracy": self.scores.pop(0)}


def test_the_best_score_outlives_a_resume_and_rotation():
    rows, recipe = tokens([1]), plain_sgd(duration="3ba")
    crash(rows, recipe, 1, task=Scripted(0.9), keep_checkpoints=1)
    _, result = fit_scale(rows, recipe, task=Scripted(0.7, 0.6), out="run", keep_checkpoints=1, checkpoint_every="1ba")
    assert (result["best"]["value"], result["metrics"]["accuracy"]) == (0.9, 0.6)
    assert sorted(os.listdir("run/checkpoints")) == ["best.safetensors", "step-00000003.safetensors"]
    assert vivace.load("run", model=Scale(), weights="best").w.item() == 0
    assert checkpoint.load_latest(RunFolder("run"))["model"]["w"].item() == -2


def resumed_steps(recipe):
    counting = Counting()
    fit_scale(tokens([1]), recipe, out="run", callbacks=[counting])
    return counting.steps


def test_a_full_disk_is_one_message_and_loses_nothing(monkeypatch):
    def fills_up(stage, path, flags):
        if "step-00000004" in str(path):
            Path(path).write_bytes(b"half")
            raise OSError(errno.ENOSPC, "No space left on device")
        pour(stage, path, flags)

    recipe, pour = plain_sgd(duration="6ba"), Stage.pour
    with monkeypatch.context() as patch, pytest.raises(vivace.VivaceError, match=r"No space left.*Free some disk"):
        patch.setattr(Stage, "pour", fills_up)
        fit_scale(tokens([1]), recipe, out="run", checkpoint_every="2ba", keep_checkpoints=1)
    assert sorted(os.listdir("run/checkpoints")) == ["best.safetensors", "step-00000002.safetensors"]
    assert resumed_steps(recipe) == [3, 4, 5, 6]


def test_a_cut_checkpoint_is_named_and_the_one_before_is_used():
    recipe = plain_sgd(duration="6ba")
    crash(tokens([1]), recipe, 4, checkpoint_every="2ba")
    latest = RunFolder("run").checkpoint(4)
    latest.write_bytes(latest.read_bytes()[:-2])
    with pytest.warns(match="step-00000004"):
        assert resumed_steps(recipe) == [3, 4, 5, 6]


def test_a_run_whose_checkpoints_are_all_damaged_does_not_start_over():
    recipe = plain_sgd(duration="6ba")
    crash(tokens([1]), recipe, 1)
    RunFolder("run").checkpoint(1).write_bytes(b"")
    with pytest.raises(vivace.VivaceError, match="step-00000001"):
        resumed_steps(recipe)


class Marker:
    def __reduce__(self):
        return Path("ran").touch, ()


def test_files_that_hold_python_objects_are_refused_and_never_run():
    torch.save({"w": torch.ones(1), "extra": Marker()}, "weights.pt")
    Path("step.safetensors").write_bytes(pickle.dumps(Marker()))
    with pytest.raises(weights.WeightsError, match="Python objects"):
        weights.read("weights.pt")
    with pytest.raises(vivace.VivaceError, match="no safetensors file"):
        checkpoint.load(Path("step.safetensors"))
    assert not Path("ran").exists()


def test_every_file_has_a_format_and_a_later_one_is_refused():
    trainer, _ = fit_scale(tokens([1]), plain_sgd(), out="run")
    assert {files.read_json(path)["format"] for path in trainer.folder.glob("*.json")} == {1}
    assert {files.read_tensors(path)[1]["format"] for path in trainer.folder.rglob("*.safetensors")} == {1}
    files.write_json(Path("run/recipe.json"), {"format": 2})
    with pytest.raises(vivace.VivaceError, match="later Vivace"):
        vivace.load("run", model=Scale())


def test_a_signal_during_evaluation_saves_and_the_evaluation_is_made_up():
    class Signalling(TokenLoss):
        def loss(self, outputs, batch):
            if not self.training:
                os.kill(os.getpid(), signal.SIGTERM)
            return super().loss(outputs, batch)

    rows, recipe = tokens([1], [1]), plain_sgd(duration="2ep", batch_size=1)
    with pytest.raises(vivace.Interrupted, match="saved at step 2"):
        fit_scale(rows, recipe, task=Signalling(), out="run", microbatch=1)
    fit_scale(rows, recipe, out="run")
    assert [row["step"] for row in log_rows("run", "val")] == [2, 4]


def test_other_data_another_network_and_foreign_files_are_refused():
    fit_scale(tokens([1]), plain_sgd(), out="run")
    with pytest.raises(vivace.VivaceError, match="the data differs"):
        fit_scale(tokens([2]), plain_sgd(), out="run")
    with pytest.raises(vivace.VivaceError, match="other layers"):
        data = vivace.Data(tokens([1]), tokens([1]))
        vivace.Trainer(plain_sgd(), data, model=nn.Linear(1, 1), task=TokenLoss(), out="run").fit()
    Path("mine").mkdir()
    Path("mine/model.safetensors").write_text("precious")
    with pytest.raises(vivace.VivaceError, match="belongs to no Vivace run"):
        fit_scale(tokens([1]), plain_sgd(), out="mine")
    assert Path("mine/model.safetensors").read_text() == "precious"
