"""Muon (Jordan et al. 2024): momentum, orthogonalised, for the hidden layers; AdamW for the rest."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw
from torch.optim.optimizer import Optimizer, ParamsT

from vivace.errors import check
from vivace.machine import Machine

NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
ELEMENTS_AT_ONCE = 1 << 24  # matrices of one shape go through together, up to this size


@functools.cache
def fastest_dtype(device: torch.device) -> torch.dtype:
    return torch.bfloat16 if Machine(device).has_bf16 else torch.float32


def orthogonalise(matrices: Tensor, steps: int = 5) -> Tensor:
    """Push the singular values of each matrix in (N, rows, columns) to about 1, keeping its singular vectors."""
    a, b, c = NEWTON_SCHULZ
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    x = x / torch.linalg.matrix_norm(x, keepdim=True).clamp(min=1e-7)
    for _ in range(steps):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if tall else x


def orthogonalise_in_blocks(matrices: Tensor, steps: int, block: int) -> Tensor:
    """Cut each matrix's shorter side into blocks first. The work falls in proportion, and the norm stays."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    if not block or x.shape[1] <= block or x.shape[1] % block:
        return orthogonalise(matrices, steps)
    x = orthogonalise(x.reshape(-1, block, x.shape[2]), steps).view(x.shape)
    return x.mT if tall else x


def is_matrix(p: Tensor) -> bool:
    return p.ndim > 1 and 1 < len(p) < p.numel()


def outer_parameters(model: nn.Module) -> set[Tensor]:
    """Those of the embeddings, of a first convolution and of the head, which Muon does not suit."""
    embeddings = [layer for layer in model.modules() if isinstance(layer, nn.Embedding)]
    outer: set[Tensor] = {p for layer in embeddings for p in layer.parameters()}
    kinds = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
    layers = [layer for layer in model.modules() if isinstance(layer, kinds)]
    if layers and not isinstance(layers[0], nn.Linear):
        outer.update(layers[0].parameters())
    # A last layer as wide as an embedding is a hidden one: there the head is the embedding itself.
    if layers and all(len(layers[-1].weight) != layer.embedding_dim for layer in embeddings):
        outer.update(layers[-1].parameters())
    return outer


class Muon(Optimizer):
    """A convolution counts as one row for each filter. Groups with "hidden": False go to AdamW, at `adamw_lr`.

    `Muon(Muon.groups(model))` sorts a network's parameters. `renormalise` holds the rows' mean squared norm at 1.
    `block` orthogonalises large matrices that many rows at a time, which is cheaper.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.02,
        momentum: float = 0.95,
        weight_decay: float = 0.0,
        nesterov: bool = True,
        ns_steps: int = 5,
        renormalise: bool = False,
        fp32: bool = False,
        adamw_lr: float = 3e-3,
        betas: tuple[float, float] = (0.9, 0.95),
        eps: float = 1e-8,
        block: int = 0,
    ) -> None:
        check(min(lr, adamw_lr, weight_decay) >= 0, "its rates and its decay must not be below zero.")
        check(all(0 <= value < 1 for value in (momentum, *betas)), "momentum and betas must be from 0 to below 1.")
        check(isinstance(ns_steps, int) and 1 <= ns_steps <= 100, "ns_steps must be a whole number from 1 to 100.")
        check(isinstance(block, int) and block >= 0, "block must be a whole number, or 0 for none.")
        defaults = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay, "nesterov": nesterov}
        defaults |= {"ns_steps": ns_steps, "renormalise": renormalise, "fp32": fp32, "adamw_lr": adamw_lr}
        super().__init__(params, {**defaults, "betas": betas, "eps": eps, "block": block, "hidden": True})

    @staticmethod
    def groups(model: nn.Module, decay_all: bool = False) -> list[dict[str, Any]]:
        outer, params = outer_parameters(model), [p for p in model.parameters() if p.requires_grad]
        rest = [p for p in params if p in outer or not is_matrix(p)]
        groups: list[dict[str, Any]] = [
            {"params": [p for p in params if p not in outer and is_matrix(p)]},
            {"params": [p for p in rest if decay_all or p.ndim > 1], "hidden": False},
            {"params": [p for p in rest if not decay_all and p.ndim <= 1], "hidden": False, "weight_decay": 0.0},
        ]
        return [group for group in groups if group["params"]]

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if not param_group.get("hidden", True):
            param_group.setdefault("lr", self.defaults["adamw_lr"])
        super().add_param_group(param_group)
        check(
            not param_group["hidden"] or all(p.ndim > 1 for p in param_group["params"]),
            "Muon orthogonalises only matrices and filters. Give it Muon.groups(model), which sorts the rest out.",
        )

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        loss = torch.enable_grad()(closure)() if closure else None
        for group in self.param_groups:
            if params := [p for p in group["params"] if p.grad is not None]:
                (self.step_hidden if group["hidden"] else self.step_outer)(group, params)
        return loss

    def states(self, params: list[Any], name: str, make: Callable[[Tensor], Tensor] = torch.zeros_like) -> list[Tensor]:
        for p in params:
            if name not in self.state[p]:
                self.state[p][name] = make(p)
        return [self.state[p][name] for p in params]

    def step_outer(self, group: dict[str, Any], params: list[Any]) -> None:
        means, squares = (self.states(params, name) for name in ("exp_avg", "exp_avg_sq"))
        # torch loads this count onto the CPU, where only the CPU's fused kernel can read it.
        steps = self.states(params, "step", lambda p: torch.zeros(()))
        options = {name: group[name] for name in ("lr", "weight_decay", "eps")}
        options |= {"beta1": group["betas"][0], "beta2": group["betas"][1], "amsgrad": False, "maximize": False}
        adamw(params, [p.grad for p in params], means, squares, [], steps, fused=params[0].is_cpu or None, **options)

    def step_hidden(self, group: dict[str, Any], params: list[Any]) -> None:
        alike = defaultdict(list)
        for p in params:
            alike[p.shape].append(p)
        for shape, same in alike.items():
            count, rows = max(1, ELEMENTS_AT_ONCE // shape.numel()), shape[0]
            dtype = torch.float32 if group["fp32"] else fastest_dtype(same[0].device)
            for part in (same[start : start + count] for start in range(0, len(same), count)):
                gradients, momenta = [p.grad for p in part], self.states(part, "momentum_buffer")
                torch._foreach_lerp_(momenta, gradients, 1 - group["momentum"])
                steps = torch._foreach_lerp(gradients, momenta, group["momentum"]) if group["nesterov"] else momenta
                # The order of the columns is of no account, and this one is how channels-last filters lie.
                stacked = torch.stack([step.movedim(1, -1) for step in steps]).to(dtype)
                updates = orthogonalise_in_blocks(stacked.flatten(2), group["ns_steps"], group.get("block", 0))
                updates = updates.reshape(stacked.shape).movedim(-1, 2)
                if group["renormalise"]:
                    factors = math.sqrt(rows) / torch.stack(torch._foreach_norm(part)).clamp(min=1e-12)
                    torch._foreach_mul_(part, factors.unbind())
                if group["weight_decay"]:
                    torch._foreach_mul_(part, 1 - group["lr"] * group["weight_decay"])
                scale = math.sqrt(max(1, rows * rows / shape.numel()))
                torch._foreach_add_(part, updates.to(part[0].dtype).unbind(), alpha=-group["lr"] * scale)
