"""Starting the first convolution as a whitening of the data's patches."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def first_convolution(model: nn.Module) -> nn.Conv2d | None:
    first = next((layer for layer in model.modules() if isinstance(layer, nn.Conv2d)), None)
    return first if first is not None and first.groups == 1 and first.out_channels > 1 else None


@torch.no_grad()
def whitening_filters(layer: nn.Conv2d, pictures: Tensor, eps: float = 0.01) -> Tensor:
    """Filters for the layer that give the main components of the pictures' patches, each with unit variance.

    Each comes with both signs, so that a ReLU loses nothing. There are fewer than the layer has if patches are small.
    """
    patches = F.unfold(pictures.float(), layer.kernel_size, stride=layer.kernel_size).mT.flatten(0, 1).cpu().double()
    variances, directions = torch.linalg.eigh(patches.T @ patches / len(patches))
    directions *= directions.gather(0, directions.abs().argmax(0, keepdim=True)).sign()  # the same on every machine
    filters = (directions / (variances.clamp(min=0) + eps).sqrt()).T.flip(0)[: layer.out_channels // 2]
    return torch.cat([filters, -filters]).view(-1, *layer.weight.shape[1:]).float()
