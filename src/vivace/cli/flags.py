"""Command-line flags made from the fields of dataclasses, with their docstrings as help."""

import ast
import copy
import dataclasses
import functools
import inspect
import itertools
import re
import shlex
import textwrap
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, NamedTuple

import tyro

from vivace import settings


class Flag(NamedTuple):
    kind: Any
    default: Any
    help: str


@functools.cache
def field_docs(owner: type) -> dict[str, str]:
    try:
        body = ast.parse(textwrap.dedent(inspect.getsource(owner))).body[0].body  # type: ignore[attr-defined]
    except (OSError, TypeError):
        return {}
    return {
        ast.unparse(field.target): inspect.cleandoc(str(after.value.value))
        for field, after in itertools.pairwise(body)
        if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr) and isinstance(after.value, ast.Constant)
    }


def flags_of(value: Any, prefix: str = "", documented: bool = False) -> dict[str, Flag]:
    docs: dict[str, str] = {}
    for owner in reversed(type(value).__mro__) if documented else ():
        docs |= field_docs(owner)
    kinds = settings.types(value)
    return {prefix + name: Flag(kind, getattr(value, name), docs.get(name, "")) for name, kind in kinds.items()}


def as_flag(setting: str, value: Any) -> str:
    prefix, dot, name = setting.replace("_", "-").rpartition(".")
    if isinstance(value, bool):
        return f"--{prefix}{dot}{'' if value else 'no-'}{name}"
    words = [word for pair in value.items() for word in pair] if isinstance(value, dict) else value
    return shlex.join([f"--{prefix}{dot}{name}", *map(str, words if isinstance(words, list | tuple) else [words])])


def parse_flags(flags: Mapping[str, Flag], argv: Sequence[str], prog: str, description: str) -> dict[str, Any]:
    """The value of each flag that is in `argv`, even if it equals the default."""
    fields = []
    for index, (name, flag) in enumerate(flags.items()):
        # A bare None would leave `--compile` wanting a value.
        kind, default = (bool, False) if flag.kind == bool | None else (flag.kind, flag.default)
        hint = "" if flag.default is None or flag.default == () else None
        if isinstance(default, Mapping) and default:  # tyro would make a flag of each key
            default, hint = {}, f"(default: {as_flag(name, dict(default)).partition(' ')[2]})"
        argument = tyro.conf.arg(name=name, help=flag.help, help_behavior_hint=hint)
        fields.append(
            (
                f"flag{index}",
                Annotated[kind, argument],
                dataclasses.field(default_factory=functools.partial(copy.copy, default)),
            )
        )
    parsed: Any = tyro.cli(
        dataclasses.make_dataclass("Flags", fields),
        args=argv,
        prog=prog,
        description=description,
        config=(tyro.conf.HelptextFromCommentsOff,),
    )
    typed = {word[2:].partition("=")[0].replace("-", "_") for word in argv if word.startswith("--")}
    typed |= {re.sub(r"(^|\.)no_", r"\1", name) for name in typed}
    given = {name: getattr(parsed, f"flag{index}") for index, name in enumerate(flags) if name in typed}
    if "optimizer_options" in given and "optimizer" not in given:
        given["optimizer_options"] = {**flags["optimizer_options"].default, **given["optimizer_options"]}
    return given
