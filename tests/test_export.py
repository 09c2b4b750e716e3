"""Exports give the trained network's outputs in the runtimes that they are for."""

import importlib
import json
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import huggingface_hub
import numpy as np
import onnx
import onnxruntime
import pytest
import timm
import torch
import transformers
from PIL import Image
from smoke_runs import run_card, smoke_run
from torch import nn
from toys import class_folders, picture, run_module

import vivace
from data.tokenizer import Tokenizer
from vivace import lookup
from vivace.serving import exporting
from vivace.serving.folding import fold

pytestmark = pytest.mark.filterwarnings("ignore")
ROOT = Path(__file__).parents[1]
CONVNET = "convnet_mnist"
# An export takes time by the layer, and these have many. The `real` test below has the three families among them.
DEEP = ("resnet50_imagenet", "resnet56_cifar10", "resnet9_cifar10", "efficientnet_b0_imagenet", "vit_s16_imagenet")


def distinct_networks():
    """One variant for each network: only surgery and `speedrun` make another one."""
    found = {}
    for module in lookup.zoo():
        for variant, make in lookup.variants(importlib.import_module(module)).items():
            recipe, name = make(), module.removeprefix("recipes.")
            surgery = tuple(algorithm.name for algorithm in recipe.algorithms if algorithm.changes_network)
            key = (module, getattr(recipe, "model", None), surgery, variant == "speedrun")
            is_long = name in DEEP or (surgery and variant != "speedrun")
            found.setdefault(key, pytest.param(f"{name}:{variant}", marks=[pytest.mark.long] * bool(is_long)))
    return list(found.values())


def random_feed(about, count):
    feed, sizes = {}, {"batch": count, "length": 4 + count, "height": 64, "width": 56 + count}
    for name, spec in about["inputs"].items():
        shape = [sizes.get(size, size) for size in spec["shape"]]
        feed[name] = torch.randn(shape) if spec["type"] == "float32" else torch.ones(shape, dtype=torch.long)
    if "input_ids" in feed:
        feed["input_ids"] = torch.randint(256, feed["input_ids"].shape)
    return feed


def numpy(feed):
    return {name: value.numpy() for name, value in feed.items()}


def same_boxes(model, session, count, share=1.0):
    pictures, least = torch.rand(count, 3, 64, 40 + 4 * count), np.array(0, np.float32)
    model.score_thresh = getattr(model, "roi_heads", model).score_thresh = 0.0
    outputs = session.run(None, {"pixel_values": pictures.numpy(), "min_score": least})
    for picture_, boxes, scores, labels in zip(pictures, *outputs, strict=True):
        (expected,) = model([picture_])
        expected = {name: value[expected["labels"] > 0] for name, value in expected.items()}
        assert (labels >= 0).sum() == len(expected["boxes"]) > 0
        assert np.abs(scores[labels >= 0] - expected["scores"].numpy()).max() < 1e-3
        nearest = torch.cdist(expected["boxes"], torch.from_numpy(boxes), torch.inf).amin(1)
        assert nearest.quantile(share) < 1e-3


@pytest.mark.parametrize("name", distinct_networks())
@torch.no_grad()
def test_onnxruntime_matches_pytorch_at_two_batch_sizes(name):
    with torch.enable_grad():
        run = smoke_run(name)
    vivace.export(run, "out")
    model, about = vivace.load(run), json.loads(Path("out/preprocessing.json").read_text())
    session = onnxruntime.InferenceSession("out/model.onnx")
    torch.manual_seed(1)
    for count in (1, 4):
        if about["task"] == "object-detection":
            same_boxes(model, session, count)
            continue
        feed = random_feed(about, count)
        assert np.abs(session.run(None, numpy(feed))[0] - model(*feed.values()).numpy()).max() < 1e-3
    assert session.get_inputs()[0].shape[0] == "batch"
    saved = Path("out/model.onnx").read_bytes()
    assert str(ROOT).encode() not in saved and b"site-packages" not in saved
    card = huggingface_hub.ModelCard.load("out/README.md")
    assert card.data.pipeline_tag == about["task"] and "/tmp" not in card.text
    picture("out/photo.jpg", 1)
    run_card(Path("out/README.md"))


