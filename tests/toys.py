"""Tiny networks, tasks and data whose right answers can be worked out by hand."""

import json
import runpy
import sys
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.utils.data import TensorDataset

import vivace
from vivace import files
from vivace.schedules import Constant


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.ones(()))

    def forward(self, x):
        return self.w * x


class TokenLoss(vivace.Task):
    """The loss of a token is the model's output for it. Targets say which tokens count."""

    def loss(self, outputs, batch):
        return vivace.Loss((outputs * batch["targets"]).sum(), batch["targets"].sum())


class Watching(TokenLoss):
    def __init__(self):
        super().__init__()
        self.ids = []

    def loss(self, outputs, batch):
        self.ids += batch["inputs"].flatten().tolist() * self.training
        return super().loss(outputs, batch)


def tokens(*rows):
    width = max(map(len, rows))
    values = torch.tensor([[*row, *[0] * (width - len(row))] for row in rows], dtype=torch.float32)
    return TensorDataset(values, torch.tensor([[i < len(row) for i in range(width)] for row in rows]))


def plain_sgd(**settings):
    return vivace.Recipe(**{"optimizer": "sgd", "lr": 1.0, "schedule": Constant(), "duration": "1ba"} | settings)


def fit_scale(rows, recipe, val=None, task=None, **options):
    data = vivace.Data(rows, rows if val is None else val)
    trainer = vivace.Trainer(recipe, data, model=Scale(), task=task or TokenLoss(), **{"quiet": True} | options)
    return trainer, trainer.fit()


class Crash(vivace.Callback):
    """Ends the run with no chance to save, at the start of the step after this one."""

    def __init__(self, after):
        self.after = after

    def on_step(self, step, progress):
        if step > self.after:
            raise InterruptedError


def log_rows(folder, kind="train"):
    rows = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    return [row for row in rows if kind in row]


def saved_weights(folder):
    return files.read_tensors(Path(folder, "model.safetensors"))[0]


def same_weights(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)


def picture(path, seed=0, size=(24, 20), tint=(0, 0, 0), **save):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(seed).integers(0, 100, (size[1], size[0], 3)) + tint
    Image.fromarray(pixels.astype(np.uint8)).save(path, **save)
    return path


def class_folders(root, classes=("cat", "dog"), each=4):
    for index, name in enumerate(classes):
        for number in range(each):
            picture(Path(root, name, f"{name}{number}.jpg"), 100 * index + number, tint=np.eye(3)[index % 3] * 150)
    return Path(root)


def run_module(module, *argv):
    """`python -m module argv...` in this process, which saves importing torch again. Returns the exit status."""
    with mock.patch.object(sys, "argv", [module, *map(str, argv)]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*found in sys.modules")
        try:
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        except SystemExit as stop:
            return stop.code or 0
    return 0
