"""Two tiny recipes that between them have a layer for every algorithm, and settings that act within eight steps."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset
from toys import Crash

import vivace
from data.pictures import Framing, Pictures
from models import gpt2
from models.resnet import BasicBlock
from vivace import algorithms as A
from vivace.tasks import CausalLM, Classification


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3, 2, 1), nn.GroupNorm(2, 16), nn.ReLU(), nn.MaxPool2d(2))
        self.block = BasicBlock(16, 16, 1)
        self.norm, self.dropout = nn.LayerNorm(16), nn.Dropout(0.1)
        self.feed_forward, self.head = gpt2.FeedForward(gpt2.Config(width=16)), nn.Linear(16, 3)

    def forward(self, x):
        x = self.norm(self.block(self.stem(x)).mean((2, 3)))
        return self.head(self.dropout(x + self.feed_forward(x)))


@dataclass(frozen=True, kw_only=True)
class Tiny(vivace.Recipe):
    duration: str = "2ep"
    batch_size: int = 8
    lr: float = 0.01
    weight_decay: float = 0.01
    dropout: float = 0.1


@dataclass(frozen=True, kw_only=True)
class PictureRecipe(Tiny):
    def load_data(self, source, trained=None):
        labels = np.arange(32) % 3
        pixels = np.random.default_rng(0).integers(0, 100, (32, 16, 16, 3)) + 150 * np.eye(3)[labels][:, None, None]
        framing = Framing(image_size=16, eval_resize=16, train_size=16, crop="shift", shift=1)
        return vivace.Data(*(Pictures(pixels[:n].astype(np.uint8), labels[:n], framing) for n in (32, 8)))

    def make_model(self, info):
        net = Net()
        net.dropout.p = self.dropout
        return net

    def make_task(self, info):
        return Classification(3)


@dataclass(frozen=True, kw_only=True)
class TextRecipe(Tiny):
    def load_data(self, source, trained=None):
        rows = (torch.arange(32)[:, None] + torch.arange(17)) % 11
        return vivace.Data(TensorDataset(rows, rows), TensorDataset(rows[:8], rows[:8]))

    def make_model(self, info):
        return gpt2.GPT2(gpt2.Config(1, 16, 2, vocab_size=11, context=16, dropout=self.dropout))

    def make_task(self, info):
        return CausalLM(fused=True)


ACTIVE = {
    algorithm.name: algorithm
    for algorithm in (
        A.Alibi(length_scale=0.5),
        A.AugMix(),
        A.BatchSizeWarmup(duration="0.6dur", initial_scale=0.5),
        A.BlurPool(),
        A.ChannelsLast(),
        A.ColOut(),
        A.CutMix(),
        A.CutOut(),
        A.Distillation(teacher="teacher"),
        A.EMA(half_life="2ba", update_interval="2ba", begin="2ba"),
        A.Factorize(min_channels=16, min_features=16, latent_features=4),
        A.GatedLinearUnits(),
        A.GhostBatchNorm(ghost_batch_size=2),
        A.GradientClipping(threshold=0.1),
        A.GyroDropout(p=0.2, sigma=8, tau=2),
        A.LabelSmoothing(),
        A.LayerFreezing(freeze_start=0.25, stages=3),
        A.LocalAttention(),
        A.LowPrecisionGroupNorm(),
        A.LowPrecisionLayerNorm(),
        A.MixUp(alpha=1.0),
        A.ProgressiveDepth(half=0.25, full=0.5),
        A.ProgressiveResizing(delay_fraction=0.25, finetune_fraction=0.25),
        A.RandAugment(),
        A.SAM(interval=2),
        A.SelectiveBackprop(begin=0.25, end=0.75, interrupt=3),
        A.SeqLengthWarmup(duration="0.6dur", min_length=4, step_size=2),
        A.SqueezeExcite(min_channels=16, latent_channels=4),
        A.StochasticDepth(drop_rate=0.5, warmup="3ba"),
        A.SWA(begin="0.4dur", update_interval="2ba", lr_factor=0.5, anneal="2ba"),
        A.TrivialAugment(),
        A.WeightNorm(),
        A.WeightStandardization(),
        A.Whitening(eps=1.0),
    )
}
TEXT_ONLY = {"alibi", "local_attention", "seq_length_warmup"}
PICTURES_ONLY = {
    *("augmix", "blurpool", "channels_last", "colout", "cutmix", "cutout", "ghost_batch_norm", "mixup"),
    *("low_precision_group_norm", "progressive_resizing", "randaugment", "squeeze_excite", "trivial_augment"),
    *("progressive_depth", "weight_standardization", "whitening"),  # the text model has no block to skip
}


def recipe_for(*algorithms, teachers=None, **settings):
    kind = TextRecipe if TEXT_ONLY & {algorithm.name for algorithm in algorithms} else PictureRecipe
    teacher = str(Path(teachers or ".", kind.__name__))
    chosen = [replace(a, teacher=teacher) if a.name == "distillation" else a for a in algorithms]
    return kind(algorithms=tuple(chosen), **settings)


def fit(recipe, out=None, **options):
    defaults = {"quiet": True, "precision": "fp32", "device": "cpu", "threads": 1}
    trainer = vivace.Trainer(recipe, "toy", out=out, **defaults | options)
    return trainer, trainer.fit()


def fit_with_crashes(recipe, out, steps, **options):
    for step in steps:
        with suppress(InterruptedError):
            fit(recipe, out, checkpoint_every="1ba", callbacks=[Crash(step)], **options)
        assert sorted(Path(out, "checkpoints").glob("step-*"))[-1].stem == f"step-{step:08d}"
    return fit(recipe, out, **options)