@pytest.mark.real
@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("resnet50_imagenet", ("--pretrained", "timm/resnet50.a1_in1k", "--head-only")),
        ("efficientnet_b0_imagenet", ("--width", "8")),
        ("vit_s16_imagenet", ("--width", "64")),
    ],
)
def test_onnxruntime_and_predict_agree_on_real_photos(name, flags, shared):
    for folder in sorted((shared / "imagenette/val").iterdir())[:2]:
        Path("photos", folder.name).mkdir(parents=True)
        for photo in sorted(folder.iterdir())[:4]:
            shutil.copy(photo, Path("photos", folder.name))
    brief = ("--image-size", "64", "--duration", "3ba", "--batch-size", "4")
    run = smoke_run(name, "--data", Path("photos").absolute(), *brief, *flags)
    assert vivace.export(run, "out")["check"]["difference"] < 1e-3
    shutil.copy(photo, "out/photo.jpg")
    names, (row,) = run_card(Path("out/README.md")), vivace.predict(run, photo)
    assert float(torch.tensor(names["logits"]).softmax(1).max()) == pytest.approx(row["probability"], abs=0.01)
    pixels = np.stack([names["pixels"] * sign for sign in (1, -1, 0.5, 0)])
    assert (
        np.abs(names["run"](pixel_values=pixels)[0] - vivace.load(run)(torch.tensor(pixels)).detach().numpy()).max()
        < 1e-3
    )


@pytest.mark.parametrize("name", [CONVNET, "bert_glue", "char_rnn_shakespeare"])
def test_a_torch_export_takes_any_batch_and_has_no_batch_norm(name):
    run = smoke_run(name)
    assert run_module("vivace", "export", run, "--out", "deep/er/net.pt2") == 0
    program, about = torch.export.load("deep/er/net.pt2"), json.loads(Path("deep/er/net.pt2.json").read_text())
    for count in (1, 5):
        feed = random_feed(about, count).values()
        torch.testing.assert_close(program.module()(*feed), vivace.load(run)(*feed), atol=1e-4, rtol=0)
    assert "batch_norm" not in str(program.graph)
    picture("deep/er/photo.jpg", 1)
    run_card(Path("deep/er/net.pt2.md"))


@pytest.mark.long
@pytest.mark.parametrize("detector", ["fcos", "fasterrcnn", "retinanet"])
@torch.no_grad()
def test_each_kind_of_detector_exports_both_ways(detector):
    with torch.enable_grad():
        run = smoke_run("detection_coco", "--detector", f"{detector}_resnet18_fpn", "--duration", "8ba")
    model = vivace.load(run)
    vivace.export(run, "net.onnx")
    same_boxes(model, onnxruntime.InferenceSession("net.onnx"), 2, share=0.9)  # a new RetinaNet's scores are tied
    vivace.export(run, "out", "torch")
    pictures = torch.rand(4, 3, 64, 64)
    _, scores, labels = torch.export.load("out/model.pt2").module()(pictures, torch.tensor(0.0))
    (expected,) = model([pictures[3]])
    torch.testing.assert_close(scores[3][labels[3] >= 0], expected["scores"][expected["labels"] > 0], atol=1e-4, rtol=0)
    picture("out/photo.jpg", 1)
    run_card(Path("out/README.md"))


class Tangled(nn.Module):
    """Only the first pair may be folded: the others share an output, a convolution or a BatchNorm, or have a hook."""

    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(3, 3, 1) for _ in range(6))
        self.norms = nn.ModuleList(nn.BatchNorm2d(3) for _ in range(5))
        self.norms[4].register_forward_hook(lambda layer, inputs, output: 2 * output)

    def forward(self, x):
        convs, norms = self.convs, self.norms
        x = convs[1](norms[0](convs[0](norms[4](convs[5](x)))))
        x = norms[2](convs[2](norms[1](x) + x))
        return norms[3](convs[4](norms[3](convs[3](convs[2](x)))))


@pytest.mark.parametrize(("make", "count"), [(Tangled, 1), (lambda: timm.create_model("test_efficientnet"), 13)])
def test_folding_keeps_the_function(make, count):
    torch.manual_seed(0)
    model, x = make(), torch.randn(8, 3, 32, 32)
    model(3 * x + 1)
    expected = model.eval()(x)
    assert fold(model, [x[:1]]) == count
    torch.testing.assert_close(model(x), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("resnet50_imagenet", ()),
        ("resnet50_imagenet", ("--model", "resnet18", "--add", "ghost_batch_norm")),
        ("resnet50_imagenet", ("--model", "test_vit")),
        ("efficientnet_b0_imagenet", ("--width", "32", "--batch-size", "4")),
        ("vit_s16_imagenet", ()),
        ("vit_s16_imagenet", ("--patch-size", "12")),
    ],
)
def test_timm_loads_the_same_logits(name, flags):
    run = smoke_run(name, *flags)
    vivace.export(run, "out", "timm")
    stock = timm.create_model("local-dir:out", pretrained=True).eval()
    x = torch.randn(2, *stock.pretrained_cfg["input_size"])
    torch.testing.assert_close(stock(x), vivace.load(run)(x), atol=1e-4, rtol=1e-5)
    assert stock.pretrained_cfg["label_names"] == ["blue", "green", "grey", "red"]


