"""BERT, or any transformers encoder, fine-tuned on a GLUE task or on your own labelled texts.

    python -m recipes.bert_glue --data glue/MRPC
    python -m recipes.bert_glue --data glue --task all --pretrained runs/my-bert --out runs/glue
    python -m recipes.bert_glue --data reviews.csv

Each GLUE task brings its published learning rate, batch size and duration.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

import vivace
from recipes._bert import BERT_BASE, BertRecipe, context_of
from vivace.errors import VivaceError, check
from vivace.recipe import Builtin, Change, Info, variant

if TYPE_CHECKING:
    from torch import nn

    from data.table_splits import Splits
    from vivace.serving.server import Server
    from vivace.source import Data
    from vivace.task import Task

# The published weight decay is decoupled from the rate. Here it is as torch's AdamW counts it.
PUBLISHED: dict[str, dict[str, Any]] = {
    "cola": {"lr": 5e-5, "batch_size": 32, "duration": "10ep"},
    "sst2": {"lr": 3e-5, "batch_size": 16, "duration": "3ep"},
    "mrpc": {"lr": 8e-5, "batch_size": 32, "duration": "10ep"},
    "stsb": {"lr": 3e-5, "batch_size": 32, "duration": "10ep"},
    "qqp": {"lr": 3e-5, "batch_size": 16, "duration": "5ep"},
    "mnli": {"lr": 5e-5, "batch_size": 48, "duration": "3ep"},
    "qnli": {"lr": 1e-5, "batch_size": 16, "duration": "10ep"},
    "rte": {"lr": 1e-5, "batch_size": 16, "duration": "3ep", "weight_decay": 1.0},
}
SCRATCH_LR = 1e-4  # at BERT-base's width


@dataclass(frozen=True, kw_only=True)
class BertGlue(BertRecipe):
    task: Literal["cola", "sst2", "mrpc", "stsb", "qqp", "mnli", "qnli", "rte", "all"] | None = None
    """The GLUE task; all runs each in turn and reports their average. By default, the one that --data is named for."""
    pair_column: str | None = None
    """The column with each sample's second text."""
    label_column: str = "label"
    target: Literal["auto", "classes", "number"] = "auto"
    """What a table's labels are. By default, fractions are numbers to predict, and the rest are classes."""
    long_texts: Literal["truncate", "drop"] = "truncate"
    """What becomes of a training sample over --max-length. Validation always truncates."""

    finetune_fewest_steps = 200

    def glue_task(self, source: str | Builtin | None) -> str | None:
        from data import glue

        if isinstance(source, Builtin):
            return None
        check(self.task != "all", "One run trains one task. For all of them: python -m recipes.bert_glue --task all.")
        if self.task or source is None or (self.text_column, self.label_column) != ("text", "label"):
            return self.task
        task = glue.task_of(source)
        if not task and (found := glue.tasks_in(source)) and (source == glue.HUB or not glue.is_hub_name(source)):
            raise VivaceError(f"{source} holds GLUE tasks. Choose with --task: {', '.join(found)} or all.")
        return task

    def adapt(self, source: str | Builtin | None) -> Iterable[Change]:
        given = self.origin.given if self.origin else frozenset()
        recipe = self
        another = self.size != "base" or self.transformers not in (None, BERT_BASE)
        if another and self.pretrained == BERT_BASE and "pretrained" not in given:
            recipe = replace(self, pretrained=self.transformers)
            yield Change("pretrained", self.transformers, "another network was asked for")

        task = self.glue_task(source)
        published = PUBLISHED.get(task or "", {})
        for setting, value in published.items():
            yield Change(setting, value, f"published for {task}")
        network = recipe.network()
        yield Change("max_length", min(self.max_length, context_of(network)), "the most that the network reads")
        width = network["bert"]["width"] if "bert" in network else network["transformers"].get("hidden_size", 768)
        lr = (published.get("lr", self.lr) if recipe.pretrained else SCRATCH_LR) * 768 / width
        if width != 768 or not recipe.pretrained:
            yield Change("lr", float(f"{lr:.3g}"), f"for width {width}" + " from scratch" * (not recipe.pretrained))

    def read(self, source: str | Builtin, task: str | None) -> tuple[Splits, list[str]]:
        from data import glue, labelled_text, table_labels, table_splits

        if isinstance(source, Builtin):
            return {"train": labelled_text.builtin_records(source)}, []
        if task:
            return glue.read_glue(source, task), []
        columns = [column for column in (self.text_column, self.pair_column, self.label_column) if column]
        check(len({column.casefold() for column in columns}) == len(columns), "One column is named for two purposes.")
        splits, notes = table_splits.read_splits(source, columns)
        for records in splits.values():
            table_labels.check_rows(records)
        return splits, notes

    def load_data(self, source: str | Builtin, trained: Info | None = None) -> Data:
        from data import glue, labelled_text, table_splits

        task = trained["glue"] if trained else self.glue_task(source)
        splits, notes = self.read(source, task)
        check(trained or "train" in splits, f"{source} has no training split. Add one, named train.")
        tokenizer, info = self.describe(trained)
        fingerprint = table_splits.fingerprint(splits)
        if not trained:
            classes = {"classes": (names := glue.TASKS[task].classes) and list(names)} if task else None
            info |= classes or labelled_text.describe_labels(splits["train"], self.target)
            info |= {"glue": task, "fingerprint": fingerprint}
        if trained and list(splits) == ["train"] and fingerprint != trained["fingerprint"]:
            splits = dict.fromkeys(("val", "test"), splits["train"])  # a new table is scored whole
        elif "val" not in splits and "train" in splits:
            splits |= labelled_text.hold_out(splits["train"], info)
            notes.append(f"There is no validation split, so {len(splits['val']):,} rows are held out.")

        sources = {}
        for split, records in splits.items():
            if split == "train" and trained:
                continue
            targets = labelled_text.targets_of(records, info)
            encoded = labelled_text.encode([record.cells[:-1] for record in records], tokenizer, self.max_length)
            long, keep = encoded.uncut > self.max_length, encoded.uncut > 0
            if split == "train":
                keep = (encoded.uncut >= self.min_length) & ~(long & (self.long_texts == "drop"))
                check(keep.any(), "The length filter leaves no training text. Change --min-length or --max-length.")
                notes += [f"The length filter leaves out {(~keep).sum():,} training rows."] * (not keep.all())
            if cut := (long & keep).sum():
                notes.append(
                    f"{cut:,} of {keep.sum():,} {split} rows are cut to --max-length, {self.max_length} tokens."
                )
            sources[split] = labelled_text.LabelledTexts(encoded, targets, tokenizer.pad, self.batching, keep)
        return vivace.Data(sources.get("train"), sources.get("val"), sources.get("test"), info, fingerprint, notes)

    def make_model(self, info: Info) -> nn.Module:
        model = self.build(info, len(info["classes"]) if info["classes"] else 1)
        if "std" in info:
            # The head works in standard units, whatever the labels' scale, and the model answers in theirs.
            mean, std = info["mean"], info["std"]
            model.register_forward_hook(lambda module, inputs, outputs: outputs.float() * std + mean)
        return model

    def make_task(self, info: Info) -> Task:
        from data.glue import TASKS
        from vivace.tasks.text_classification import TextClassification, TextRegression

        scored_by = TASKS[info["glue"]].metrics if info["glue"] else ()
        return TextClassification(info["classes"], scored_by) if info["classes"] else TextRegression(scored_by)

    def make_server(self, info: Info) -> Server:
        from recipes._serve_encoders import LabelServer

        return LabelServer(self, info)

    def shrink(self, builtin: Builtin) -> Mapping[str, Any]:
        brief = {"duration": "4ba", "batch_size": 8} if builtin is Builtin.SMOKE else {"duration": "2ep"}
        return {"size": "nano", "pretrained": None, "max_length": 64, **brief}


@variant
def baseline() -> BertGlue:
    """The published settings of each GLUE task; for your own table, those of SST-2."""
    return BertGlue(pretrained=BERT_BASE, max_length=256, weight_decay=0.1, seed=19, **PUBLISHED["sst2"])


if __name__ == "__main__":
    from recipes._glue_suite import main

    main()
