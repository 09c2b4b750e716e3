"""What holds for all algorithms, alone and together."""

import itertools
import os
import random
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from algorithm_kit import ACTIVE, PICTURES_ONLY, TEXT_ONLY, PictureRecipe, fit, fit_with_crashes, recipe_for
from toys import log_rows, same_weights, saved_weights

import vivace
from vivace import algorithms as A
from vivace import checkpoint, files
from vivace.machine import find_machine
from vivace.setup import prepare
from vivace.step import Stepper

each = pytest.mark.parametrize("name", ACTIVE)
CONFLICTS = [{"ema", "swa"}, {"weight_norm", "weight_standardization"}, {"alibi", "local_attention"}]
CONFLICTS += [{"whitening", "weight_norm"}, {"whitening", "weight_standardization"}]
# On a CPU in fp32, these compute what the baseline does.
SAME_MATHS = {"channels_last", "low_precision_group_norm", "low_precision_layer_norm"}
NEUTRAL = [
    A.BatchSizeWarmup(initial_scale=1),
    A.ColOut(p_row=0, p_col=0),
    A.CutMix(alpha=0),
    A.CutOut(num_holes=0),
    A.CutOut(length=0),
    A.Distillation(weight=0),
    A.GhostBatchNorm(ghost_batch_size=8),
    *(A.GradientClipping(kind=kind, threshold=1e30) for kind in ("norm", "value", "adaptive")),
    A.LabelSmoothing(smoothing=0),
    A.LayerFreezing(freeze_level=0),
    A.MixUp(alpha=0),
    *(A.ProgressiveResizing(initial_scale=1, mode=mode) for mode in ("resize", "crop")),
    A.RandAugment(depth=0),
    A.SAM(rho=0),
    A.SelectiveBackprop(keep=1),
    A.SeqLengthWarmup(min_length=16),
    *(A.StochasticDepth(drop_rate=0, method=method) for method in ("block", "sample")),
]


def test_the_suite_covers_every_algorithm():
    ours = {name for name, kind in A.Algorithm.kinds().items() if kind.__module__.startswith("vivace.")}
    assert ours == ACTIVE.keys()


def test_the_algorithms_import_no_torch():
    code = "import sys, vivace.algorithms; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@each
