"""Seeds what a dataset draws as it loads an example, as torchvision's augmentations do.

An example then follows from its key alone, whichever process loads it and whenever.
"""

import pickle
import random
import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from neurst_like.data.order import scramble
from neurst_like.data.reading.loader_state import LoaderState

_ONE_AT_A_TIME = threading.RLock()  # Training and validation read on threads of their own.


class _Generator(NamedTuple):
    state: Callable[[], Any]
    restore: Callable[[Any], Any]
    seed: Callable[[int], Any]


class SeededDraws:
    """Covers Python's, NumPy's and PyTorch's generators, and those that the `dataset` holds."""

    def __init__(self, dataset: Any) -> None:
        # The place of a generator goes into its seeds, so those that every script has come first.
        torch = sys.modules.get("torch")
        found = [random, np.random, torch and torch.default_generator]
        found += {id(each): each for each in LoaderState(dataset).generators[::-1]}.values()
        self._generators = {place: _controls(each) for place, each in enumerate(found) if each}
        self._used: set[int] = set()

    def load(self, example: Callable[[int], Any], keys: np.ndarray) -> list[Any]:
        """The `example` of each key. The generators are left as they were.

        Seeding costs more than a small example does, so only generators that have been seen in use
        are seeded. When one more is, the examples are loaded again.
        """
        with _ONE_AT_A_TIME:
            before = {place: each.state() for place, each in self._generators.items()}
            while True:
                seeds = {place: (scramble(place, keys) >> 32).tolist() for place in self._used}
                examples = []
                for row, key in enumerate(keys.tolist()):
                    for place, own in seeds.items():
                        self._generators[place].seed(own[row])
                    examples.append(example(key))
                self._used |= {
                    place
                    for place in before.keys() - self._used
                    if not _are_equal(before[place], self._generators[place].state())
                }
                for place in self._used:
                    self._generators[place].restore(before[place])
                if len(self._used) == len(seeds):
                    return examples


def _are_equal(state: Any, other: Any) -> bool:
    if hasattr(state, "numpy"):  # PyTorch's.
        return bool(state.equal(other))
    return pickle.dumps(state) == pickle.dumps(other)


def _controls(generator: Any) -> _Generator:
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator

        def restore(state: Any) -> None:
            bits.state = state

        return _Generator(lambda: bits.state, restore, lambda n: restore(type(bits)(n).state))
    if hasattr(generator, "getstate"):
        return _Generator(generator.getstate, generator.setstate, generator.seed)
    seed = generator.manual_seed if hasattr(generator, "manual_seed") else generator.seed
    return _Generator(generator.get_state, generator.set_state, seed)
