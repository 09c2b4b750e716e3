"""How the settings that the user left alone follow the ones they changed. docs/recipes.md states each rule."""

import math
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import torch

from vivace import lookup, optim, settings
from vivace.algorithms import Algorithm
from vivace.duration import Timeline, is_duration, parse
from vivace.optim.build import arguments
from vivace.recipe import Builtin, Change, Recipe
from vivace.run_folder import run_record
from vivace.source import Source

ENOUGH_STEPS_AN_EPOCH = 16
MOST_FINETUNE_EPOCHS = 10
STEPS_EXPONENT = 1 / 3
OPTIMIZER_SETTINGS = ("optimizer", "lr", "lr_follows", "weight_decay", "decay_all", "momentum", "betas", "eps")


def timeline_of(source: Source, batch_size: int, duration: str, rate: Callable[[], float]) -> Timeline:
    """`rate` gives nominal samples a second. It is asked only for a run that is set in wall time."""
    timeline = Timeline(source.steps_per_epoch(batch_size), min(batch_size, len(source)), source.tokens_per_sample)
    return timeline.lasting(duration, rate() if parse(duration)[1] == "s" else 1.0)


def rounded(value: float) -> float:
    return float(f"{value:.6g}")


def is_decoupled(kind: type) -> bool:
    return issubclass(kind, optim.SGDW | optim.DecoupledAdamW)


