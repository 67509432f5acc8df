"""Adds up each replica's own micro-batches for one phase."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from neurst_like import private
from neurst_like.api.backend import Backend
from neurst_like.data.feed import Block
from neurst_like.step.core.layout import COUNT, LOSS, WEIGHT, Segment, count_of
from neurst_like.step.core.order import SumOrder
from neurst_like.step.core.parameters import Reader
from neurst_like.step.core.phase import Finish, MicroBatches, Values
from neurst_like.step.core.reducer import BucketSum, Partial, Reducer
from neurst_like.step.core.replicas import on_each
from neurst_like.step.graphs import xla


class Contribution:
    """Traces a phase's `contribute`, and has reducers pack its values.

    Args:
        choose_reducers: Takes a micro-batch's values, which are known only once it is traced.

    Attributes:
        function: Gives the parts of each of `reducers`.
    """

    def __init__(self, reader: Reader, choose_reducers: Callable[[Values], list[Reducer]]) -> None:
        self._reader = reader
        self._choose_reducers = choose_reducers
        self.reducers: list[Reducer] = []
        self.function = xla.trace(self._packed, reader.signature)

    def call(self, *arguments: object) -> list[Any]:
        return self.function(*arguments)

    def _packed(
        self, inputs: Sequence[tf.Tensor], arrays: Sequence[tf.Tensor], start: tf.Tensor
    ) -> list[list[Any]]:
        values = self._reader.contribute(inputs, arrays, start)
        if LOSS in values:
            count = count_of(tf.shape(arrays[0])[0])
            values = {LOSS: values[LOSS], WEIGHT: values[WEIGHT], COUNT: count} | values
        if not self.reducers:
            with tf.init_scope(), private.outside_strategy():  # They may make variables.
                self.reducers = self._choose_reducers(values)

        def given(reducer: Reducer) -> Values:
            own = {segment: values[segment] for segment in reducer.segments}
            return (
                own if reducer.takes_rows else {s: tf.convert_to_tensor(v) for s, v in own.items()}
            )

        return [reducer.pack(given(reducer)) for reducer in self.reducers]


@dataclasses.dataclass(frozen=True)
class CompiledPhase:
    """A phase, with all that has been chosen for it.

    Attributes:
        contribute: Gives a micro-batch's parts for each of `reducers`. XLA may have compiled it.
        reducers: In the order in which they send, which is that of the backward pass.
        each_replica_has: The least and the most micro-batches of a replica's step, where known.
        overlaps: Whether `contribute` gives some parts before it has made the others.
        compiles_update: Whether XLA compiles the finishes, together with the optimizer.
        earlier: The step's phases before this one.
        passes: Those of the phase's meetings.
        order: In exact mode, that in which micro-batches are added.
    """

    reader: Reader
    contribute: xla.Function
    reducers: Sequence[Reducer]
    finishes: Sequence[Finish]
    backend: Backend
    each_replica_has: tuple[int, int | None]
    overlaps: bool = False
    compiles_update: bool = False
    earlier: Sequence["CompiledPhase"] = ()
    passes: Sequence["CompiledPhase"] = ()
    order: SumOrder | None = None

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
    schedule = phase.order.of_step(micro_batches) if phase.order else None

    def add_up(_: int, replica: int, own: Any, block: Block) -> list[Partial]:
        begun = [reducer.begin(replica, schedule) for reducer in phase.reducers]
        return _on_one_replica(phase, begun, own, block, micro_batches.step)

    backend = phase.backend
    return on_each(backend, add_up, backend.local_replicas, inputs, micro_batches.blocks)


def _on_one_replica(
    phase: CompiledPhase, begun: list[Partial | None], inputs: Any, block: Block, step: tf.Tensor
) -> list[Partial]:
    """Runs one micro-batch at a time, so that only one's activations are ever in memory."""
    reducers = phase.reducers

    def plus(sums: Sequence[Partial | None], index: tf.Tensor) -> list[Partial]:
        arrays, start = phase.reader.spec.unpack(block, index), tf.gather(block.starts, index)
        parts = phase.contribute(phase.reader.for_micro_batch(inputs, arrays, start), arrays, start)
        return [r.add(old, new) for r, old, new in zip(reducers, sums, parts, strict=True)]

    def nothing() -> list[Partial]:
        return [own or reducer.zero() for own, reducer in zip(begun, reducers, strict=True)]

    least, most = phase.each_replica_has
    if least == most == 1:
        return plus(begun, step)
    first, end = tf.gather(block.bounds, step), tf.gather(block.bounds, step + 1)
    if most == 1:
        return tf.cond(first < end, lambda: plus(begun, first), nothing)
    zeros = nothing()
    shapes = [
        tuple(tf.TensorShape([None, *t.shape[1:]]) if r.takes_rows else t.shape for t in zero)
        for r, zero in zip(reducers, zeros, strict=True)
    ]
    # A loop gives all its results at once. Taking the last micro-batch out of it lets a
    # bucket leave while the backward pass is still at work on the next.
    peeled = phase.overlaps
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
