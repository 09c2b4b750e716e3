"""Predictions are the evaluation's, for files as people have them."""

import csv
import io
import json
import shutil
from pathlib import Path

import nibabel
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from smoke_runs import smoke_run
from toys import class_folders, picture, run_module

import vivace
from data.box_source import BoxSource, Scene
from data.tokenizer import Tokenizer
from recipes._serve_masks import Stretched, enlarged
from vivace.serving import tables
from vivace.source import Request
from vivace.trained import open_run

CLASSIFIER = "resnet20_cifar10"


def scored_batch(run, data, count):
    """What the evaluation gives the network, for the first samples."""
    recipe, record, model = open_run(run, None, "final")
    info = record["data"]["info"]
    source = recipe.load_data(data or vivace.Builtin.SMOKE, info).val
    return (
        model.requires_grad_(False),
        info,
        source,
        source.finish(source.fetch(Request(np.arange(count), source.plan))),
    )


def refusal(capsys, *argv):
    assert run_module("vivace", "predict", *argv) == 1
    return capsys.readouterr().err


def test_pictures_get_the_evaluations_probabilities():
    run = smoke_run("resnet50_imagenet", "--model", "resnet18", "--add", "ghost_batch_norm")
    class_folders("photos/val", ["blue", "red"], each=3)
    Path("photos/val/blue/._blue0.jpg").write_bytes(b"a Mac's leftover")
    model, info, _, batch = scored_batch(run, "photos", 6)
    rows = vivace.predict(run, "photos", top=9, batch_size=4)
    assert [Path(row["input"]).name for row in rows] == [f"{c}{n}.jpg" for c in ("blue", "red") for n in range(3)]
    for row, expected in zip(rows, model(batch["inputs"]).softmax(1).tolist(), strict=True):
        found = {row[f"label{rank}"]: row[f"probability{rank}"] for rank in ("", "_2", "_3", "_4")}
        assert found == pytest.approx(dict(zip(info["classes"], expected, strict=True)), abs=1e-5)
        assert row["probability"] == max(found.values())


def test_the_three_forms_of_output_hold_the_same_answers(capsys):
    run = smoke_run(CLASSIFIER)
    for name in ("=1+1.jpg", "\x1b]0;title\x07é.PNG"):
        picture(name, 1)
    rows = vivace.predict(run, ["=1+1.jpg", Path("\x1b]0;title\x07é.PNG")], out="new/all.jsonl")
    assert [json.loads(line) for line in Path("new/all.jsonl").read_text().splitlines()] == rows
    names = [row["input"] for row in rows]
    assert run_module("vivace", "predict", run, *names, "--out", "all.CSV") == 0
    saved = list(csv.DictReader(io.StringIO(Path("all.CSV").read_text("utf-8-sig"))))
    assert [row["input"] for row in saved] == ["'=1+1.jpg", names[1]]
    assert [float(row["probability"]) for row in saved] == [row["probability"] for row in rows]
    capsys.readouterr()
    assert run_module("vivace", "predict", run, "--top", "1", *names) == 0
    header, first, second = capsys.readouterr().out.splitlines()
    assert header.split() == ["input", "label", "probability"] and "\x1b" not in second
    assert first.split() == ["=1+1.jpg", rows[0]["label"], f"{rows[0]['probability']:.1%}"]


@given(st.text(st.sampled_from("=+-@＝ \t\r\n\"',;a1"), max_size=6))  # noqa: RUF001
def test_text_in_a_csv_stays_text(text):
    tables.write_csv([{text: text, "number!": -1.5}], file := io.StringIO())
    header, row = csv.reader(io.StringIO(file.getvalue(), newline=""))
    for cell in (header[0], row[0]):
        assert cell in (text, f"'{text}") and cell.strip()[:1] not in tuple("=+-@＝") and cell[:1] not in ("\t", "\r")  # noqa: RUF001
    assert row[1] == "-1.5"


def test_bad_input_gets_one_message_and_nothing_is_lost(capsys):
    run = smoke_run(CLASSIFIER)
    whole = class_folders("photos", each=1) / "cat/cat0.jpg"
    Path("photos/cut.jpg").write_bytes(whole.read_bytes()[:-200])
    Path("old.csv").write_text("kept")
    Path("empty").mkdir()
    assert "cut.jpg cannot be read" in refusal(capsys, run, "photos", "--out", "old.csv")
    assert Path("old.csv").read_text() == "kept"
    with pytest.warns(UserWarning, match=r"cut\.jpg"):
        assert len(vivace.predict(run, "photos", skip_broken=True)) == 2
    assert "does not exist" in refusal(capsys, run, "a cat")
    assert "holds no pictures" in refusal(capsys, run, "empty")
    assert "ends in .csv or .jsonl" in refusal(capsys, run, whole, "--out", "answers.xlsx")
    assert "is one of the inputs" in refusal(capsys, smoke_run("bert_glue"), "old.csv", "--out", "./old.csv")
    assert "not a URL" in refusal(capsys, run, whole, "--out", "s3://bucket/answers.csv")
    assert "is not a run folder" in refusal(capsys, "photos", whole)
    assert "--top must be at least 1" in refusal(capsys, run, whole, "--top", "0")


