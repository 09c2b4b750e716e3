"""What the two BERT recipes share: choosing the network and its tokenizer."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from vivace.errors import check, require
from vivace.recipe import Info, Recipe
from vivace.schedules import Linear, Schedule

if TYPE_CHECKING:
    from torch import nn

    from data.tokenizer import Tokenizer

BERT_BASE = "google-bert/bert-base-uncased"
# These number their positions from the one after the padding token's id.
ROBERTAS = (
    *("roberta", "roberta-prelayernorm", "xlm-roberta", "xlm-roberta-xl", "camembert", "data2vec-text"),
    *("esm", "ibert", "longformer", "luke", "xmod"),
)


@dataclass(frozen=True, kw_only=True)
class BertRecipe(Recipe):
    size: Literal["nano", "mini", "small", "medium", "base", "large"] = "base"
    """The size of a network trained from scratch. Pretrained weights bring their own."""
    transformers: str | None = None
    """Train transformers' own encoder, as the config.json of this hub name or folder describes it."""
    tokenizer: str | None = None
    """bytes, a hub name or a folder. By default the pretrained network's; else bytes for nano, and BERT's."""
    max_length: int = 128
    """The most tokens in a sample, special ones included."""
    batching: Literal["samples", "tokens"] = "samples"
    """With tokens, samples of like length go together, under a budget of the batch size times the mean length."""
    min_length: int = 1
    """Leave out training texts with fewer tokens."""
    text_column: str = "text"
    dropout: float | None = None
    """By default 0.1, or the pretrained network's."""
    attention_dropout: float | None = None
    """The dropout of attention weights, where it differs from --dropout."""
    pad_vocabulary: int = 1
    """Round the vocabulary of a network trained from scratch up to a multiple of this, which suits GPUs."""
    betas: tuple[float, float] | None = (0.9, 0.98)
    eps: float | None = 1e-6
    decay_all: bool = True
    """Decay biases and normalisation gains too."""
    schedule: Schedule = field(default_factory=Linear)
    warmup: str = "0.06dur"
    """How long the learning rate takes to rise from zero."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check(self.max_length >= 8, f"--max-length must be at least 8, not {self.max_length}.")
        check(1 <= self.pad_vocabulary <= 128, f"--pad-vocabulary must be from 1 to 128, not {self.pad_vocabulary}.")
        for rate in (self.dropout, self.attention_dropout):
            check(0 <= (rate or 0) < 1, f"A dropout rate must be from 0 to below 1, not {rate}.")

    def network(self) -> dict[str, Any]:
        """Our network's config under "bert", or transformers' under "transformers"."""
        from models import bert, weights
        from vivace.run_folder import run_record

        source = self.transformers or self.pretrained
        if not source:
            return {"bert": asdict(bert.Config.sized(self.size))}
        if record := run_record(source):
            info = record["data"]["info"]
            check("max_length" in info, f"{source} is not a run of bert_c4 or bert_glue. Give one of those.")
            check("sprint" not in info, f"{source} is a speedrun, whose network is no BERT. Give a run of `fast`.")
            return {key: info[key] for key in ("bert", "transformers") if key in info}
        config = weights.config(source)
        check(config, f"{source} has no config.json. Give a hub name, or the folder that holds it and the weights.")
        if bert.fits(config) and not self.transformers:
            return {"bert": asdict(bert.pretrained_config(source))}
        require("transformers", "text")
        from models.transformers_encoder import parsed

        parsed(config)  # refuses what is no encoder, before any text is tokenized
        return {"transformers": config}

    def describe(self, trained: Info | None) -> tuple[Tokenizer, dict[str, Any]]:
        """The tokenizer, and the info from which `build` makes the network offline."""
        from data.tokenizer import BYTES, load_tokenizer, recorded_tokenizer
        from vivace.run_folder import run_record

        if trained:
            return recorded_tokenizer(trained["tokenizer"]), dict(trained)
        network = self.network()
        own = self.pretrained or self.transformers or (BYTES if self.size == "nano" else BERT_BASE)
        tokenizer = load_tokenizer(self.tokenizer or own)
        config = network.get("bert") or network["transformers"]
        if self.pretrained:
            record = run_record(self.pretrained)
            same = not record or record["data"]["info"]["tokenizer"]["fingerprint"] == tokenizer.fingerprint
            # An embedding may be padded beyond its vocabulary, but not by this much.
            check(
                same and 0.9 * config["vocab_size"] - 128 <= tokenizer.vocab_size <= config["vocab_size"],
                f"{self.pretrained} was trained with another tokenizer than {tokenizer.source}. Leave --tokenizer out.",
            )
        else:
            config["vocab_size"] = tokenizer.vocab_size + -tokenizer.vocab_size % self.pad_vocabulary
            if "bert" in network:
                config["context"] = max(config["context"], self.max_length)
            else:
                room = context_of(network)
                config["pad_token_id"] = tokenizer.pad
                if config.get("model_type") in ROBERTAS:
                    config["max_position_embeddings"] = room + unused_positions(config)
        check(
            self.max_length <= (context := context_of(network)),
            f"This network reads at most {context} tokens, and --max-length is {self.max_length}. Lower it.",
        )
        return tokenizer, {**network, "tokenizer": tokenizer.info(), "max_length": self.max_length}

    def build(self, info: Info, outputs: int | None = None) -> nn.Module:
        """A masked language model or, with `outputs`, a classifier."""
        config = dict(info.get("bert") or info["transformers"])
        for key, value in config.items():
            if "dropout" in key and isinstance(value, int | float) and not isinstance(value, bool):
                rates = (self.attention_dropout if "attention" in key else None, self.dropout, value)
                config[key] = next(rate for rate in rates if rate is not None)
        if "transformers" in info:
            require("transformers", "text")
            from models.transformers_encoder import TransformersEncoder

            return TransformersEncoder(config, outputs)
        from models import bert

        return bert.BertClassifier(bert.Config(**config), outputs) if outputs else bert.Bert(bert.Config(**config))

    def load_pretrained(self, model: Any, info: Info) -> None:
        from models import bert, weights
        from vivace.run_folder import run_record

        assert self.pretrained
        record = run_record(self.pretrained)
        # A head that has as many classes may still have other ones.
        if record:
            new_head = record["data"]["info"].get("classes") != info.get("classes")
        else:
            new_head = list(weights.config(self.pretrained).get("id2label", {}).values()) != info.get("classes")
        if "bert" in info:
            bert.load_pretrained(model, self.pretrained, new_head)
        else:
            model.load_pretrained(self.pretrained, record and weights.read(self.pretrained), new_head)


def unused_positions(config: Info) -> int:
    if config.get("model_type") not in ROBERTAS:
        return 2 * (config.get("model_type") == "mpnet")
    return 2 if config.get("pad_token_id") is None else config["pad_token_id"] + 1


def context_of(network: Info) -> int:
    if "bert" in network:
        return network["bert"]["context"]
    return network["transformers"].get("max_position_embeddings", 512) - unused_positions(network["transformers"])
