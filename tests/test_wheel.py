"""Installing as users do, and running from another folder."""

import importlib
import inspect
import os
import runpy
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from importlib import metadata
from pathlib import Path

import pytest
import torch
from hatchling.builders.wheel import WheelBuilder
from packaging.requirements import Requirement

from models import resnet
from vivace import lookup

ROOT = Path(__file__).parents[1]
PACKAGES = {"vivace", "models", "data", "recipes"}
EVERY_RECIPE = """
import importlib.util, runpy, sys
import vivace.lookup

assert not any(map(importlib.util.find_spec, ["timm", "transformers", "onnx", "pytest"]))
for module in vivace.lookup.zoo():
    sys.argv = [module, "--smoke", "--out", module]
    if module != "recipes.resnet50_imagenet":
        runpy.run_module(module, run_name="__main__", alter_sys=True)
assert vivace.predict("recipes.bert_glue", "The owl.")[0]["label"]
vivace.export("recipes.convnet_mnist", "net.pt2")
try:
    vivace.export("recipes.convnet_mnist", "net.onnx")
except vivace.VivaceError as error:
    print(error)
"""


def needed(requirements, extras=("",), found=None):
    """The installed distributions that these requirements lead to."""
    found = {} if found is None else found
    for requirement in map(Requirement, requirements or ()):
        if not requirement.marker or any(requirement.marker.evaluate({"extra": extra}) for extra in extras):
            distribution = metadata.distribution(requirement.name)
            if (key := (distribution.name, *sorted(requirement.extras))) not in found:
                found[key] = distribution
                needed(distribution.requires, ("", *requirement.extras), found)
    return found.values()


def install(source, *flags):
    """A new environment with the declared dependencies and nothing else. They are linked, to spare 3 GB."""
    venv.create("env", symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": str(Path("env").absolute())}))
    for distribution in needed(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]):
        for name in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (site / name).exists():
                (site / name).symlink_to(distribution.locate_file(name))
    before = set(os.listdir(site))
    pip = [sys.executable, "-m", "pip", "--python", "env/bin/python", "install", "--quiet", "--no-compile"]
    subprocess.run([*pip, *flags, source], check=True, env=without_the_checkout())
    assert {name for name in set(os.listdir(site)) - before if "dist-info" not in name} == PACKAGES
    assert all((site / name / "py.typed").is_file() for name in PACKAGES)
    # A user's own folders, which must not matter.
    for name in ("models", "data", "recipes", "datasets"):
        Path("project", name).mkdir(parents=True)
        Path("project", name, "notes.txt").touch()


def without_the_checkout():
    return {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def run(program, *arguments, status=0):
    command, env = Path("env/bin", program).absolute(), without_the_checkout() | {"PATH": ""}  # no compiler
    done = subprocess.run([command, *arguments], cwd="project", env=env, capture_output=True, text=True)
    assert done.returncode == status and "Traceback" not in done.stderr, done.stderr
    return done.stdout + done.stderr


@pytest.mark.filterwarnings("ignore")
def test_the_wheel_trains_and_predicts_outside_the_checkout(tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    assert wheel.endswith("-py3-none-any.whl")
    install(wheel, "--no-index")
    shown = run("python", "-m", "recipes.resnet50_imagenet", "--smoke") + run("python", "-c", EVERY_RECIPE)
    assert shown.count("This was a smoke run") == len(lookup.zoo())
    assert 'pip install ".[onnx]"' in shown

    for name in ("models.py", "data/__init__.py"):
        Path("project", name).touch()
        assert f"{name} hides Vivace's" in run("python", "-m", "recipes.resnet50_imagenet", "--smoke", status=1)
        assert "--smoke" in run("python", "-P", "-m", "recipes.resnet50_imagenet", "--help")
        assert "--min-score" in run("vivace", "predict", "--help")
        Path("project", name).unlink()


@pytest.mark.real  # pip fetches the build backend
def test_an_install_from_a_git_url_trains_and_predicts_outside_the_checkout(shared):
    for name in ("src", "models", "data", "recipes"):
        shutil.copytree(ROOT / name, Path("repository", name), ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, "repository")
    for command in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m test"):
        subprocess.run(["git", "-C", "repository", *command.split()], check=True, capture_output=True)
    install(f"git+{Path('repository').absolute().as_uri()}")
    shutil.rmtree("repository")
    assert "This was a smoke run" in run("python", "-m", "recipes.resnet50_imagenet", "--smoke", "--out", "run")
    Path("project/models.py").touch()  # the `vivace` command never sees it
    assert "Landscape_6.jpg" in run("vivace", "predict", "run", shared / "odd-images/exif")


HUB = """
import sys, torch
root, first = sys.argv[1:]
if first == "import":
    import models
model = torch.hub.load(root, "resnet18", source="local", num_classes=3, width=8, pretrained="weights.pt")
torch.save(model.eval()(torch.ones(1, 3, 32, 32)).detach(), "logits.pt")
import models
assert models.MINE
"""


@pytest.mark.parametrize("first", ["import", "load"])
def test_torch_hub_loads_a_network_beside_the_users_own_models(first):
    Path("models.py").write_text("MINE = True")
    model = resnet.resnet18(3, width=8).eval()
    torch.save(model.state_dict(), "weights.pt")
    subprocess.run([sys.executable, "-c", HUB, ROOT, first], check=True, env=without_the_checkout())
    torch.testing.assert_close(torch.load("logits.pt"), model(torch.ones(1, 3, 32, 32)))


def test_each_entry_of_torch_hub_is_a_network():
    for family, names in runpy.run_path(ROOT / "hubconf.py")["_FAMILIES"].items():
        for name in names:
            assert (
                "pretrained" in inspect.signature(getattr(importlib.import_module(f"models.{family}"), name)).parameters
            )
    assert type(torch.hub.load(str(ROOT), "resnet18", source="local", width=8)) is resnet.ResNet
