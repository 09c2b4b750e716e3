import json
import sys
from pathlib import Path

import pytest
import torch
from test_glue import write_glue

import vivace
from data.labelled_text import encode
from data.tokenizer import Tokenizer
from models import bert
from recipes import _glue_suite, bert_c4, bert_glue
from vivace.cli.train import parse
from vivace.errors import VivaceError
from vivace.rules import Rules


def train(module, flags):
    command = parse(module, f"{flags} --quiet --workers 0 --eval-every 100ep".split())
    trainer = vivace.Trainer(command.recipe, command.data, **command.options)
    return trainer, trainer.fit()


def table(name, labels, rows=60):
    lines = [f"{'aaaa' if index % 2 else 'zzzz'} {index},{labels[index % 2]}" for index in range(rows)]
    Path(name).write_text("\n".join(["Text,Label", *lines]))


def test_a_table_is_learnt_and_its_run_scores_other_tables():
    table("t.csv", ["ham", "spam"])
    _, result = train(bert_glue, "--data t.csv --size nano --duration 30ba --batch-size 8 --batching tokens --out run")
    assert (result["metrics"]["accuracy"], result["eval_samples"]) == (1, 6)
    assert vivace.evaluate("run")["metrics"] == pytest.approx(result["metrics"])
    table("swapped.csv", ["SPAM", "HAM"], rows=9)
    scored = vivace.evaluate("run", "swapped.csv")
    assert (scored["metrics"]["accuracy"], scored["eval_samples"]) == (0, 9)


def test_a_regression_answers_in_the_units_of_its_labels():
    table("t.csv", ["1000.5", "5000.5"])
    train(bert_glue, "--data t.csv --size nano --duration 40ba --batch-size 8 --out run")
    ids = torch.from_numpy(encode([["zzzz 11"], ["aaaa 12"]], Tokenizer(), 16).tokens).long().view(2, -1)
    assert vivace.load("run")(ids)[:, 0].tolist() == pytest.approx([1000, 5000], abs=500)


def test_a_masked_lm_run_feeds_every_glue_task_that_a_folder_holds(tmp_path):
    trainer, _ = train(bert_c4, "--smoke --out mlm")
    assert torch.equal(bert.bert_base(pretrained="mlm").output_bias, trainer.model.output_bias)
    write_glue(tmp_path / "glue", ["cola", "stsb", "mnli"])
    recipe = parse(bert_glue, ["--task", "all", "--pretrained", "mlm", "--duration", "1ba", "--lr", "0"]).recipe
    report = _glue_suite.run_all(recipe, "glue", "all", quiet=True)
    for task, classes in {"cola": 2, "stsb": 1, "mnli": 3}.items():
        model = vivace.load(f"all/{task}")
        assert model.classifier.out_features == classes
        torch.testing.assert_close(model.encoder.state_dict(), trainer.model.encoder.state_dict(), atol=0, rtol=0)
    assert json.loads(Path("all/glue.json").read_text())["average"] == report["average"]
    assert "mean of 3 tasks, without sst2, mrpc, qqp, qnli, rte" in _glue_suite.describe(report)


def test_a_run_with_surgery_feeds_a_classifier_with_the_same_surgery():
    table("t.csv", ["ham", "spam"])
    trainer, _ = train(bert_c4, "mild --smoke --out mlm")
    train(bert_glue, "--data t.csv --pretrained mlm --duration 1ba --lr 0 --out run")
    encoder = vivace.load("run").encoder
    assert encoder.tokens.num_embeddings == 264 and encoder.blocks[0].attention.position_bias is not None
    torch.testing.assert_close(encoder.state_dict(), trainer.model.encoder.state_dict(), atol=0, rtol=0)


def test_the_command_line_reports_the_glue_average(tmp_path, monkeypatch, capsys):
    write_glue(tmp_path / "glue")
    monkeypatch.setitem(sys.modules, "__main__", bert_glue)
    monkeypatch.setattr(sys, "argv", "_ --data glue --task all --size nano --duration 1ba --out all --quiet".split())  # noqa: SIM905
    _glue_suite.main()
    scores = [json.loads(file.read_text())["metrics"]["score"] for file in Path("all").glob("*/result.json")]
    assert len(scores) == 8
    assert f"{sum(scores) / 8:.4f}  GLUE average" in capsys.readouterr().out


def test_a_task_brings_its_published_settings_unless_the_user_gave_others(tmp_path):
    write_glue(tmp_path / "glue", ["mrpc"])
    (tmp_path / "config.json").write_text('{"model_type": "bert", "hidden_size": 768}')
    rules = Rules(parse(bert_glue, ["--pretrained", ".", "--duration", "3ep"]).recipe)
    rules.before_data("glue/MRPC")
    assert (rules.recipe.lr, rules.recipe.batch_size, rules.recipe.duration) == (8e-5, 32, "3ep")
    with pytest.raises(VivaceError, match="Choose with --task: mrpc or all"):
        train(bert_glue, "--data glue --size nano")


def test_another_encoder_of_transformers_trains_in_both_recipes():
    transformers = pytest.importorskip("transformers")
    vocab = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "Ġ", *"az0123456789"]
    transformers.RobertaTokenizer(vocab={token: i for i, token in enumerate(vocab)}, merges=[]).save_pretrained("hf")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.RobertaConfig(vocab_size=len(vocab), max_position_embeddings=34, type_vocab_size=1, **sizes)
    (theirs := transformers.RobertaForMaskedLM(config)).save_pretrained("hf")
    Path("t.txt").write_text("az 0123 zaz 456 " * 40)
    Path("t.csv").write_text("text,more,label\n" + "".join(f"{'a' * 40},z{i},{i % 2}\n" for i in range(20)))

    train(bert_c4, "--data t.txt --pretrained hf --max-length 32 --duration 1ba --lr 0 --out mlm")
    for source in ("hf", "mlm"):
        train(
            bert_glue, f"--data t.csv --pair-column more --pretrained {source} --duration 1ba --lr 0 --out {source}-2"
        )
        loaded = vivace.load(f"{source}-2").network.roberta.state_dict()
        torch.testing.assert_close(loaded, theirs.roberta.state_dict(), atol=0, rtol=0)
    with pytest.raises(VivaceError, match="another tokenizer"):
        train(bert_glue, "--data t.csv --pretrained hf --tokenizer bytes")
    fresh = "--transformers hf --pretrained None --tokenizer bytes"
    train(bert_glue, f"--data t.csv --pair-column more {fresh} --duration 1ba --out bytes")
    assert vivace.load("bytes")(torch.full((1, 32), 97)).shape == (1, 2)


def test_a_small_table_gets_more_epochs_unless_the_user_chose():
    table("t.csv", ("no", "yes"), rows=40)
    train(bert_glue, "--data t.csv --size nano --out scratch")
    for flags, out in (("", "tuned"), ("--duration 3ep", "chosen")):
        train(bert_glue, f"--data t.csv --pretrained scratch {flags} --out {out}")
    records = (json.loads(Path(run, "recipe.json").read_text()) for run in ("scratch", "tuned", "chosen"))
    assert [record["settings"]["duration"] for record in records] == ["3ep", "10ep", "3ep"]
