"""Train one of our recipes' networks with Composer, and write a run folder that `vivace compare` reads.

    .venv-peers/bin/python -m benchmarks.composer_peer recipes.resnet20_cifar10 --data DIR --out RUN \
        --methods channels_last label_smoothing --duration 2ep --lr 0.2 --batch-size 64

The recipe's flags give the data, the network's size, the optimizer and the schedule. The loop, optimizers, schedulers
and methods are Composer's; the augmentation is torchvision's; GPT-2 and BERT are transformers'. Vivace only finds the
splits and scores the final weights, so that both sides are scored alike.

The peer also gets two things that Composer does not do by itself: our allocator setting, and bf16 on a CPU that has it.
Its imports are not timed.
"""

import argparse
import json
import time
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import composer
import numpy as np
import torch
import transformers
from composer import algorithms, optim
from composer.models import ComposerClassifier, HuggingFaceModel
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

import vivace
from vivace import files, lookup, process, settings
from vivace.choices import autocast, best_precision
from vivace.cli.train import parse
from vivace.evaluation import score
from vivace.loader import START_METHOD
from vivace.machine import find_machine
from vivace.rules import Rules
from vivace.tasks.causal_lm import CausalLM

METHODS = {
    "channels_last": lambda steps: algorithms.ChannelsLast(),
    "blurpool": lambda steps: algorithms.BlurPool(),
    "label_smoothing": lambda steps: algorithms.LabelSmoothing(0.08),
    "progressive_resizing": lambda steps: algorithms.ProgressiveResizing(delay_fraction=0.4),
    "ema": lambda steps: algorithms.EMA(f"{max(1, steps // 200)}ba", update_interval=f"{max(1, steps // 1000)}ba"),
    "gradient_clipping": lambda steps: algorithms.GradientClipping("norm", 1.0),
    "seq_length_warmup": lambda steps: algorithms.SeqLengthWarmup(max_seq_length=128, truncate=True),
    "gated_linear_units": lambda steps: algorithms.GatedLinearUnits(),
    "alibi": lambda steps: algorithms.Alibi(128, train_sequence_length_scaling=1.0),
}


class Pictures(Dataset):
    """What torchvision's CIFAR10 and ImageFolder do."""

    def __init__(self, recipe: Any, source: Any) -> None:
        size = recipe.train_size
        crop = transforms.RandomResizedCrop(size, (recipe.min_area, 1))
        if recipe.crop == "shift":
            crop = transforms.RandomCrop(size, padding=recipe.shift)
        steps = [
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize(recipe.mean, recipe.std),
        ]
        self.source, self.transform = source, transforms.Compose([crop, *steps])

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        item = self.source.pictures[index]
        image = Image.fromarray(item) if self.source.pictures.ndim > 1 else Image.open(item).convert("RGB")
        return self.transform(image), int(self.source.targets[index])


class Rows(Dataset):
    """Tokenized rows, a whole batch at a time, as transformers' models take them."""

    def __init__(self, source: vivace.Source) -> None:
        self.source, self.rng = source, np.random.default_rng(torch.initial_seed())

    def __len__(self) -> int:
        return len(self.source)

    def __getitems__(self, indices: list[int]) -> dict[str, Tensor]:
        batch = self.source.fetch(vivace.Request(np.array(indices), self.source.plan, True, self.rng.integers(1 << 30)))
        if "mask" not in batch:
            return dict.fromkeys(("input_ids", "labels"), batch["inputs"][:, :-1].long().contiguous())
        masks = {} if batch["mask"].all() else {"attention_mask": batch["mask"]}
        return {"input_ids": batch["inputs"], "labels": batch["targets"], **masks}


