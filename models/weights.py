"""Pretrained weights from the Hugging Face hub, a folder or a file. Reading them never runs their code."""

import json
import pickle
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


class WeightsError(ValueError):
    """Weights that cannot be found or read, or that do not fit the model."""

    user_facing = True


def find(source: str, name: str) -> Path | None:
    """The file `name` in a folder or hub repository, or None where it has no such file."""
    path = Path(source).expanduser()
    if path.exists():
        return path / name if (path / name).is_file() else None

    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(source, name))
    except errors.RemoteEntryNotFoundError:
        return None
    except (errors.HfHubHTTPError, errors.HFValidationError, errors.LocalEntryNotFoundError) as error:
        raise WeightsError(
            f"{source} is no file or folder here, and the Hugging Face hub did not supply it. Check the "
            "spelling (a hub name looks like timm/resnet50.a1_in1k) and the network connection."
        ) from error


def config(source: str) -> dict[str, Any]:
    """The config.json beside the weights; empty where there is none."""
    file = find(source, "config.json")
    try:
        return json.loads(file.read_bytes()) if file else {}
    except ValueError as error:
        raise WeightsError(f"{file} is not valid JSON ({error}). Repair it or fetch it again.") from error


def read(source: str) -> dict[str, Tensor]:
    """The state dict held by a hub repository, a folder or a single file."""
    path = Path(source).expanduser()
    file = path if path.is_file() else next(filter(None, (find(source, name) for name in WEIGHT_FILES)), None)
    if file is None:
        raise WeightsError(f"{source} holds no {WEIGHT_FILES[0]}. If it is a run folder, let that run finish first.")
    try:
        state = load_file(file) if file.suffix == ".safetensors" else torch.load(file, "cpu", weights_only=True)
    except (SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError, LookupError) as error:
        raise WeightsError(
            f"{file} is damaged, or holds Python objects beside its tensors, which are unsafe to load. "
            "Give a safetensors file or a plain state dict."
        ) from error
    if not isinstance(state, dict) or not all(isinstance(value, Tensor) for value in state.values()):
        raise WeightsError(f"{file} is not a plain state dict. Save model.state_dict() alone.")
    return state


def load(model: nn.Module, state: Mapping[str, Tensor], head: str | None = None, new: Collection[str] = ()) -> None:
    """Copy `state` into the model.

    The layer named `head` keeps its fresh values where the file has none of its shape, and the keys in `new`
    may be absent. Any other difference is an error.
    """
    own = model.state_dict()
    head_keys = {key for key in own if key.startswith(f"{head}.")}
    head_fits = all(key in state and state[key].shape == own[key].shape for key in head_keys)
    state = {key: value for key, value in state.items() if head_fits or key not in head_keys}
    # torchvision's first files predate BatchNorm's step counter.
    optional = head_keys | set(new) | {key for key in own if key.endswith("num_batches_tracked")}
    problems = {
        "missing": [key for key in own if key not in state and key not in optional],
        "unexpected": [key for key in state if key not in own],
        "of another shape": [key for key in state if key in own and state[key].shape != own[key].shape],
    }
    if any(problems.values()):
        found = "; ".join(f"{len(keys)} {kind}, such as {keys[0]}" for kind, keys in problems.items() if keys)
        raise WeightsError(
            f"The weights do not fit this {type(model).__name__}: {found}. Choose the model they were trained as."
        )
    model.load_state_dict(state, strict=False)
