"""BERT (Devlin et al. 2019), with a masked-language-model head or a classification head.

Between attention layers a batch is one flat list of its real tokens, so padding costs next to nothing. The last
block and the head work only on the tokens that are scored.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.attention import attend

# Layers, width and heads. Those from mini to medium are the miniatures of Turc et al. 2019.
SIZES = {
    "nano": (4, 128, 4),
    "mini": (4, 256, 4),
    "small": (4, 512, 8),
    "medium": (8, 512, 8),
    "base": (12, 768, 12),
    "large": (24, 1024, 16),
}


@dataclass(frozen=True)
class Config:
    layers: int = 12
    width: int = 768
    heads: int = 12
    hidden: int = 3072
    vocab_size: int = 30522
    context: int = 512
    segments: int = 2
    eps: float = 1e-12
    dropout: float = 0.1
    attention_dropout: float = 0.1

    @staticmethod
    def sized(size: str, **changes: Any) -> "Config":
        if size not in SIZES:
            raise ValueError(f"There is no BERT of size {size!r}. Choose from: {', '.join(SIZES)}.")
        layers, width, heads = SIZES[size]
        return replace(Config(layers, width, heads, 4 * width, context=128 if size == "nano" else 512), **changes)


class Grid(NamedTuple):
    """Where each token of the flat list lies in the padded batch."""

    rows: int
    length: int
    places: Tensor | None  # None where the list holds every position

    def pad(self, x: Tensor) -> Tensor:
        if self.places is not None:
            x = x.new_zeros(self.rows * self.length, x.shape[-1]).index_copy_(0, self.places, x)
        return x.unflatten(0, (self.rows, self.length))

    def unpad(self, x: Tensor) -> Tensor:
        return pick(x.flatten(0, 1), self.places)


def pick(x: Tensor, indices: Tensor | None) -> Tensor:
    return x if indices is None else x.index_select(0, indices)


class Attention(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.heads = config.heads
        self.qkv = nn.Linear(config.width, 3 * config.width)
        self.out = nn.Linear(config.width, config.width)
        self.dropout = nn.Dropout(config.attention_dropout)
        # Optional. Given the length, it returns (heads, length, length) to add to the scores, as ALiBi does.
        self.position_bias: nn.Module | None = None

    def forward(self, x: Tensor, grid: Grid, bias: Tensor | None = None, keep: Tensor | None = None) -> Tensor:
        q, k, v = (part.transpose(1, 2) for part in grid.pad(self.qkv(x)).unflatten(2, (3, self.heads, -1)).unbind(2))
        if self.position_bias is not None:
            bias = self.position_bias(grid.length) + (0 if bias is None else bias)
        y = attend(q, k, v, None if bias is None else bias.to(q.dtype), self.dropout.p * self.dropout.training)
        return self.out(pick(grid.unpad(y.transpose(1, 2).flatten(2)), keep))


class FeedForward(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.up = nn.Linear(config.width, config.hidden)
        self.activation = nn.GELU()
        self.down = nn.Linear(config.hidden, config.width)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.activation(self.up(x)))


class Block(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.attention, self.norm1 = Attention(config), nn.LayerNorm(config.width, config.eps)
        self.feed_forward, self.norm2 = FeedForward(config), nn.LayerNorm(config.width, config.eps)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, grid: Grid, bias: Tensor | None = None, keep: Tensor | None = None) -> Tensor:
        """Every token is attended to, but only those in `keep` come out."""
        x = self.norm1(pick(x, keep) + self.dropout(self.attention(x, grid, bias, keep)))
        return self.norm2(x + self.dropout(self.feed_forward(x)))


class Encoder(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.tokens = nn.Embedding(config.vocab_size, config.width)
        self.positions = nn.Embedding(config.context, config.width)
        self.segments = nn.Embedding(config.segments, config.width)
        self.norm = nn.LayerNorm(config.width, config.eps)
        self.dropout = nn.Dropout(config.dropout)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers))

    def forward(self, ids: Tensor, mask: Tensor | None, segments: Tensor | None, wanted: Tensor | None) -> Tensor:
        """The final states (tokens, width) where `wanted` is true, row after row; by default, everywhere."""
        rows, length = ids.shape
        places = keep = bias = None
        if mask is not None and wanted is not None:
            places = (mask.bool() | wanted).flatten().nonzero()[:, 0]
            if not torch.compiler.is_compiling() and len(places) == rows * length and mask.all():
                mask = places = None  # attention has faster kernels when nothing is masked
        grid = Grid(rows, length, places)
        if wanted is not None:
            keep = grid.unpad(wanted).nonzero()[:, 0]
        if mask is not None:
            # Finite even in fp16, so that a row of nothing but padding gives no NaN.
            bias = (mask[:, None, None, :] == 0) * -3e4

        positions = torch.arange(length, device=ids.device).expand(rows, length)
        segments = torch.zeros_like(ids) if segments is None else segments
        x = self.tokens(grid.unpad(ids)) + self.segments(grid.unpad(segments)) + self.positions(grid.unpad(positions))
        x = self.dropout(self.norm(x))
        for index, block in enumerate(self.blocks, start=1):
            x = block(x, grid, bias, keep if index == len(self.blocks) else None)
        return x


class Bert(nn.Module):
    """The masked language model. Its output layer is the token embedding."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.encoder = Encoder(config)
        self.transform = nn.Sequential(
            nn.Linear(config.width, config.width), nn.GELU(), nn.LayerNorm(config.width, config.eps)
        )
        self.output_bias = nn.Parameter(torch.zeros(config.vocab_size))
        self.apply(initialise)

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        scored: Tensor | None = None,
    ) -> Tensor:
        """Logits (N, L, vocabulary). With a boolean `scored` (N, L), just `logits[scored]`, for much less work."""
        x = self.transform(self.encoder(input_ids, attention_mask, token_type_ids, scored))
        logits = F.linear(x, self.encoder.tokens.weight, self.output_bias)
        return logits.unflatten(0, input_ids.shape) if scored is None else logits


