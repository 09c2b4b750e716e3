"""Tokenizing a corpus beside `datasets.map`, and generating text beside transformers.

    python benchmarks/text_speed.py FOLDER_OF_TXT_FILES

Tokenizing goes from a JSON Lines file of the folder's paragraphs to a cache on disk, with GPT-2's tokenizer already
loaded. Ours also holds out a validation split. Generating is greedy, with a cache, from the same fresh weights.
"""

import json
import os
import tempfile
import timeit
from pathlib import Path

import datasets
import torch
import tyro
from transformers import GPT2Config, GPT2LMHeadModel

from data.corpus import load_corpora
from data.tokenizer import HubTokenizer
from models.gpt2 import from_transformers, gpt2
from recipes.gpt2_openwebtext import BPE
from vivace.machine import find_machine

RESULTS = Path(__file__).parent / "results" / "text_speed.json"


def read_text(folder: Path) -> str:
    return "\n\n".join(file.read_text("utf-8") for file in sorted(folder.rglob("*.txt")))


def tokenizing(text: str, tokenizer: HubTokenizer) -> dict[str, float]:
    datasets.disable_progress_bars()
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False

    def encode(texts: list[str]) -> dict[str, list[list[int]]]:
        return {"ids": [row.ids for row in tokenizer.backend.encode_batch_fast(texts, add_special_tokens=False)]}

    with tempfile.TemporaryDirectory() as folder:
        os.environ["VIVACE_CACHE"], file = folder, Path(folder, "text.jsonl")
        file.write_text("".join(json.dumps({"text": paragraph}) + "\n" for paragraph in text.split("\n\n")))

        def theirs() -> None:
            rows = datasets.Dataset.from_json(str(file), cache_dir=folder)
            rows.map(encode, batched=True, input_columns="text", remove_columns="text", new_fingerprint="tokens")

        ours = timeit.timeit(lambda: load_corpora(str(file), tokenizer), number=1)
        again = timeit.timeit(lambda: load_corpora(str(file), tokenizer), number=1)
        peer = timeit.timeit(theirs, number=1)
        return {"vivace": round(ours, 3), "vivace, cached": round(again, 3), "datasets": round(peer, 3)}


def generating(size: str, tokens: int) -> dict[str, float]:
    ours, prompt = gpt2(size).eval(), torch.arange(1, 17)[None]
    shape = {"n_layer": ours.config.layers, "n_embd": ours.config.width, "n_head": ours.config.heads}
    shape |= {"vocab_size": ours.config.vocab_size, "n_positions": ours.config.context}
    config = GPT2Config(**shape, activation_function="gelu_pytorch_tanh", bos_token_id=None, eos_token_id=None)
    theirs = GPT2LMHeadModel(config).eval()
    ours.load_state_dict(from_transformers(theirs.state_dict()))
    calls = {
        "vivace": lambda: ours.generate(prompt, tokens, temperature=0),
        "transformers": lambda: theirs.generate(prompt, max_new_tokens=tokens, do_sample=False),
    }
    return {name: round(min(timeit.repeat(call, number=1, repeat=2)), 3) for name, call in calls.items()}


def main(folder: Path, /) -> None:
    text, tokenizer = read_text(folder), HubTokenizer(BPE)
    tokenizing(text[:100_000], tokenizer)  # warms both up
    seconds = {f"tokenize {size} million characters": tokenizing(text[: size * 10**6], tokenizer) for size in (1, 10)}
    seconds |= {f"generate {n} tokens, {size}": generating(size, n) for size, n in [("nano", 100), ("52m", 50)]}
    RESULTS.write_text(json.dumps({"hardware": find_machine("cpu").describe(), "seconds": seconds}, indent=2) + "\n")
    print(RESULTS.read_text())


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
