"""DDP, FSDP2 and hybrid sharding on real processes, against the same runs in one."""

import pickle
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import algorithm_kit
import parallel_runs
import pytest
import torch
import torch.distributed.checkpoint as dcp
from cluster_kit import Pictures, Text, environment, fit, fit_until, losses, read, torchrun
from parallel_runs import AVERAGED, PLAIN
from toys import Watching, fit_scale, plain_sgd, same_weights, saved_weights, tokens

import vivace
from vivace import checkpoint
from vivace.build import build_model
from vivace.parallel.fsdp import build_on_meta
from vivace.run_folder import RunFolder

BOTH = pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
WORLDS = pytest.mark.parametrize("world", [2, 3, pytest.param(4, marks=pytest.mark.long)])


class Launches:
    """One launch for each number of processes. A run that one stops and the next should finish is passed on."""

    def __init__(self, root):
        self.root, self.folders = root, {}
        for name, recipe in {"text": Text(), "plain": PLAIN, "synced": Pictures(), "whole": AVERAGED}.items():
            fit(recipe, root / name)

    def __getitem__(self, world):
        if world not in self.folders:
            folder = self.root / str(world)
            fit_until(3, AVERAGED, folder / f"ddp-1-to-{world}")
            if world == 3:
                shutil.copytree(self[2] / "fsdp-2-to-3", folder / "fsdp-2-to-3")
            more = ["features", "every_optimizer", "teachers", "algorithms_together"] * (world == 2)
            torchrun(world, "parallel_runs.py", "curves", "handovers", *more, cwd=folder)
            self.folders[world] = folder
        return self.folders[world]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return Launches(tmp_path_factory.mktemp("parallel"))


def assert_alike(first, second, tolerance=2e-5):
    assert losses(first) == pytest.approx(losses(second), abs=tolerance)
    torch.testing.assert_close(saved_weights(first), saved_weights(second), atol=tolerance, rtol=0)
    scores = [read(Path(folder, "result.json"))["metrics"]["loss"] for folder in (first, second)]
    assert scores[0] == pytest.approx(scores[1], abs=tolerance)


@WORLDS
@BOTH
@pytest.mark.parametrize("name", ["text", "plain"])
def test_the_loss_curve_and_the_weights_are_those_of_one_process(runs, world, parallel, name):
    assert len(set(losses(runs.root / name))) == 6
    assert_alike(runs[world] / f"{name}-{parallel}", runs.root / name)


@WORLDS
def test_hybrid_sharding_gives_the_same(runs, world):
    assert_alike(runs[world] / "text-hybrid", runs.root / "text")


@WORLDS
@BOTH
def test_synchronised_batch_norm_is_batch_norm_on_the_whole_batch(runs, world, parallel):
    assert_alike(runs[world] / f"synced-{parallel}", runs.root / "synced")


@WORLDS
@BOTH
@pytest.mark.parametrize(("count", "accuracy"), [(5, 0.2), (1, 1.0)])
def test_each_validation_sample_is_scored_once(runs, world, parallel, count, accuracy):
    result = read(runs[world] / f"scoring{count}-{parallel}/result.json")
    assert (result["eval_samples"], result["metrics"]["accuracy"]) == (count, pytest.approx(accuracy))
    assert sum(row["samples"] for row in result["per_class"].values()) == count


@WORLDS
@BOTH
def test_a_resume_on_the_same_processes_is_exact(runs, world, parallel):
    assert same_weights(*(saved_weights(runs[world] / f"{name}-{parallel}") for name in ("whole", "resumed")))


@WORLDS
@pytest.mark.parametrize("parallel", ["ddp", "fsdp", "hybrid"])
def test_one_process_finishes_what_several_began(runs, world, parallel):
    shutil.copytree(runs[world] / f"{parallel}-{world}-to-1", "run")
    assert checkpoint.load_latest(RunFolder("run"))["step"] == 3
    fit(AVERAGED, "run")
    assert_alike("run", runs.root / "whole", 2e-3)  # Muon may orthogonalise in bf16


@pytest.mark.parametrize("name", ["2/ddp-1-to-2", "3/ddp-1-to-3", "3/fsdp-2-to-3"])
def test_shards_finish_what_another_number_of_processes_began(runs, name):
    runs[int(name[0])]
    assert_alike(runs.root / name, runs.root / "whole", 2e-3)


