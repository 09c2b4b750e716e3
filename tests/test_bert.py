import json

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from models import bert
from models.weights import WeightsError

transformers = pytest.importorskip("transformers")

TINY = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48, "vocab_size": 50}


def saved(folder, kind, **settings):
    """A small transformers model on disk, with no bias or gain left at its initial value."""
    torch.manual_seed(0)
    model = getattr(transformers, kind)(transformers.BertConfig(**TINY, **settings)).eval()
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model


def padded_batch(vocab_size=50):
    torch.manual_seed(1)
    mask = (torch.arange(12) < torch.tensor([[12], [7], [2]])).long()
    return torch.randint(1, vocab_size, (3, 12)) * mask, mask, (torch.arange(12) > 4) * mask


def count(model):
    return sum(parameter.numel() for parameter in model.parameters())


def test_parameter_counts_are_those_of_transformers():
    with torch.device("meta"):
        config = transformers.BertConfig()
        assert count(bert.bert_base()) == count(transformers.BertForMaskedLM(config)) == 109_514_298
        assert count(bert.bert_base(2)) == count(transformers.BertForSequenceClassification(config)) == 109_483_778
        assert round(count(bert.bert_large()) / 1e6) == 335


def test_masked_lm_logits_match_transformers_at_every_position(tmp_path):
    theirs, ours = saved(tmp_path, "BertForMaskedLM"), bert.bert_base(pretrained=tmp_path).eval()
    ids, mask, segments = padded_batch()
    torch.testing.assert_close(ours(ids), theirs(ids).logits, atol=1e-4, rtol=0)
    torch.testing.assert_close(ours(ids, mask, segments), theirs(ids, mask, segments).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("padding", ["right", "left", "none"])
def test_the_fast_path_gives_the_loss_and_gradients_of_transformers(tmp_path, padding):
    theirs, ours = saved(tmp_path, "BertForMaskedLM"), bert.bert_base(pretrained=tmp_path).eval()
    ids, mask, segments = padded_batch()
    mask = {"right": mask, "left": mask.flip(1), "none": torch.ones_like(mask)}[padding]
    ids = ids.clamp(min=1)  # transformers gives token 0, its padding, no gradient
    scored = (torch.rand(ids.shape) < 0.4) & mask.bool()
    loss = F.cross_entropy(ours(ids, mask, segments, scored), ids[scored])
    expected = theirs(ids, mask, segments, labels=ids.masked_fill(~scored, -100)).loss
    torch.testing.assert_close(loss, expected, atol=1e-5, rtol=0)
    (loss + expected).backward()
    gradients = bert.from_transformers({name: p.grad for name, p in theirs.named_parameters()})
    torch.testing.assert_close({name: p.grad for name, p in ours.named_parameters()}, gradients, atol=1e-5, rtol=1e-3)


def test_the_fast_path_skips_padding_and_unscored_tokens():
    model, (ids, mask, _) = bert.bert("nano", vocab_size=50), padded_batch()
    rows = []
    for block in model.encoder.blocks:
        block.feed_forward.register_forward_hook(lambda module, inputs, output: rows.append(len(output)))
    scored = torch.zeros_like(ids, dtype=torch.bool)
    scored[:, 1] = True
    assert model(ids, mask, scored=scored).shape == (3, 50)
    assert rows == [21, 21, 21, 3]


@pytest.mark.parametrize("classes", [1, 3])
def test_classifier_logits_match_transformers(tmp_path, classes):
    theirs = saved(tmp_path, "BertForSequenceClassification", num_labels=classes)
    ours, batch = bert.bert_base(classes, pretrained=tmp_path).eval(), padded_batch()
    torch.testing.assert_close(ours(*batch), theirs(*batch).logits, atol=1e-4, rtol=0)


def test_an_exported_classifier_takes_other_padding():
    model, (ids, mask, segments) = bert.bert("nano", 2, vocab_size=50, layers=1).eval(), padded_batch()
    exported = torch.export.export(model, (ids, torch.ones_like(mask), segments)).module()
    torch.testing.assert_close(exported(ids, mask, segments), model(ids, mask, segments))


def test_a_position_bias_is_added_to_the_attention_scores():
    class OnlyItself(torch.nn.Module):
        def forward(self, length):
            return (1 - torch.eye(length)).expand(4, -1, -1) * -1e4

    model, (ids, mask, _) = bert.bert("nano", vocab_size=50).eval(), padded_batch()
    other = ids.index_fill(1, torch.tensor([1]), 0)
    assert not torch.equal(model(ids, mask)[:, 0], model(other, mask)[:, 0])
    for block in model.encoder.blocks:
        block.attention.position_bias = OnlyItself()
    assert torch.equal(model(ids, mask)[:, 0], model(other, mask)[:, 0])


@pytest.mark.parametrize("kind", ["BertForPreTraining", "BertForSequenceClassification", "BertModel"])
def test_other_classes_get_a_new_head_on_the_same_encoder(tmp_path, kind):
    theirs, ours = saved(tmp_path, kind).base_model, bert.bert_base(5, pretrained=tmp_path)
    assert ours.classifier.out_features == 5
    assert torch.equal(ours.pooler.weight, theirs.pooler.dense.weight)
    assert torch.equal(ours.encoder.blocks[1].feed_forward.down.weight, theirs.encoder.layer[1].output.dense.weight)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda state: state.pop("bert.encoder.layer.1.attention.self.key.bias"), "missing"),
        (lambda state: state.pop("cls.predictions.transform.dense.bias"), "1 missing"),
        (lambda state: state.update({"bert.extra.weight": torch.zeros(1)}), "1 unexpected"),
    ],
)
def test_any_other_key_that_does_not_match_is_an_error(tmp_path, edit, message):
    saved(tmp_path, "BertForMaskedLM")
    state = {key: value.clone() for key, value in load_file(tmp_path / "model.safetensors").items()}
    edit(state)
    save_file(state, tmp_path / "model.safetensors")
    with pytest.raises(WeightsError, match=message):
        bert.bert_base(pretrained=tmp_path)


