"""Many small runs in one torchrun launch. test_parallel.py reads what they leave behind."""

import importlib
import os
import signal
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import algorithm_kit
import torch
import torch.distributed as dist
from cluster_kit import RANK, Hungry, Pictures, Stop, Text, fit, fit_until, note
from torch.utils.data import TensorDataset
from toys import Watching, fit_scale, plain_sgd, tokens

import vivace
from vivace import algorithms, lookup, optim, shards
from vivace.machine import find_machine
from vivace.optim.build import UNSUITED, arguments, optimizer_class
from vivace.step import Stepper
from vivace.tasks import Classification

FSDP = {"parallel": "fsdp"}
PLAIN = Pictures(batch_norm=False)
AVERAGED = Text(optimizer="muon", algorithms=(algorithms.EMA(half_life="2ba"), algorithms.GradientClipping()))


def optimizers():
    names = {name.lower() for module in (torch.optim, optim) for name in dir(module) if name[0].isupper()}
    return sorted(name for name in names - {"optimizer"} if optimizer_class(name) not in UNSUITED)


def with_optimizer(name):
    takes = arguments(optimizer_class(name))
    eps = {"eps": 1e-4 if isinstance(takes.get("eps"), float) else None}
    # In bf16, orthogonalising would turn a difference in the last bit into one in the third digit.
    options = {"fp32": True} if "fp32" in takes else {}
    return replace(PLAIN, optimizer=name, duration="4ba", lr=0.01, optimizer_options=options, **eps)


def curves():
    for parallel in ("ddp", "fsdp"):
        fit(Text(), f"text-{parallel}", parallel=parallel, microbatch=2)
        fit(PLAIN, f"plain-{parallel}", parallel=parallel)
        fit(Pictures(), f"synced-{parallel}", parallel=parallel, sync_batch_norm=True)
        fit(AVERAGED, f"whole-{parallel}", parallel=parallel)
        fit_until(3, AVERAGED, f"resumed-{parallel}", parallel=parallel)
        fit(AVERAGED, f"resumed-{parallel}", parallel=parallel)
        for count in (5, 1):
            rows = TensorDataset(torch.tensor([[1.0, 0.0]] * count), torch.tensor([0, 1, 1, 1, 1][:count]))
            model = torch.nn.Linear(2, 2, bias=False)
            torch.nn.init.eye_(model.weight)
            how = {"out": f"scoring{count}-{parallel}", "parallel": parallel, "microbatch": 1, "device": "cpu"}
            data = vivace.Data(rows, rows)
            vivace.Trainer(plain_sgd(lr=0.0), data, model=model, task=Classification(2), quiet=True, **how).fit()
    fit(Text(), "text-hybrid", parallel="hybrid", shard_size=2 if dist.get_world_size() == 4 else 1)


def on_gpus():
    torch.backends.cudnn.allow_tf32 = False
    for parallel in ("ddp", "fsdp"):
        how = {"parallel": parallel, "device": "cuda"}
        fit(Text(), f"text-{parallel}", microbatch=2, **how)
        fit(Pictures(), f"synced-{parallel}", sync_batch_norm=True, **how)
        fit_until(3, AVERAGED, f"whole-{parallel}", **how)
        fit(AVERAGED, f"whole-{parallel}", **how)
    lean = {"activation_checkpointing": True, "cpu_offload": True, "meta_init": True}
    fit(AVERAGED, "whole-lean", device="cuda", **FSDP, **lean)


def handovers():
    """Runs that another number of processes began, and runs that another will finish."""
    world = dist.get_world_size()
    for folder in sorted(Path().glob(f"*-to-{world}")):
        fit(AVERAGED, folder, **FSDP)
    for other in {1, 2, 3} - {world}:
        fit_until(3, AVERAGED, f"fsdp-{world}-to-{other}", **FSDP)
    fit_until(3, AVERAGED, f"ddp-{world}-to-1")
    fit_until(3, AVERAGED, f"hybrid-{world}-to-1", parallel="hybrid", shard_size=2 if world == 4 else 1)


def bytes_held(recipe, **options):
    held, save = [], Stepper.state_dict

    def counting(stepper):
        state = [value for each in stepper.optimizer.state.values() for value in each.values()]
        twins = [p for group in stepper.optimizer.param_groups for p in group["params"]]
        tensors = [shards.local(t) for t in (*stepper.model.parameters(), *twins, *state) if torch.is_tensor(t)]
        held.append(sum({t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}.values()))
        return save(stepper)

    Stepper.state_dict = counting
    fit(recipe, f"bytes-{recipe.optimizer}-{len(options)}", **options)
    Stepper.state_dict = save
    return held[-1]


def refusal(recipe, **options):
    try:
        fit(recipe, "refused", **options)
    except vivace.VivaceError as error:
        return str(error)


class SignalsWhileScoring(Classification):
    def loss(self, outputs, batch):
        if RANK == 1 and not self.training:
            os.kill(os.getpid(), signal.SIGTERM)
        return super().loss(outputs, batch)


