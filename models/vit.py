"""The Vision Transformer (Dosovitskiy et al. 2021) in sizes Ti, S and B, for pictures of any size.

Parameters are named as in timm. Weights in transformers' layout are renamed as they load.
"""

import math
import re
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.attention import attend

HEAD_WIDTH = 64
WIDTHS = {"tiny": 192, "small": 384, "base": 768}


def resized(positions: Tensor, rows: int, columns: int) -> Tensor:
    """Positions (1, 1 + side * side, width), stretched over another grid. The first is the class token's."""
    side = math.isqrt(positions.shape[1] - 1)
    if rows == side and columns == side:
        return positions
    grid = positions[:, 1:].unflatten(1, (side, side)).permute(0, 3, 1, 2)
    grid = F.interpolate(grid.float(), (rows, columns), mode="bicubic", antialias=True)
    return torch.cat([positions[:, :1], grid.flatten(2).mT.to(positions.dtype)], 1)


class PatchEmbedding(nn.Module):
    def __init__(self, patch_size: int, width: int) -> None:
        super().__init__()
        self.patch_size = patch_size
        self.proj = nn.Conv2d(3, width, patch_size, stride=patch_size)

    def forward(self, x: Tensor) -> Tensor:
        below, beside = -x.shape[2] % self.patch_size, -x.shape[3] % self.patch_size
        return self.proj(F.pad(x, (0, beside, 0, below)) if below or beside else x)


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, qkv_bias: bool) -> None:
        super().__init__()
        self.heads = heads
        self.qkv, self.proj = nn.Linear(width, 3 * width, bias=qkv_bias), nn.Linear(width, width)

    def forward(self, x: Tensor, first_only: bool = False) -> Tensor:
        # Split this way, the three gradients are joined in the order that qkv wants, with no second copy.
        q, k, v = (part.transpose(1, 2) for part in self.qkv(x).unflatten(2, (3, self.heads, -1)).unbind(2))
        mixed = attend(q[:, :, :1] if first_only else q, k, v)
        return self.proj(mixed.transpose(1, 2).flatten(2))


class MLP(nn.Module):
    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.act, self.dropout = nn.GELU(), nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(self.dropout(self.act(self.fc1(x))))


class Block(nn.Module):
    """The head reads the class token alone, so the last block works out no other."""

    def __init__(self, width: int, heads: int, dropout: float, norm_eps: float, qkv_bias: bool, is_last: bool) -> None:
        super().__init__()
        self.is_last = is_last
        self.norm1, self.attn = nn.LayerNorm(width, norm_eps), Attention(width, heads, qkv_bias)
        self.norm2, self.mlp = nn.LayerNorm(width, norm_eps), MLP(width, dropout)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        x = (x[:, :1] if self.is_last else x) + self.dropout(self.attn(self.norm1(x), self.is_last))
        return x + self.dropout(self.mlp(self.norm2(x)))


class ViT(nn.Module):
    """Takes normalised pictures (N, 3, H, W) and returns logits (N, num_classes).

    Positions are learnt for `image_size` and stretched for other sizes. Edges are padded to whole patches.
    """

    def __init__(
        self,
        num_classes: int = 1000,
        pretrained: str | None = None,
        width: int = 384,
        depth: int = 12,
        image_size: int = 224,
        patch_size: int = 16,
        dropout: float = 0.0,
        norm_eps: float = 1e-6,
        qkv_bias: bool = True,
    ) -> None:
        super().__init__()
        if pretrained:
            from models import weights

            config = weights.config(pretrained)
            norm_eps = config.get("layer_norm_eps", norm_eps)
        self.heads = math.gcd(width, max(1, width // HEAD_WIDTH))
        self.side = math.ceil(image_size / patch_size)
        self.patch_embed = PatchEmbedding(patch_size, width)
        self.cls_token = nn.Parameter(torch.randn(1, 1, width))
        self.pos_embed = nn.Parameter(torch.randn(1, 1 + self.side**2, width))
        self.dropout = nn.Dropout(dropout)
        self.blocks = nn.Sequential(
            *(Block(width, self.heads, dropout, norm_eps, qkv_bias, index == depth - 1) for index in range(depth))
        )
        self.norm, self.head = nn.LayerNorm(width, norm_eps), nn.Linear(width, num_classes)
        if pretrained:
            weights.load(self, self.converted(weights.read(pretrained), config), head="head")

    def forward(self, x: Tensor) -> Tensor:
        patches = self.patch_embed(x)
        x = torch.cat([self.cls_token.expand(x.shape[0], -1, -1), patches.flatten(2).mT], 1)
        x = self.blocks(self.dropout(x + resized(self.pos_embed, patches.shape[2], patches.shape[3])))
        return self.head(self.norm(x[:, 0]))

    def converted(self, state: Mapping[str, Tensor], config: Mapping[str, Any]) -> dict[str, Tensor]:
        """Pretrained weights under our names, with their positions stretched to our grid."""
        from models.weights import WeightsError

        # Neither shows in the weights' shapes.
        heads, activation = config.get("num_attention_heads", self.heads), config.get("hidden_act", "gelu")
        if (heads, activation) != (self.heads, "gelu"):
            raise WeightsError(
                f"The weights are for {heads} heads and {activation}, and this ViT has {self.heads} heads and gelu. "
                "Choose the model they were trained as."
            )
        state = from_transformers(state)
        positions = state.get("pos_embed")
        if positions is not None and math.sqrt(positions.shape[1] - 1).is_integer():
            state["pos_embed"] = resized(positions, self.side, self.side)
        return state


RENAMED = {
    r"^vit\.": "",
    r"^embeddings\.cls_token": "cls_token",
    r"^embeddings\.position_embeddings": "pos_embed",
    r"^embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"^encoder\.layer": "blocks",
    r"attention\.attention": "attn",
    r"attention\.output\.dense": "attn.proj",
    r"intermediate\.dense": "mlp.fc1",
    r"output\.dense": "mlp.fc2",
    r"layernorm_before": "norm1",
    r"layernorm_after": "norm2",
    r"^layernorm": "norm",
    r"^classifier": "head",
}


def from_transformers(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Keys that are already timm's pass unchanged. The pooler is a head that no classifier uses."""
    renamed = {}
    for key, value in state.items():
        for pattern, name in RENAMED.items():
            key = re.sub(pattern, name, key)
        if not key.startswith("pooler."):
            renamed[key] = value
    for key in [key for key in renamed if ".attn.query." in key]:
        parts = [key.replace("query", part) for part in ("query", "key", "value")]
        if all(part in renamed for part in parts):
            renamed[key.replace("query", "qkv")] = torch.cat([renamed.pop(part) for part in parts])
    return renamed


def vit_tiny_patch16(num_classes: int = 1000, pretrained: str | None = None, **options: Any) -> ViT:
    return ViT(num_classes, pretrained, **{"width": WIDTHS["tiny"], **options})


def vit_small_patch16(num_classes: int = 1000, pretrained: str | None = None, **options: Any) -> ViT:
    return ViT(num_classes, pretrained, **{"width": WIDTHS["small"], **options})


def vit_base_patch16(num_classes: int = 1000, pretrained: str | None = None, **options: Any) -> ViT:
    return ViT(num_classes, pretrained, **{"width": WIDTHS["base"], **options})