def test_a_config_for_another_network_is_refused(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({**TINY, "model_type": "bert", "hidden_act": "relu"}))
    with pytest.raises(WeightsError, match="plain BERT"):
        bert.bert_base(pretrained=tmp_path)


@pytest.mark.parametrize("classes", [None, 1, 3])
def test_one_batch_can_be_overfitted(classes):
    ids, mask, _ = padded_batch()
    model = bert.bert("nano", classes, vocab_size=50, layers=2, dropout=0.0, attention_dropout=0.0)
    scored = (torch.arange(12) % 3 == 1) & mask.bool()
    loss_of = {
        None: lambda: F.cross_entropy(model(ids.masked_fill(scored, 0), mask, scored=scored), ids[scored]),
        1: lambda: F.mse_loss(model(ids, mask)[:, 0], torch.tensor([-1.0, 0.0, 1.0])),
        3: lambda: F.cross_entropy(model(ids, mask), torch.arange(3)),
    }[classes]
    optimizer, first = torch.optim.AdamW(model.parameters(), 1e-3, fused=True), loss_of().item()
    for _ in range(80):
        optimizer.zero_grad()
        loss_of().backward()
        optimizer.step()
    assert loss_of().item() < 0.03 * first


@pytest.mark.real
@torch.no_grad()
def test_pretrained_logits_match_transformers_on_padded_text():
    name = "google-bert/bert-base-uncased"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    texts = ["The capital of France is [MASK].", "Rain."], ["It lies on the Seine, far from the sea.", "Again!"]
    batch = tokenizer(*texts, padding=True, return_tensors="pt")
    logits = bert.bert_base(pretrained=name).eval()(**batch)
    expected = transformers.BertForMaskedLM.from_pretrained(name)(**batch).logits
    print("largest difference", (logits - expected).abs().max().item())
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)
    assert tokenizer.decode(logits[0, 6].argmax()) == "paris"
