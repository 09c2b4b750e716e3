"""Looking at a network's answers: how wrong each is, and how to show it. Each kind of task has a viewer."""

import heapq
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from vivace import tasks
from vivace.loader import to_device
from vivace.machine import Machine
from vivace.serving.query import Query
from vivace.serving.server import Server
from vivace.source import Batch, Request, Source
from vivace.task import Task
from vivace.watching import overlays

MOST_TOKENS, PROMPT_TOKENS = 256, 48
MIN_SCORE, MIN_OVERLAP = 0.3, 0.5


class Example(NamedTuple):
    lines: list[str]
    picture: Image.Image | None = None
    text: str = ""
    name: str = ""

    def __str__(self) -> str:
        return "\n".join(filter(None, [self.text, *self.lines]))


@dataclass
class Viewer:
    """As it stands, it goes by the task's loss."""

    model: nn.Module
    task: Any
    source: Source
    server: Server
    machine: Machine
    # How often each pair of a true and a predicted class has come up in `errors`.
    confusion: Counter[tuple[int, int]] = field(default_factory=Counter)

    at_once: ClassVar[int] = 1
    usual_samples: ClassVar[int] = 200
    explanation: ClassVar[str] = "The worst examples have the highest loss."

    def errors(self, outputs: Any, batch: Batch) -> list[float]:
        """How wrong the answer for each sample is."""
        loss = self.task.loss(outputs, batch)
        return [float(loss.total) / max(1.0, float(loss.samples))]

    def show(self, outputs: Any, batch: Batch, inputs: Any) -> Example:
        """For a batch of one. `inputs` are as the source fetched them."""
        return self.with_input([f"loss {self.errors(outputs, batch)[0]:.4g}"], batch, inputs)

    def with_input(self, lines: list[str], batch: Batch, inputs: Any) -> Example:
        if isinstance(inputs, Tensor) and inputs.ndim == 4:
            return Example(lines, overlays.picture(inputs[0], 192))
        is_text = isinstance(inputs, Tensor) and "mask" in batch
        return Example(lines, text=self.server.decode(inputs[0].tolist()) if is_text else "")

    def answer(self, indices: np.ndarray) -> tuple[Any, Batch, Any]:
        fetched = to_device(self.source.fetch(Request(indices, self.source.plan)), self.machine.device)
        batch = self.source.finish(dict(fetched))
        return self.task(self.model, batch), batch, fetched.get("inputs")

    def spread(self, count: int) -> np.ndarray:
        """Samples from all over the split."""
        return np.linspace(0, len(self.source) - 1, min(count, len(self.source))).round().astype(int)

    @torch.no_grad()
    def example(self, index: int) -> Example:
        return self.show(*self.answer(np.array([index])))._replace(name=self.source.name_of(int(index)))

    @torch.no_grad()
    def worst(self, indices: np.ndarray, count: int) -> list[int]:
        parts = np.split(indices, range(self.at_once, len(indices), self.at_once))
        errors = (error for part in parts for error in self.errors(*self.answer(part)[:2]))
        return [index for _, index in heapq.nlargest(count, zip(errors, indices.tolist(), strict=True))]

    def tally(self, true: Tensor, predicted: Tensor) -> None:
        classes = len(self.task.classes)
        pairs, counts = (true * classes + predicted).unique(return_counts=True)
        self.confusion.update({divmod(p, classes): n for p, n in zip(pairs.tolist(), counts.tolist(), strict=True)})


class LabelViewer(Viewer):
    at_once, usual_samples = 32, 10_000
    explanation = "The worst examples are those whose true class got the least probability. Look for wrong labels here."

    def errors(self, outputs: Tensor, batch: Batch) -> list[float]:
        self.tally(batch["targets"], outputs.argmax(1))
        return nn.functional.cross_entropy(outputs, batch["targets"], reduction="none").tolist()

    def show(self, outputs: Tensor, batch: Batch, inputs: Any) -> Example:
        chances, true = outputs[0].softmax(0), int(batch["targets"])
        labels = {"true": true, "predicted": int(chances.argmax())}
        lines = [f"{kind}: {self.task.classes[label]} ({chances[label]:.0%})" for kind, label in labels.items()]
        return self.with_input(lines, batch, inputs)


class NumberViewer(Viewer):
    at_once, usual_samples = 32, 10_000

    def errors(self, outputs: Tensor, batch: Batch) -> list[float]:
        return (outputs - batch["targets"]).abs().tolist()

    def show(self, outputs: Tensor, batch: Batch, inputs: Any) -> Example:
        lines = [f"true: {float(batch['targets']):.4g}", f"predicted: {float(outputs):.4g}"]
        return self.with_input(lines, batch, inputs)


