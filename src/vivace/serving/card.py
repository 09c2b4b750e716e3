"""An export's model card, in the hub's form. It names no path of the computer that trained the run."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vivace.serving.destination import Destination
from vivace.serving.server import Server

CLASSES_SHOWN = 30
LIBRARIES = {"onnx": "onnx", "torch": "pytorch"}
LOADING = {
    "onnx": """
import json
import onnxruntime

about = json.load(open({about!r}))
session = onnxruntime.InferenceSession({graph!r})


def run(**arrays):
    return session.run(None, arrays)
""",
    "torch": """
import json
import torch

about = json.load(open({about!r}))
network = torch.export.load({graph!r}).module()


def run(**arrays):
    outputs = network(*map(torch.tensor, arrays.values()))
    return [output.detach().numpy() for output in (outputs if isinstance(outputs, tuple) else [outputs])]
""",
}


def code(text: object) -> str:
    """Text that no Markdown or HTML reader acts on."""
    return "`" + re.sub(r"[`|\s]+", " ", str(text)).strip() + "`"


def last_part(source: str) -> str:
    """Without the folders, host or password that may come before it, or the query after it."""
    return Path(re.split("[?#]", source)[0]).name


def describe_check(check: Mapping[str, Any]) -> str:
    if "int8" in check:
        return (
            f"With {check['int8']} in int8, it gives {check['agreement']:.1%} of the trained network's "
            f"{check['answers']:,} answers on validation samples."
        )
    return f"At two batch sizes, its outputs are within {check['difference']:.1e} of the trained network's."


def snippet(usage: str, destination: Destination) -> str:
    loading = LOADING.get(destination.format, "").format(about=destination.about, graph=destination.graph)
    lines = (loading + usage.replace("PREFIX", json.dumps(destination.prefix)[1:-1])).splitlines()
    imports = [line for line in lines if line.startswith(("import ", "from "))]
    rest = "\n".join(line for line in lines if line not in imports).strip()
    return "\n".join([*imports, "", rest])


def model_card(
    server: Server,
    record: Mapping[str, Any],
    result: Mapping[str, Any] | None,
    about: Mapping[str, Any],
    destination: Destination,
) -> str:
    settings, data, format = record["settings"], record["data"], destination.format
    facts = {
        "Recipe": code(record["recipe"]),
        "Data": f"{code(last_part(data['source'] or 'built in Python'))}, {data['train_samples']:,} training samples",
        "Started from": code(last_part(settings["pretrained"])) if settings["pretrained"] else "random weights",
        "Algorithms": ", ".join(map(code, settings["algorithms"])) or "none",
        **{name: code(settings[name]) for name in ("duration", "batch_size", "optimizer", "lr", "seed")},
    }
    title = "A network" + f" for {server.task.replace('-', ' ')}".replace("fill mask", "filling in masks") * (
        server.task != "other"
    )
    lines = ["---", f"library_name: {LIBRARIES.get(format, format)}", f"pipeline_tag: {server.task}"]
    lines += ["tags:", "- vivace", "---", "", f"# {title}", ""]
    lines += [f"Trained with Vivace and exported as {format}. {describe_check(about['check'])}", ""]
    if data["builtin"]:
        lines += [f"**This is a {data['source']} run on built-in samples, and is of no use on other data.**", ""]
    if usage := server.usage(format):
        lines += ["## Use", "", "In this folder:", "", "```python", snippet(usage, destination), "```", ""]

    lines += ["## Inputs and outputs", "", about["preprocessing"]["steps"], ""]
    facts_of_use = about["inputs"] | about["preprocessing"] | about
    for key, value in facts_of_use.items():
        if key not in ("steps", "inputs", "preprocessing", "task", "export", "check"):
            value = value[:CLASSES_SHOWN] if isinstance(value, list) else value
            lines.append(f"- {key}: {code(json.dumps(value, ensure_ascii=False))}")
    lines += ["", f"{code(destination.about)} holds all of this, with any classes beyond the first {CLASSES_SHOWN}."]

    if result:
        lines += ["", "## Scores", "", f"Of the trained network, on {result['eval_samples']:,} validation samples.", ""]
        scores = {name: value for name, value in result["metrics"].items() if value is not None}
        lines += [
            "| Metric | Value |",
            "|---|---|",
            *(f"| {code(name)} | {value:.4g} |" for name, value in scores.items()),
        ]
    lines += ["", "## Training", "", "| Setting | Value |", "|---|---|", *(f"| {a} | {b} |" for a, b in facts.items())]
    lines += ["", "## Limits", "", "It was scored only on data like its training data."]
    lines += ["The terms of that data, and of any weights that it started from, may bind these weights too.", ""]
    return "\n".join(lines)
