"""vivace report: one page about one run."""

import base64
import io
import json
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import nn

from vivace import drawing, files, process
from vivace.errors import check, is_bad_input
from vivace.machine import Machine, pick_device
from vivace.options import Options
from vivace.recipe import Recipe
from vivace.run_folder import RunFolder, open_folder
from vivace.serving.destination import local
from vivace.setup import place
from vivace.source import Data
from vivace.task import Task
from vivace.trained import Weights, data_source, open_run
from vivace.urls import redact
from vivace.watching import curves, examples, overlays

WORST, TYPICAL = 12, 6
MOST_CLASSES = 20  # in the confusion matrix, and in the table of classes


def logged_rows(folder: RunFolder) -> Iterator[dict[str, Any]]:
    if not folder.has(folder.log):
        return
    with folder.fetching(folder.log) as path, path.open("rb") as log:
        # A run that is still going, or was killed, may have half a last line.
        yield from (files.parse_json(line, folder.log) for line in log if line.endswith(b"\n"))


def confusion_matrix(counts: Counter[tuple[int, int]], classes: Sequence[str]) -> dict[str, Any]:
    """Of many classes, those in the commonest mistakes."""
    ranked = sorted(counts, key=lambda pair: (pair[0] == pair[1], -counts[pair]))
    present = list(dict.fromkeys(label for pair in ranked for label in pair))
    shown, totals = sorted(present[:MOST_CLASSES]), Counter[int]()
    for (true, _), count in counts.items():
        totals[true] += count
    rows = [
        (
            label,
            classes[label],
            [(counts[label, other], counts[label, other] / max(1, totals[label])) for other in shown],
        )
        for label in shown
    ]
    return {"rows": rows, "classes": len(present)}


def embedded(picture: Image.Image) -> str:
    picture.save(content := io.BytesIO(), "JPEG", quality=90, subsampling=0)
    return f"data:image/jpeg;base64,{base64.b64encode(content.getvalue()).decode()}"


def look_at_errors(viewer: examples.Viewer, samples: int | None) -> dict[str, Any]:
    indices = viewer.spread(samples or viewer.usual_samples)
    worst = viewer.worst(indices, WORST)
    galleries = {"Worst examples": worst, "Examples from all over the split": viewer.spread(TYPICAL).tolist()}
    return {
        "looked_at": len(indices),
        "samples": len(viewer.source),
        "explanation": viewer.explanation,
        "has_masks": isinstance(viewer, examples.MaskViewer),
        "matrix": viewer.confusion and confusion_matrix(viewer.confusion, viewer.task.classes),
        "galleries": {title: list(map(viewer.example, chosen)) for title, chosen in galleries.items()},
    }


def weakest_classes(result: Mapping[str, Any]) -> list[tuple[str, dict[str, float]]]:
    """By the last of each class's scores: its F1, IoU, Dice or AP."""
    rows = [(name, row) for name, row in result.get("per_class", {}).items() if isinstance(row, dict) and row]
    return sorted(rows, key=lambda pair: list(pair[1].values())[-1] or 0)[:MOST_CLASSES]


def report(
    run: Path | str,
    out: Path | str | None = None,
    *,
    data: Data | Path | str | None = None,
    samples: int | None = None,
    recipe: Recipe | Path | str | None = None,
    weights: Weights | None = None,
    device: str | None = None,
    model: nn.Module | None = None,
    task: Task | None = None,
) -> Path:
    """Write the page and return its path. `recipe` and `model` are as in `load`; `data` and `task` as the Trainer's."""
    folder, machine = open_folder(run), Machine(pick_device(device))
    check(folder.has(folder.record), f"{folder.place} is not a run folder: it has no recipe.json. Check the path.")
    check(samples is None or samples >= 0, f"--samples must not be below zero; got {samples}.")
    out = local(out or Path("." if folder.is_remote else folder.path, "report.html"))
    check(out.suffix.lower() in (".html", ".htm") and not out.is_dir(), f"--out takes a .html file, not {out}.")
    record = folder.read_json(folder.record)
    result = folder.read_json(folder.result) if folder.has(folder.result) else {}
    is_asked_for = any(given is not None for given in (data, recipe, weights, model, task))
    weights, errors, excuse = weights or ("final" if result else "best"), None, None
    try:
        if samples != 0:
            found, _, model = open_run(run, recipe, weights, model)
            info = record["data"]["info"]
            loaded = data if isinstance(data, Data) else found.load_data(data_source(record, data), info)
            check(loaded.val or loaded.test, "The data has no validation or test split.")
            task = (task or found.make_task(info)).to(machine.device).eval()
            parts = (task, loaded.val or loaded.test, found.make_server(info), machine)
            with process.tuned(min(torch.get_num_threads(), machine.cores)):
                errors = look_at_errors(examples.viewer_for(place(model, machine, Options()), *parts), samples)
    except Exception as error:
        if is_asked_for or not is_bad_input(error):
            raise
        excuse = redact(str(error))  # the curves and settings are still worth having

    has_trace = folder.has(trace := folder.path / "trace.json")
    page = drawing.render(
        "watching/report.html",
        name=folder.place if folder.is_remote else folder.path.resolve().name,
        record=record,
        result=result,
        reasons={change["setting"]: change["reason"] for change in record["followed"]},
        curves=curves.curves(logged_rows(folder)),
        breakdown=result and drawing.breakdown({"": result["seconds"]}),
        activities=drawing.ACTIVITIES,
        bottleneck=has_trace and folder.read_json(trace).get("bottleneck"),
        classes=weakest_classes(result),
        errors=errors,
        excuse=excuse,
        weights=weights,
        embedded=embedded,
        prefix=f"{record['data']['source']}/",
        mask_colour=overlays.colour,
        as_json=lambda value: value if isinstance(value, str) else json.dumps(value),
    )
    with files.writing(out):
        out.parent.mkdir(parents=True, exist_ok=True)
    files.write_text(out, page)
    if excuse:
        warnings.warn(f"The report shows no examples. {excuse}", stacklevel=1)
    return out