def test_a_resume_on_fewer_processes_trains_on_each_unseen_sample_once(runs):
    shutil.copytree(runs[2] / "ids", "run")
    task, seen = Watching(), read(runs[2] / "ids-0.json") + read(runs[2] / "ids-1.json")
    fit_scale(tokens(*([n] for n in range(16))), plain_sgd(duration="1ep", batch_size=4), task=task, out="run")
    assert (len(seen), sorted(seen + task.ids[2:])) == (8, list(range(16)))


def test_each_of_two_processes_holds_at_most_three_fifths_of_the_weights_and_optimizer_state(runs):
    shares = read(runs[2] / "bytes-0.json") + read(runs[2] / "bytes-1.json")
    assert all(0.4 < share <= 0.6 for share in shares), shares


@pytest.mark.parametrize("name", ["text-lean", "text-compiled"])
def test_recomputing_offloading_meta_init_and_compiling_change_neither_keys_nor_maths(runs, name):
    assert_alike(runs[2] / name, runs.root / "text")


@BOTH
def test_compressed_gradients_round_and_do_no_more(runs, parallel):
    assert not same_weights(*(saved_weights(runs[2] / f"{name}-{parallel}") for name in ("compressed", "text")))
    assert losses(runs[2] / f"compressed-{parallel}") == pytest.approx(losses(runs.root / "text"), abs=2e-3)


@BOTH
@pytest.mark.parametrize("backward", [False, True])
def test_when_all_run_out_of_memory_they_repeat_the_step(runs, parallel, backward):
    hungry = runs[2] / f"hungry-{parallel}-{backward}"
    assert read(hungry / "recipe.json")["choices"]["microbatch"] == 4
    assert same_weights(saved_weights(hungry), saved_weights(runs[2] / f"fixed-{parallel}"))


def test_a_signal_to_one_process_while_scoring_saves_once_and_the_resume_is_exact(runs):
    shards = [f"shard-0000{rank}-of-00002.safetensors" for rank in (0, 1)]
    assert read(runs[2] / "scoring-stopped-0.json") == read(runs[2] / "scoring-stopped-1.json") == shards
    for name in ("scoring-stopped", "usr1"):
        assert same_weights(saved_weights(runs[2] / name), saved_weights(runs[2] / "fixed-fsdp"))


def test_averaging_after_each_plain_sgd_step_is_sharing_gradients(runs):
    fit(replace(PLAIN, momentum=0.0), "run")
    assert_alike(runs[2] / "local-each-step", "run")


def test_post_local_sgd_parts_from_ddp_when_it_should_and_resumes(runs):
    local, shared = losses(runs[2] / "local"), losses(runs[2] / "plain-ddp")
    assert local[:2] == shared[:2]
    assert local[2] != shared[2]
    assert same_weights(saved_weights(runs[2] / "local"), saved_weights(runs[2] / "local-resumed"))
    with pytest.raises(vivace.VivaceError, match="average_every is 2ba there and off here"):
        fit(PLAIN, runs[2] / "local-handed-over")
    fit(PLAIN, runs[2] / "local-handed-over", average_every="2ba", average_after="1ba")
    assert len(losses(runs[2] / "local-handed-over")) == 6


def test_what_cannot_work_is_refused_before_there_is_a_run(runs):
    ghost, text = read(runs[2] / "refusals-0.json")
    assert "ghost_batch_norm" in ghost
    assert "no BatchNorm" in text
    assert "--remove selective_backprop" in read(runs[2] / "selecting-0.json")
    assert not (runs[2] / "refused").exists()
    with pytest.raises(vivace.VivaceError, match="Leave --meta-init out"):
        build_on_meta(lambda: build_model(Text(algorithms=(vivace.algorithms.WeightNorm(),)), {}))
    with pytest.raises(vivace.VivaceError, match="bf16 or fp32"):
        vivace.Options(parallel="fsdp", precision="fp16")


def test_a_check_counts_all_shards(runs):
    whole = vivace.Trainer(AVERAGED, "toy", quiet=True, device="cpu").check()["checkpoint_bytes"]
    assert whole < read(runs[2] / "check-0.json") < 2 * whole


