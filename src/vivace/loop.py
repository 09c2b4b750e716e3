"""The training loop: when to step, log, score, save and stop."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, nullcontext
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import nn

from vivace import checkpoint, files, memory, meter, process, shards, stopping
from vivace.callbacks import Callback
from vivace.choices import Choices
from vivace.duration import Every
from vivace.errors import Interrupted, check
from vivace.evaluation import plain, score
from vivace.loader import Work, training_work
from vivace.meter import Clock, Diverged, Meter
from vivace.recipe import Builtin
from vivace.run_folder import RunFolder
from vivace.saver import Saver
from vivace.setup import Setup
from vivace.step import Stepper
from vivace.watching.gauges import Gauges
from vivace.watching.profiler import Profiler

SAVED = ("samples", "first_step_at", "owes_eval", "stopped_early", "scores")


class Loop:
    def __init__(
        self,
        setup: Setup,
        stepper: Stepper,
        choices: Choices,
        record: dict[str, Any],
        folder: RunFolder,
        clock: Clock,
        callbacks: Sequence[Callback],
    ) -> None:
        self.setup, self.stepper, self.choices, self.options = setup, stepper, choices, setup.options
        self.record, self.folder, self.clock, self.callbacks = record, folder, clock, callbacks
        self.machine, self.timeline = setup.machine, setup.timeline
        self.writes = self.machine.rank == 0
        self.meter, self.signal = Meter(self.machine), process.StopSignal(self.options.stop_signals())
        self.saver = Saver(folder, self.machine, stepper.team, self.options.keep_checkpoints)
        self.samples = 0
        self.first_step_at: float | None = None  # on the run's clock
        self.owes_eval = False  # an evaluation was due at this step and has not been finished
        self.asked_to_stop = False
        self.stopped_early = False
        self.best: dict[str, Any] | None = None
        self.scores: list[float | None] = []  # the main one of each evaluation
        self.scored: dict[int, dict[str, Any]] = {}  # the latest evaluation, by its step
        self.look: Callable[[nn.Module, int], None] | None = None  # sees the network that was just scored

    def run(self) -> dict[str, Any]:
        self.profiler = Profiler(self.stepper, self.folder, self.clock) if self.options.profile else None
        with self.signal.listening(), closing(self.saver), closing(self.profiler) if self.profiler else nullcontext():
            with self.clock.timing("setup"):
                self.gauges = Gauges(self.stepper, self.choices)
            while work := self.train():
                self.shrink(work)
            return self.finish()

    def train(self) -> Work | None:
        """To the end of the run, or until memory runs out: then return the work that did not fit."""
        stepper, clock, options, timeline = self.stepper, self.clock, self.options, self.timeline
        seconds = self.machine.largest(clock.seconds())[0]
        self.first_step_at = seconds if self.first_step_at is None else self.first_step_at
        progress = self.progress(stepper.step, seconds)
        if progress >= 1 or self.stopped_early:
            return None
        if self.owes_eval:
            self.evaluate(progress)
            if self.stops_early(progress):
                self.save(last=True)
                return None
        log_every = options.log_every or f"{min(20, max(1, timeline.steps // 100))}ba"
        log, evaluate, save = (
            Every(period, timeline, stepper.step, seconds)
            for period in (log_every, options.eval_every, options.checkpoint_every)
        )
        self.gauges.reset(self.samples, clock.seconds())
        steps: Iterable[int] = (
            itertools.count(stepper.step) if timeline.seconds else range(stepper.step, timeline.steps)
        )
        loader = training_work(
            self.setup.data.train,
            self.setup.recipe.batch_size,
            self.setup.recipe,
            self.machine,
            self.choices.microbatch,
            options.workers,
            steps,
            lambda step: stepper.plan_at(self.progress(step, seconds)),
        )
        owes_save = False
        with closing(loader):
            while progress < 1 and not self.stopped_early:
                if self.profiler:
                    self.profiler.before_step()
                began = meter.now()
                with stepper.span("loader"):
                    work = next(loader)
                clock.spent["data"] += meter.now() - began
                logs = log.due(stepper.step + 1, seconds)
                stepper.measures_gradient = logs or stepper.step + 1 == timeline.steps
                if (losses := stepper.attempt(work, progress)) is None:
                    return work
                step = stepper.step
                self.meter.add(step, losses)
                self.samples += work.samples

                # Every process must take the same turns below, whatever its own clock and signals say.
                seconds, signal, sending = self.machine.largest(clock.seconds(), self.signal.number, self.saver.poll())
                progress = self.progress(step, seconds)
                if logs or progress >= 1:
                    self.log(progress)
                self.tell("on_step", step, progress)
                self.owes_eval = evaluate.due(step, seconds)
                if self.profiler:
                    must_end = self.owes_eval or progress >= 1 or bool(signal) or self.stops_early(progress)
                    if note := self.profiler.after_step(must_end):
                        self.tell("on_note", note)
                if self.owes_eval and progress < 1 and not signal:
                    self.evaluate(progress)
                self.stops_early(progress)
                if signal:
                    self.interrupt()
                # While one checkpoint is on its way to a store, training goes on and the next one waits.
                owes_save |= save.due(step, seconds)
                last = progress >= 1 or self.stopped_early
                if last or (owes_save and not sending):
                    self.save(last)
                    owes_save = False
        return None

    def stops_early(self, progress: float) -> bool:
        self.stopped_early = progress < 1 and bool(self.machine.largest(self.asked_to_stop)[0])
        return self.stopped_early

    def shrink(self, work: Work) -> None:
        microbatch = memory.smaller(self.choices.microbatch, work, self.setup)
        self.choices, self.stepper.microbatch = replace(self.choices, microbatch=microbatch), microbatch
        self.record = self.record | {"choices": asdict(self.choices), "microbatch_limit": microbatch}
        note = f"Out of memory in step {self.stepper.step + 1}: microbatches now hold up to {microbatch}."
        can_repeat = self.stepper.take_back()
        if can_repeat and self.writes:
            files.write_json(self.folder.record, self.record)  # a store gets it with the next checkpoint
        if not can_repeat:
            self.folder.write_record(self.record)
            raise memory.StartAgain(f"{note} Run the same command to resume from the latest checkpoint.")
        self.tell("on_note", note)

    def progress(self, step: int, seconds: float) -> float:
        budget = self.timeline.seconds
        if budget is None:
            return step / self.timeline.steps
        # Setting up comes out of the budget, but never leaves less than half of it.
        began = self.first_step_at or 0.0
        return min(1.0, (seconds - began) / max(budget - began, budget / 2)) if step else 0.0

    def tell(self, event: str, *details: Any) -> None:
        for callback in self.callbacks:
            if getattr(callback, event)(*details):
                self.asked_to_stop = True

    def row(self, progress: float) -> dict[str, Any]:
        step = self.stepper.step
        epoch = step / self.timeline.steps_per_epoch
        return {
            "step": step,
            "epoch": epoch,
            "progress": progress,
            "samples": self.samples,
            "seconds": self.clock.seconds(),
        }

    def log(self, progress: float) -> None:
        means = self.meter.means()
        row = self.row(progress)
        row |= {"train": means, **self.gauges.read(self.samples, row["seconds"])}
        if own := {name: value for each in self.callbacks for name, value in each.values_to_log().items()}:
            row["own"] = plain(own)
        if self.writes:
            self.folder.append(row)
        self.tell("on_log", row)

    def evaluate(self, progress: float) -> dict[str, Any]:
        self.meter.settle()
        setup, choices, task, before = self.setup, self.choices, self.setup.task, self.clock.spent["eval"]
        with self.stepper.evaluating() as model:
            with self.clock.timing("eval"):
                how = (choices.precision, choices.microbatch, self.options.workers, lambda: self.signal.number)
                scored = score(model, task, setup.data.val, self.machine, *how)
                if scored is not None and self.look:
                    self.look(model, self.stepper.step)
                self.machine.meet()  # or the others' clocks would count that as training
            if scored is not None:
                self.keep_if_best(scored["metrics"])
        if scored is None:
            self.interrupt()
        assert scored is not None
        self.owes_eval, self.scored = False, {self.stepper.step: scored}
        row = self.row(progress) | {"val": scored["metrics"], "eval_seconds": self.clock.spent["eval"] - before}
        if self.writes:
            self.folder.append(row)
        self.tell("on_eval", row)
        if progress < 1 and not self.stopped_early:
            self.scores.append(scored["metrics"][task.monitor])
            if reason := stopping.reason_to_stop(setup.recipe, task, self.scores):
                self.asked_to_stop = True
                self.tell("on_note", f"Stopping at step {self.stepper.step}: {reason}.")
        return scored

    def keep_if_best(self, metrics: dict[str, Any]) -> None:
        task = self.setup.task
        check(task.monitor in metrics, f"The task monitors {task.monitor}, but reports only {', '.join(metrics)}.")
        value = metrics[task.monitor]
        is_best = stopping.gain(task, value) > stopping.gain(task, self.best["value"] if self.best else None)
        if self.machine.on_first(lambda: is_best):
            self.best = {"metric": task.monitor, "value": value, "step": self.stepper.step}
            with self.clock.timing("save"):
                weights = shards.gather_weights(self.setup.model, keep=self.writes)
                self.machine.on_first(lambda: files.write_tensors(self.folder.best, weights, {"best": self.best}))

    def save(self, last: bool) -> None:
        self.meter.settle()
        with self.clock.timing("save"):
            # A finite loss can still be followed by an update that is not.
            sums = torch.stack(
                [shards.local(p).detach().sum().to(self.machine.device) for p in self.stepper.parameters]
            )
            if self.machine.largest(not sums.isfinite().all())[0]:
                raise Diverged("the weights are", self.stepper.step)
            self.saver.save(self.stepper.step, self.state_dict(), last)

    def interrupt(self) -> None:
        self.save(last=True)
        self.saver.wait()
        signal = int(self.machine.largest(self.signal.number)[0])
        step, place = self.stepper.step, self.folder.place
        raise Interrupted(f"Stopped and saved at step {step} in {place}. Run the same command to resume.", signal)

    def finish(self) -> dict[str, Any]:
        stepper, task = self.stepper, self.setup.task
        progress = self.progress(stepper.step, self.machine.largest(self.clock.seconds())[0])
        scored = dict(self.scored.get(stepper.step) or self.evaluate(progress))
        reached = stopping.has_reached(self.setup.recipe, task, scored["metrics"][task.monitor])
        with self.clock.timing("save"):
            with stepper.evaluating() as model:
                weights = shards.gather_weights(model, keep=self.writes)
                self.machine.on_first(lambda: files.write_tensors(self.folder.weights, weights, {"step": stepper.step}))
                parts = {name: shards.local(value).clone() for name, value in model.state_dict().items()}
            shards.load_weights(model, parts, cut=False)
            self.saver.wait()
        if self.choices.compile:
            self.clock.spent["compile"] += torch._dynamo.utils.calculate_time_spent().get("total_wall_time", 0.0)
        result = {
            "format": files.FORMAT,
            "metrics": scored.pop("metrics"),
            "eval_samples": scored.pop("eval_samples"),
            "steps": stepper.step,
            "samples": self.samples,
            "train_seconds": self.clock.seconds(),
            "seconds": self.clock.breakdown(),
            "peak_memory_bytes": process.peak_memory(self.machine.device),
            "smoke": self.options.smoke,
            "demo": self.setup.source is Builtin.DEMO,
            "stopped_early": self.stopped_early,
            "reached_target": reached,
            "monitor": {"metric": task.monitor, "higher_is_better": task.higher_is_better},
            "best": self.best,
            "algorithms": {name: dict(report) for name, report in stepper.reports.items()},
            **scored,
        }
        self.machine.on_first(lambda: files.write_json(self.folder.result, result))
        self.machine.on_first(lambda: self.folder.publish(self.folder.weights, self.folder.result))
        return self.machine.on_first(lambda: result)

    def state_dict(self) -> dict[str, Any]:
        loop = {name: getattr(self, name) for name in SAVED}
        means = {"totals": self.meter.totals, "counts": self.meter.counts}
        extra = {"loop": loop, "meter": means, "seconds": self.clock.breakdown(), "log_size": self.folder.log_size()}
        return self.stepper.state_dict() | extra

    def resume(self) -> None:
        """Go on from the folder's latest checkpoint, if it has one."""
        saved = checkpoint.load_latest(self.folder, self.stepper.rows_to_load(), self.machine)
        step = saved["step"] if saved else 0
        self.machine.meet()
        check(
            sum(self.machine.largest(step, -step)) == 0,
            f"The processes see different checkpoints in {self.folder.place}. Put --out on storage that they share.",
        )
        if saved:
            self.stepper.load_state_dict(saved)
            vars(self).update({name: saved["loop"][name] for name in SAVED if name in saved["loop"]})
            self.meter.totals, self.meter.counts = Counter(saved["meter"]["totals"]), Counter(saved["meter"]["counts"])
            self.clock.resume(saved["seconds"])
        if self.writes:
            self.folder.rewind_log(saved["log_size"] if saved else 0)
        self.best = self.machine.on_first(self.folder.best_so_far)
        self.tell(
            "on_note", f"Resuming from step {step}." if saved else "This run saved no checkpoint: starting at step 0."
        )
