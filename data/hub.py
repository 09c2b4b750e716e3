"""Data sets on the Hugging Face hub, named owner/name or owner/name:config."""

import re
from collections.abc import Mapping
from typing import Any

from vivace.errors import VivaceError, require

HUB_NAME = re.compile(r"(?:hf://datasets/)?\w[\w.-]*/\w[\w.-]*(?::[\w.-]+)?")


def name_and_config(source: str) -> tuple[str, str]:
    name, _, config = source.removeprefix("hf://datasets/").partition(":")
    return name, config


def hub_dataset(source: str, streaming: bool = False) -> Mapping[str, Any]:
    datasets, (name, config) = require("datasets", "text"), name_and_config(source)
    try:
        return datasets.load_dataset(name, config or None, streaming=streaming)
    except Exception as error:  # the hub, its HTTP client and `datasets` share no base class
        raise VivaceError(
            f"{source} is no file or folder here, and the Hugging Face hub did not supply it ({error}). Check "
            "the path, or the name (owner/name, or owner/name:config) and the network connection."
        ) from error
