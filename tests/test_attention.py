"""The attention that the transformers share, against torch's own."""

import pytest
import torch
import torch.nn.functional as F

from models.attention import MOST_KEYS, attend


@pytest.mark.parametrize(("biased", "causal"), [(False, False), (True, False), (False, True)])
def test_outputs_and_gradients_in_bf16_are_torchs_in_fp32(biased, causal):
    torch.manual_seed(0)
    x, toward = torch.randn(3, 2, 4, 19, 16).bfloat16().requires_grad_(), torch.randn(2, 4, 19, 16)
    bias = torch.randn(2, 1, 1, 19).bfloat16() if biased else None
    found = attend(*x, bias, causal=causal)
    expected = F.scaled_dot_product_attention(*x.float(), bias.float() if biased else None, is_causal=causal)
    gradients = [torch.autograd.grad((y * toward).sum(), x)[0] for y in (found, expected)]
    for ours, theirs in ((found, expected), gradients):
        assert (ours - theirs).norm() < 0.01 * theirs.norm()


def test_a_long_row_keeps_no_weights_for_the_backward_pass():
    def most_kept(keys):
        sizes, x = [], torch.randn(1, 1, keys, 8).bfloat16().requires_grad_()
        with torch.autograd.graph.saved_tensors_hooks(lambda kept: sizes.append(kept.numel()), lambda kept: kept):
            attend(x, x, x)
        return max(sizes)

    assert most_kept(MOST_KEYS) == MOST_KEYS**2
    assert most_kept(MOST_KEYS + 1) <= 8 * (MOST_KEYS + 1)


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_dropout_zeroes_that_share_of_the_weights_and_scales_the_rest(rate):
    torch.manual_seed(0)
    q, k, bias = torch.randn(3, 25, 3, 31, 31)
    identity = torch.eye(31).expand_as(q)  # as values, so that the output is the weights
    expected, weights = F.scaled_dot_product_attention(q, k, identity, bias), attend(q, k, identity, bias, rate)
    torch.testing.assert_close(weights, expected * (weights != 0) / (1 - rate))
    for quarter in range(4):  # each part of a 64-bit draw
        assert (weights.flatten()[quarter::4] == 0).float().mean() == pytest.approx(rate, abs=0.012)