class MaskViewer(Viewer):
    explanation = (
        "Each shows the input, its labels and the prediction. The worst examples have the lowest mean IoU. "
        "Of a volume, the slice with the most wrong pixels is shown."
    )

    def scored(self, outputs: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        counts = batch["targets"] != self.task.ignore_index
        return batch["targets"][counts], outputs.max(1).indices[counts]

    def mean_iou(self, true: Tensor, predicted: Tensor) -> float:
        right, *sizes = (
            x.bincount(minlength=len(self.task.classes)) for x in (true[true == predicted], true, predicted)
        )
        return float((right / (sizes[0] + sizes[1] - right)).nanmean().nan_to_num(1.0))

    def errors(self, outputs: Tensor, batch: Batch) -> list[float]:
        self.tally(*(pair := self.scored(outputs, batch)))
        return [1 - self.mean_iou(*pair)]

    def show(self, outputs: Tensor, batch: Batch, inputs: Any) -> Example:
        true, predicted = batch["targets"], outputs.max(1).indices
        counts = true != self.task.ignore_index
        at = int((counts & (true != predicted)).flatten(1).sum(1).argmax())
        image = overlays.picture(inputs[at], 240)
        # Where Dice is the score, class 0 is the background.
        shown = [counts[at] & (mask[at] >= (self.task.monitor == "dice")) for mask in (true, predicted)]
        panels = map(overlays.with_mask, (image, image), (true[at], predicted[at]), shown)
        score = self.mean_iou(*self.scored(outputs, batch))
        return Example([f"input, labels, prediction: mean IoU {score:.2f}"], overlays.tiled([image, *panels], 3))


class BoxViewer(Viewer):
    explanation = (
        f"Each shows the true boxes, and those found with a score of {MIN_SCORE} or more. The worst examples have the "
        f"most missed and false boxes, where a match needs the class and an IoU of {MIN_OVERLAP}."
    )

    def boxes(self, outputs: Any, batch: Batch) -> tuple[dict[str, Tensor], dict[str, Tensor], int]:
        """The true boxes and those found, in the input's pixels, and how many match."""
        from torchvision.ops import box_convert, box_iou

        (found,), (target,) = outputs, batch["targets"]
        kept = (found["scores"] >= MIN_SCORE) & (found["labels"] > 0)
        found = {name: found[name][kept] for name in ("boxes", "labels", "scores")}
        rows = target["truth"][target["truth"][:, 6] == 0]  # crowds need no finding
        corners = box_convert(rows[:, 1:5], "xywh", "xyxy") / target["scale"].repeat(2)
        true, taken = {"boxes": corners, "labels": rows[:, 0].long()}, set[int]()
        overlaps = box_iou(found["boxes"], corners) * (found["labels"][:, None] == true["labels"])
        for row in overlaps[found["scores"].argsort(descending=True)].tolist():
            if free := [(iou, index) for index, iou in enumerate(row) if iou >= MIN_OVERLAP and index not in taken]:
                taken.add(max(free)[1])
        return true, found, len(taken)

    def errors(self, outputs: Any, batch: Batch) -> list[float]:
        true, found, matches = self.boxes(outputs, batch)
        return [len(true["labels"]) + len(found["labels"]) - 2 * matches]

    def show(self, outputs: Any, batch: Batch, inputs: Any) -> Example:
        true, found, matches = self.boxes(outputs, batch)
        image, panels = overlays.picture(inputs[0], 362), []
        for side in (true, found):
            labels, boxes = side["labels"].tolist(), side["boxes"] * image.width / inputs[0].shape[2]
            panels.append(overlays.with_boxes(image, boxes, labels, [self.task.classes[n - 1] for n in labels]))
        counts = f"{matches} right, {len(true['labels']) - matches} missed, {len(found['labels']) - matches} false"
        return Example([f"true, found: {counts}"], overlays.tiled(panels, 2))


class FillViewer(Viewer):
    explanation = "A hidden token is shown as [it] if it was predicted, and otherwise as [it|the prediction]."

    def show(self, outputs: Tensor, batch: Batch, inputs: Any) -> Example:
        decode, guesses = self.server.decode, iter(outputs.argmax(1).tolist())
        text, plain = "", list[int]()
        for token, true in zip(inputs[0, :MOST_TOKENS].tolist(), batch["targets"][0].tolist(), strict=False):
            if true < 0:
                plain.append(token)
                continue
            guess = next(guesses)
            text, plain = f"{text}{decode(plain)}[{decode([true])}{f'|{decode([guess])}' * (guess != true)}]", []
        return Example([f"loss {self.errors(outputs, batch)[0]:.3f}"], text=text + decode(plain))


class TextViewer(Viewer):
    explanation = "Each is a validation passage, and then the network's own continuation of its start."

    def show(self, outputs: Any, batch: Batch, inputs: Any) -> Example:
        tokens = inputs[0][batch["targets"][0] >= 0][:MOST_TOKENS].tolist()
        text = self.server.decode(tokens)
        if self.server.task == "text-generation":
            prompt = self.server.decode(tokens[: min(PROMPT_TOKENS, len(tokens) // 2)])
            query = Query(literal=True, seed=0, max_tokens=2 * PROMPT_TOKENS)
            (row,) = self.server.predict(self.model, [prompt], query, self.machine)
            text += f"\n--- generated from its start ---\n{prompt}{row['generated']}"
        return Example([f"loss {self.errors(outputs, batch)[0]:.3f}"], text=text)


def viewer_for(model: nn.Module, task: Task, source: Source, server: Server, machine: Machine) -> Viewer:
    """The network and the task must be in eval mode."""
    kinds = {
        tasks.Classification: LabelViewer,
        tasks.TextRegression: NumberViewer,
        tasks.Segmentation: MaskViewer,
        tasks.Detection: BoxViewer,
        tasks.MaskedLM: FillViewer,
        tasks.CausalLM: TextViewer,
    }
    kind = next((viewer for known, viewer in kinds.items() if isinstance(task, known)), Viewer)
    return kind(model, task, source, server, machine)
