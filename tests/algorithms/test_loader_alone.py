import multiprocessing
import time
from pathlib import Path

import pytest
import torch
from toys import Scale, TokenLoss, fit_scale, plain_sgd, run_module

import vivace


class Rows(torch.utils.data.Dataset):
    def __init__(self, in_worker=None, delay=0.0):
        self.in_worker, self.delay = in_worker, delay

    def __len__(self):
        return 8

    def __getitem__(self, index):
        time.sleep(self.delay)
        if self.in_worker and torch.utils.data.get_worker_info():
            raise self.in_worker
        return torch.ones(1), torch.ones(1)


def test_timing_the_loader_counts_its_samples_and_trains_nothing():
    model, calls = Scale(), []
    model.register_forward_hook(lambda *_: calls.append(1))
    data, recipe = vivace.Data(Rows(delay=0.002), Rows()), plain_sgd(duration="20ba", batch_size=4)
    timed = vivace.Trainer(recipe, data, model=model, task=TokenLoss(), quiet=True).time_loader()
    assert timed["samples"] == 80 and timed["seconds"] >= 80 * 0.002
    assert len(calls) == 1  # to size the microbatch


def test_the_flag_prints_the_rate_and_keeps_nothing(capsys):
    assert run_module("recipes.resnet20_cifar10", "--smoke", "--add", "augmix", "--time-loader") == 0
    assert "The loader alone gives" in capsys.readouterr().out
    assert not list(Path().iterdir())


class Failing(TokenLoss):
    def loss(self, outputs, batch):
        if len(outputs) == 4:
            raise KeyError("in the step")
        return super().loss(outputs, batch)


@pytest.mark.parametrize(("rows", "task"), [(Rows(KeyError("in the worker")), None), (Rows(), Failing())])
def test_an_error_leaves_no_worker_behind(rows, task):
    before = set(multiprocessing.active_children())
    with pytest.raises(KeyError) as held:
        fit_scale(rows, plain_sgd(duration="9ba", batch_size=4), task=task, workers=1)
    assert held.traceback and set(multiprocessing.active_children()) <= before


def test_workers_take_a_data_set_that_cannot_be_pickled():
    rows = Rows()
    rows.transform = lambda x: x
    data, recipe = vivace.Data(rows, Rows()), plain_sgd(duration="2ba", batch_size=4)
    assert vivace.Trainer(recipe, data, model=Scale(), task=TokenLoss(), workers=1).fit()["samples"] == 8
