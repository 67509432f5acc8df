"""What the commands that try a task on several backends share."""

from typing import Any

from absl import flags

from neurst_like.api.observer import Observer
from neurst_like.backends import registry
from neurst_like.console import Console
from neurst_like.launch.job import MAX_REPLICAS_A_HOST


class Warnings(Observer):
    """Shows each warning once, and nothing else."""

    def __init__(self) -> None:
        self._seen: set[str] = set()

    def emit(self, event: str, **fields: Any) -> None:
        if event == "warning" and fields["message"] not in self._seen:
            self._seen.add(fields["message"])
            Console().emit(event, **fields)


def define(values: flags.FlagValues) -> None:
    about = "Replicas for each backend."
    flags.DEFINE_integer("replicas", 2, about, 1, MAX_REPLICAS_A_HOST, values)
    flags.DEFINE_multi_string("backend", [], "A backend to try; by default all installed", values)


def backends(asked: list[str], replicas: int) -> list[str]:
    """Those that were asked for, or else all that are installed. Never the reference."""
    names = []
    for name in asked or registry.names():
        if name == registry.REFERENCE:
            continue
        if not asked and (problem := registry.describe(name).problem()):
            print(f"Leaving out {name}: {problem}")
            continue
        registry.usable(name, replicas)
        names.append(name)
    return names
