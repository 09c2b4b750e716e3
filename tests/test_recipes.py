"""Every variant of every recipe: it runs offline, and its first losses have not moved.

After a deliberate change to a recipe's maths, record them again: UPDATE_GOLDEN=1 pytest tests/test_recipes.py
"""

import importlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from toys import log_rows, run_module

import vivace
from vivace import files, lookup

GOLDEN = Path(__file__).with_name("golden_losses.json")
VARIANTS = [f"{name}:{variant}" for name in lookup.zoo() for variant in lookup.variants(importlib.import_module(name))]
# CPUs round differently, and each update magnifies the difference.
TOLERANCES = (1e-4, 1e-3, 2e-2, 5e-2)
# Muon takes large steps in a run this short, even along directions that rounding decides.
MUON_TOLERANCES = (1e-4, 1e-3, 0.1, 0.25)


def smoke(module, variant, precision, device="cpu"):
    # Fifty fresh layers are chaotic: rounding decides the loss after an update. Eighteen are not.
    calm = ["--model", "resnet18"] * (module == "recipes.resnet50_imagenet")
    assert (
        run_module(module, variant, "--smoke", "--out", "run", "--precision", precision, "--device", device, *calm) == 0
    )


@pytest.mark.parametrize("name", VARIANTS)
def test_a_smoke_run_has_its_golden_losses_and_reloads(name):
    smoke(*name.split(":"), precision="fp32")
    losses = [row["train"]["loss"] for row in log_rows("run")][: len(TOLERANCES)]
    golden = json.loads(GOLDEN.read_text())
    if os.environ.get("UPDATE_GOLDEN"):
        golden[name] = [round(loss, 6) for loss in losses]
        rows = [f" {json.dumps(key)}: {json.dumps(golden[key])}" for key in VARIANTS if key in golden]
        GOLDEN.write_text("{\n" + ",\n".join(rows) + "\n}\n")
    tolerances = MUON_TOLERANCES if lookup.find(name).optimizer == "muon" else TOLERANCES
    assert losses == [pytest.approx(loss, rel=rel) for loss, rel in zip(golden[name], tolerances, strict=False)]
    result = files.read_json(Path("run/result.json"))
    assert result["smoke"]
    assert vivace.evaluate("run", device="cpu")["metrics"] == pytest.approx(result["metrics"])


@pytest.mark.parametrize("name", lookup.zoo())
def test_bf16_starts_near_the_same_loss(name):
    smoke(name, "baseline", precision="bf16")
    golden = json.loads(GOLDEN.read_text())[f"{name}:baseline"]
    assert log_rows("run")[0]["train"]["loss"] == pytest.approx(golden[0], rel=0.15)


HELP = """
import runpy, sys
from vivace import lookup

for module in ["recipes", "vivace", *lookup.zoo()]:
    sys.argv = [module, "--help"]
    try:
        runpy.run_module(module, run_name="__main__", alter_sys=True)
    except SystemExit as stop:
        assert not stop.code, module
    assert "torch" not in sys.modules, module
"""


def test_help_and_the_table_of_recipes_answer_without_importing_torch():
    done = subprocess.run([sys.executable, "-W", "ignore", "-c", HELP], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("--checkpoint-every") == len(lookup.zoo())
    assert all(f"\n{name.removeprefix('recipes.')} " in done.stdout for name in lookup.zoo())


def test_a_quiet_run_prints_nothing_up_to_its_exit():
    command = [sys.executable, "-m", "recipes.convnet_mnist", "--smoke", "--quiet"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
