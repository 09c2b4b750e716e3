import math

import pytest
import torch
import torch.nn.functional as F

from models.gpt2 import gpt2
from vivace.functional import fused_loss
from vivace.functional.fused_loss import linear_cross_entropy
from vivace.functional.labels import SoftLabels, smooth_labels
from vivace.tasks.causal_lm import CausalLM, CharacterLM


def mean_loss(task, model, batch):
    loss = task.loss(task(model, batch), batch)
    return loss.total / loss.samples


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(("smoothing", "wanted"), [(0, 0.28768), (0.1, 0.34261)])
def test_smoothing_keeps_the_next_token_shift(monkeypatch, fused, smoothing, wanted):
    def stub(ids, project=True):  # the other token of two has the chance 0.75
        logits = F.one_hot(1 - ids, 2) * math.log(3)
        return logits if project else (logits, torch.eye(2))

    monkeypatch.setattr(fused_loss, "CPU_CHUNK", 4)
    ids = torch.tensor([[0, 1, 0, 1]])
    batch = {"inputs": ids, "targets": smooth_labels(ids, smoothing) if smoothing else ids}
    assert mean_loss(CausalLM(fused), stub, batch).item() == pytest.approx(wanted, abs=1e-5)


def scene(seed=0):
    torch.manual_seed(seed)
    hidden, weight, bias = (torch.randn(shape, requires_grad=True) for shape in [(23, 8), (13, 8), (13,)])
    first, second = torch.randint(13, (2, 23))
    first[:6] = second[3:9] = -100
    return (hidden, weight, bias), first, second


@pytest.mark.parametrize("chunk", [1, 5, 23])
@pytest.mark.parametrize(("share", "smoothing"), [(1, 0), (1, 0.1), (0.7, 0.2)])
def test_the_chunked_loss_and_its_gradients_are_torchs(chunk, share, smoothing):
    leaves, first, second = scene()
    parts = ((first, share), (second, 1 - share))
    targets = SoftLabels(parts, smoothing) if smoothing else first
    total, count = linear_cross_entropy(leaves[0], leaves[1], targets, leaves[2], chunk=chunk)
    wanted = sum(
        part * F.cross_entropy(F.linear(*leaves), labels, reduction="sum", label_smoothing=smoothing)
        for labels, part in parts
    )
    assert float(count) == pytest.approx(17)
    torch.testing.assert_close(total, wanted)
    torch.testing.assert_close(torch.autograd.grad(3 * total, leaves), torch.autograd.grad(3 * wanted, leaves))
    with torch.no_grad():
        torch.testing.assert_close(linear_cross_entropy(*leaves[:2], targets, leaves[2], chunk=chunk)[0], wanted)


def test_the_chunked_loss_in_bf16_gives_fp32_gradients_to_the_weights():
    (hidden, weight, _), labels, _ = scene()
    total, _ = linear_cross_entropy(hidden.bfloat16(), weight, labels, chunk=5)
    wanted = F.cross_entropy(hidden @ weight.T, labels, reduction="sum")
    ours, theirs = torch.autograd.grad(total, (hidden, weight)), torch.autograd.grad(wanted, (hidden, weight))
    torch.testing.assert_close(ours, theirs, atol=0.08, rtol=0.03)


def test_the_chunked_loss_keeps_no_logits_for_the_backward_pass():
    hidden, weight = torch.randn(200, 4, requires_grad=True), torch.randn(300, 4, requires_grad=True)
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.numel()) or t, lambda t: t):
        linear_cross_entropy(hidden, weight, torch.zeros(200, dtype=torch.long), chunk=16)
    assert sum(kept) == hidden.numel() + weight.numel()


def test_fused_training_gives_gpt2_the_gradients_of_its_logits(monkeypatch):
    monkeypatch.setattr(fused_loss, "CPU_CHUNK", 261 * 5)
    torch.manual_seed(0)
    model, ids = gpt2("nano", layers=1, width=16), torch.randint(261, (3, 9))
    ours = mean_loss(CausalLM(fused=True), model, {"inputs": ids, "targets": ids})
    wanted = F.cross_entropy(model(ids)[:, :-1].mT, ids[:, 1:])
    torch.testing.assert_close(*(torch.autograd.grad(loss, list(model.parameters())) for loss in (ours, wanted)))


def test_bits_are_counted_by_the_character_not_by_the_byte():
    task, ids = CharacterLM(), torch.tensor([[256, *"aé日".encode(), 256, -100]])
    metrics = task.metrics()
    task.update(metrics, None, {"targets": ids})
    values = task.summarize({"loss": math.log(2), **{name: metric.compute() for name, metric in metrics.items()}})
    assert values == pytest.approx({"loss": math.log(2), "perplexity": 2, "bits_per_character": 7 / 4})


def test_the_fused_loss_compiles_to_one_graph_with_the_same_gradients():
    leaves = torch.randn(2, 5, 8, requires_grad=True), torch.randn(11, 8, requires_grad=True)
    batch, loss = {"targets": torch.randint(11, (2, 6))}, CausalLM(fused=True).loss
    totals = [each(leaves, batch).total for each in (loss, torch.compile(loss, fullgraph=True, backend="aot_eager"))]
    torch.testing.assert_close(*((total, *torch.autograd.grad(total, leaves)) for total in totals))
