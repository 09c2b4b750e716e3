"""The JSON and tensor files of a run. Each is written whole or not at all, and carries the format version."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from vivace.errors import VivaceError, check

if TYPE_CHECKING:
    from torch import Tensor

FORMAT = 1


class DamagedFile(VivaceError):
    """A file that is cut short, or is not what its name says."""


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise VivaceError(
            f"Cannot write {path}: {getattr(error, 'strerror', None) or error}. Free some disk space or allow "
            "writing there, then run the same command again. What was saved before is intact."
        ) from error


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write to. It takes the place of `path` once it is complete and on the disk."""
    draft = path.with_name(f".{path.name}.{os.getpid()}.part")
    try:
        with writing(path):
            path.parent.mkdir(exist_ok=True)
            yield draft
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
            draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def versioned(content: Any, path: Path | str) -> dict[str, Any]:
    if not isinstance(content, dict) or not isinstance(content.get("format"), int):
        raise DamagedFile(f"{path} was not written by Vivace.")
    check(content["format"] <= FORMAT, f"{path} was written by a later Vivace. Upgrade to open it.")
    return content


def write_text(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8", errors="replace")


def write_json(path: Path, content: Mapping[str, Any], indent: int | None = 1) -> None:
    write_text(path, json.dumps({"format": FORMAT, **content}, indent=indent) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    return parse_json(path.read_bytes(), path)


def parse_json(text: bytes, path: Path | str) -> dict[str, Any]:
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise DamagedFile(f"{path} is not valid JSON ({error}). Repair it or restore it from a copy.") from error
    return versioned(content, path)


def header(details: Mapping[str, Any]) -> dict[str, str]:
    return {"format": "pt", "vivace": json.dumps({"format": FORMAT, **details})}


def write_tensors(path: Path, tensors: Mapping[str, "Tensor"], details: Mapping[str, Any]) -> None:
    from safetensors.torch import save_file

    packed, seen = {}, set()
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        storage = tensor.untyped_storage().data_ptr()
        # safetensors refuses tied weights.
        packed[name] = tensor.clone() if storage in seen else tensor
        seen.add(storage)
    with replacing(path) as draft:
        draft.touch()
        mode = draft.stat().st_mode
        save_file(packed, draft, header(details))
        draft.chmod(mode)  # safetensors makes its files private, whatever the umask


def read_tensors(path: Path, details_only: bool = False) -> tuple[dict[str, "Tensor"], dict[str, Any]]:
    """The tensors, and the details that were saved with them."""
    try:
        with safe_open(path, "pt") as file:
            details = json.loads((file.metadata() or {}).get("vivace", "null"))
            tensors = {} if details_only else {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, ValueError) as error:
        raise DamagedFile(f"{path} is damaged or is no safetensors file ({error}).") from error
    return tensors, versioned(details, path)
