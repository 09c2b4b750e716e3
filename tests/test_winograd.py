"""Winograd's convolution, against torch's own."""

import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import TensorDataset

import vivace
from models.resnet import BasicBlock
from vivace import winograd
from vivace.tasks import Classification


def assert_near(found, expected):
    assert (found - expected).norm() <= 3e-5 * expected.norm()


@given(st.integers(1, 30), st.integers(1, 30), st.integers(1, 3), st.booleans(), st.booleans())
def test_outputs_and_gradients_are_torchs(height, width, samples, biased, channels_last):
    torch.manual_seed(height * 31 + width)
    layout = torch.channels_last if channels_last else torch.contiguous_format
    tensors = [torch.randn(shape).to(memory_format=layout) for shape in ((samples, 5, height, width), (7, 5, 3, 3))]
    tensors = [each.requires_grad_() for each in tensors + [torch.randn(7)] * biased]
    found, expected = winograd.convolve(*tensors), F.conv2d(*(each.double() for each in tensors), padding=1)
    assert found.is_contiguous(memory_format=torch.channels_last)
    assert_near(found, expected)
    toward = torch.randn_like(found)
    for pair in zip(*(torch.autograd.grad(y.mul_(toward).sum(), tensors) for y in (found, expected)), strict=True):
        assert_near(*pair)


@pytest.mark.parametrize("trained", [0, 1])
def test_either_the_input_or_the_filters_may_be_frozen(trained):
    tensors = [torch.randn(2, 4, 9, 9), torch.randn(4, 4, 3, 3)]
    wanted = tensors[trained].requires_grad_()
    sums = winograd.convolve(*tensors).sum(), F.conv2d(*tensors, padding=1).sum()
    assert_near(*(torch.autograd.grad(total, wanted)[0] for total in sums))


def test_a_gradient_penalty_is_torchs():
    x, weight = torch.randn(2, 4, 9, 9, requires_grad=True), torch.randn(4, 4, 3, 3, requires_grad=True)

    def penalty(y):
        return torch.autograd.grad(torch.autograd.grad(y.square().sum(), x, create_graph=True)[0].norm(), weight)[0]

    assert_near(penalty(winograd.convolve(x, weight)), penalty(F.conv2d(x, weight, padding=1)))


@pytest.fixture
def calls(monkeypatch):
    seen, convolve = [], winograd.convolve
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    monkeypatch.setattr(winograd, "convolve", lambda *tensors: seen.append(tensors[0].shape) or convolve(*tensors))
    return seen


def test_other_convolutions_and_small_inputs_are_left_to_torch(calls):
    others = [{"stride": 2}, {"dilation": 2}, {"groups": 2}, {"padding": 0}, {"padding_mode": "reflect"}]
    model = nn.ModuleList(nn.Conv2d(128, 128, 3, **{"padding": 1} | change) for change in [{}, *others])
    for device, precision, compiled in [("cuda", "fp32", False), ("cpu", "bf16", False), ("cpu", "fp32", True)]:
        assert not winograd.candidates(model, torch.device(device), precision, compiled)
    layers = winograd.candidates(model, torch.device("cpu"), "fp32", False)
    assert layers == [model[0]]
    with winograd.used_by(layers):
        for shape in [(1, 128, 4, 4), (128, 8, 8), (16, 128, 8, 8)]:
            model[0](torch.randn(shape))
    assert calls == [(16, 128, 8, 8)]


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_run_uses_it_by_default_and_leaves_a_stock_network(calls, checkpointing):
    torch.manual_seed(0)
    blocks = nn.Sequential(BasicBlock(128, 128, 1), BasicBlock(128, 128, 1))
    first = nn.Sequential(nn.Conv2d(3, 128, 1), blocks, nn.Flatten(), nn.Linear(128 * 64, 2))
    samples = TensorDataset(torch.randn(16, 3, 8, 8), torch.arange(16) % 2)

    def train(**options):
        recipe, model = vivace.Recipe(duration="1ba", batch_size=16, optimizer="sgd", lr=0.1), copy.deepcopy(first)
        options |= {"device": "cpu", "precision": "fp32", "quiet": True, "activation_checkpointing": checkpointing}
        vivace.Trainer(recipe, vivace.Data(samples, samples), model=model, task=Classification(2), **options).fit()
        assert not any("_conv_forward" in vars(layer) for layer in model.modules())
        return model[1][0].conv1.weight - blocks[0].conv1.weight

    plain = train(winograd=False)
    train(channels_last=False)  # which a network may need for its `view`s
    assert not calls
    assert (train() - plain).norm() < 0.01 * plain.norm()  # a ReLU near zero may fall the other way
    assert len(calls) == 4 * (1 + checkpointing)
