"""Private names of how TensorFlow names the functions that it traces."""

import contextlib
import itertools
from collections.abc import Iterator

from neurst_like.private import patches

_FIRST = 10**12 + 1  # Far above the numbers that TensorFlow gives, so that no name is used twice.
_counters: dict[str, Iterator[int]] = {}


@contextlib.contextmanager
def repeatable_function_names() -> Iterator[None]:
    """Numbers each function that the block traces by how often its name has been used.

    TensorFlow numbers them from a counter that every eager tensor advances, so a resumed process
    would give the same function another name. XLA's cache would then take it for a new program.
    """
    with (
        patches.FUNCTION_NAME.during(lambda _: lambda name: _numbered(f"__inference_{name}")),
        patches.BRANCH_NAME.during(lambda _: lambda scope, name: _numbered(scope + name)),
        patches.BRANCH_GRADIENT_NAME.during(lambda _: lambda name: _numbered(f"{name}_grad")),
    ):
        yield


def _numbered(name: str) -> str:
    name = name.replace("/", "_")
    return f"{name}_{next(_counters.setdefault(name, itertools.count(_FIRST)))}"