@pytest.mark.parametrize("name", parallel_runs.optimizers())
def test_each_optimizer_steps_and_resumes_on_shards_as_on_whole_weights(runs, name):
    fit(parallel_runs.with_optimizer(name), "run")
    assert_alike(runs[2] / "optimizers" / name, "run")


def assert_each_matches_ddp_or_is_refused(folder, tolerance):
    for name, message in read(folder / "refused-0.json").items():
        assert name.partition("-")[2] in message
        assert "--parallel ddp" in message
    compared = list(folder.glob("algorithms/*/ddp"))
    for run in compared:
        print(run)
        assert_alike(run.with_name("fsdp"), run, tolerance)
    return len(compared)


def test_the_algorithms_together_do_on_shards_what_they_do_under_ddp(runs):
    assert assert_each_matches_ddp_or_is_refused(runs[2], 1e-3) >= 3


@pytest.mark.long
def test_each_algorithm_does_on_shards_what_it_does_under_ddp():
    torchrun(2, "parallel_runs.py", "teachers", "algorithms_alone")
    assert assert_each_matches_ddp_or_is_refused(Path(), 2e-5) > 0.8 * len(algorithm_kit.ACTIVE)


@pytest.mark.long
def test_every_recipe_trains_on_shards():
    torchrun(2, "parallel_runs.py", "every_recipe")
    assert set(read("recipes-0.json").values()) == {2}


@pytest.mark.gpu
@pytest.mark.parametrize("world", [1, 2])
def test_gpus_with_nccl_train_as_one_cpu_does(runs, world):
    if torch.cuda.device_count() < world:
        pytest.skip(f"needs {world} CUDA devices")
    torchrun(world, "parallel_runs.py", "on_gpus")
    folders = list(Path().glob("*-*"))
    assert len(folders) == 7
    for folder in folders:
        assert_alike(folder, runs.root / folder.name.partition("-")[0], 5e-3)


@pytest.mark.long
def test_one_process_can_offload_too(runs):
    script = "from cluster_kit import *; fit(Text(), 'run', parallel='fsdp', cpu_offload=True)"
    subprocess.run([sys.executable, "-c", script], env=environment(), check=True)  # it would leave a group behind
    assert_alike("run", runs.root / "text")


def test_torchs_own_loader_reads_the_shards(runs):
    (folder,) = (runs[3] / "text-fsdp/checkpoints").glob("step-*")
    final = saved_weights(runs[3] / "text-fsdp")
    loaded = {f"model/{name}": torch.empty_like(value) for name, value in final.items()}
    with pytest.warns(match="single process"):
        dcp.load(loaded, storage_reader=dcp.HuggingFaceStorageReader(str(folder)))
    assert same_weights({name.removeprefix("model/"): value for name, value in loaded.items()}, final)


def test_loading_shards_unpickles_nothing_and_refuses_a_pickle(runs, monkeypatch):
    class Marker:
        def __reduce__(self):
            return Path("ran").touch, ()

    shutil.copytree(runs[2] / "fsdp-2-to-1", "run")
    (folder,) = Path("run/checkpoints").glob("step-*")
    (folder / ".metadata").write_bytes(pickle.dumps(Marker()))  # where torch's default format keeps its index
    for name in ("load", "loads", "Unpickler"):
        monkeypatch.setattr(pickle, name, None)
    assert checkpoint.load(folder)["step"] == 3
    next(folder.glob("shard-00001*")).write_bytes((folder / ".metadata").read_bytes())
    with pytest.raises(vivace.VivaceError, match=r"shard-00001.*no safetensors file"):
        fit(AVERAGED, "run")
    assert not Path("ran").exists()


def test_a_checkpoint_that_lacks_a_shard_is_passed_over_and_pushes_nothing_out(runs):
    shutil.copytree(runs[2] / "fsdp-2-to-1", "run")
    folder = RunFolder("run")
    ((_, whole),) = folder.saved()
    partial = folder.shard(5, "abcdef", 0, 2)
    partial.parent.mkdir()
    shutil.copy(whole / partial.name, partial)
    folder.rotate(5, keep=1)
    assert folder.saved() == [(3, whole)]
    fit(AVERAGED, "run", keep_checkpoints=1)
    assert sorted(folder.files()) == ["best.safetensors", "step-00000006.safetensors"]