class AsOurs(nn.Module):
    """A model of transformers, called as our tasks call one."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: Tensor, mask: Tensor | None = None, scored: Tensor | None = None) -> Tensor:
        logits = self.model(ids, attention_mask=mask).logits
        return logits if scored is None else logits[scored]


def language_model(recipe: Any, info: dict[str, Any], alibi: bool) -> nn.Module:
    attention = {"attn_implementation": "eager" if alibi else "sdpa"}  # Composer's ALiBi patches the eager kind
    if ours := info.get("gpt2"):
        sizes = (ours[name] for name in ("vocab_size", "context", "width", "layers", "heads"))
        names = ("vocab_size", "n_positions", "n_embd", "n_layer", "n_head")
        rest = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), ours["dropout"])
        rest |= {"activation_function": "gelu_pytorch_tanh", "use_cache": False, **attention}
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(**dict(zip(names, sizes, strict=True)), **rest))
    from models.bert import CONFIG_NAMES

    ours = info["bert"] | dict.fromkeys(("dropout", "attention_dropout"), recipe.dropout or 0.0)
    config = {theirs: ours[name] for theirs, name in CONFIG_NAMES.items()} | attention
    return transformers.BertForMaskedLM(transformers.BertConfig(**config, pad_token_id=info["tokenizer"]["pad"]))


def train(
    recipe: Any, data: vivace.Data, methods: list[str], steps: int, options: dict[str, Any], **more: Any
) -> nn.Module:
    machine, is_text = find_machine(options.get("device")), "tokenizer" in data.info
    on_gpu, precision = machine.device.type == "cuda", options.get("precision") or best_precision(machine)
    composer.utils.reproducibility.seed_all(recipe.seed)
    if is_text:
        network = language_model(recipe, data.info, "alibi" in methods)
        model = HuggingFaceModel(network, shift_labels=False)
        optimizer = torch.optim.AdamW(
            model.parameters(), recipe.lr, recipe.betas, recipe.eps, recipe.weight_decay, fused=True
        )
    else:
        network = recipe.make_model(data.info)
        criterion = {"ce": composer.loss.soft_cross_entropy, "bce": composer.loss.binary_cross_entropy_with_logits}
        model = ComposerClassifier(network, len(data.info["classes"]), loss_fn=criterion[recipe.loss])
        model.train_metrics = nn.ModuleDict()  # none, which is fastest
        optimizer = optim.DecoupledSGDW(model.parameters(), recipe.lr, recipe.momentum, 0, recipe.weight_decay)
    if precision == "bf16" and not on_gpu:
        model.forward = autocast(machine.device, precision)(model.forward)
    samples = Rows(data.train) if is_text else Pictures(recipe, data.train)
    loading = {"num_workers": options.get("workers", 0), "pin_memory": on_gpu, "drop_last": True}
    loading["multiprocessing_context"] = START_METHOD if loading["num_workers"] else None
    is_linear = recipe.schedule.name == "linear"
    decay = optim.LinearWithWarmupScheduler if is_linear else optim.CosineAnnealingWithWarmupScheduler
    trainer = composer.Trainer(
        model=model,
        train_dataloader=DataLoader(samples, recipe.batch_size, True, collate_fn=dict if is_text else None, **loading),
        max_duration=f"{steps}ba",
        optimizers=optimizer,
        schedulers=decay(recipe.warmup),
        algorithms=[METHODS[name](steps) for name in methods],
        precision="amp_bf16" if on_gpu else "fp32",
        progress_bar=False,
        seed=recipe.seed,
        **more,
    )
    trainer.fit()
    for method in trainer.state.algorithms:
        if isinstance(method, algorithms.EMA):
            method.get_ema_model(model)
    return AsOurs(network) if is_text else network


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("recipe")
    parser.add_argument("--methods", nargs="*", action="extend", default=[], choices=METHODS)
    args, flags = parser.parse_known_args()
    command = parse(lookup.module_named(args.recipe), flags)
    out, machine = Path(command.options["out"]), find_machine(command.options.get("device"))
    out.mkdir(parents=True, exist_ok=True)

    with process.tuned(torch.get_num_threads(), same_shapes=True):
        began, rules = time.perf_counter(), Rules(replace(command.recipe, algorithms=()))
        rules.before_data(command.data)
        data = rules.recipe.load_data(command.data)
        steps, recipe = rules.after_data(data.train, float).steps, rules.recipe
        set_up = time.perf_counter()
        network = train(recipe, data, args.methods, steps, command.options)
        trained = time.perf_counter()
        torch.save(network.state_dict(), out / "weights.pt")
        ended = time.perf_counter()
        task = CausalLM() if "gpt2" in data.info else recipe.make_task(data.info)
        scored = score(network, task.to(machine.device), data.val, machine, best_precision(machine), 64)
    (out / "weights.pt").unlink()
    record = {
        "recipe": "Composer",
        "settings": settings.flatten(recipe) | {"algorithms": args.methods},
        "followed": [change._asdict() for change in rules.changes],
        "data": {"source": command.data, "builtin": False, "fingerprint": data.fingerprint, "info": data.info},
        "hardware": machine.describe(),
        "versions": {name: version(name) for name in ("mosaicml", "torch", "torchvision", "transformers")},
    }
    files.write_json(out / "recipe.json", json.loads(json.dumps(record)))
    spent = {"setup": set_up - began, "compute": trained - set_up, "save": ended - trained}
    result = {
        **scored,
        "steps": steps,
        "samples": steps * recipe.batch_size,
        "train_seconds": ended - began,
        "seconds": spent | {"eval": time.perf_counter() - ended},
        "peak_memory_bytes": process.peak_memory(machine.device),
        "monitor": {"metric": task.monitor, "higher_is_better": task.higher_is_better},
    }
    files.write_json(out / "result.json", result)


if __name__ == "__main__":
    main()
