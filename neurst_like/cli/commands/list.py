"""`list`: the bundled configs, and the names that gin knows."""

import importlib.resources
import inspect
import itertools
import os
import textwrap
from collections.abc import Callable, Sequence
from typing import Any

from absl import flags

from neurst_like.errors import ConfigError, suggest

ARGUMENTS = "[PART_OF_A_NAME ...]"


def define(values: flags.FlagValues) -> None:
    """It has no flags."""


def run(values: flags.FlagValues, arguments: Sequence[str]) -> int:
    os.environ.update(TF_CPP_MIN_LOG_LEVEL="3", TF_ENABLE_ONEDNN_OPTS="0")  # For a silent import.
    from neurst_like.config.register import names  # It imports TensorFlow, which `--help` must not.

    configs = _configs()
    bindable = {name: _parameters(target) for name, target in names().items()}
    for title, entries in ("Bundled configs", configs), ("Gin's names", bindable):
        shown = [name for name in entries if not arguments or _matches(name, arguments)]
        if shown:
            print(f"{title}:")
        for name in shown:
            lines = textwrap.wrap(entries[name], 94, break_on_hyphens=False)
            print(f"  {name}", *(f"      {line}" for line in lines), sep="\n")
    for word in arguments:
        if not any(_matches(name, [word]) for name in configs | bindable):
            raise ConfigError(f"No name has '{word}' in it.{suggest(word, configs | bindable)}")
    return 0


def _matches(name: str, words: Sequence[str]) -> bool:
    return any(word.lower() in name.lower() for word in words)


def _configs() -> dict[str, str]:
    """The comment at the top of each."""
    found = {}
    for file in importlib.resources.files("neurst_like.configs").iterdir():
        if file.name.endswith(".gin"):
            lines = file.read_text("utf-8").splitlines()
            comment = itertools.takewhile(lambda line: line.startswith("#"), lines)
            found[f"configs/{file.name}"] = " ".join(line.lstrip("# ") for line in comment)
    return dict(sorted(found.items()))


def _parameters(target: Callable[..., Any]) -> str:
    def described(parameter: inspect.Parameter) -> str:
        if parameter.default is parameter.empty:
            return parameter.name
        default = getattr(parameter.default, "__name__", None) or repr(parameter.default)
        return f"{parameter.name}={default}"

    every = inspect.signature(target).parameters.values()
    return ", ".join(described(p) for p in every if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))
