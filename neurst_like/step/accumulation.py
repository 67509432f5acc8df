"""Adds up one replica's micro-batches for one phase."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from neurst_like.data.feed import BatchSpec, Block
from neurst_like.step.layout import COUNT, LOSS, WEIGHT, Layout, Segment, count_of
from neurst_like.step.phase import Phase
from neurst_like.step.reducers.base import Partial, Reducer
from neurst_like.step.xla import Function, trace

Plan = Callable[[Sequence[Segment], tf.DType], list[Layout]]
SendsRows = Callable[[Segment, int | None], bool]


class Contribution:
    """Traces a phase's `contribute`, and packs its values into the parts that reducers take.

    Args:
        plan: Groups segments into buckets.
        sends_rows: Whether a sparse gradient, of that many rows if known, is to stay sparse.
        usual_size: The examples in a usual micro-batch. Sizes are measured against it, so that
            weighting equal micro-batches by their sizes changes no bit.

    Attributes:
        function: Gives a vector for each of `buckets`, then `(ids, rows)` for each of `tables`,
            and last one vector for `extremes`, if there are any.
    """

    buckets: list[Layout]
    tables: list[Segment]
    extremes: list[Layout]

    def __init__(
        self, phase: Phase, spec: BatchSpec, plan: Plan, sends_rows: SendsRows, usual_size: int
    ) -> None:
        self._phase = phase
        self._plan = plan
        self._sends_rows = sends_rows
        self._usual_size = usual_size
        self.signature = phase.signature(spec)
        self.function = trace(self._packed, self.signature)

    @property
    def order(self) -> list[int]:
        """The parts as the backward pass makes them. The first bucket, with the loss, is last."""
        count, others = len(self.buckets), len(self.tables) + len(self.extremes)
        return [*range(count - 1, 0, -1), *range(count, count + others), 0]

    def call(self, *arguments: object) -> list[Any]:
        return self.function(*arguments)

    def _packed(
        self, inputs: Sequence[tf.Tensor], arrays: Sequence[tf.Tensor], key: tf.Tensor
    ) -> list[Any]:
        values, dtype = self._phase.contribute(inputs, arrays, key), self._phase.dtype
        size = tf.shape(arrays[0])[0]
        dense = {LOSS: values.pop(LOSS), WEIGHT: values.pop(WEIGHT), COUNT: count_of(size)}
        sparse, extremes = {}, {}

        def weighted(segment: Segment, value: tf.Tensor) -> tf.Tensor:
            if not segment.merge.power or arrays[0].shape[0] == self._usual_size:
                return value
            share = (tf.cast(size, dtype) / self._usual_size) ** segment.merge.power
            return tf.cast(value, dtype) * share

        for segment, value in values.items():
            is_sparse = isinstance(value, tf.IndexedSlices) and value.dtype == dtype == tf.float32
            if segment.kind == "rows":
                sparse[segment] = value
            elif is_sparse and self._sends_rows(segment, value.indices.shape[0]):
                rows = tf.reshape(value.values, [-1, math.prod(segment.shape[1:])])
                sparse[segment] = (tf.cast(value.indices, tf.int32), weighted(segment, rows))
            elif segment.merge.is_summed:
                dense[segment] = weighted(segment, tf.convert_to_tensor(value))
            else:
                extremes[segment] = value

        self.buckets, self.tables = self._plan(list(dense), dtype), list(sparse)
        self.extremes = [Layout(tuple(extremes), tf.float64)] if extremes else []
        return [
            *(bucket.join([dense[s] for s in bucket.segments]) for bucket in self.buckets),
            *sparse.values(),
            *(layout.join(list(extremes.values())) for layout in self.extremes),
        ]


@dataclasses.dataclass(frozen=True)
class Accumulation:
    """Runs one micro-batch at a time, so that only one's activations are ever in memory.

    Attributes:
        contribute: Gives a micro-batch's part for each of `reducers`.
        each_replica_has: The least and the most micro-batches of a replica's step, where known.
        overlaps: Whether `contribute` gives some parts before it has made the others.
    """

    contribute: Function
    reducers: Sequence[Reducer]
    spec: BatchSpec
    each_replica_has: tuple[int, int | None]
    overlaps: bool

    def __call__(
        self, inputs: list[tf.Tensor], block: Block, step: tf.Tensor, exponents: Sequence[Any]
    ) -> list[Partial]:
        def one(index: tf.Tensor) -> list[Partial]:
            arrays = self.spec.unpack(block, index)
            parts = self.contribute(inputs, arrays, tf.gather(block.keys, index))
            return [r.encode(p, e) for r, p, e in zip(self.reducers, parts, exponents, strict=True)]

        def plus(sums: list[Partial], index: tf.Tensor) -> list[Partial]:
            return [r.add(*pair) for r, *pair in zip(self.reducers, sums, one(index), strict=True)]

        least, most = self.each_replica_has
        if least == most == 1:
            return one(step)
        first, end = tf.gather(block.bounds, step), tf.gather(block.bounds, step + 1)
        # A loop gives all its results at once. Taking the last micro-batch out of it lets a
        # bucket leave while the backward pass is still at work on the next.
        peeled = self.overlaps and (most is None or most > 1)
        last, sums = tf.while_loop(
            lambda index, _: index < end - int(peeled),
            lambda index, sums: (index + 1, plus(sums, index)),
            (first, [reducer.nothing() for reducer in self.reducers]),
            shape_invariants=(tf.TensorShape([]), [reducer.shapes() for reducer in self.reducers]),
            parallel_iterations=1,
        )
        if not peeled:
            return sums
        return (
            plus(sums, last)
            if least
            else tf.cond(last < end, lambda: plus(sums, last), lambda: sums)
        )