def features():
    recipes = [Text(optimizer=name, width=64, duration="1ba") for name in ("adamw", "muon", "lamb")]
    note("bytes", [bytes_held(recipe, **FSDP) / bytes_held(recipe) for recipe in recipes])
    fit(Text(), "text-lean", **FSDP, activation_checkpointing=True, cpu_offload=True, meta_init=True)
    fit(Text(), "text-compiled", **FSDP, compile=True, compile_backend="eager")
    for parallel in ("ddp", "fsdp"):
        fit(Text(), f"compressed-{parallel}", parallel=parallel, compress_gradients=True)
        fit(Pictures(), f"fixed-{parallel}", parallel=parallel, microbatch=4)
        for backward in (False, True):
            fit(Pictures(), f"hungry-{parallel}-{backward}", parallel=parallel, microbatch=8, task=Hungry(backward))
    note("check", vivace.Trainer(AVERAGED, "toy", quiet=True, device="cpu", **FSDP).check()["checkpoint_bytes"])

    fit_until(2, Pictures(), "scoring-stopped", **FSDP, microbatch=4, callbacks=[], task=SignalsWhileScoring(2))
    note("scoring-stopped", sorted(path.name for path in Path("scoring-stopped/checkpoints").glob("step*/*")))
    fit(Pictures(), "scoring-stopped", **FSDP)
    fit_until(3, Pictures(), "usr1", **FSDP, microbatch=4, stop_signal="usr1", callbacks=[Stop(3, signal.SIGUSR1)])
    fit(Pictures(), "usr1", **FSDP)

    task = Watching()
    with suppress(vivace.Interrupted):
        rows, recipe = tokens(*([n] for n in range(16))), plain_sgd(duration="1ep", batch_size=4)
        fit_scale(rows, recipe, task=task, out="ids", callbacks=[Stop(2)], device="cpu")
    note("ids", task.ids[2:])

    alone = {"average_every": "2ba", "average_after": "1ba"}
    fit(replace(PLAIN, momentum=0.0), "local-each-step", average_every="1ba", average_after="0ba")
    fit(PLAIN, "local", **alone, eval_every="100ba")
    for name in ("local-resumed", "local-handed-over"):
        fit_until(4, PLAIN, name, **alone, eval_every="1ba")
    fit(PLAIN, "local-resumed", **alone)

    skipping = replace(Pictures(), algorithms=(algorithms.GhostBatchNorm(),))
    note("refusals", [refusal(skipping, sync_batch_norm=True), refusal(Text(), sync_batch_norm=True)])
    note("selecting", refusal(Text(algorithms=(algorithms.SelectiveBackprop(),)), **FSDP))


def every_optimizer():
    for name in optimizers():
        fit_until(2, with_optimizer(name), f"optimizers/{name}", **FSDP, eval_every="1ba")
        fit(with_optimizer(name), f"optimizers/{name}", **FSDP)


def every_algorithm(groups):
    """Each under DDP, then under FSDP with a stop in the middle."""
    refused = {}
    for number, group in enumerate(groups):
        recipe = algorithm_kit.recipe_for(*group, teachers=".", optimizer="sgdw")
        name = f"algorithms/{number}-{group[0].name}"
        try:
            fit_until(5, recipe, f"{name}/fsdp", **FSDP, microbatch=2)
        except vivace.VivaceError as error:
            refused[name] = str(error)
            continue
        fit(recipe, f"{name}/fsdp", **FSDP)
        fit(recipe, f"{name}/ddp", microbatch=2)
    note("refused", refused)


def in_groups():
    """All of them, in few runs that have no conflicts."""
    groups = []
    for algorithm in algorithm_kit.ACTIVE.values():
        for group in [*groups, []]:
            names = {each.name for each in (*group, algorithm)}
            mixed = names & algorithm_kit.TEXT_ONLY and names & algorithm_kit.PICTURES_ONLY
            clash = any(other in names for each in (*group, algorithm) for other, _ in each.conflicts)
            lonely = any(each.needs_whole_weights or each.name == "selective_backprop" for each in (*group, algorithm))
            if not group or not (mixed or clash or lonely):
                groups += [] if group else [group]
                group.append(algorithm)
                break
    return groups


def algorithms_together():
    every_algorithm(in_groups())


def algorithms_alone():
    clipping = [algorithms.GradientClipping(kind=kind, threshold=0.01) for kind in ("value", "adaptive")]
    every_algorithm([[algorithm] for algorithm in (*algorithm_kit.ACTIVE.values(), *clipping)])


def every_recipe():
    """Two steps of each variant's smoke run, in the least memory."""

    class Brief(vivace.Callback):
        def on_step(self, step, progress):
            return step == 2

    outcomes, how = {}, {"smoke": True, "quiet": True, "device": "cpu", "precision": "fp32", "meta_init": True}
    for module in map(importlib.import_module, lookup.zoo()):
        for variant, make in lookup.variants(module).items():
            name = f"{module.__name__}:{variant}"
            has_blocks = not name.startswith(("recipes.char_rnn", "recipes.convnet"))
            trainer = vivace.Trainer(make(), callbacks=[Brief()], activation_checkpointing=has_blocks, **FSDP, **how)
            outcomes[name] = trainer.fit()["steps"]
    note("recipes", outcomes)


def teachers():
    for kind in (algorithm_kit.PictureRecipe, algorithm_kit.TextRecipe):
        fit(kind(), kind.__name__)


if __name__ == "__main__":
    find_machine("cuda" if "on_gpus" in sys.argv else "cpu")
    for part in sys.argv[1:]:
        globals()[part]()
