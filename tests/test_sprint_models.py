import pytest
import torch

from models.sprint_lm import SprintLM, sprint_config


def lively(causal, width=128, vocab_size=261):
    """With no layer at zero, so that everything counts."""
    torch.manual_seed(0)
    config = sprint_config(2, width, vocab_size, causal)
    model = SprintLM(type(config)(**vars(config) | {"gram_rows": 512, "blocks": "bca"})).eval()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.1)
    return model


@pytest.mark.parametrize("vocab_size", [261, 2000])
def test_no_token_sees_a_later_one(vocab_size):
    model, ids = lively(True, vocab_size=vocab_size), torch.randint(256, (2, 20))
    whole = model(ids)
    for length in (1, 2, 7):
        torch.testing.assert_close(model(ids[:, :length]), whole[:, :length], atol=1e-4, rtol=0)


def test_padding_changes_nothing_and_scoring_a_part_gives_the_same_logits():
    model, ids = lively(False), torch.randint(256, (1, 20))
    mask, scored = torch.arange(20)[None] < 13, torch.arange(20)[None] % 3 == 0
    padded = model(ids, mask)
    torch.testing.assert_close(padded[:, :13], model(ids[:, :13]), atol=1e-4, rtol=0)
    torch.testing.assert_close(model(ids, mask, scored=scored), padded[scored], atol=1e-4, rtol=0)


def test_attention_depends_on_distance_and_not_on_place():
    model, ids = lively(False), torch.randint(256, (1, 12))
    mask = torch.arange(17)[None] >= 5
    moved = model(torch.nn.functional.pad(ids, (5, 0)), mask)
    torch.testing.assert_close(moved[:, 5:], model(ids), atol=1e-4, rtol=0)
