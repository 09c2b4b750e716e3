"""The network that distillation learns from."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vivace import lookup, settings
from vivace.build import build_model
from vivace.errors import check
from vivace.options import Options
from vivace.rules import Rules
from vivace.run_folder import open_folder
from vivace.setup import Setup, place
from vivace.source import Batch
from vivace.trained import open_run
from vivace.urls import redact


def class_logits(outputs: Any) -> Tensor:
    """As (N, classes, ...), whichever way a task gives them."""
    if isinstance(outputs, tuple) and len(outputs) == 2:  # final states and an output matrix
        outputs = F.linear(*outputs)
    check(
        isinstance(outputs, Tensor) and outputs.ndim >= 2,
        "distillation needs a network that gives logits, and this task's does not: --remove distillation.",
    )
    return outputs.flatten(0, 1) if outputs.ndim == 3 else outputs


class Teacher:
    def __init__(self, source: str, student: Setup) -> None:
        folder = open_folder(source)
        self.source = redact(source)
        if folder.has(folder.record):
            # A run from code of the user's own is rebuilt by the student's recipe, never by code that it names.
            is_ours = str(folder.read_json(folder.record)["recipe"]).partition(":")[0] in lookup.zoo()
            recipe, recorded, model = open_run(source, None if is_ours else student.recipe, "final")
            info = recorded["data"]["info"]
            self.require_same("classes", info.get("classes"), student.data.info.get("classes"))
        else:
            # What the user set for the student, such as its width, must not shape the teacher.
            origin = student.recipe.origin
            pinned = {key: origin.pinned[key] for key in settings.plain(student.recipe)} if origin else {}
            base = replace(student.recipe, algorithms=(), origin=origin and replace(origin, given=frozenset()))
            rules = Rules(settings.assign(base, pinned | {"pretrained": source}))
            rules.before_data(None)
            recipe = rules.recipe
            info = recipe.pretrained_info() or student.data.info
            model, _ = build_model(recipe, info)
        self.require_same("tokenizer", *(i.get("tokenizer", {}).get("fingerprint") for i in (info, student.data.info)))
        for name in ("mean", "std"):
            self.require_same(name, *(tuple(getattr(r, name, ())) for r in (recipe, student.recipe)))
        self.gives_tokens = "tokenizer" in info and not info.get("classes") and not student.data.info.get("classes")
        self.model = place(model, student.machine, Options()).eval().requires_grad_(False)
        # Where the student's task was made by its recipe, the teacher's recipe knows how to call the teacher.
        self.task = recipe.make_task(info) if student.recipe.origin else student.task

    def require_same(self, name: str, theirs: object, ours: object) -> None:
        check(
            theirs == ours,
            f"The teacher {self.source} differs in its {name}: {str(theirs)[:80]} there and {str(ours)[:80]} here. "
            "Choose another teacher, or train this one on the same data and settings first.",
        )

    def pair(self, outputs: Any, batch: Batch) -> tuple[Tensor, Tensor]:
        """The student's logits and the teacher's, for the batch that the student saw."""
        ours = class_logits(outputs)
        with torch.no_grad():
            theirs = class_logits(self.task.forward(self.model, batch))
        if self.gives_tokens:  # either vocabulary may be padded with tokens that never occur
            shared = min(ours.shape[1], theirs.shape[1])
            ours, theirs = ours[:, :shared], theirs[:, :shared]
        self.require_same("outputs", tuple(theirs.shape[1:]), tuple(ours.shape[1:]))
        return ours, theirs
