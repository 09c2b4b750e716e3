"""A text network, with its tokenizer, as a folder that transformers loads."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import transformers
from torch import Tensor

from data.tokenizer import HubTokenizer
from models import bert, gpt2
from recipes._serve_text import BYTE_SPECIALS, TextServer
from vivace.errors import VivaceError
from vivace.serving.server import Network

LOADERS = {
    "text-generation": "AutoModelForCausalLM",
    "fill-mask": "AutoModelForMaskedLM",
    "text-classification": "AutoModelForSequenceClassification",
}
ARGUMENTS = ("input_ids", "attention_mask", "token_type_ids")


def their_gpt2(model: gpt2.GPT2) -> Any:
    ours = asdict(model.config)
    config: dict[str, Any] = {theirs: ours[name] for theirs, name in gpt2.CONFIG_NAMES.items()}
    config |= dict.fromkeys(("embd_pdrop", "attn_pdrop"), ours["dropout"])
    config["activation_function"] = "gelu_new" if ours["stepwise_gelu"] else "gelu_pytorch_tanh"
    stock, state = transformers.GPT2LMHeadModel(transformers.GPT2Config(**config)), model.state_dict()
    for key, view in gpt2.from_transformers(stock.state_dict()).items():
        view.copy_(state[key])
    return stock


def their_bert(model: bert.Bert | bert.BertClassifier) -> Any:
    ours = asdict(model.config)
    config = transformers.BertConfig(**{theirs: ours[name] for theirs, name in bert.CONFIG_NAMES.items()})
    stock: Any
    if isinstance(model, bert.Bert):
        stock = transformers.BertForMaskedLM(config)
    else:
        config.num_labels = model.classifier.out_features
        stock = transformers.BertForSequenceClassification(config)
    state = model.state_dict()
    for key in [key for key in state if ".qkv." in key]:
        for name, part in zip(("query", "key", "value"), state[key].chunk(3), strict=True):
            state[key.replace("qkv", f"self.{name}")] = part
    for theirs, value in stock.state_dict().items():
        for key in bert.from_transformers({theirs: value}):  # alone, so that it is only renamed
            value.copy_(state[key])
    return stock


def their_tokenizer(server: TextServer) -> Any:
    if isinstance(server.tokenizer, HubTokenizer):
        made = transformers.AutoTokenizer.from_pretrained(server.tokenizer.source, trust_remote_code=False)
        made.model_max_length = server.max_length
        return made
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=server.portable_tokenizer(),
        model_max_length=server.max_length,
        model_input_names=list(ARGUMENTS[: 3 if server.is_framed else 2]),
        **{f"{role}_token": name for role, name in BYTE_SPECIALS.items()},
    )


def save_transformers(server: TextServer, model: Any, folder: Path) -> Network:
    if type(model) is gpt2.GPT2:
        stock = their_gpt2(model)
    elif type(model) in (bert.Bert, bert.BertClassifier):
        stock = their_bert(model)
    elif not isinstance(stock := getattr(model, "network", None), transformers.PreTrainedModel):
        raise VivaceError("transformers has no network like this run's. Export it with --format onnx or torch.")
    info, ids = server.info, server.tokenizer
    if "transformers" not in info or not isinstance(ids, HubTokenizer):  # or else the config came with the tokenizer
        for config in filter(None, (stock.config, getattr(stock, "generation_config", None))):
            config.pad_token_id = ids.pad
            if not server.is_framed:
                config.bos_token_id = config.eos_token_id = ids.eos
    if server.task == "text-classification":
        names = info["classes"] or ["value"]
        stock.config.id2label, stock.config.label2id = dict(enumerate(names)), {n: i for i, n in enumerate(names)}
        # Without this, a pipeline would pass a regression's value through a sigmoid.
        stock.config.problem_type = "single_label_classification" if info["classes"] else "regression"
    if "std" in info:
        # Our head works in standard units, and a hook turns them into the labels'.
        head = [layer for layer in stock.modules() if getattr(layer, "out_features", None) == 1][-1]
        head.weight.mul_(info["std"])
        head.bias.mul_(info["std"]).add_(info["mean"])
    shows_bars = transformers.logging.is_progress_bar_enabled()
    transformers.logging.disable_progress_bar()
    stock.save_pretrained(folder)
    their_tokenizer(server).save_pretrained(folder)
    loaded = getattr(transformers, LOADERS[server.task]).from_pretrained(folder)
    if shows_bars:
        transformers.logging.enable_progress_bar()
    names = ARGUMENTS[: 3 if getattr(model, "has_segments", True) else 2]

    def run(*arguments: Tensor) -> Tensor:
        return loaded(**dict(zip(names, arguments, strict=False))).logits

    return run