def test_exports_carry_the_preprocessing_of_the_evaluation():
    run = smoke_run("resnet50_imagenet", "--model", "resnet18", "--add", "ghost_batch_norm")
    steps = json.loads((run / "recipe.json").read_text())["settings"]
    side, mean, std = 3 * steps["eval_resize"], *(np.array(steps[key])[:, None, None] for key in ("mean", "std"))
    stripes = np.zeros((side, side, 3), np.uint8)
    stripes[:, ::2] = 255
    for format in ("torch", "timm"):
        vivace.export(run, format, format)
        photo = Path(format, "photo.jpg")
        Image.fromarray(stripes).save(photo, "PNG")
        names = run_card(Path(format, "README.md"))
        inputs = names["pixels"] if format == "torch" else names["transform"](names["photo"]).numpy()
        assert inputs.shape == (3, steps["image_size"], steps["image_size"])
        assert np.abs((inputs * std + mean) * 255 - 128).max() <= 16
        # On noise, a crop that is one pixel off changes the answer.
        Image.fromarray(np.random.default_rng(0).integers(256, size=(50, 71, 3), dtype=np.uint8)).save(photo, "PNG")
        logits = torch.as_tensor(run_card(Path(format, "README.md"))["logits"]).detach()
        assert float(logits.softmax(1).max()) == pytest.approx(vivace.predict(run, photo)[0]["probability"], abs=1e-3)


@pytest.mark.parametrize(
    ("name", "kind"),
    [("gpt2_openwebtext", "CausalLM"), ("bert_c4", "MaskedLM"), ("bert_glue", "SequenceClassification")],
)
def test_transformers_loads_the_same_logits_and_tokens(name, kind):
    run, text = smoke_run(name), "Naïve  owls\n日本"
    vivace.export(run, "out", "transformers")
    stock = getattr(transformers, f"AutoModelFor{kind}").from_pretrained("out")
    tokenizer = transformers.AutoTokenizer.from_pretrained("out")
    ids = tokenizer(text, return_tensors="pt")["input_ids"]
    ours = Tokenizer().encode([text])[0].tolist()
    assert ids[0].tolist() == (ours if kind == "CausalLM" else [Tokenizer.cls, *ours, Tokenizer.sep])
    assert tokenizer.decode(ids[0], skip_special_tokens=True) == text
    torch.testing.assert_close(stock(ids).logits, vivace.load(run)(ids), atol=1e-4, rtol=0)
    run_card(Path("out/README.md"))


def test_a_regression_answers_in_the_labels_units_everywhere():
    Path("prices.csv").write_text("text,other,label\n" + "".join(f"a{n},b{n % 7},{900 + n}.5\n" for n in range(40)))
    flags = ("--size", "nano", "--pair-column", "other", "--duration", "2ba")
    run = smoke_run("bert_glue", "--data", Path("prices.csv").absolute(), *flags)
    (row,) = vivace.predict(run, ["One text.", "Another."])
    assert 880 < row["value"] < 960
    vivace.export(run, "out", "transformers")
    (theirs,) = transformers.pipeline("text-classification", "out")([{"text": "One text.", "text_pair": "Another."}])
    assert theirs["score"] == pytest.approx(row["value"], abs=1e-3)


WITHOUT_VIVACE = """
import sys
sys.modules.update(dict.fromkeys(["vivace", "models", "data", "recipes"]))
import timm, torch, transformers

timm.create_model("local-dir:timm", pretrained=True).eval()(torch.zeros(1, 3, 32, 32))
transformers.pipeline("text-classification", "transformers")("An owl.")
torch.export.load("torch/model.pt2").module()(torch.zeros(3, 1, 32, 32))
"""


