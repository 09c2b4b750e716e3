"""What a cluster does to a job: kills, dead processes and nodes, full disks, too little memory."""

import errno
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import torch
from cluster_kit import HERE, TORCHRUN, Hungry, Pictures, Text, environment, fit, losses, read
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode
from toys import same_weights, saved_weights

import vivace
from vivace import algorithms, checkpoint, memory
from vivace.staging import DTYPES, Stage
from vivace.step import Stepper

FLAGS = ["--data", "toy", "--device", "cpu", "--precision", "fp32", "--threads", "1", "--log-every", "1ba"]


@pytest.mark.parametrize(
    ("kills", "processes"),
    [
        pytest.param(12, 1, marks=pytest.mark.real),
        pytest.param(6, 2, marks=pytest.mark.real),
        pytest.param(100, 1, marks=pytest.mark.long),
        pytest.param(100, 2, marks=pytest.mark.long),
    ],
)
def test_a_run_killed_at_random_moments_ends_as_one_left_alone(kills, processes):
    command = [sys.executable, HERE / "faults.py", str(kills), str(processes)]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-5000:]
    print(done.stdout)
    counts = json.loads(done.stdout)
    assert counts["kills"] == kills
    assert counts["in_saves"] >= kills // 10


def start(*flags, launcher=(sys.executable,), **variables):
    with open("log", "a") as output:
        command = [*launcher, HERE / "troubled.py", *FLAGS, *flags]
        return subprocess.Popen(command, env=environment(**variables), stdout=output, stderr=output)


def wait_for(condition, *processes):
    deadline = time.monotonic() + 600
    while not condition():
        assert all(process.poll() is None for process in processes), Path("log").read_text()
        assert time.monotonic() < deadline
        time.sleep(0.05)


def survivors():
    found = []
    for path in Path().glob("process-*"):
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(int(path.name.removeprefix("process-")))
            found += [process] * (process.status() != psutil.STATUS_ZOMBIE and process.cwd() == os.getcwd())
    return found


@pytest.fixture(autouse=True)
def nothing_outlives_a_test(isolated):
    yield
    for process in survivors():
        process.kill()


def test_a_process_that_raises_ends_the_job_promptly_with_its_traceback():
    job = start("--devices", "2", "--trouble", "raises", "--microbatch", "4", "--out", "run")
    assert job.wait(600) == 1
    assert time.time() - Path("raised").stat().st_mtime < 30
    log = Path("log").read_text()
    assert log.count("Traceback") == 1
    assert 'raise ZeroDivisionError("in validation")' in log
    assert len(list(Path().glob("process-*"))) == 3
    assert not survivors()


