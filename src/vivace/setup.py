"""Everything that a run needs before it touches its folder: settled settings, data, network and task."""

import functools
import hashlib
import json
import platform
import sys
import time
from dataclasses import asdict, dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from torch import nn

from vivace import functional, settings, stopping
from vivace.build import build_model, set_training
from vivace.choices import Choices
from vivace.duration import Timeline
from vivace.errors import check
from vivace.machine import Machine
from vivace.options import Options
from vivace.probe import Probe
from vivace.recipe import Builtin, Change, Recipe
from vivace.rules import Rules
from vivace.source import Data
from vivace.task import Task
from vivace.urls import is_url, redact

LIBRARIES = ("vivace", "torch", "torchvision", "torchmetrics", "numpy", "pillow", "timm", "transformers", "tokenizers")


@dataclass(frozen=True)
class Setup:
    recipe: Recipe
    changes: list[Change]
    inherited: list[str]
    source: str | Builtin | None  # None where the caller built the data
    data: Data
    model: nn.Module
    layers_changed: dict[str, int]
    task: Task
    machine: Machine
    probe: Probe
    timeline: Timeline
    options: Options

    @property
    def name(self) -> str:
        origin = self.recipe.origin
        return f"{origin.module}:{origin.variant}" if origin else type(self.recipe).__name__

    def binding_options(self) -> dict[str, Any]:
        """The options that change this run's result. A resume must repeat them."""
        may_stop = self.recipe.patience or self.recipe.stop_at is not None
        return self.options.cooperation() | ({"eval_every": self.options.eval_every} if may_stop else {})

    def record(self, choices: Choices) -> dict[str, Any]:
        """The contents of recipe.json."""
        builtin = isinstance(self.source, Builtin)
        local = self.source and not builtin and not is_url(self.source) and Path(self.source).expanduser().exists()
        layers = {name: list(getattr(value, "shape", ())) for name, value in self.model.state_dict().items()}
        record = {
            "recipe": self.name,
            "settings": settings.flatten(self.recipe),
            "followed": [change._asdict() for change in self.changes],
            "inherited": self.inherited,
            "network": digest(layers),
            "data": {
                "source": str(Path(self.source).expanduser().resolve()) if self.source and local else self.source,
                "builtin": builtin,
                "fingerprint": self.data.fingerprint,
                "train_samples": len(self.data.train),
                "info": self.data.info,
            },
            "timeline": asdict(self.timeline),
            "choices": asdict(choices),
            "parallel": self.options.parallel if self.machine.world > 1 else None,
            "cooperation": self.binding_options(),
            "hardware": self.machine.describe(),
            "versions": {"python": platform.python_version(), **versions()},
        }
        return public(json.loads(json.dumps(record)))


def public(value: Any) -> Any:
    """With no credential left in any URL."""
    if isinstance(value, dict):
        return {key: public(item) for key, item in value.items()}
    if isinstance(value, list):
        return [public(item) for item in value]
    return redact(value) if is_url(value) else value


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def versions() -> dict[str, str]:
    return {name: found.version for name in LIBRARIES for found in metadata.distributions(name=name)}


def default_folder(setup: Setup, own_parts: bool) -> Path:
    """Named for what is trained, so that the same command finds it again."""
    origin = setup.recipe.origin
    if origin is None or own_parts:
        # Objects made in Python cannot be recognised later, so such a run resumes only where `out` says.
        return Path("runs", f"{time.strftime('%Y%m%d-%H%M%S')}-{digest(time.time_ns())[:4]}")
    identity = [settings.flatten(setup.recipe), setup.data.fingerprint, *setup.binding_options().items()]
    script = getattr(sys.modules["__main__"], "__file__", None)
    if not origin.module.startswith("recipes.") and script:
        identity.append(Path(script).read_bytes().hex())
    return Path("runs", f"{origin.module.rpartition('.')[2]}-{origin.variant}-{digest(identity)[:8]}")