def test_masks_have_each_pictures_size_and_the_evaluations_classes():
    run = smoke_run("unet_brats")
    model, info, source, batch = scored_batch(run, None, 2)
    paths = [case.images[0] for case in source.cases[:2]]
    stretched = Stretched(paths, (32, 32))
    assert torch.equal(stretched.finish(stretched.fetch(Request(np.arange(2), source.plan)))["inputs"], batch["inputs"])
    for row, path, logits in zip(vivace.predict(run, paths), paths, model(batch["inputs"]), strict=True):
        with Image.open(row["mask"]) as mask, Image.open(path) as photo:
            expected = F.interpolate(logits[None], photo.size[::-1], mode="bilinear")[0].argmax(0).numpy()
            assert mask.size == photo.size and (np.array(mask) == np.array(info["values"])[expected]).mean() > 0.99
            assert row["share"] == pytest.approx(np.bincount(np.ravel(mask)).max() / expected.size, abs=1e-5)


def test_fine_stripes_shrink_to_grey_for_masks_and_boxes():
    stripes = np.zeros((96, 96), np.uint8)
    stripes[:, ::2] = 255
    Image.fromarray(stripes).save("stripes.png")
    scene = Scene("stripes", "stripes.png", (96, 96), np.zeros((0, 7)))
    for source in (Stretched(["stripes.png"], (32, 32)), BoxSource([scene], (32, 32))):
        inside = source.fetch(Request(np.arange(1), source.plan))["inputs"][0][:, 1:-1, 1:-1]
        assert inside.shape == (3, 30, 30) and (inside.int() - 128).abs().max() <= 16


def test_enlarging_one_class_at_a_time_equals_all_at_once():
    logits = torch.randn(3, 9, 7, generator=torch.Generator().manual_seed(0))
    assert torch.equal(
        enlarged(logits, 31, 50).long(), F.interpolate(logits[None], (31, 50), mode="bilinear")[0].argmax(0)
    )


def test_masks_never_replace_each_other_or_the_users_files(capsys):
    run = smoke_run("unet_brats")
    for name in ("a.jpg", "a.png", "in/a.jpg"):
        picture(name, 1)
    expected = ["a.jpg.png", "a.png.png", "in/a.png"]
    for _ in range(2):  # the second time, the masks lie among the inputs
        assert [row["mask"] for row in vivace.predict(run, ".")] == [f"predicted-masks/{name}" for name in expected]
    before = Path("a.png").read_bytes()
    assert "no earlier prediction" in refusal(capsys, run, "a.jpg", "--masks", ".")
    assert Path("a.png").read_bytes() == before


def test_a_scans_labels_lie_on_its_own_grid_and_score_as_the_evaluation_does():
    rng, turned = np.random.default_rng(0), np.array([[0, -1.0, 0, 5], [0, 0, 3, 0], [-1, 0, 0, 9], [0, 0, 0, 1]])
    for split, number in [("train", 0), ("train", 1), ("val", 2)]:
        labels = np.pad(rng.choice([0, 1, 2, 4], (14, 11, 4)), ((3, 1), (0, 2), (1, 0))).astype(np.uint8)
        inside = np.pad(np.ones((14, 11, 4)), ((3, 1), (0, 2), (1, 0)))
        scans = {
            kind: inside * (rng.random(labels.shape) + labels * n)
            for n, kind in enumerate(["flair", "t1", "t1ce", "t2"])
        }
        (case := Path("brats", split, f"case{number}")).mkdir(parents=True)
        for kind, voxels in (scans | {"seg": labels}).items():
            nibabel.save(nibabel.Nifti1Image(voxels, turned), case / f"case{number}_{kind}.nii.gz")
    flags = ("--width", "4", "--depth", "2", "--duration", "20ba", "--batch-size", "4", "--lr", "0.05")
    run = smoke_run("unet_brats", "--data", Path("brats").absolute(), *flags)
    (row,) = vivace.predict(run, case)
    found = nibabel.load(row["mask"])
    assert Path(row["mask"]).name == "case2.nii.gz" and np.allclose(found.affine, turned)
    accuracy = (found.get_fdata() == labels)[inside > 0].mean()
    assert accuracy == pytest.approx(vivace.evaluate(run)["metrics"]["pixel_accuracy"])
    assert len(np.unique(found.get_fdata()[inside > 0])) > 1
    with pytest.raises(vivace.VivaceError, match="1 channels where 4"):
        vivace.predict(run, case / "case2_t1.nii.gz")
    vivace.export(run, "net.pt2")
    x = torch.randn(1, 4, 37, 10)
    torch.testing.assert_close(torch.export.load("net.pt2").module()(x), vivace.load(run)(x), atol=1e-4, rtol=1e-4)