@pytest.mark.parametrize(
    "how", [pytest.param("--devices", marks=pytest.mark.real), pytest.param("torchrun", marks=pytest.mark.long)]
)
def test_when_one_process_alone_runs_out_of_memory_the_job_starts_again_with_less(how):
    flags = ["--trouble", "hungry", "--microbatch", "8", "--out", "run"]
    if how == "torchrun":
        launcher = [*TORCHRUN, "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
        job = start(*flags, launcher=[*launcher, "--max-restarts", "1"])
    else:
        job = start(*flags, "--devices", "2", "--parallel", "fsdp")
    assert job.wait(600) == 0, Path("log").read_text()
    assert read("run/recipe.json")["choices"]["microbatch"] == 4
    fit(Pictures(), "fixed", microbatch=4)
    assert losses("run") == pytest.approx(losses("fixed"), abs=1e-5)


@pytest.mark.long
def test_the_launcher_passes_on_the_signal_that_the_user_chose():
    Path("hold").touch()
    job = start("--devices", "2", "--trouble", "slow", "--duration", "999ba", "--stop-signal", "USR1", "--out", "run")
    wait_for(Path("run/metrics.jsonl").exists, job)
    job.send_signal(signal.SIGUSR1)
    assert job.wait(120) == 128 + signal.SIGUSR1
    assert Path("log").read_text().count("Stopped and saved at step") == 1
    assert "Traceback" not in Path("log").read_text()
    assert not survivors()


@pytest.mark.real
def test_of_two_nodes_one_is_killed_and_the_job_restarts_and_finishes():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def node(is_host):
        # A node that has not been heard for three beats has left.
        conf = f"is_host={is_host},keep_alive_interval=2,last_call_timeout=1"
        meeting = ["--rdzv-backend", "c10d", "--rdzv-endpoint", f"127.0.0.1:{port}", "--rdzv-conf", conf]
        launcher = [*TORCHRUN, "--nnodes", "2", "--max-restarts", "3", "--local-addr", "127.0.0.1", *meeting]
        flags = ["--trouble", "slow", "--duration", "80ba", "--checkpoint-every", "3ba", "--eval-every", "100ba"]
        flags += ["--parallel", "fsdp", "--sync-batch-norm", "--out", "run"]
        return start(*flags, launcher=launcher, TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1")  # as docs/clusters.md says

    Path("hold").touch()
    nodes = [node(1), node(0)]
    try:
        wait_for(lambda: list(Path("run/checkpoints").glob("step-00000006*/shard-*")), *nodes)
        for process in [*psutil.Process(nodes[1].pid).children(recursive=True), nodes[1]]:
            process.kill()
        nodes[1].wait()
        nodes[1] = node(0)
        wait_for(lambda: "Resuming from step" in Path("log").read_text(), *nodes)
        Path("hold").unlink()
        assert [each.wait(600) for each in nodes] == [0, 0], Path("log").read_text()
    finally:
        for each in nodes:
            each.kill()
    fit(Pictures(duration="80ba"), "alone", eval_every="100ba")
    assert len(losses("run")) == 80
    assert losses("run")[:20] == pytest.approx(losses("alone")[:20], abs=1e-3)


@pytest.mark.real
def test_a_disk_that_really_fills_up_loses_nothing():
    disk = Path("disk").absolute()
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", disk], capture_output=True).returncode:
        pytest.skip("cannot mount a small disk")

    class Filling(vivace.Callback):
        def on_step(self, step, progress):
            if step == 4:
                wait_for((disk / "run/checkpoints/step-00000002.safetensors").exists)
                (disk / "filler").write_bytes(bytes(shutil.disk_usage(disk).free - 8192))

    try:
        how = {"checkpoint_every": "2ba", "keep_checkpoints": 1, "eval_every": "100ba"}
        with pytest.raises(vivace.VivaceError, match=r"No space left.*Free some disk"):
            fit(Text(), disk / "run", callbacks=[Filling()], **how)
        assert os.listdir(disk / "run/checkpoints") == ["step-00000002.safetensors"]
        (disk / "filler").unlink()
        fit(Text(), disk / "run", **how)
        fit(Text(), "alone")
        assert same_weights(saved_weights(disk / "run"), saved_weights("alone"))
        assert losses(disk / "run") == losses("alone")
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.mark.parametrize("backward", [False, True])
def test_running_out_of_memory_settles_on_a_microbatch_that_fits_and_changes_nothing_else(backward):
    recipe = Pictures(duration="1ba", algorithms=(algorithms.MixUp(), algorithms.GradientClipping()))
    fit(recipe, "fixed", microbatch=4)
    fit(recipe, "hungry", microbatch=16, task=Hungry(backward))
    assert read("hungry/recipe.json")["choices"]["microbatch"] == 4
    assert saved_weights("hungry")["blocks.0.1.num_batches_tracked"] == 4
    assert same_weights(saved_weights("hungry"), saved_weights("fixed"))
    for key, value in {"samples": 16, "steps": 1, "algorithms": read("fixed/result.json")["algorithms"]}.items():
        assert read("hungry/result.json")[key] == value


def test_the_error_of_a_real_allocation_counts_as_running_out():
    with pytest.raises(RuntimeError) as caught:
        torch.empty(2**60, dtype=torch.uint8)
    assert memory.ran_out(caught.value)
    assert not memory.ran_out(RuntimeError("mat1 and mat2 shapes cannot be multiplied"))


def test_memory_that_no_microbatch_fits_is_one_message():
    class Starved(Hungry):
        calls = 0

        def forward(self, model, batch):
            self.calls += 1
            if self.calls > 1:  # the first only measures the network
                raise torch.OutOfMemoryError
            return model(batch["inputs"])

    with pytest.raises(vivace.VivaceError, match=r"microbatches of 2\. Try --activation-checkpointing"):
        fit(Pictures(), "run", task=Starved())


def test_running_out_after_an_update_resumes_from_the_checkpoint_with_less(monkeypatch):
    def runs_out(*_):
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patch, pytest.raises(memory.StartAgain, match="up to 8"):
        patch.setattr(vivace.optim.SGDW, "step", runs_out)
        fit(Pictures(), "run", microbatch=16)
    fit(Pictures(), "run", microbatch=16)
    fit(Pictures(), "fixed", microbatch=8)
    assert same_weights(saved_weights("run"), saved_weights("fixed"))


def test_training_goes_on_during_a_save_and_cannot_change_what_is_saved(monkeypatch):
    write, later = Stage.write, threading.Event()

    def slowly(*arguments):
        assert later.wait(60)
        write(*arguments)

    class Releasing(vivace.Callback):
        def on_step(self, step, progress):
            if step == 5:
                later.set()

    fit(Text(), "prompt", checkpoint_every="3ba")
    monkeypatch.setattr(Stage, "write", slowly)
    fit(Text(), "slow", checkpoint_every="3ba", callbacks=[Releasing()])
    first, second = (checkpoint.load(Path(run, "checkpoints/step-00000003.safetensors")) for run in ("prompt", "slow"))
    assert same_weights(first["model"], second["model"])
    assert same_weights(first["optimizer"]["state"][0], second["optimizer"]["state"][0])


@pytest.mark.parametrize("direct", [True, False])
def test_safetensors_reads_each_staged_file_back(direct, monkeypatch):
    def declining(path, flags, *mode):
        if flags & os.O_DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")
        return opening(path, flags, *mode)

    stage, opening = Stage(), os.open
    if not direct:
        monkeypatch.setattr(os, "open", declining)
    for size in (3, 500, 0, 1):  # one stage for all, so that it must grow and must forget
        values = torch.randint(2, (size, 5, 3, 7)).to(memory_format=torch.channels_last)
        tensors = {str(dtype): values.to(dtype) for dtype in DTYPES} | {"é": torch.tensor(size), "cut": values[..., 1]}
        stage.fill(tensors, {"size": str(size)})
        stage.write(Path("file"))
        loaded = load_file("file")
        assert loaded.keys() == tensors.keys()
        assert all((loaded[k].dtype, loaded[k].tolist()) == (v.dtype, v.tolist()) for k, v in tensors.items())


def test_a_run_that_the_first_release_stopped_resumes_and_loads():
    """The folder was written before checkpoints could be sharded, by this recipe, and stopped at step 4."""
    recipe = Text(width=4, algorithms=(algorithms.EMA(half_life="2ba"),))
    shutil.copytree(HERE / "first_release", "run")
    assert vivace.load("run", recipe=Text(), weights="best").tokens.weight.shape == (11, 4)
    earlier = losses("run")
    fit(recipe, "run")
    fit(recipe, "anew")
    assert (len(earlier), losses("run")[:4]) == (4, earlier)
    torch.testing.assert_close(saved_weights("run"), saved_weights("anew"), atol=1e-4, rtol=0)


@pytest.mark.parametrize("recipe", [Pictures(), Text()], ids=["batch_norm", "transformer"])
def test_activation_checkpointing_keeps_less_and_changes_no_bit(recipe):
    kept = []
    for out, wanted in (("plain", False), ("again", True)):
        trainer, sizes = fit(recipe, out, activation_checkpointing=wanted, microbatch=4), []
        batch = recipe.load_data("toy").train.dataset[:4][0]
        with torch.autograd.graph.saved_tensors_hooks(lambda t, sizes=sizes: sizes.append(t.numel()), lambda t: t):
            trainer.model.train()(batch[:, :8])
        kept.append(sum(sizes))
    assert same_weights(saved_weights("plain"), saved_weights("again"))
    assert kept[1] < kept[0] / 2


def test_no_step_reads_a_value_back_from_the_device(monkeypatch):
    """On a GPU, each such read would make the step wait."""
    reads, step = [], Stepper.attempt

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            reads.append(func.__name__.partition(".")[0])
            return func(*args, **kwargs or {})

    def watched(*arguments):
        with Watching():
            return step(*arguments)

    monkeypatch.setattr(Stepper, "attempt", watched)
    listed = (algorithms.EMA(half_life="2ba"), algorithms.GradientClipping(), algorithms.SAM())
    fit(replace(Pictures(), algorithms=listed, optimizer="adamw", lr=0.01), "run", microbatch=4)
    assert "convolution_backward" in reads
    assert not {"_local_scalar_dense", "nonzero", "masked_select", "equal"} & set(reads)


def test_checkpoints_that_have_lost_shards_are_not_taken_for_none():
    from vivace import checkpoint
    from vivace.run_folder import RunFolder

    folder = RunFolder("run")
    for step, start in [(1, "aaaaaa"), (2, "bbbbbb"), (3, "bbbbbb")]:
        assert checkpoint.load_latest(folder) is None
        folder.shard(step, start, 0, 2).parent.mkdir(parents=True)
        folder.shard(step, start, 0, 2).touch()
    with pytest.raises(vivace.VivaceError, match="lack shards"):
        checkpoint.load_latest(folder)