def row_by_row(layer: nn.Module, inputs: tuple[torch.Tensor, ...]) -> torch.Tensor:
    return inputs[0].clone(memory_format=torch.contiguous_format)


def place(model: nn.Module, machine: Machine, options: Options) -> nn.Module:
    if options.channels_last and machine.device.type != "mps":
        functional.apply_channels_last(model)
    for layer in model.modules() if machine.device.type == "cpu" else ():
        # In NHWC order, torch's CPU kernel for this layer's gradient writes past its buffer and crashes the process.
        is_strided_1x1 = isinstance(layer, nn.Conv2d) and max(layer.kernel_size) == 1 < max(layer.stride)
        if is_strided_1x1 and layer.weight.shape[1] < 16:  # type: ignore[index]
            layer.to(memory_format=torch.contiguous_format).register_forward_pre_hook(row_by_row)
    return model.to(machine.device)


def adapt(model: nn.Module, recipe: Recipe, task: Task, machine: Machine, options: Options) -> None:
    """The changes that options make to how layers run. None renames a weight."""
    if options.sync_batch_norm and machine.world > 1:
        from vivace.parallel.batch_norm import sync_batch_norm

        sync_batch_norm(model, recipe, task)
    if options.activation_checkpointing:
        from vivace.parallel.blocks import checkpoint_activations

        checkpoint_activations(model)


def prepare(
    recipe: Recipe,
    data: Data | Path | str | None,
    model: nn.Module | None,
    task: Task | None,
    options: Options,
    machine: Machine,
) -> Setup:
    rules = Rules(recipe)
    source: str | Builtin | None = None
    if isinstance(data, Data):
        rules.before_data(Builtin.SMOKE if options.smoke else None)
    else:
        check(data != "", "--data is empty. Give a path, or leave the flag out to train on demo data.")
        named = source = (
            Builtin.SMOKE if options.smoke else data if isinstance(data, str) else str(data or "") or Builtin.DEMO
        )
        machine.first_then_rest(lambda: rules.before_data(named))
        data = machine.first_then_rest(lambda: rules.recipe.load_data(named))
    for algorithm in rules.recipe.algorithms:
        check(
            data.train.augments or not algorithm.overrides("sample"),
            f"{algorithm.name} alters pictures in the loader, which this data cannot do: --remove {algorithm.name}.",
        )

    optional = {algorithm.name: algorithm for algorithm in rules.unasked() if algorithm.initialises}
    build = functools.partial(build_model, rules.recipe, data.info, model, rules.inherited, optional=optional)
    sharded = options.is_sharded(machine.world)
    if sharded:
        from vivace.parallel import fsdp
    model, changed = fsdp.build_on_meta(build) if sharded and options.meta_init and machine.rank else build()
    machine.meet()  # downloading weights or building a large network can take long
    rules.recipe.freeze(model)
    check(any(p.requires_grad for p in model.parameters()), "The network has no trainable parameter.")
    set_training(model if sharded else place(model, machine, options))
    task = (rules.recipe.make_task(data.info) if task is None else task).to(machine.device).train()
    stopping.refuse_unreachable(rules.recipe, task)
    adapt(model, rules.recipe, task, machine, options)
    if sharded:
        probe = fsdp.shard(model, rules.recipe, task, data.train, machine, options)
    else:
        probe = Probe(model, task, data.train, machine)
    if options.activation_checkpointing:
        probe.sample_bytes *= 2  # the probe saw nothing of the block that is being run again
    idle = [name for name, each in optional.items() if changed.get(name) == 0 or not each.suits(model, probe.batch)]
    rules.leave_out(idle, "it does not suit this network")
    changed = {name: count for name, count in changed.items() if name not in idle}
    timeline = rules.after_data(data.train, probe.nominal_rate)
    found = (rules.recipe, rules.changes, rules.inherited, source, data, model, changed, task, machine)
    return Setup(*found, probe, timeline, options)