def test_boxes_are_the_evaluations_in_the_pictures_own_pixels():
    run = smoke_run("detection_coco")
    model, info, source, batch = scored_batch(run, None, 1)
    path, model.score_thresh = source.scenes[0].path, 0.01
    (expected,) = model(batch["inputs"])
    kept = expected["labels"] > 0
    rows = vivace.predict(run, path, min_score=0.01)
    assert len(rows) == kept.sum() > 0
    assert [row["label"] for row in rows] == [info["classes"][label - 1] for label in expected["labels"][kept]]
    boxes = [[row[side] for side in ("left", "top", "right", "bottom")] for row in rows]
    assert np.allclose(boxes, expected["boxes"][kept] * batch["targets"][0]["scale"].repeat(2), atol=0.06)
    assert vivace.predict(run, path, min_score=1)[0]["label"] is None
    assert len(vivace.predict(run, path, min_score=0)) >= len(rows)


def test_a_spreadsheets_rows_keep_their_order_and_their_other_columns():
    run, texts = smoke_run("bert_glue"), ["The owl sees a very long way, at night.", "null", "", "=A dog", "x" * 99]
    lines = [f'{number};"{text}";cat or owl' for number, text in enumerate(texts)]
    Path("sheet.csv").write_text("\r\n".join(["Reviews", "", "ID;Review;Label", *lines]), "utf-8-sig")
    with pytest.warns(UserWarning, match="1 of 5 texts were cut"):
        rows = vivace.predict(run, "sheet.csv", text_column="review", keep=("id", "label"), batch_size=3)
    assert [(row["id"], row["text"], row["given_label"]) for row in rows] == [
        (str(n), text, "cat or owl") for n, text in enumerate(texts)
    ]
    for row, text in zip(rows, texts, strict=True):
        ids = torch.tensor([[Tokenizer.cls, *text.encode()[:62], Tokenizer.sep]])
        expected = pytest.approx(vivace.load(run)(ids).softmax(1).max().item(), abs=2e-6)
        assert row["probability"] == (expected if text else None)


def test_a_text_may_be_given_itself_or_in_files(capsys):
    run = smoke_run("bert_glue")
    Path("notes").mkdir()
    Path("notes/a.TXT").write_text("The owl\n\nA fox\n")
    shutil.copy("notes/a.TXT", "notes/.hidden.txt")
    assert [row["text"] for row in vivace.predict(run, ["notes", "A dog"], lines=True)] == ["The owl", "A fox", "A dog"]
    assert len(vivace.predict(run, "notes")) == 1
    assert vivace.predict(run, "notes", literal=True)[0]["text"] == "notes"
    with pytest.warns(UserWarning, match="cut to 64 tokens"):
        assert vivace.predict(run, "longer than any file name " * 20)[0]["label"]
    assert "does not exist" in refusal(capsys, run, "reveiws.csv")
    Path("notes/b.csv").write_text("text,id\nA dog,1\n")
    assert "lies in an input folder" in refusal(capsys, run, "notes", "--out", "notes/b.csv")
    assert Path("notes/b.csv").read_text() == "text,id\nA dog,1\n"


@pytest.mark.parametrize("name", ["bert_c4", "bert_c4:speedrun"])
def test_each_mask_is_filled_with_its_likeliest_token(name, capsys):
    run = smoke_run(name)
    rows = vivace.predict(run, ["A [MASK]og[mask]", "<mask>"])
    ids = torch.tensor([[Tokenizer.cls, *b"A ", Tokenizer.mask, *b"og", Tokenizer.mask, Tokenizer.sep]])
    chances, tokens = vivace.load(run)(ids)[0, [3, 6]].softmax(1).max(1)
    assert [(row["input"], row["mask"]) for row in rows] == [("1", 1), ("1", 2), ("2", 1)]
    assert [row["probability"] for row in rows[:2]] == pytest.approx(chances.tolist(), abs=2e-6)
    assert rows[0]["filled"] == "A {}og{}".format(*map(chr, tokens.tolist()))
    assert "has no [MASK]" in refusal(capsys, run, "A dog")


@pytest.mark.parametrize("name", ["gpt2_openwebtext", "gpt2_openwebtext:speedrun", "char_rnn_shakespeare"])
def test_generation_is_greedy_at_zero_and_repeats_with_a_seed(name, capsys):
    run, prompts = smoke_run(name), ["The cat", "A", "The owl"]
    model = vivace.load(run)
    for row, prompt in zip(vivace.predict(run, prompts, temperature=0, max_tokens=5), prompts, strict=True):
        ids = list(prompt.encode())
        for _ in range(5):
            ids.append(int(model(torch.tensor([ids]))[0, -1].argmax()))
        assert row["text"] + row["generated"] == Tokenizer().decode(ids)
    # Well beyond the context of 32 tokens, and from no prompt at all.
    texts = [vivace.predict(run, "", max_tokens=70, top_k=5, seed=seed)[0]["generated"] for seed in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2] and len(texts[0]) > 40
    assert run_module("vivace", "predict", run, "The cat", "--max-tokens", "3") == 0
    assert capsys.readouterr().out.startswith("The cat")