class BertClassifier(nn.Module):
    """Logits (N, num_classes) from each row's first token. With one class, that is a regression."""

    def __init__(self, config: Config, num_classes: int) -> None:
        super().__init__()
        self.config = config
        self.encoder = Encoder(config)
        self.pooler = nn.Linear(config.width, config.width)
        self.dropout = nn.Dropout(config.dropout)
        self.classifier = nn.Linear(config.width, num_classes)
        self.apply(initialise)

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, token_type_ids: Tensor | None = None
    ) -> Tensor:
        if torch.compiler.is_exporting():  # an exported graph should have no shapes that depend on the data
            x = self.encoder(input_ids, attention_mask, token_type_ids, None).unflatten(0, input_ids.shape)[:, 0]
        else:
            first = (torch.arange(input_ids.shape[1], device=input_ids.device) == 0).expand_as(input_ids)
            x = self.encoder(input_ids, attention_mask, token_type_ids, first)
        return self.classifier(self.dropout(self.pooler(x).tanh()))


def initialise(module: nn.Module) -> None:
    if isinstance(module, nn.Linear | nn.Embedding):
        nn.init.normal_(module.weight, std=0.02)
    if isinstance(module, nn.Linear):
        nn.init.zeros_(module.bias)


def bert(
    size: str = "base", num_classes: int | None = None, pretrained: str | None = None, **changes: Any
) -> Bert | BertClassifier:
    """The masked language model or, given `num_classes`, a classifier. `changes` replace fields of the Config.

    `pretrained` is a hub name, a folder or an earlier run, and sets the size and the vocabulary.
    """
    config = replace(pretrained_config(str(pretrained)) if pretrained else Config.sized(size), **changes)
    model = Bert(config) if num_classes is None else BertClassifier(config, num_classes)
    if pretrained:
        load_pretrained(model, str(pretrained))
    return model


def bert_base(num_classes: int | None = None, pretrained: str | None = None, **changes: Any) -> Bert | BertClassifier:
    return bert("base", num_classes, pretrained, **changes)


