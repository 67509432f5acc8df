"""Streaming DiLoCo: the replicas agree on one part of the weights at a time, while a step runs.

Douillard et al., "Streaming DiLoCo with overlapping communication", 2025. The paper blends a part's
old and new values when it arrives. Here a replica adds the step that it took meanwhile to the new
value, so that step is not lost.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from neurst_like.api.backend import Backend
from neurst_like.collectives.transport import padded
from neurst_like.step.core.layout import sum_dtype
from neurst_like.step.core.reducer import Exchange
from neurst_like.step.hooks import StepHook, per_device
from neurst_like.step.reducers.outer import OuterOptimizer


class _Span(NamedTuple):
    """Some values of one weight, flattened. `copies` has the weight of each local replica."""

    copies: Sequence[tf.Variable]
    start: int
    end: int


class _Part:
    """One of the equal stretches into which all the weights, laid end to end, are cut."""

    def __init__(
        self,
        index: int,
        length: int,
        optimizer: keras.Optimizer,
        trained: Sequence[keras.Variable],
        backend: Backend,
    ) -> None:
        self._spans = _spans(trained, backend, range(index * length, (index + 1) * length))
        self._exchange = Exchange(backend)
        self._agreed = keras.Variable(np.zeros(length), dtype=sum_dtype(trained).name)
        self.outer = OuterOptimizer(optimizer, [self._agreed], f"outer/part{index}")
        self.note = tf.function(self._note, autograph=False)
        self.changes = tf.function(self._changes, autograph=False)
        self.merge = tf.function(self._merge, autograph=False)

    def _note(self) -> None:
        self._agreed.assign(self._read(0))

    def _changes(self) -> list[tf.Tensor]:
        """How far each local replica has moved from the agreed values, negated."""
        return self._exchange.each(lambda local: self._agreed.value - self._read(local))

    def _merge(self, total: tf.Tensor, sent: Sequence[tf.Tensor] | None = None) -> None:
        """Takes the sum of the `changes`. A replica keeps what it has done since it `sent` one."""
        since = [a - b for a, b in zip(sent, self._changes(), strict=True)] if sent else None
        self.outer.apply([total / self._exchange.backend.size])
        self._exchange.each(
            lambda local: self._write(local, self._agreed.value + (since[local] if since else 0))
        )

    def _read(self, local: int) -> tf.Tensor:
        dtype = self._agreed.dtype
        pieces = [tf.reshape(s.copies[local], [-1])[s.start : s.end] for s in self._spans]
        flat = tf.concat([tf.zeros([0], dtype), *(tf.cast(piece, dtype) for piece in pieces)], 0)
        return padded(flat, self._agreed.shape[0])

    def _write(self, local: int, values: tf.Tensor) -> None:
        for copies, start, end in self._spans:
            weight, old = copies[local], tf.reshape(copies[local], [-1])
            new, values = tf.cast(values[: end - start], weight.dtype), values[end - start :]
            weight.assign(tf.reshape(tf.concat([old[:start], new, old[end:]], 0), weight.shape))


class StreamedRounds(StepHook):
    """Sends each of `count` parts once in `period` steps, at evenly spaced steps.

    A part leaves as its step begins, and is merged when that step has ended.
    """

    def __init__(
        self,
        period: int,
        count: int,
        optimizer: keras.Optimizer,
        trained: Sequence[keras.Variable],
        backend: Backend,
    ) -> None:
        self._period = period
        self._exchange = Exchange(backend)
        length = -(-sum(weight.shape.num_elements() for weight in trained) // count)
        zeros = np.zeros(length, sum_dtype(trained).name)
        self._parts = {  # By the step of the period at which each is sent.
            index * period // count: _Part(index, length, optimizer, trained, backend)
            for index in range(count)
        }
        self._outboxes = per_device(backend.devices, zeros)
        (self._inbox,) = per_device(backend.devices[:1], zeros)
        (self._is_sending,) = per_device(["CPU:0"], np.array(False))
        self._sum = tf.function(lambda changes: self._exchange.sum(changes)[0], autograph=False)
        self._under_way: _Part | None = None
        self._apart = False

    def next_pause(self, step: int) -> int:
        offset = step % self._period
        if offset in self._parts:
            return step + 1
        return step - offset + next(due for due in (*self._parts, self._period) if due > offset)

    def before(self, step: int) -> None:
        for part in () if self._apart else self._parts.values():
            part.note()
        self._under_way = self._parts.get(step % self._period)
        self._is_sending.assign(self._under_way is not None)
        if self._under_way:
            for outbox, change in zip(self._outboxes, self._under_way.changes(), strict=True):
                outbox.assign(change)

    def begun(self) -> None:
        def send() -> tf.Tensor:
            changes = self._exchange.each(lambda _, outbox: tf.identity(outbox), self._outboxes)
            return self._exchange.sum(changes)[0]

        self._inbox.assign(tf.cond(self._is_sending, send, self._inbox.value))

    def after(self, step: int) -> None:
        self._apart = True
        if self._under_way:
            self._under_way.merge(self._inbox.value(), [box.value() for box in self._outboxes])

    def settle(self) -> None:
        if self._apart:
            self._apart = False
            for part in self._parts.values():
                part.merge(self._sum(part.changes()))

    def state(self) -> dict[str, np.ndarray]:
        states = [part.outer.state() for part in self._parts.values()]
        return {name: array for state in states for name, array in state.items()}

    def restore(self, state: Mapping[str, np.ndarray]) -> None:
        for part in self._parts.values():
            part.outer.restore(state)


def _spans(trained: Sequence[keras.Variable], backend: Backend, stretch: range) -> list[_Span]:
    """Where `stretch` lies in each of the weights that it covers."""
    edges = itertools.accumulate((weight.shape.num_elements() for weight in trained), initial=0)
    return [
        _Span(backend.copies(weight), max(stretch.start - begin, 0), min(stretch.stop, end) - begin)
        for weight, (begin, end) in zip(trained, itertools.pairwise(edges), strict=True)
        if begin < stretch.stop and stretch.start < end
    ]
