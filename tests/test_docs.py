"""Every command and snippet of the docs is run, on toy data under the names that the docs use.

Hub names are folders with tiny weights here. Training commands get flags that shrink them, and one process.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import test_cifar
import test_volumes
import torch
import transformers
from safetensors.torch import save_file
from smoke_runs import smoke_run
from test_glue import write_glue
from toys import class_folders, picture, run_module

import vivace
from data import scenes
from vivace.comparing import children

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("model_cards/*.md"))]
RUNS = {
    "runs/photos": ["resnet50_imagenet", "--model", "resnet18"],
    "runs/scenes": ["unet_brats"],
    "runs/boxes": ["detection_coco"],
    "runs/reviews": ["bert_glue"],
    "runs/bert": ["bert_c4"],
    "runs/my-bert": ["bert_c4"],
    "runs/gpt": ["gpt2_openwebtext"],
}
RUN_OF = {"runs.md": "recipes.resnet20_cifar10 --data DIR", "tables.md": "recipes.bert_glue --data reviews.csv"}
BRIEF = "--duration 2ba --batch-size 2 --precision fp32"
SHRINK = {
    "resnet50_imagenet": "--image-size 32 --width 8",
    "resnet20_cifar10": "--width 4 --image-size 8",
    "deeplabv3_ade20k": "--resolution 32 32 --width 16",
    "unet_brats": "--resolution 16 16 --width 4 --depth 2",
    "detection_coco": "--resolution 64 64 --pretrained None --width 64",
    "gpt2_openwebtext": "--size nano --context 16",
    "char_rnn_shakespeare": "--size nano --context 16",
}
# These are checked for their targets and files, and run elsewhere: by .ci/run, test-mmdet, or with the peers installed.
ELSEWHERE = re.compile(r"make |source |tests/mmdet|\.venv-|python benchmarks/|.*--mmdet-config|python -m model_cards")
TEXT = " ".join(f"The {n} owls of line {n * 7} sleep.\n" for n in range(400))


def blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def save_weights(name, model):
    Path(name).mkdir(parents=True)
    save_file(model.state_dict(), f"{name}/model.safetensors")
    if name.startswith("timm/"):
        Path(name, "config.json").write_text(json.dumps({"architecture": Path(name).stem}))


def make_hub():
    from models import resnet, vit

    save_weights("timm/resnet18.a1_in1k", resnet.resnet18())
    save_weights("timm/resnet50.a1_in1k", resnet.resnet50())
    save_weights("google/vit-base-patch16-224", vit.vit_base_patch16().half())
    for name, run in {"openai-community/gpt2": "runs/gpt", "google-bert/bert-base-uncased": "runs/bert"}.items():
        vivace.export(run, name, "transformers")
    small = {"vocab_size": 261, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    others = {
        "FacebookAI/roberta-base": (transformers.RobertaForMaskedLM, "google-bert/bert-base-uncased"),
        "HuggingFaceTB/SmolLM2-135M-Instruct": (transformers.LlamaForCausalLM, "openai-community/gpt2"),
    }
    for name, (kind, tokens_from) in others.items():
        kind(kind.config_class(**small, num_attention_heads=2)).save_pretrained(name)
        transformers.AutoTokenizer.from_pretrained(tokens_from).save_pretrained(name)
    shutil.copytree("HuggingFaceTB/SmolLM2-135M-Instruct", "my-config-folder")


def make_data():
    for name in ("photos", "more-photos", "new-photos"):
        class_folders(name, each=10 if name == "photos" else 1)
    for split in ("train", "val", "test"):
        class_folders(f"DIR/{split}", ("n01440764", "n02102040"), 4)
    picture("photo.jpg")
    test_cifar.write(Path("cifar10"))
    for name in ("streets", "boxes"):
        shutil.copytree(scenes.folder_of(vivace.Builtin.SMOKE), name)
    test_volumes.decathlon()
    Path("d").rename("Task04_Hippocampus")
    rows = "".join(f"{n},The owl {n}.,An owl {n}.,Why {n}?,So.,{'ab'[n % 2]},{'ab'[n % 2]}\n" for n in range(40))
    Path("pairs").mkdir()
    for name in ("reviews.csv", "more-reviews.csv", "pairs/train.csv"):
        Path(name).write_text(f"id,text,review,question,answer,label,grade\n{rows}")
    write_glue(Path("glue"))
    Path("my-notes").mkdir()
    for name in ("input.txt", "my-notes/a.txt"):
        Path(name).write_text(TEXT)


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    folder = tmp_path_factory.mktemp("world")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for name, how in RUNS.items():
            shutil.copytree(smoke_run(*how), name)
        make_data()
        make_hub()
    yield folder
    shutil.rmtree(folder)


def shrunken(words):
    """The module and its arguments."""
    words = words[words.index("-m") + 1 :] if "-m" in words else words
    module, line = words[0], shlex.join(words[1:])
    line = re.sub(r" --devices \d+| --budget \w+|s3://|/shared/", "", line).replace("nyu-mll/glue", "glue/RTE")
    if module.startswith("recipes.") and "--help" not in line:
        name = module.removeprefix("recipes.")
        line = line.replace("--data DIR", "--data my-notes") if "gpt2" in name else line
        line = line.replace("--data text", "--data my-notes")
        line += f" {BRIEF} {SHRINK.get(name, '')}"
        line = line.replace(" --width 8", "") if "--pretrained" in line or "--model" in line else line
    if line.startswith("compare"):
        line += f" --seeds 1 --lengths 1 {BRIEF} --image-size 32 --width 8"
    return [module, *shlex.split(line)]


def in_this_process(arguments, keep_open=()):
    return "It failed." if run_module(*arguments[1:]) else None, ""


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: str(page.relative_to(ROOT)))
def test_each_command_and_snippet_runs(page, world, monkeypatch):
    for name in set(os.listdir(world)) - {"runs"}:
        Path(name).symlink_to(world / name)
    Path("vivace-checkout").symlink_to(ROOT)
    for name in set(RUNS) - set(re.findall(r"recipes\..* --out (\S+)", page.read_text())):
        shutil.copytree(world / name, name)
    if page.name in RUN_OF:
        assert run_module(*shrunken([*RUN_OF[page.name].split(), "--out", "RUN"])) == 0
    monkeypatch.setattr(children, "python", in_this_process)
    monkeypatch.setattr("vivace.inspecting.timing.SECONDS", 0)
    for language, block in blocks(page):
        if language == "python":
            ids = torch.from_numpy(np.arange(12).reshape(2, 6))
            exec(block, {"__name__": "snippet", "ids": ids, "attention_mask": torch.ones_like(ids), "hidden": ids > 8})
        elif language == "bash":  # a Slurm script
            subprocess.run(["bash", "-n"], input=block, text=True, check=True)
            assert run_module(*shrunken(shlex.split(block.splitlines()[-1]))) == 0
        for line in block.splitlines() if language in ("", "sh") else ():
            words = shlex.split(line, comments=True)
            if not ELSEWHERE.match(line):
                assert run_module(*shrunken(words)) == 0, line
            elif words[0] == "make":
                assert re.search(rf"^{words[1]}:", (ROOT / "Makefile").read_text(), re.MULTILINE)
            else:
                assert all((ROOT / word).exists() for word in words if word.startswith(("tests/", "benchmarks/")))


def test_the_api_page_names_all_that_is_public():
    text = (ROOT / "docs/api.md").read_text()
    packages = (vivace, vivace.functional, vivace.optim, vivace.tasks)
    assert [name for package in packages for name in package.__all__ if not re.search(rf"`{name}\b", text)] == []


def test_each_link_reaches_a_file_and_a_heading():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            linked = page.parent / target if target else page
            assert linked.exists(), (page.name, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", linked.read_text().lower(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]
                assert anchor in anchors, (page.name, anchor)