def bert_large(num_classes: int | None = None, pretrained: str | None = None, **changes: Any) -> Bert | BertClassifier:
    return bert("large", num_classes, pretrained, **changes)


# What follows reads pretrained weights. A copy of this file that trains from scratch can do without it.

CONFIG_NAMES = {
    "num_hidden_layers": "layers",
    "hidden_size": "width",
    "num_attention_heads": "heads",
    "intermediate_size": "hidden",
    "vocab_size": "vocab_size",
    "max_position_embeddings": "context",
    "type_vocab_size": "segments",
    "layer_norm_eps": "eps",
    "hidden_dropout_prob": "dropout",
    "attention_probs_dropout_prob": "attention_dropout",
}
# Settings of transformers' BERT that this file has only one way.
FIXED = {"model_type": "bert", "hidden_act": "gelu", "position_embedding_type": "absolute", "is_decoder": False}
FIXED |= {"tie_word_embeddings": True}
RENAMES = {
    r"^bert\.": "",
    r"\.gamma$": ".weight",
    r"\.beta$": ".bias",
    r"^embeddings\.word_embeddings": "encoder.tokens",
    r"^embeddings\.position_embeddings": "encoder.positions",
    r"^embeddings\.token_type_embeddings": "encoder.segments",
    r"^embeddings\.LayerNorm": "encoder.norm",
    r"^encoder\.layer\.": "encoder.blocks.",
    r"attention\.output\.dense": "attention.out",
    r"attention\.output\.LayerNorm": "norm1",
    r"intermediate\.dense": "feed_forward.up",
    r"output\.dense": "feed_forward.down",
    r"output\.LayerNorm": "norm2",
    r"^pooler\.dense": "pooler",
    r"^cls\.predictions\.transform\.dense": "transform.0",
    r"^cls\.predictions\.transform\.LayerNorm": "transform.2",
    r"^cls\.predictions\.(decoder\.)?bias": "output_bias",
}
# The next-sentence head, a copy of the token embedding, and a constant.
UNUSED = ("cls.seq_relationship.", "cls.predictions.decoder.weight", "embeddings.position_ids")
HEADS = ("transform.", "output_bias", "pooler.", "classifier.")


def fits(theirs: Mapping[str, Any]) -> bool:
    """Whether a transformers config describes the network in this file."""
    return "hidden_size" in theirs and all(theirs.get(key, value) == value for key, value in FIXED.items())


def pretrained_config(source: str) -> Config:
    from models import weights

    record = Path(source).expanduser() / "recipe.json"
    if record.is_file() and (ours := json.loads(record.read_bytes())["data"]["info"].get("bert")):
        return Config(**ours)
    theirs = weights.config(source)
    if not fits(theirs):
        raise weights.WeightsError(
            f"{source} has no config.json that describes a plain BERT. Give a BERT, such as "
            "google-bert/bert-base-uncased, or the folder of a finished bert_c4 run."
        )
    return Config(**{ours: theirs[name] for name, ours in CONFIG_NAMES.items() if name in theirs})


def from_transformers(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A state dict under this file's names. One that has them already passes through."""
    ours = {}
    for key, value in state.items():
        for pattern, name in RENAMES.items():
            key = re.sub(pattern, name, key)
        if not key.startswith(UNUSED):
            ours[key] = value
    for key in [key for key in ours if ".self.query." in key]:
        parts = [key.replace("query", name) for name in ("query", "key", "value")]
        if all(part in ours for part in parts):
            ours[key.replace("self.query", "qkv")] = torch.cat([ours.pop(part) for part in parts])
    return ours


def load_pretrained(model: Bert | BertClassifier, source: str, new_head: bool = False) -> None:
    """The encoder must match in full. A head that the weights lack, or that has other classes, stays fresh."""
    from models import weights

    own = model.state_dict()
    state = {
        key: value
        for key, value in from_transformers(weights.read(source)).items()
        if (key in own or not key.startswith(HEADS)) and not (new_head and key.startswith("classifier."))
    }
    # A masked language model has no pooler to give. One loaded without its own head would predict nonsense.
    weights.load(model, state, head="classifier", new=("pooler.weight", "pooler.bias"))
