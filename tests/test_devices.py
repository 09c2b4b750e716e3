"""The paths that only an accelerator takes."""

import contextlib
import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from test_recipes import GOLDEN, VARIANTS, smoke
from toys import Crash, log_rows, same_weights, saved_weights

import vivace
from models.resnet import resnet50
from recipes.resnet50_imagenet import mild
from vivace import files, lookup
from vivace.functional import linear_cross_entropy, smooth_labels
from vivace.step import Stepper
from vivace.tasks import Classification

pytestmark = pytest.mark.gpu
# Their shapes depend on the data.
WAITING = ("recipes.bert", "recipes.detection")


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_deterministic_gpu_run_resumes_to_the_bit(precision):
    def fit(out, **options):
        recipe = replace(mild(), duration="30ba")
        vivace.Trainer(recipe, smoke=True, out=out, precision=precision, deterministic=True, **options).fit()

    fit("whole")
    with pytest.raises(InterruptedError):
        fit("broken", checkpoint_every="5ba", callbacks=[Crash(17)])
    fit("broken")
    assert same_weights(saved_weights("whole"), saved_weights("broken"))


def test_a_compiled_gpu_run_learns():
    recipe = replace(mild(), duration="200ba", algorithms=())
    assert vivace.Trainer(recipe, smoke=True, compile=True, eval_every="200ba").fit()["metrics"]["accuracy"] > 0.7


@pytest.mark.parametrize(("variant", "microbatch"), [("baseline", 4096), ("baseline", 1), ("fast", 1)])
def test_cuda_graphs_are_replayed_and_change_no_loss(variant, microbatch):
    from torch._inductor.cudagraph_trees import get_manager

    recipe = replace(lookup.find("gpt2_openwebtext", variant), duration="12ba")
    for out, graphs in (("plain", False), ("graphs", True)):
        torch._dynamo.reset()
        how = {"compile": True, "cuda_graphs": graphs, "microbatch": microbatch, "precision": "fp32"}
        vivace.Trainer(recipe, smoke=True, out=out, **how).fit()
    assert any(get_manager(0, create_if_none_exists=False).roots.values())
    plain, graphs = ([row["train"]["loss"] for row in log_rows(out)] for out in ("plain", "graphs"))
    assert graphs == pytest.approx(plain, rel=5e-3)


@pytest.mark.parametrize("name", VARIANTS)
def test_each_variant_starts_as_on_a_cpu_and_no_step_waits(name, monkeypatch):
    attempt, strict = Stepper.attempt, []

    def without_waiting(stepper, *arguments):
        strict.append(stepper.step > 0)  # the first one makes the optimizer's state
        torch.cuda.set_sync_debug_mode("error" if strict[-1] and not name.startswith(WAITING) else "default")
        try:
            return attempt(stepper, *arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(Stepper, "attempt", without_waiting)
    smoke(*name.split(":"), precision="bf16", device="cuda")
    assert any(strict)
    # Dropout draws other numbers here.
    assert log_rows("run")[0]["train"]["loss"] == pytest.approx(json.loads(GOLDEN.read_text())[name][0], rel=0.15)
    scores = files.read_json(Path("run/result.json"))["metrics"]
    assert vivace.evaluate("run")["metrics"] == pytest.approx(scores, rel=0.05, abs=0.05)


@pytest.mark.parametrize("variant", ["baseline", "fast", "speedrun"])
@pytest.mark.parametrize("module", ["recipes.resnet20_cifar10", "recipes.gpt2_openwebtext"])
def test_updates_give_the_losses_of_a_cpu(module, variant, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setattr("vivace.optim.muon.fastest_dtype", lambda device: torch.float32)
    # The two loaders round differently when they resize, and whitening magnifies that.
    monkeypatch.setattr("vivace.loader.overlaps", lambda device: True)
    monkeypatch.setattr(torch.nn.Dropout, "forward", lambda layer, x: x)
    for device in ("cpu", "cuda"):
        Path(device).mkdir()
        with contextlib.chdir(device):
            smoke(module, variant, "fp32", device)
    wanted, found = ([row["train"]["loss"] for row in log_rows(f"{device}/run")] for device in ("cpu", "cuda"))
    assert found == [pytest.approx(loss, rel=rel) for loss, rel in zip(wanted, (1e-2, 2e-2, 5e-2, 0.1), strict=True)]


@pytest.mark.parametrize("compiled", [False, True])
def test_the_padded_output_layer_has_the_loss_and_gradients_of_the_plain_one(compiled):
    leaves = [torch.randn(shape, device="cuda", requires_grad=True) for shape in ((40, 16), (131, 16), (131,))]
    labels = torch.randint(131, (40,), device="cuda").index_fill(0, torch.tensor(3, device="cuda"), -100)
    fused = torch.compile(linear_cross_entropy) if compiled else linear_cross_entropy
    total, _ = fused(*leaves[:2], smooth_labels(labels, 0.1), leaves[2], chunk=16)
    wanted = F.cross_entropy(F.linear(*leaves), labels, reduction="sum", label_smoothing=0.1)
    found, wanted = ((loss, *torch.autograd.grad(loss, leaves)) for loss in (total, wanted))
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)


def test_a_gpu_that_really_runs_out_of_memory_goes_on_with_less():
    recipe = vivace.Recipe(duration="2ba", batch_size=1024)
    rows = torch.utils.data.TensorDataset(torch.randn(1024, 3, 128, 128), torch.arange(1024) % 2)
    parts = {"model": resnet50(num_classes=2), "task": Classification(2)}
    trainer = vivace.Trainer(recipe, vivace.Data(rows, rows), out="run", microbatch=1024, **parts)
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(4e9 / torch.cuda.get_device_properties(0).total_memory)
    try:
        assert trainer.fit()["samples"] == 2048
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert files.read_json(Path("run/recipe.json"))["choices"]["microbatch"] < 1024
