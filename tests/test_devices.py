"""The paths that only an accelerator takes."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from toys import Crash, log_rows, same_weights, saved_weights

import vivace
from models.resnet import resnet50
from recipes import gpt2_openwebtext
from recipes.resnet50_imagenet import mild
from vivace import files
from vivace.step import Stepper
from vivace.tasks import Classification

pytestmark = pytest.mark.gpu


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


@pytest.mark.parametrize("microbatch", [4096, 4])
def test_cuda_graphs_are_replayed_and_change_no_loss(microbatch):
    from torch._inductor.cudagraph_trees import get_manager

    recipe = replace(gpt2_openwebtext.baseline(), duration="12ba")
    for out, graphs in (("plain", False), ("graphs", True)):
        torch._dynamo.reset()
        how = {"compile": True, "cuda_graphs": graphs, "microbatch": microbatch, "precision": "fp32"}
        vivace.Trainer(recipe, smoke=True, out=out, **how).fit()
    assert any(get_manager(0, create_if_none_exists=False).roots.values())
    plain, graphs = ([row["train"]["loss"] for row in log_rows(out)] for out in ("plain", "graphs"))
    assert graphs == pytest.approx(plain, rel=1e-3)


@pytest.mark.parametrize("make", [mild, gpt2_openwebtext.baseline])
def test_no_step_waits_for_the_gpu(make, monkeypatch):
    attempt, strict = Stepper.attempt, []

    def without_waiting(stepper, *arguments):
        strict.append(stepper.step > 0)  # the first one makes the optimizer's state
        torch.cuda.set_sync_debug_mode("error" if strict[-1] else "default")
        try:
            return attempt(stepper, *arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(Stepper, "attempt", without_waiting)
    vivace.Trainer(replace(make(), duration="8ba"), smoke=True, compile=False, deterministic=True).fit()
    assert sum(strict) == 7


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
