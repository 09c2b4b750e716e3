"""Folding each BatchNorm into the convolution before it, for a network that trains no more."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_weights, parametrize
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

# By name, since a subclass may compute anything. timm's runs its children, an activation among them, afterwards.
NORMS = {"BatchNorm1d", "BatchNorm2d", "BatchNorm3d", "FrozenBatchNorm2d", "BatchNormAct2d"}


class Wiring(TorchFunctionMode):
    """Watches a forward pass to learn what reads each convolution's output. Tracing would fail on many networks."""

    def __init__(self) -> None:
        super().__init__()
        self.made: dict[int, tuple[Tensor, Tensor]] = {}  # each output, kept so that its id stays its own, and weight
        self.reads: Counter[int] = Counter()  # of outputs and parameters

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if any(isinstance(leaf, Tensor) for leaf in tree_leaves(result)):  # asking for a shape reads no values
            given = (leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor))
            self.reads.update(id(leaf) for leaf in given if id(leaf) in self.made or isinstance(leaf, nn.Parameter))
        if func in (F.conv1d, F.conv2d, F.conv3d) and len(args) > 1:
            self.made[id(result)] = (result, args[1])
        return result


@torch.no_grad()
def fold(model: nn.Module, arguments: Sequence[Any]) -> int:
    """Alter the network in place, and return how many layers went. It runs once, on `arguments`."""
    for layer in list(model.modules()):
        for name in list(getattr(layer, "parametrizations", ())):
            parametrize.remove_parametrizations(layer, name)
    norms: dict[str, Any] = {
        name: layer
        for name, layer in model.named_modules()
        if type(layer).__name__ in NORMS and layer.running_mean is not None
        if not (layer._forward_hooks or layer._forward_pre_hooks)  # which would go with it
    }
    if not norms:
        return 0
    seen: dict[nn.Module, list[Tensor]] = defaultdict(list)
    hooks = [norm.register_forward_pre_hook(lambda layer, args: seen[layer].append(args[0])) for norm in norms.values()]
    with Wiring() as wiring:
        wiring.reads.update(map(id, tree_leaves(model(*arguments))))
    for hook in hooks:
        hook.remove()

    convs = {id(layer.weight): layer for layer in model.modules() if isinstance(layer, nn.modules.conv._ConvNd)}
    folded = 0
    for name, norm in norms.items():
        if len(seen[norm]) != 1 or id(seen[norm][0]) not in wiring.made:
            continue
        output, weight = wiring.made[id(seen[norm][0])]
        if (conv := convs.get(id(weight))) and wiring.reads[id(output)] == wiring.reads[id(weight)] == 1:
            statistics = (norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias)
            conv.weight, conv.bias = fuse_conv_bn_weights(conv.weight, conv.bias, *statistics)
            model.set_submodule(name, nn.Sequential(*norm.children()).eval())
            folded += 1
    return folded