class Rules:
    """Holds a recipe while the rules change it, and the list of what they changed."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.changes: list[Change] = []
        self.inherited: list[str] = []  # surgery that the pretrained weights already have
        flat, origin = settings.flatten(recipe), recipe.origin
        # A recipe with no origin has no pinned case to measure against: all of it is the user's.
        self.pinned = dict(origin.pinned if origin else flat)
        for prefix, part in settings.parts(recipe).items():
            if part.name not in (self.pinned["schedule"], *self.pinned["algorithms"]):
                self.pinned |= settings.plain(type(part)(), f"{prefix}.")
        self.chosen = {name for name in flat if flat[name] != self.pinned.get(name)} | set(
            origin.given if origin else flat
        )

    def change(self, setting: str, value: Any, reason: str) -> None:
        before = settings.flatten(self.recipe)
        if setting in before and setting not in self.chosen:
            self.recipe = settings.assign(self.recipe, {setting: value})
            if (value := settings.flatten(self.recipe)[setting]) != before[setting]:
                self.changes = [*(c for c in self.changes if c.setting != setting), Change(setting, value, reason)]

    def before_data(self, source: str | Builtin | None) -> None:
        builtin = source if isinstance(source, Builtin) else None
        origin = self.recipe.origin
        recorded = bool(origin and origin.recorded)
        if self.recipe.pretrained and (earlier := run_record(self.recipe.pretrained)):
            self.inherit_surgery(earlier["settings"])
        if self.recipe.pretrained and not self.pinned["pretrained"]:
            self.spare_pretrained_weights()
            self.fine_tune_as_baseline()
        if builtin and (not recorded or builtin is Builtin.SMOKE):
            for setting, value in self.recipe.shrink(builtin).items():
                self.change(setting, value, f"{builtin} run")
                self.chosen.add(setting)
        if not recorded or self.chosen:
            for setting, value, reason in self.recipe.adapt(source):
                self.change(setting, value, reason)
                self.pinned[setting] = value

    def unasked(self) -> list[Algorithm]:
        """The algorithms that came with the variant, and that the user has neither added nor tuned."""
        wanted = {*self.inherited, *(setting.partition(".")[0] for setting in self.chosen)}
        return [a for a in self.recipe.algorithms if a.name in self.pinned["algorithms"] and a.name not in wanted]

    def leave_out(self, names: Collection[str], reason: str) -> None:
        if names:
            kept = [algorithm.name for algorithm in self.recipe.algorithms if algorithm.name not in names]
            self.recipe = settings.assign(self.recipe, {"algorithms": kept})
            self.changes.append(Change("remove", sorted(names), reason))

    def spare_pretrained_weights(self) -> None:
        harmful = [a.name for a in self.unasked() if a.initialises or a.name in self.recipe.finetune_leaves_out]
        self.leave_out(harmful, "the pretrained weights were not made for it; --add keeps it")

    def fine_tune_as_baseline(self) -> None:
        """Our own variants move fresh weights with Muon, at rates that would wipe out what pretrained ones know."""
        origin = self.recipe.origin
        if not origin or origin.module not in lookup.zoo() or self.pinned["optimizer"] != "muon":
            return
        if "optimizer" in self.chosen:
            return
        baseline = settings.flatten(published := lookup.find(origin.module))
        if origin.recorded:  # the baseline's settings suit its own case, not that of the earlier run
            self.recipe = replace(self.recipe, pinned_samples=published.pinned_samples)
            self.pinned["duration"] = baseline["duration"]
        for setting in (*OPTIMIZER_SETTINGS, "optimizer_options", "batch_size"):
            self.change(setting, baseline[setting], "the baseline's, for pretrained weights")
            self.pinned[setting] = baseline[setting]

    def inherit_surgery(self, earlier: dict[str, Any]) -> None:
        self.inherited = [name for name in earlier["algorithms"] if Algorithm.named(name).changes_network]
        reason, present = "the pretrained run's network has it", [a.name for a in self.recipe.algorithms]
        if missing := [name for name in self.inherited if name not in present]:
            self.recipe = settings.assign(self.recipe, {"algorithms": present + missing})
            self.changes.append(Change("add", missing, reason))
        for setting, value in earlier.items():
            if setting.partition(".")[0] in self.inherited:
                self.change(setting, value, reason)
                self.chosen.add(setting)

    def after_data(self, source: Source, rate: Callable[[], float]) -> Timeline:
        def timeline(batch_size: int) -> Timeline:
            return timeline_of(source, batch_size, self.recipe.duration, rate)

        pinned = timeline_of(source, self.pinned["batch_size"], self.pinned["duration"], rate)
        if samples := self.recipe.pinned_samples:
            size = min(samples, self.pinned["batch_size"])
            per_epoch = pinned.steps_per_epoch if samples == len(source) else samples // size
            pinned = Timeline(per_epoch, size, source.tokens_per_sample)
            pinned = pinned.lasting(
                self.pinned["duration"], rate() if parse(self.pinned["duration"])[1] == "s" else 1.0
            )
        self.lengthen(timeline(self.recipe.batch_size))
        self.fit_batch(timeline, pinned)
        final = timeline(self.recipe.batch_size)
        pinned_batch = pinned.samples_per_step if samples else self.pinned["batch_size"]
        self.fit_optimizer(final.samples_per_step / pinned_batch, final.steps / pinned.steps)
        self.keep_shares(final, pinned)
        if final.steps == 1 and not final.seconds and final.fraction(self.recipe.warmup):
            self.change("warmup", "0dur", "the only step would have a rate of zero")
        return final

    def lengthen(self, timeline: Timeline) -> None:
        """A few epochs of a small table leave a new head near chance."""
        recipe = self.recipe
        epochs = min(MOST_FINETUNE_EPOCHS, math.ceil(recipe.finetune_fewest_steps / timeline.steps_per_epoch))
        is_short = timeline.steps < min(recipe.finetune_fewest_steps, epochs * timeline.steps_per_epoch)
        if is_short and recipe.pretrained and not (recipe.origin and recipe.origin.recorded):
            self.change("duration", f"{epochs}ep", "more epochs for so little data")

    def fit_batch(self, timeline: Callable[[int], Timeline], pinned: Timeline) -> None:
        size = self.recipe.batch_size
        while size // 2 >= self.recipe.smallest_batch:
            now = timeline(size)
            enough = min(pinned.steps, self.recipe.enough_steps(size))
            short = now.steps < enough and parse(self.recipe.duration)[1] != "ba"
            if not short and now.steps_per_epoch >= min(pinned.steps_per_epoch, ENOUGH_STEPS_AN_EPOCH):
                break
            size //= 2
        if size < self.recipe.batch_size:
            size = int(timeline(size).samples_per_step)  # no more than there are
        self.change("batch_size", size, "halved until the run has enough steps")

    def switch_optimizer(self, was: type, kind: type) -> tuple[float, float, bool]:
        """The rate and decay to start from, and whether they are the new optimizer's own defaults."""
        lr, decay = self.pinned["lr"], self.pinned["weight_decay"]
        if kind is was:
            return lr, decay, False
        if not any(issubclass(kind, base) and issubclass(was, base) for base in (torch.optim.SGD, torch.optim.AdamW)):
            own = arguments(kind)
            fresh = {"lr": own.get("lr", lr), "weight_decay": own.get("weight_decay", 0.0), "optimizer_options": {}}
            for setting, value in (fresh | dict.fromkeys(("momentum", "betas", "eps"))).items():
                self.change(setting, value, f"the default of {self.recipe.optimizer}")
            return fresh["lr"], fresh["weight_decay"], True
        if is_decoupled(kind) != is_decoupled(was) and lr:
            # Coupled decay is multiplied by the rate, and in SGD it also builds up in the momentum.
            gain = lr / (1 - (self.pinned["momentum"] or 0)) if issubclass(kind, torch.optim.SGD) else lr
            decay = decay * gain if is_decoupled(kind) else decay / gain
            self.change("weight_decay", rounded(decay), f"the same decay, as {self.recipe.optimizer} counts it")
        return lr, decay, False

    def fit_optimizer(self, batch_ratio: float, steps_ratio: float) -> None:
        """Both ratios are this run's over the pinned run's."""
        recipe = self.recipe
        was, kind = optim.optimizer_class(self.pinned["optimizer"]), optim.optimizer_class(recipe.optimizer)
        lr, decay, is_fresh = self.switch_optimizer(was, kind)
        factors: dict[str, float] = {}  # of the rate, by reason
        if kind is was and recipe.lr_follows == "steps":
            factors["lower for more steps, and higher for fewer"] = steps_ratio**-STEPS_EXPONENT
        elif batch_ratio != 1 and not is_fresh:
            if issubclass(kind, torch.optim.SGD) or (kind is was and recipe.lr_follows_batch_linearly):
                factors["in proportion to the batch"] = batch_ratio
            else:
                factors["in proportion to the batch's square root"] = math.sqrt(batch_ratio)
            if is_decoupled(kind):
                self.change("weight_decay", rounded(decay * batch_ratio), "in proportion to the batch")
        if recipe.pretrained and not self.pinned["pretrained"]:
            factors[f"times {recipe.finetune_lr_factor} for pretrained weights"] = recipe.finetune_lr_factor
        if reasons := [reason for reason, factor in factors.items() if factor != 1]:
            self.change("lr", rounded(math.prod([lr, *factors.values()])), ", ".join(reasons))
        self.fit_adamw_lr()

    def fit_adamw_lr(self) -> None:
        """Muon's second rate keeps its proportion to the first."""
        options = self.recipe.optimizer_options
        if self.pinned["lr"] and options.get("adamw_lr") and "optimizer_options" not in self.chosen:
            rate = rounded(float(options["adamw_lr"]) * self.recipe.lr / self.pinned["lr"])
            self.change("optimizer_options", {**options, "adamw_lr": rate}, "adamw_lr in proportion to the rate")

    def keep_shares(self, timeline: Timeline, pinned: Timeline) -> None:
        def follow(value: str) -> str:
            share = pinned.fraction(value)
            is_timed = parse(value)[1] == "s" and not timeline.seconds
            return value if not is_timed and math.isclose(share, timeline.fraction(value)) else f"{share:.10g}dur"

        # A schedule that the user picked means what it says: its 1ep is one of their epochs.
        spared = ("duration", "schedule.") if self.recipe.schedule.name != self.pinned["schedule"] else ("duration",)
        reason = "the same share of the run"
        for setting, value in settings.flatten(self.recipe).items():
            if setting in self.chosen or setting.startswith(spared):
                continue
            if is_duration(value):
                self.change(setting, follow(value), reason)
            elif isinstance(value, list) and value and all(map(is_duration, value)):
                self.change(setting, list(map(follow, value)), reason)
