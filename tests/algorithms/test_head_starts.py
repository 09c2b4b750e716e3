"""The algorithms that give a fresh network a head start."""

import copy
from dataclasses import replace

import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from algorithm_kit import fit, recipe_for
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import vivace
from models import bert, efficientnet, gpt2, resnet, resnet_cifar, vit
from vivace import Callback
from vivace import algorithms as A
from vivace import functional as vf
from vivace.duration import Timeline
from vivace.optim.muon import orthogonalise, orthogonalise_in_blocks


def scores_of_first_layer(model, body, ids):
    seen = []
    body.blocks[0].attention.qkv.register_forward_hook(lambda layer, inputs, output: seen.append(output))
    model.eval()(ids)
    q, k, _ = seen[0].view(ids.shape[1], 3, body.blocks[0].attention.heads, -1).permute(1, 2, 0, 3)
    return q @ k.mT / q.shape[-1] ** 0.5


@pytest.mark.parametrize(("width", "heads", "context"), [(128, 4, 128), (768, 12, 1024)])
def test_causal_heads_start_on_the_last_four_tokens(width, heads, context):
    torch.manual_seed(0)
    model = gpt2.GPT2(gpt2.Config(1, width, heads, vocab_size=300, context=context))
    assert vf.init_local_attention(model) == 1
    scores = scores_of_first_layer(model, model, torch.randint(300, (1, context)))
    chosen = (scores + torch.full((context, context), -torch.inf).triu(1)).argmax(2)
    for head in range(4):
        assert (chosen[head, 4:] == torch.arange(4, context) - head - 1).float().mean() > 0.8
    assert scores[0].diagonal(-1).mean().item() == pytest.approx(8, rel=0.15)


def test_an_encoders_heads_look_both_ways():
    torch.manual_seed(0)
    model = bert.bert("nano", vocab_size=300)
    assert vf.init_local_attention(model) == 4
    chosen = scores_of_first_layer(model, model.encoder, torch.randint(300, (1, 128))).argmax(2)
    assert (torch.arange(128) - chosen).median(1).values.tolist() == [1, -1, 2, -2]


def test_whitened_patches_have_unit_covariance_and_both_signs():
    torch.manual_seed(0)
    pictures = F.interpolate(torch.randn(64, 3, 8, 8), 32, mode="bilinear") + 0.1 * torch.randn(64, 3, 32, 32)
    filters = vf.whitening_filters(nn.Conv2d(3, 24, 2), pictures, eps=1e-9)
    outputs = F.conv2d(pictures, filters, stride=2).transpose(0, 1).flatten(1)
    torch.testing.assert_close(outputs[:12] @ outputs[:12].T / outputs.shape[1], torch.eye(12), atol=1e-3, rtol=0)
    assert torch.equal(filters[12:], -filters[:12])


@pytest.mark.parametrize(
    ("make", "count"),
    [
        (lambda: resnet.resnet50(3, width=8), 12),
        (lambda: torchvision.models.resnet18(num_classes=3), 5),
        (lambda: efficientnet.efficientnet_b0(3, width=8), 10),
        (lambda: vit.ViT(3, width=64, depth=4, image_size=32), 2),
        (lambda: timm.create_model("test_vit", img_size=32), 4),
        (lambda: timm.create_model("test_efficientnet"), None),
        (lambda: timm.create_model("resnetv2_18"), 5),
    ],
)
def test_skipping_blocks_that_are_the_identity_changes_nothing_and_gives_them_no_gradient(make, count):
    torch.manual_seed(0)
    model, x = make().eval(), torch.randn(2, 3, 32, 32)
    blocks = vf.skippable_blocks(model)
    assert count in (None, len(blocks))
    vf.init_near_identity(blocks, gain=0)
    with vf.skipping(blocks):
        (shallow := model(x)).sum().backward()
    torch.testing.assert_close(shallow, model(x))
    assert all(p.grad is None for block in blocks for p in block.parameters())
    assert not any("forward" in vars(block) for block in blocks)


@given(st.integers(1, 5000), st.integers(1, 3000), st.floats(0, 0.99))
def test_depth_only_grows_and_is_full_by_the_last_step_and_by_most_steps(steps, most, full):
    algorithm, timeline = A.ProgressiveDepth(half=full / 2, full=full, most_steps=most), Timeline(1, 1, steps=steps)
    depths = [algorithm.plan(A.Plan(), step / steps, timeline).depth for step in range(0, steps, 1 + steps // 50)]
    assert depths == sorted(depths)
    assert algorithm.plan(A.Plan(), min(most, steps - 1) / steps, timeline).depth == 1


def test_a_skipped_block_keeps_its_first_weights_until_it_joins():
    def block_after(steps):
        stop = type("Stop", (Callback,), {"on_step": lambda self, step, _: step == steps})()
        recipe = replace(recipe_for(A.ProgressiveDepth(half=0.5, full=0.5)), optimizer="muon")
        return copy.deepcopy(fit(recipe, callbacks=[stop])[0].model.block.conv1.weight)

    assert torch.equal(block_after(1), block_after(4))
    assert not torch.equal(block_after(4), block_after(5))


def test_the_last_blocks_can_take_part_from_the_start_and_the_first_join_last():
    model = resnet_cifar.resnet20()
    algorithm = A.ProgressiveDepth(first="last", initial=0.3, half=0.5, full=0.9)
    blocks, timeline = vf.skippable_blocks(model, last_first=True), Timeline(1, 1, steps=100)
    assert [block.conv1.in_channels for block in blocks] == [64, 64, 32, 32, 16, 16, 16]
    assert [algorithm.plan(A.Plan(), progress, timeline).depth for progress in (0, 0.5, 0.9)] == [0.3, 0.5, 1]


@pytest.mark.parametrize("shape", [(2, 64, 200), (2, 200, 64)])
def test_muon_in_blocks_orthogonalises_each_block(shape):
    matrices = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    short = 1 if shape[1] < shape[2] else 2
    expected = torch.cat([orthogonalise(part) for part in matrices.split(16, short)], short)
    torch.testing.assert_close(orthogonalise_in_blocks(matrices, 5, 16), expected, atol=1e-4, rtol=0)
    assert torch.equal(orthogonalise_in_blocks(matrices, 5, 48), orthogonalise(matrices))


def test_resizing_keeps_to_its_floor_and_never_enlarges():
    resizing = vivace.algorithms.ProgressiveResizing(min_size=64)
    assert [resizing.width(full, 0.0) for full in (32, 64, 96, 176)] == [32, 64, 64, 88]
