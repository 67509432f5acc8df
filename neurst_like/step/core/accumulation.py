"""Adds up each replica's own micro-batches for one phase."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from neurst_like import private
from neurst_like.api.backend import Backend
from neurst_like.data.feed import Block
from neurst_like.step.core.layout import COUNT, LOSS, WEIGHT, Segment, count_of
from neurst_like.step.core.parameters import Reader
from neurst_like.step.core.phase import Finish, MicroBatches, Values
from neurst_like.step.core.reducer import BucketSum, Partial, Reducer
from neurst_like.step.core.replicas import on_each
from neurst_like.step.graphs import xla


class Contribution:
    """Traces a phase's `contribute`, and has reducers pack its values.

    Args:
        choose_reducers: Takes a micro-batch's values, which are known only once it is traced.
        usual_size: The examples in a usual micro-batch. Sizes are measured against it, so that
            weighting equal micro-batches by their sizes changes no bit.

    Attributes:
        function: Gives the parts of each of `reducers`.
    """

    def __init__(
        self, reader: Reader, choose_reducers: Callable[[Values], list[Reducer]], usual_size: int
    ) -> None:
        self._reader = reader
        self._choose_reducers = choose_reducers
        self._usual_size = usual_size
        self.reducers: list[Reducer] = []
        self.function = xla.trace(self._packed, reader.signature)

    def call(self, *arguments: object) -> list[Any]:
        return self.function(*arguments)

    def _packed(
        self, inputs: Sequence[tf.Tensor], arrays: Sequence[tf.Tensor], key: tf.Tensor
    ) -> list[list[Any]]:
        given, dtype = self._reader.contribute(inputs, arrays, key), self._reader.phase.dtype
        size = tf.shape(arrays[0])[0]
        values = {LOSS: given[LOSS], WEIGHT: given[WEIGHT], COUNT: count_of(size)} | given
        if not self.reducers:
            with tf.init_scope(), private.outside_strategy():  # They may make variables.
                self.reducers = self._choose_reducers(values)

        def weighted(segment: Segment, value: Any, keeps_rows: bool) -> Any:
            if keeps_rows and isinstance(value, tf.IndexedSlices):
                return tf.IndexedSlices(weighted(segment, value.values, False), value.indices)
            value = tf.convert_to_tensor(value)
            if not segment.merge.power or arrays[0].shape[0] == self._usual_size:
                return value
            share = (tf.cast(size, dtype) / self._usual_size) ** segment.merge.power
            return tf.cast(value, dtype) * share

        return [
            reducer.pack({s: weighted(s, values[s], reducer.takes_rows) for s in reducer.segments})
            for reducer in self.reducers
        ]


@dataclasses.dataclass(frozen=True)
class CompiledPhase:
    """A phase, with all that has been chosen for it.

    Attributes:
        contribute: Gives a micro-batch's parts for each of `reducers`. XLA may have compiled it.
        reducers: In the order in which they send, which is that of the backward pass.
        usual_size: As for `Contribution`.
        each_replica_has: The least and the most micro-batches of a replica's step, where known.
        overlaps: Whether `contribute` gives some parts before it has made the others.
        compiles_update: Whether XLA compiles the finishes, together with the optimizer.
        earlier: The step's phases before this one.
    """

    reader: Reader
    contribute: xla.Function
    reducers: Sequence[Reducer]
    finishes: Sequence[Finish]
    backend: Backend
    usual_size: int
    each_replica_has: tuple[int, int | None]
    overlaps: bool
    compiles_update: bool
    earlier: Sequence["CompiledPhase"]

    @property
    def trains(self) -> bool:
        return self.reader.phase.trains

    @property
    def loss_bucket(self) -> BucketSum:
        """The reducer that carries the loss, its weight, the counts and the stop flags."""
        return next(r for r in self.reducers if isinstance(r, BucketSum) and LOSS in r.segments)

    @property
    def segments(self) -> list[Segment]:
        """The loss's bucket first, and then the rest in the order of the forward pass."""
        others = [reducer for reducer in self.reducers[::-1] if reducer is not self.loss_bucket]
        return [segment for reducer in (self.loss_bucket, *others) for segment in reducer.segments]


def accumulate(
    phase: CompiledPhase, inputs: Sequence[Any], micro_batches: MicroBatches
) -> list[list[Partial]]:
    """For each replica in this process, each reducer's sum over its micro-batches."""
    return on_each(
        phase.backend,
        lambda _, own, block: _on_one_replica(phase, own, block, micro_batches.step),
        inputs,
        micro_batches.blocks,
    )


def _on_one_replica(
    phase: CompiledPhase, inputs: Any, block: Block, step: tf.Tensor
) -> list[Partial]:
    """Runs one micro-batch at a time, so that only one's activations are ever in memory."""
    reducers = phase.reducers

    def plus(sums: Sequence[Partial | None], index: tf.Tensor) -> list[Partial]:
        arrays, key = phase.reader.spec.unpack(block, index), tf.gather(block.keys, index)
        parts = phase.contribute(phase.reader.for_micro_batch(inputs, arrays, key), arrays, key)
        return [r.add(old, new) for r, old, new in zip(reducers, sums, parts, strict=True)]

    least, most = phase.each_replica_has
    if least == most == 1:
        return plus([None] * len(reducers), step)
    first, end = tf.gather(block.bounds, step), tf.gather(block.bounds, step + 1)
    zeros = [reducer.zero() for reducer in reducers]
    shapes = [
        tuple(tf.TensorShape([None, *t.shape[1:]]) if r.takes_rows else t.shape for t in zero)
        for r, zero in zip(reducers, zeros, strict=True)
    ]
    # A loop gives all its results at once. Taking the last micro-batch out of it lets a
    # bucket leave while the backward pass is still at work on the next.
    peeled = phase.overlaps and (most is None or most > 1)
    last, sums = tf.while_loop(
        lambda index, _: index < end - int(peeled),
        lambda index, sums: (index + 1, plus(sums, index)),
        (first, zeros),
        shape_invariants=(tf.TensorShape([]), shapes),
        parallel_iterations=1,
    )
    if not peeled:
        return sums
    if least:
        return plus(sums, last)
    return tf.cond(last < end, lambda: plus(sums, last), lambda: sums)