def test_it_trains_reports_resumes_and_reloads(name, teachers):
    recipe = recipe_for(ACTIVE[name], teachers=teachers)
    trainer, result = fit(recipe, "whole")
    assert any(result["algorithms"][name].values())
    assert same_weights(saved_weights("whole"), saved_weights(teachers / type(recipe).__name__)) == (name in SAME_MATHS)

    # The folder alone says which surgery to redo.
    loaded = vivace.load("whole", recipe=type(recipe)())
    source = recipe.load_data("toy").val
    batch = source.finish(source.fetch(vivace.Request(source.largest(), source.plan)))
    inputs = batch["inputs"][:, :16]
    with torch.no_grad():
        torch.testing.assert_close(loaded(inputs), trainer.model(inputs), atol=1e-5, rtol=0)
    assert same_weights(loaded.state_dict(), trainer.model.state_dict())
    untrained = prepare(recipe, "toy", None, None, vivace.Options(), find_machine("cpu"))
    with torch.no_grad():
        before = untrained.task.loss(untrained.task(untrained.model, batch), batch).total
        assert untrained.task.loss(untrained.task(loaded.train(), batch), batch).total < before

    # Each of these steps is within an epoch, and the phases change between them. Scoring must change nothing.
    _, resumed = fit_with_crashes(recipe, "resumed", (1, 3, 6), eval_every="5ba")
    assert same_weights(saved_weights("resumed"), saved_weights("whole"))
    assert (resumed["metrics"], resumed["algorithms"]) == (result["metrics"], result["algorithms"])


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory, teachers):
    folder, here = tmp_path_factory.mktemp("two-ranks"), Path(__file__).parent
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    done = subprocess.run(
        [*launch, "--nproc-per-node", "2", here / "algorithms_on_two_ranks.py", teachers],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": str(here.parent)},
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stderr[-5000:]
    return folder


def test_on_two_ranks_each_keeps_them_in_step_and_resumes(two_ranks):
    # One test, so that the launch is not repeated in each of pytest's workers.
    for name in ACTIVE:
        first, second = (files.read_tensors(two_ranks / name / f"rank{rank}")[0] for rank in (0, 1))
        assert same_weights(first, second), name
        assert same_weights(first, saved_weights(two_ranks / name / "resumed")), name
        assert any(files.read_json(two_ranks / name / "whole/result.json")["algorithms"][name].values()), name


@pytest.mark.parametrize("algorithm", NEUTRAL, ids=lambda algorithm: algorithm.name)
def test_a_neutral_setting_changes_no_bit(algorithm, teachers):
    recipe = recipe_for(algorithm, teachers=teachers)
    fit(recipe, "run")
    weights = {key: value for key, value in saved_weights("run").items() if "survival" not in key}
    assert same_weights(weights, saved_weights(teachers / type(recipe).__name__))


def test_gyro_dropout_that_drops_nothing_changes_no_bit():
    fit(PictureRecipe(dropout=0.0), "plain")
    fit(recipe_for(A.GyroDropout(p=0)), "gyro")
    assert same_weights(saved_weights("plain"), saved_weights("gyro"))


@pytest.mark.parametrize("name", ["ema", "swa"])
def test_averaging_leaves_the_live_weights_alone(name, teachers):
    algorithm = replace(ACTIVE[name], lr_factor=None) if name == "swa" else ACTIVE[name]
    fit(recipe_for(algorithm), "run", eval_every="1ba")
    live = checkpoint.load(Path("run/checkpoints/step-00000008.safetensors"))["model"]
    assert same_weights(live, saved_weights(teachers / "PictureRecipe"))


def all_that_suit(kind):
    left_out = {"swa", "weight_norm", "local_attention", "whitening"} | (PICTURES_ONLY if kind == "text" else TEXT_ONLY)
    return [algorithm for name, algorithm in ACTIVE.items() if name not in left_out]


@pytest.mark.parametrize("kind", ["pictures", "text"])
def test_the_order_of_the_list_changes_no_bit(kind, teachers):
    for seed in range(3):
        listed = all_that_suit(kind)
        random.Random(seed).shuffle(listed)
        fit(recipe_for(*listed, teachers=teachers), f"run{seed}")
        assert same_weights(saved_weights(f"run{seed}"), saved_weights("run0"))


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("kind", ["pictures", "text"])
def test_all_together_train_in_mixed_precision(kind, precision, teachers):
    _, result = fit(recipe_for(*all_that_suit(kind), teachers=teachers), "run", precision=precision)
    losses = [row["train"]["loss"] for row in log_rows("run")]
    assert result["steps"] == len(losses) == 8
    assert all(0 < loss < 5 for loss in losses)


def check_optimizer(recipe):
    setup = prepare(recipe, "toy", None, None, vivace.Options(), find_machine("cpu"))
    groups = Stepper(setup).optimizer.param_groups
    held = [id(p) for group in groups for p in group["params"]]
    assert sorted(held) == sorted(id(p) for p in setup.model.parameters() if p.requires_grad)
    assert all(group["weight_decay"] == 0 for group in groups for p in group["params"] if p.ndim == 1)


def test_the_optimizer_holds_each_parameter_once_after_any_surgeries():
    surgeries = [name for name, algorithm in ACTIVE.items() if algorithm.overrides("model")]
    for pair in map(set, itertools.combinations_with_replacement(surgeries, 2)):
        if pair not in CONFLICTS and not (pair & TEXT_ONLY and pair & PICTURES_ONLY):
            listed = [A.GatedLinearUnits(bias=True) if n == "gated_linear_units" else ACTIVE[n] for n in pair]
            check_optimizer(recipe_for(*listed))


@pytest.mark.parametrize("pair", CONFLICTS)
def test_a_conflict_is_refused_before_there_is_a_run(pair):
    with pytest.raises(vivace.VivaceError, match="conflict") as refusal:
        fit(recipe_for(*map(ACTIVE.get, pair)), "run")
    assert all(name in str(refusal.value) for name in pair)
    assert not Path("run").exists()


@pytest.mark.parametrize("name", sorted(TEXT_ONLY | PICTURES_ONLY))
def test_on_the_wrong_kind_of_data_it_is_refused_by_name(name):
    other = PictureRecipe if name in TEXT_ONLY else type(recipe_for(ACTIVE["alibi"]))
    with pytest.raises(vivace.VivaceError, match=name):
        fit(other(algorithms=(ACTIVE[name],)), "run")
    assert not Path("run").exists()


@pytest.mark.long
@each
def test_it_trains_beside_each_of_the_others(name, teachers):
    for other in (other for other in ACTIVE if other > name):
        pair = {name, other}
        # Where one needs pictures and the other text, no data suits both: the test above covers that.
        if pair not in CONFLICTS and not (pair & TEXT_ONLY and pair & PICTURES_ONLY):
            _, result = fit(recipe_for(ACTIVE[name], ACTIVE[other], teachers=teachers), other)
            assert all(any(result["algorithms"][each].values()) for each in pair), other
            assert result["metrics"]["loss"] < 5, other


def graphs_by_step(recipe, **options):
    """How many graphs had been compiled after each step."""
    torch._dynamo.reset()
    counts, graphs, backend = [], [], torch._dynamo.lookup_backend("aot_eager")

    class Counting(vivace.Callback):
        def on_step(self, step, progress):
            counts.append(len(graphs))

    def counting(graph, inputs):
        graphs.append(graph)
        return backend(graph, inputs)

    _, result = fit(recipe, "compiled", compile=True, compile_backend=counting, callbacks=[Counting()], **options)
    return counts, result


def test_resizing_through_three_sizes_compiles_a_graph_for_each():
    counts, result = graphs_by_step(recipe_for(ACTIVE["progressive_resizing"]))
    assert len(result["algorithms"]["progressive_resizing"]) == 3
    assert counts[-1] == 3
    assert result["seconds"]["compile"] > 0


@pytest.mark.parametrize("kind", ["pictures", "text"])
def test_with_fixed_shapes_all_the_others_share_one_graph(kind, teachers):
    changing = {
        "progressive_resizing",
        "seq_length_warmup",
        "batch_size_warmup",
        "selective_backprop",
        "layer_freezing",
        "progressive_depth",
    }
    listed = [algorithm for algorithm in all_that_suit(kind) if algorithm.name not in changing]
    assert graphs_by_step(recipe_for(*listed, teachers=teachers))[0] == [1] * 8


@pytest.mark.long
@each
def test_it_compiles_at_most_three_graphs(name, teachers):
    assert 1 <= graphs_by_step(recipe_for(ACTIVE[name], teachers=teachers))[0][-1] <= 3
