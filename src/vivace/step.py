"""One optimizer step, and the state that it changes. Nothing here waits for the device."""

import copy
import functools
import gc
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from vivace import functional, memory, optim, randomness, shards, winograd
from vivace.algorithms import Algorithm, Context, Plan
from vivace.algorithms.tokens import full_plan
from vivace.build import set_training
from vivace.checkpoint import Keys, Wanted, laid_out_like
from vivace.choices import Choices, autocast
from vivace.duration import Timeline
from vivace.errors import VivaceError, check
from vivace.loader import Work, calibration_batches, input_size
from vivace.parallel.team import form_team
from vivace.setup import Setup
from vivace.source import Batch
from vivace.task import Loss

MOST_FIXED_GRAPHS = 4  # each may have two sizes of microbatch, and torch stops compiling at eight


class Stepper:
    # Names a part of the step. A profiler puts its own here.
    span: Callable[[str], AbstractContextManager[object]] = nullcontext
    # For the log, which sets them back.
    inputs_seen: torch.Tensor | int = 0
    has_skipped_layers = False
    gradient_norm: torch.Tensor | None = None
    measures_gradient = False

    def __init__(self, setup: Setup) -> None:
        recipe = self.recipe = setup.recipe
        self.setup, self.full_plan = setup, full_plan(setup)
        self.model, self.task, self.source = setup.model, setup.task, setup.data.train
        self.machine, self.device, self.loss = setup.machine, setup.machine.device, setup.task.loss
        self.timeline: Timeline = setup.timeline
        self.count_per_sample = setup.probe.count_per_sample
        self.warmup = self.timeline.fraction(recipe.warmup)
        check(self.warmup <= 1, f"--warmup {recipe.warmup} is longer than the run ({recipe.duration}). Shorten it.")
        recipe.schedule.multiplier(1.0, self.warmup, self.timeline)  # finds a unit that this run cannot count
        self.hooks = {
            hook: [algorithm for algorithm in recipe.algorithms if algorithm.overrides(hook)]
            for hook in ("plan", "before_step", "rate", "batch", "loss", "gradients", "after_step")
        }
        self.writes_inputs = any(algorithm.writes_inputs for algorithm in recipe.algorithms)

        options = {name: getattr(recipe, name) for name in ("lr", "momentum", "betas", "eps")}
        options |= {"weight_decay": recipe.weight_decay, **recipe.optimizer_options}
        factors = recipe.lr_factors(self.model)
        optimizer = optim.make_optimizer(recipe.optimizer, self.model, recipe.decay_all, factors, **options)
        self.parameters = [p for group in optimizer.param_groups for p in group["params"]]
        self.team = form_team(setup)
        self.optimizer = self.team.optimizer(optimizer)
        self.peak_rates = [group["lr"] for group in self.optimizer.param_groups]

        self.states: dict[str, dict[str, torch.Tensor]] = {algorithm.name: {} for algorithm in recipe.algorithms}
        self.caches: dict[str, dict[str, Any]] = {algorithm.name: {} for algorithm in recipe.algorithms}
        self.reports: dict[str, Counter[str]] = {algorithm.name: Counter() for algorithm in recipe.algorithms}
        for name, count in setup.layers_changed.items():
            self.reports[name]["layers changed"] = count
        self.step, self.progress, self.plan = 0, 0.0, self.plan_at(0.0)
        for algorithm in recipe.algorithms:
            algorithm.start(self.context(algorithm))
            self.team.after_forward()
        self.try_hooks()

    @torch.no_grad()
    def try_hooks(self) -> None:
        """Pass two samples through each phase of the batch and loss hooks, so that none fails late in the run."""
        hooked, probe = [*self.hooks["batch"], *self.hooks["loss"]], self.setup.probe
        steps = {step for algorithm in hooked for step in (0, *algorithm.phases(self.timeline))}
        states = {algorithm.name: copy.deepcopy(self.states[algorithm.name]) for algorithm in hooked}
        for self.step in sorted(steps, reverse=True):  # ending at step 0
            self.progress = self.step / self.timeline.steps
            self.plan = self.plan_at(self.progress)
            try:
                with probe.leaving_no_trace():
                    self.forward(self.model, self.own_inputs(probe.batch, probe.batch), 0, reporting=False)
            except (RuntimeError, AssertionError, KeyError) as error:
                names = ", ".join(dict.fromkeys(algorithm.name for algorithm in hooked))
                raise VivaceError(f"This network and data do not work with {names}: {error!r}") from error
        self.states |= states
        self.team.after_forward()

    def configure(self, choices: Choices, compile_backend: str) -> None:
        """Call once before stepping. The wrappers serve the forward pass only: all else sees the plain model."""
        self.precision, self.microbatch = choices.precision, choices.microbatch
        self.scaler = torch.amp.GradScaler(self.device.type) if choices.precision == "fp16" else None
        suits = self.device.type == "cuda" and compile_backend == "inductor" and not self.team.sharded
        self.graphs = choices.compile and suits and self.setup.options.cuda_graphs
        # A graph for each of many shapes would fill the GPU.
        how: Any = {"triton.cudagraphs": True, "triton.cudagraph_skip_dynamic_graphs": True} if self.graphs else None
        self.compiled: Any = self.model
        if choices.compile:
            dynamic = False if self.has_few_sizes() else None
            self.compiled = torch.compile(self.model, backend=compile_backend, dynamic=dynamic, options=how)
        if choices.compile and suits and self.task.compiles_loss:
            self.loss = torch.compile(self.task.loss)
        self.runner = self.team.wrap(self.compiled)
        wide = winograd.candidates(self.model, self.device, choices.precision, choices.compile)
        self.wide_layers = wide if self.setup.options.winograd and self.setup.options.channels_last else []
        self.expect_to_undo()

    def has_few_sizes(self) -> bool:
        """Then each gets a graph of its own. torch would compile one for any size, which no CUDA graph replays."""
        plans = {self.plan_at(percent / 100) for percent in range(100)}
        return len({plan.size for plan in plans}) > 1 and len(plans) <= MOST_FIXED_GRAPHS

    def expect_to_undo(self) -> None:
        early = {each.name for hook in ("before_step", "batch", "loss", "gradients") for each in self.hooks[hook]}
        self.undo = memory.Undo(self.model, [kind[name] for name in early for kind in (self.states, self.reports)])

    def attempt(self, work: Work, progress: float) -> list[Loss] | None:
        """Take the step. If memory runs out, return None."""
        self.undo.mark()
        self.has_updated = False
        try:
            return self(work, progress)
        except Exception as error:
            if not memory.ran_out(error):
                raise
        return None

    def take_back(self) -> bool:
        """Undo the attempt that ran out of memory, if that can be done."""
        if self.has_updated or not memory.all_ran_out_together(self.machine, self.team.groups(), self.step):
            return False
        self.undo.restore()
        self.runner = None
        self.model.zero_grad()
        gc.collect()  # frees the failed pass, and takes the old wrapper's hooks off the weights
        if self.device.type == "cuda":
            torch.cuda.empty_cache()
        self.runner = self.team.wrap(self.compiled, again=True)
        return True

    def plan_at(self, progress: float) -> Plan:
        plan = self.full_plan
        for algorithm in self.hooks["plan"]:
            plan = algorithm.plan(plan, progress, self.timeline)
        return plan

    def context(self, algorithm: Algorithm, piece: int = 0, reporting: bool = True) -> Context:
        name = algorithm.name
        shared = (self.step, self.progress, self.plan, self.timeline, self.model, self.task, self.setup)
        report = self.reports[name] if reporting else self.reports[name].copy()
        return Context(*shared, self.states[name], self.caches[name], report, (self.recipe.seed, name, piece))

    def call(self, algorithm: Algorithm, hook: str, *arguments: Any) -> Any:
        with self.span(f"algorithm {algorithm.name}"):
            return getattr(algorithm, hook)(*arguments)

    def __call__(self, work: Work, progress: float) -> list[Loss]:
        """Update the weights, and return the loss of each microbatch."""
        self.progress, self.plan = progress, work.plan
        multiplier = self.recipe.schedule.multiplier(progress, self.warmup, self.timeline)
        if work.plan.depth < 1 or work.plan.frozen:
            self.has_skipped_layers = True
        for algorithm in self.hooks["before_step"]:
            self.call(algorithm, "before_step", self.context(algorithm))
        for algorithm in self.hooks["rate"]:
            multiplier = algorithm.rate(multiplier, self.context(algorithm))
        for group, peak in zip(self.optimizer.param_groups, self.peak_rates, strict=True):
            group["lr"] = peak * multiplier

        losses = (
            self.update(work) if work.plan.updates == 1 else [x for part in work.parts() for x in self.update(part)]
        )
        for algorithm in self.hooks["after_step"]:
            self.call(algorithm, "after_step", self.context(algorithm))
        self.team.after_step(self.step)
        self.step += 1
        return losses

    def update(self, work: Work) -> list[Loss]:
        passes: list[list[Loss]] = []
        compute = functools.partial(self.gradients, work, passes)
        for algorithm in self.hooks["gradients"]:
            compute = functools.partial(self.call, algorithm, "gradients", compute, self.context(algorithm))
        with winograd.used_by(self.wide_layers) if self.wide_layers else nullcontext():
            compute()
        self.has_updated = True
        with self.span("optimizer"):
            if self.scaler:
                if self.hooks["gradients"]:
                    self.multiply_gradients(self.loss_scale())
                self.scaler.step(self.optimizer)
                self.scaler.update()
            else:
                self.optimizer.step()
        return passes[0]

    def gradients(self, work: Work, passes: list[list[Loss]]) -> None:
        """Set each `.grad` to the gradient of the mean loss over the whole global batch."""
        for parameter in self.parameters:
            parameter.grad = None
        world, last = self.machine.world, len(work.batches) - 1
        whole, shared = world == 1 and last == 0, self.team.shares_gradients(self.step)
        # In parts, the true count is known only at the end. Until then a guess keeps the gradients in range.
        guess = work.samples * self.count_per_sample / world
        losses = []
        for index, batch in enumerate(work.batches):
            with self.team.microbatch(self.runner, shared and index == last):
                if self.graphs:
                    self.release_graphs(index)
                piece = work.first + index
                randomness.seed_torch(randomness.derive(self.recipe.seed, "forward", self.step, piece), self.device)
                with self.span("loader"):
                    finished = self.own_inputs(self.source.finish(dict(batch)), batch)
                # Cached, the casts of gathered weights would outlive them.
                with self.span("forward"), autocast(self.device, self.precision, cache=not self.team.sharded):
                    loss = self.forward(self.runner, finished, piece, reporting=not passes)
                if work.idle:
                    loss = Loss(loss.total * 0, 0, dict.fromkeys(loss.logged, (loss.total * 0, 0)))
                mean = loss.total / (loss.samples + (loss.samples == 0) if whole else guess)
                with self.span("backward"):
                    (self.scaler.scale(mean) if self.scaler else mean).backward()
            losses.append(detached(loss, copy=self.graphs))
        self.team.after_backward()
        passes.append(losses)
        if not whole:
            count: Any = sum((loss.samples for loss in losses), torch.zeros((), device=self.device))
            count = self.machine.sum(count) if shared else count
            self.multiply_gradients(guess * (world if shared else 1) / (count + (count == 0)))
        if self.measures_gradient and len(passes) == 1:  # before any clipping
            found = [p.grad.coalesce().values() if p.grad.is_sparse else p.grad for p in self.with_gradients()]
            norm = shards.total_norm(found)
            self.gradient_norm = norm / self.loss_scale() if self.scaler else norm
        if self.scaler and self.hooks["gradients"]:
            gradients = self.multiply_gradients(1 / self.loss_scale())
            # Turns infinity into NaN, which no clipping can hide from the scaler.
            torch._foreach_add_(gradients, gradients, alpha=0)

    def release_graphs(self, index: int) -> None:
        """A CUDA graph writes to the same memory at each replay, and a first gradient is that memory."""
        for parameter in self.parameters if index else ():
            if parameter.grad is not None and (index == 1 or self.team.skips):
                parameter.grad = parameter.grad.clone()
        torch.compiler.cudagraph_mark_step_begin()

    def own_inputs(self, batch: Batch, fetched: Batch) -> Batch:
        """What was fetched may be a view of the data set, or be needed for a second pass."""
        inputs = batch.get("inputs") if self.writes_inputs else None
        if isinstance(inputs, torch.Tensor):
            others = (value for value in fetched.values() if isinstance(value, torch.Tensor))
            if inputs.untyped_storage().data_ptr() in {value.untyped_storage().data_ptr() for value in others}:
                return batch | {"inputs": inputs.clone()}
        return batch

    def forward(self, model: nn.Module, batch: Batch, piece: int, reporting: bool) -> Loss:
        for algorithm in self.hooks["batch"]:
            batch = self.call(algorithm, "batch", batch, self.context(algorithm, piece, reporting))
        self.inputs_seen += input_size(batch) * reporting
        outputs = self.task.forward(model, batch)
        loss = self.loss(outputs, batch)
        for algorithm in self.hooks["loss"]:
            loss = self.call(algorithm, "loss", loss, outputs, batch, self.context(algorithm, piece, reporting))
        return loss

    def loss_scale(self) -> torch.Tensor:
        assert self.scaler
        return self.scaler.scale(torch.ones((), device=self.device))

    def with_gradients(self) -> list[Any]:
        return [p for p in self.parameters if p.grad is not None]

    def multiply_gradients(self, factor: torch.Tensor) -> list[torch.Tensor]:
        gradients = [shards.local(p.grad) for p in self.with_gradients()]
        # With CPU offload, the gradients are not where the factor is.
        torch._foreach_mul_(gradients, factor.cpu() if self.setup.options.cpu_offload else factor)
        return gradients

    def share_buffers(self) -> None:
        """Give every process the first one's BatchNorm statistics, which are the ones that get saved."""
        if self.machine.world > 1:
            for buffer in self.model.buffers():
                torch.distributed.broadcast(first := buffer.contiguous(), 0)
                buffer.copy_(first)

    @contextmanager
    def evaluating(self) -> Iterator[nn.Module]:
        """Within this, the model holds the weights to score and to publish."""
        with ExitStack() as stack:
            # An optimizer may average the weights too.
            stale = [stack.enter_context(getattr(self.optimizer, "evaluating", nullcontext)())]
            stale += [stack.enter_context(each.evaluating(self.context(each))) for each in self.recipe.algorithms]
            stack.enter_context(self.team.evaluating())
            if any(stale):
                stack.enter_context(functional.keeping_buffers(self.model))
                randomness.seed_torch(randomness.derive(self.recipe.seed, "calibration"), self.device)
                batches = calibration_batches(self.source, self.recipe, self.machine, self.microbatch)
                with autocast(self.device, self.precision):
                    functional.recalibrate_batch_norm(self.model, batches, functools.partial(self.task, self.model))
                self.team.after_forward()
            self.share_buffers()
            yield self.model
        set_training(self.model)
        self.task.train()

    def state_dict(self) -> dict[str, Any]:
        return {
            "step": self.step,
            "progress": self.progress,
            "model": self.model.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "scaler": self.scaler.state_dict() if self.scaler else None,
            "algorithms": self.states,
            "reports": self.reports,
        }

    def rows_to_load(self) -> Wanted:
        """Which part of each saved tensor is this process's."""
        own: dict[str, Any] = {"model": self.model.state_dict(), **self.states}

        def wanted(keys: Keys, shape: torch.Size) -> Any:
            if keys[:2] == ("optimizer", "state") and self.team.sharded:
                return self.optimizer.rows_to_load(keys[2], shape)
            return shards.rows(own.get(keys[-2], {}).get(keys[-1])) if keys[0] in ("model", "algorithms") else ...

        return wanted

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Takes what `checkpoint.load` gives for `rows_to_load`."""
        self.step, self.progress = saved["step"], saved["progress"]
        self.plan = self.plan_at(self.progress)
        shards.load_weights(self.model, saved["model"], cut=False)
        self.optimizer.load_state_dict(saved["optimizer"])
        for parameter, state in self.optimizer.state.items():
            state.update({key: laid_out_like(value, parameter) for key, value in state.items()})
        if self.scaler and saved["scaler"]:
            self.scaler.load_state_dict(saved["scaler"])
        for name, state in self.states.items():
            for key, value in saved["algorithms"][name].items():
                if shards.is_sharded(state.get(key)):
                    shards.local(state[key]).copy_(value)
                else:
                    state[key] = laid_out_like(value.to(self.device), state.get(key, value))
            self.reports[name] = Counter(saved["reports"][name])
        self.expect_to_undo()


def detached(loss: Loss, copy: bool) -> Loss:
    """Free of the graph. With `copy`, free of the memory of a CUDA graph too."""

    def free(value: Any) -> Any:
        return (value.detach().clone() if copy else value.detach()) if isinstance(value, torch.Tensor) else value

    logged = {name: (free(total), free(count)) for name, (total, count) in loss.logged.items()}
    return Loss(free(loss.total), free(loss.samples) if copy else loss.samples, logged)
