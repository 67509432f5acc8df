"""Looks into a loader for what a batch may depend on besides its key."""

import collections
import io
import pickle
import random
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from neurst_like.api.source import digest

_SEARCHED_DEPTH = 5
_SEARCHED_ITEMS = 32
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)


class LoaderState:
    """The objects that a loader holds, as they are now.

    Attributes:
        generators: Its random generators, with those at the top of its module and of the script.
    """

    def __init__(self, loader: Any) -> None:
        held: dict[int, Any] = {id(loader): loader}
        level = [loader]
        for _ in range(_SEARCHED_DEPTH):
            level = [part for value in level for part in _parts(value) if id(part) not in held]
            held |= {id(part): part for part in level}
        self._held = list(held.values())
        self._queues = [(v, len(v)) for v in self._held if type(v) in (list, collections.deque)]
        modules = (sys.modules.get(type(value).__module__) for value in [loader, *_parts(loader)])
        owners = filter(None, dict.fromkeys([sys.modules.get("__main__"), *modules]))
        shared = [value for module in owners for value in list(vars(module).values())]
        self.generators = [
            value
            for value in [*shared, *self._held]
            if issubclass(type(value), _GENERATORS) and type(value) is not random.SystemRandom
        ]

    def is_used_up_by_loading(self) -> bool:
        """Whether it holds an iterator, or has since taken items off a list."""
        kinds = set(map(type, self._held))
        has_iterator = any(issubclass(k, Iterator) and not issubclass(k, io.IOBase) for k in kinds)
        return has_iterator or any(len(queue) < length for queue, length in self._queues)

    def order_digest(self, batches: int) -> str:
        """A hash of whatever could be an order of its batches.

        A loader that shuffles its examples by chance shows that in its first batch. One that
        shuffles whole batches may begin with the same one on two ranks.
        """
        orders = [
            np.array(value, object)
            for value in self._held
            if type(value) is list or (type(value) is np.ndarray and value.ndim == 1)
            if len(value) == batches and all(isinstance(v, int | str | np.integer) for v in value)
        ]
        return digest(orders)

    def counters(self) -> list[tuple[dict[str, Any], dict[str, Any]]]:
        """Each object's attributes, with the present values of those that are whole numbers."""
        return [
            (attributes, {k: v for k, v in attributes.items() if isinstance(v, int | np.integer)})
            for attributes in map(_attributes, self._held)
        ]


def random_state(generators: Sequence[Any]) -> bytes:
    """It changes with any draw from `generators`, or from Python's, NumPy's or PyTorch's own."""
    states = [random.getstate(), np.random.get_state(), generators]
    if torch := sys.modules.get("torch"):
        states.append(torch.get_rng_state().numpy().tobytes())
    return pickle.dumps(states)


def _parts(value: Any) -> list[Any]:
    """What an object holds. A long collection is taken for data, and is not searched."""
    if type(value) in (list, tuple, dict):
        items = value.values() if type(value) is dict else value
        return list(items) if len(items) <= _SEARCHED_ITEMS else []
    return list(_attributes(value).values())


def _attributes(value: Any) -> dict[str, Any]:
    return {} if isinstance(value, type | type(sys)) else getattr(value, "__dict__", {})
