import shutil
from dataclasses import replace
from pathlib import Path

import nibabel
import numpy as np
import pytest
import torch

import vivace
from data import scenes
from recipes import deeplabv3_ade20k, unet_brats
from vivace.algorithms import LabelSmoothing, MixUp, ProgressiveResizing
from vivace.rules import Rules

BRIEF = {"duration": "2ba", "batch_size": 4, "resolution": (32, 32)}
ALGORITHMS = (MixUp(), LabelSmoothing(), ProgressiveResizing())


def fit(recipe, data, out):
    return vivace.Trainer(recipe, data, out=out, quiet=True).fit()


def test_a_run_on_volumes_scores_each_once_and_again_when_reloaded():
    rng = np.random.default_rng(0)
    for folder in ("imagesTr", "labelsTr"):
        Path("d", folder).mkdir(parents=True)
        for case in range(10):
            voxels = rng.integers(3, size=(13 + case, 17, 70)).astype(np.uint8)
            nibabel.save(nibabel.Nifti1Image(voxels, np.eye(4)), f"d/{folder}/{case}.nii")
    result = fit(replace(unet_brats.baseline(), width=2, depth=2, algorithms=ALGORITHMS, **BRIEF), "d", "run")
    assert result["eval_samples"] == 2
    assert vivace.evaluate("run")["metrics"] == pytest.approx(result["metrics"])


def test_a_run_starts_from_an_earlier_one_and_keeps_its_head_only_for_the_same_classes():
    shutil.copytree(scenes.folder_of(vivace.Builtin.SMOKE), "d")
    tiny = {"pretrained": None, "backbone": "resnet18", "backbone_width": 8, "width": 8, "stride": 16}
    fit(replace(deeplabv3_ade20k.baseline(), dice_weight=1.0, algorithms=ALGORITHMS, **tiny, **BRIEF), "d", "first")
    still = replace(deeplabv3_ade20k.baseline(), pretrained="first", lr=0.0, weight_decay=0.0, **BRIEF)
    fit(still, "d", "same")
    Path("d/classes.txt").write_text("sky\nroad\ncar")
    fit(still, "d", "other")
    first, same, other = map(vivace.load, ("first", "same", "other"))
    assert other.pyramid.fuse[0].weight.equal(first.pyramid.fuse[0].weight)
    assert same.classifier.weight.equal(first.classifier.weight)
    assert not other.classifier.weight.equal(first.classifier.weight)


def test_the_backbone_and_its_weights_follow_each_other():
    def followed(variant, **changes):
        rules = Rules(replace(variant(), **changes))
        rules.before_data("folder")
        return rules.recipe.backbone, rules.recipe.pretrained

    Path("weights").mkdir()
    Path("weights/config.json").write_text('{"architecture": "resnet34"}')
    assert followed(deeplabv3_ade20k.baseline, pretrained="weights") == ("resnet34", "weights")
    assert followed(deeplabv3_ade20k.baseline, backbone="resnet50") == ("resnet50", "timm/resnet50.tv2_in1k")
    assert followed(deeplabv3_ade20k.unoptimised, backbone="resnet50") == ("resnet50", "timm/resnet50.tv_in1k")
    assert followed(deeplabv3_ade20k.baseline, pretrained=None) == ("resnet101", None)


def test_plain_epochs_give_the_samples_as_they_are_scored():
    source = replace(unet_brats.fast(), resolution=(32, 32)).load_data(vivace.Builtin.SMOKE).train
    scored = source.fetch(vivace.Request(np.arange(8), source.plan))
    batches = [source.fetch(vivace.Request(np.arange(8), source.plan, True, 0, epoch)) for epoch in (1, 2)]
    assert [torch.equal(batch["inputs"], scored["inputs"]) for batch in batches] == [True, False]