@pytest.mark.long
def test_exports_load_where_vivace_cannot_be_imported():
    for format, name in {"timm": "resnet50_imagenet", "transformers": "bert_glue", "torch": CONVNET}.items():
        vivace.export(smoke_run(name), format, format)
    subprocess.run([sys.executable, "-c", WITHOUT_VIVACE], check=True)


@pytest.mark.parametrize(
    ("name", "format", "words"),
    [
        ("resnet20_cifar10:mild", "timm", "blurpool changed"),
        ("bert_c4:mild", "transformers", "alibi and gated_linear_units changed"),
        ("resnet20_cifar10:baseline", "timm", "timm has no network like resnet20"),
        ("char_rnn_shakespeare", "transformers", "transformers has no network"),
        (CONVNET, "transformers", "transformers has no network"),
    ],
)
def test_a_network_that_the_library_lacks_is_refused_by_name(name, format, words, capsys):
    assert run_module("vivace", "export", smoke_run(name), "--format", format, "--out", "out") == 1
    assert words in capsys.readouterr().err and not Path("out").exists()


def test_an_export_that_differs_is_not_kept(monkeypatch):
    vivace.export(smoke_run(CONVNET), "net.pt2")
    before = Path("net.pt2").read_bytes()
    monkeypatch.setattr(exporting, "fold", lambda model, arguments: model.fc2.bias[0].add_(0.002))
    with pytest.raises(vivace.VivaceError, match=r"differ from the trained network's by 0\.002"):
        vivace.export(smoke_run(CONVNET), "net.pt2")
    assert Path("net.pt2").read_bytes() == before


def test_an_export_replaces_nothing_but_an_earlier_export():
    run = smoke_run(CONVNET)
    for out, words in {run: "holds other files", run / "model.safetensors": r"ends in \.pt2"}.items():
        with pytest.raises(vivace.VivaceError, match=words):
            vivace.export(run, out, "torch")
    assert vivace.export(run, "out", "torch")["files"] == vivace.export(run, "out", "torch")["files"]
    with pytest.raises(vivace.VivaceError, match="holds other files"):
        vivace.export(run, "out", "onnx")


def test_int8_is_smaller_and_keeps_the_answers(monkeypatch):
    photos = class_folders("photos", ["red", "green", "`<b>|blue"], each=20).absolute()
    run = smoke_run(CONVNET, "--data", photos, "--duration", "30ba", "--image-size", "16", "--holdout", "0.3")
    checked = vivace.export(run, "small.onnx", int8=True)["check"]
    assert checked == {"int8": "weights and activations", "agreement": 1, "answers": 12}
    graph = onnx.load("small.onnx").graph
    assert Counter(node.op_type for node in graph.node)["QuantizeLinear"] > 3
    weights = (run / "model.safetensors").stat().st_size
    assert Path("small.onnx").stat().st_size < weights / 2
    assert "`<b>" not in Path("small.onnx.md").read_text() and str(photos) not in Path("small.onnx.md").read_text()

    vivace.export(run, "small.pt2", int8=True)
    state = torch.export.load("small.pt2").state_dict.values()
    assert sum(value.nbytes for value in state) < weights / 3
    monkeypatch.setattr(exporting, "round_weights", lambda model: model.fc2.weight.neg_())
    with pytest.raises(vivace.VivaceError, match="of the answers stay the same"):
        vivace.export(run, "wrong.pt2", int8=True)


def test_a_network_of_ones_own_predicts_and_exports():
    x = torch.randn(40, 5)
    rows = torch.utils.data.TensorDataset(x, (x[:, 0] > 0).long())
    data, task = vivace.Data(rows, rows, info={"classes": ["low", "high"]}), vivace.tasks.Classification(2)
    trainer = vivace.Trainer(
        vivace.Recipe(duration="4ba"), data, model=nn.Linear(5, 2), task=task, out="run", quiet=True
    )
    trainer.fit()
    np.save("x.npy", x.double().numpy())
    answers = vivace.predict("run", "x.npy", model=nn.Linear(5, 2))
    assert [row["probability"] for row in answers] == pytest.approx(
        trainer.model(x).softmax(1).amax(1).tolist(), abs=1e-5
    )
    with pytest.raises(vivace.VivaceError, match="Give example="):
        vivace.export("run", "net.pt2", model=nn.Linear(5, 2))
    vivace.export("run", "net.pt2", model=nn.Linear(5, 2), example=x[:1])
    torch.testing.assert_close(torch.export.load("net.pt2").module()(x), trainer.model(x))
