"""What each tensor of a micro-batch's graph depends on, and so when it can be computed."""

import enum
import functools
import operator
from typing import NamedTuple

import tensorflow as tf


class Follows(enum.Flag):
    MICRO_BATCH = enum.auto()  # Only a pass over the micro-batches can compute it.
    BATCH = enum.auto()  # The global batch's size, or the result of a meeting.


class Origin(NamedTuple):
    """Where a tensor comes from.

    Attributes:
        depth: The most meetings that lie before it, one after another.
        level: The first phase in which a pass over the micro-batches can compute it.
        ready: The first phase whose update can compute it, unless it follows the micro-batch.
        selects: Whether it may hold a micro-batch's own floats, as their maximum or median does.
    """

    follows: Follows = Follows(0)
    depth: int = 0
    level: int = 0
    ready: int = 0
    selects: bool = False

    @property
    def is_local(self) -> bool:
        return Follows.MICRO_BATCH in self.follows


class Origins:
    """Those of a graph that is being built. An op has the origins of all its inputs together."""

    def __init__(self) -> None:
        self._known: dict[tf.Operation, Origin] = {}

    def set(self, tensor: tf.Tensor, origin: Origin) -> None:
        self._known[tensor.op] = origin

    def of(self, *items: tf.Tensor | tf.Operation) -> Origin:
        ops = [getattr(item, "op", item) for item in items]
        waiting = list(ops)
        while waiting:
            if (op := waiting[-1]) in self._known:
                waiting.pop()
            elif missing := [each.op for each in op.inputs if each.op not in self._known]:
                waiting += missing
            else:
                self._known[op] = _together([self._known[each.op] for each in op.inputs])
        return _together([self._known[op] for op in ops])


def _together(origins: list[Origin]) -> Origin:
    distinct = set(origins)
    if len(distinct) < 2:
        return next(iter(distinct), Origin())
    follows, *numbers = zip(*distinct, strict=True)
    return Origin(functools.reduce(operator.or_, follows), *map(max, numbers))
