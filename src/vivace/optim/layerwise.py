"""timm's optimizers for very large batches, which scale each layer's step to the size of its weights."""

from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from vivace.errors import require

if TYPE_CHECKING:
    from timm import optim as timm_optim
else:
    timm_optim = require("timm.optim", "timm")


def adapting_matrices(group: dict[str, Any]) -> None:
    # timm would take a group without weight decay for biases, and leave its steps unscaled.
    group["always_adapt"] = group["always_adapt"] or all(p.ndim > 1 for p in group["params"])


class LARS(timm_optim.Lars):
    """You et al. 2017."""

    def __init__(
        self, params: ParamsT, lr: float = 1.0, momentum: float = 0.9, weight_decay: float = 1e-4, **options: Any
    ) -> None:
        super().__init__(params, lr=lr, momentum=momentum, weight_decay=weight_decay, **options)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        adapting_matrices(param_group)


class LARC(LARS):
    """LARS, but no layer's rate exceeds `lr`."""

    def __init__(self, params: ParamsT, lr: float = 0.1, trust_coeff: float = 0.02, **options: Any) -> None:
        super().__init__(params, lr=lr, trust_coeff=trust_coeff, **{"trust_clip": True, **options})


class LAMB(timm_optim.Lamb):
    """You et al. 2020."""

    gradient_norm: Tensor | None = None  # of all gradients, set before each step where this process has only some

    def _get_clip_grad_norm(self) -> Tensor | None:
        if self.gradient_norm is None or self.defaults["max_grad_norm"] is None:
            return super()._get_clip_grad_norm()
        return (self.gradient_norm / self.defaults["max_grad_norm"]).clamp(min=1.0)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        adapting_matrices(param_group)
