"""The Trainer puts a run together and hands it to the loop."""

import copy
import tempfile
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch._dynamo  # noqa: F401  (the first optimizer would import it, on the run's clock)
from torch import nn

from vivace import files, process, shards
from vivace.callbacks import Callback
from vivace.choices import choose, reuse
from vivace.duration import Every
from vivace.errors import check
from vivace.loader_speed import time_loader
from vivace.loop import Loop
from vivace.machine import Machine, find_machine
from vivace.meter import Clock
from vivace.options import Options
from vivace.progress import Progress, describe_run, say
from vivace.recipe import Builtin, Recipe
from vivace.rehearsal import rehearse
from vivace.run_folder import RunFolder, open_folder
from vivace.setup import Setup, default_folder, prepare
from vivace.source import Data
from vivace.step import Stepper
from vivace.task import Task


class Trainer:
    """Trains one recipe. `data` is what --data takes, or a Data. Other keywords are the fields of Options.

    A `model` or `task` given here takes the place of the recipe's own.
    """

    model: nn.Module  # after `fit`, with the final weights; still sharded if it trained so
    folder: Path | str  # a URL is text, without its credentials

    def __init__(
        self,
        recipe: Recipe,
        data: Data | Path | str | None = None,
        *,
        model: nn.Module | None = None,
        task: Task | None = None,
        callbacks: Sequence[Callback] = (),
        **options: Any,
    ) -> None:
        self.recipe, self.options, self.callbacks = recipe, Options(**options), callbacks
        self.parts = (data, model, task)

    def fit(self) -> dict[str, Any]:
        """Train, or resume, and return the contents of result.json."""
        clock, began, options = Clock(), time.time(), self.options
        machine = find_machine(options.device)
        if options.track:
            from vivace.watching import tracking

            machine.on_first(lambda: tracking.load_trackers(options.track))
        setup = prepare(self.recipe, *self.parts, options, machine)
        choices = machine.on_first(lambda: choose(options, machine, setup.probe, setup.timeline))
        # Bad settings must show here, while there is no folder yet to hold them against a corrected command.
        stepper = Stepper(setup)
        for period in (options.eval_every, options.checkpoint_every, options.log_every or "1ba"):
            Every(period, setup.timeline, 0, 0)
        callbacks = [*([] if options.quiet else [Progress()]), *self.callbacks] if machine.rank == 0 else []

        with ExitStack() as stack:
            folder = open_folder(options.out or machine.on_first(lambda: self.pick_folder(setup, stack)))
            stack.callback(folder.release)
            self.model, self.folder = setup.model, folder.place
            record: dict[str, Any] = setup.record(choices) | {"id": uuid.uuid4().hex}
            notes = notes_on_data(setup)
            earlier = machine.on_first(lambda: folder.claim(record))
            if stepper.team.sharded or stepper.team.apart:
                require_shared(folder, machine)
            finished = machine.on_first(lambda: folder.has(folder.result) and folder.has(folder.weights))
            if earlier:
                choices, differing = machine.on_first(lambda: reuse(earlier, choices, options, machine))
                differing += ["processes"] * (earlier["hardware"]["processes"] != machine.world)
                differing += ["parallel"] * (earlier.get("parallel", record["parallel"]) != record["parallel"])
                if record["hardware"]["memory_gib"] > earlier["hardware"]["memory_gib"]:
                    earlier.pop("microbatch_limit", None)
                renewed = {"choices": asdict(choices)} | {key: record[key] for key in ("hardware", "parallel")}
                record = {"id": record["id"]} | earlier | renewed
                if differing and not finished:
                    machine.on_first(lambda: folder.write_record(record))
                    notes.append(f"This start differs in {', '.join(differing)}, so it will not be exact to the bit.")

            loop, result = Loop(setup, stepper, choices, record, folder, clock, callbacks), None
            loop.tell("on_start", folder.place, record)
            stack.callback(lambda: loop.tell("on_end", result))
            for note in notes:
                loop.tell("on_note", note)
            if finished:
                loop.tell("on_note", "This run has already finished. Give another --out to train it again.")
                with folder.fetching(folder.weights) as path:
                    shards.load_weights(setup.model, files.read_tensors(path)[0])
                result = folder.read_json(folder.result)
            else:
                stepper.configure(choices, options.compile_backend)
                clock.spent["setup"] = clock.seconds()
                if earlier:
                    loop.resume()
                if options.track and machine.rank == 0:
                    with clock.timing("setup"):
                        callbacks.append(feed := tracking.Tracking(setup, record, folder.place, stepper.step, began))
                    loop.look = None if stepper.team.sharded else feed.look  # all processes would have to join in
                with process.tuned(choices.threads, options.deterministic, setup.task.compiles):
                    result = loop.run()
            setup.model.eval().zero_grad()
            return result

    def check(self) -> dict[str, Any]:
        """Try each phase of the run, save and reload, and estimate the full run's time. Nothing is kept."""
        return self.try_out(rehearse)

    def time_loader(self) -> dict[str, Any]:
        """Measure how fast the data arrives with no network to train. Nothing is kept."""
        return self.try_out(time_loader)

    def try_out(self, trial: Callable[..., dict[str, Any]]) -> dict[str, Any]:
        options, machine = self.options, find_machine(self.options.device)
        data, model, task = self.parts
        setup = prepare(self.recipe, data, copy.deepcopy(model), task, options, machine)
        choices = machine.on_first(lambda: choose(options, machine, setup.probe, setup.timeline))
        show = say if machine.rank == 0 and not options.quiet else lambda text: None
        show("\n".join([describe_run(setup.record(choices)), *notes_on_data(setup)]))
        with process.tuned(choices.threads, options.deterministic, setup.task.compiles):
            return trial(setup, choices, options, show)

    def pick_folder(self, setup: Setup, stack: ExitStack) -> Path:
        if self.options.smoke and not (self.options.track or self.options.profile):
            return Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="vivace-smoke-")))
        _, model, task = self.parts
        return default_folder(setup, own_parts=model is not None or task is not None or setup.source is None)


def require_shared(folder: RunFolder, machine: Machine) -> None:
    check(
        not machine.largest(not folder.has(folder.record))[0],
        f"Each process saves a part of this run, and some cannot see {folder.place}. "
        "Give --out a URL, or a folder on storage that they share.",
    )


def notes_on_data(setup: Setup) -> list[str]:
    demo = ["No --data was given, so this is a brief demo on built-in samples."] * (setup.source is Builtin.DEMO)
    return [*demo, *setup.data.notes]
