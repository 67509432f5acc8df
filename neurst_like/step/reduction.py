"""Takes one phase across the replicas: accumulate, all-reduce, check, and hand the sums over."""

import functools
import itertools
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from neurst_like import private
from neurst_like.api.backend import Backend
from neurst_like.data.feed import Block
from neurst_like.step.accumulation import Accumulation
from neurst_like.step.layout import COUNT, WEIGHT, examples_in
from neurst_like.step.merging.rules import Merge
from neurst_like.step.phase import Carried, Phase, Values
from neurst_like.step.reducers.base import BucketSum, Exchange, Total
from neurst_like.step.sharding.scatter import with_measures


class Reduced(NamedTuple):
    """The outcome of a phase's collectives. Every rank reads the same from it, but for `seconds`.

    Attributes:
        totals: For each local replica, each reducer's total.
        next_exponents: Exact mode's scales that suit the values that were seen.
        fits: Whether those that were used are close enough to them for the totals to be trusted.
        seconds: From this process's having its own sums to its having everyone's.
    """

    totals: list[list[Total]]
    next_exponents: tf.Tensor
    fits: tf.Tensor
    is_finite: tf.Tensor
    seconds: tf.Tensor


class Reduction:
    """A phase, with the reducers that carry its values.

    Args:
        order: The indices of the reducers, in the order in which their parts are made.
        usual_size: As for `Contribution`.
    """

    def __init__(
        self,
        phase: Phase,
        accumulation: Accumulation,
        order: Sequence[int],
        usual_size: int,
        backend: Backend,
    ) -> None:
        self.phase = phase
        self.reducers = accumulation.reducers
        self.segments = [segment for reducer in self.reducers for segment in reducer.segments]
        self.initial_exponents = np.concatenate([r.initial_exponents() for r in self.reducers])
        assert isinstance(self.reducers[0], BucketSum)
        self._first = self.reducers[0]
        self._accumulation = accumulation
        self._order = order
        self._usual_size = usual_size
        self._backend = backend

    def reduce(
        self,
        blocks: list[Block],
        step: tf.Tensor,
        carried: list[Carried],
        exponents: tf.Tensor,
        flags: tf.Tensor | None,
    ) -> Reduced:
        """Sums the step's micro-batches over the job. `flags` ride at the first bucket's end."""
        each_reducers = self._split(exponents)

        def accumulated(local: int, inputs: Any, block: Block) -> Any:
            return self._accumulation(inputs, block, step, each_reducers)

        def weight(local: int) -> tf.Tensor:
            return self._first.layout.value(self._first.decode(totals[0][local]), WEIGHT)

        def unpacked(index: int, local: int, total: Total) -> Total:
            return self.reducers[index].unpack(total, each_reducers[index])

        exchange = Exchange(
            self._backend, lambda local: self._first.layout.value(partials[local][0][0], WEIGHT)
        )
        inputs = exchange.each(functools.partial(self.phase.inputs, self._backend), carried)
        if self.phase.lookups:
            inputs = self.phase.lookups.fetch(inputs, blocks, step)
        partials = exchange.each(accumulated, inputs, blocks)
        ready = _time_of(partials)
        by_reducer = list(zip(*partials, strict=True))
        totals: list[Sequence[Total]] = [()] * len(by_reducer)
        for index in self._order[:-1]:
            totals[index] = self.reducers[index].reduce(by_reducer[index], exchange)
        totals[0] = self._first.reduce(by_reducer[0], exchange, flags)
        totals = with_measures(self.reducers, totals, exchange)
        summed = _time_of(totals)
        totals = [exchange.each(functools.partial(unpacked, i), t) for i, t in enumerate(totals)]
        totals = [r.completed(t, weight) for r, t in zip(self.reducers, totals, strict=True)]

        readings = [r.read(total[0]) for r, total in zip(self.reducers, totals, strict=True)]
        exact = [reading for reading in readings if reading.exponents is not None]
        return Reduced(
            totals=[list(own) for own in zip(*totals, strict=True)],
            next_exponents=tf.concat([r.exponents for r in exact], 0) if exact else exponents,
            fits=tf.reduce_all([reading.fits for reading in exact]) if exact else tf.constant(True),
            is_finite=tf.reduce_all([reading.finite for reading in readings]),
            seconds=summed - ready,
        )

    def applied(self, reduced: Reduced) -> None:
        for reducer, *totals in zip(self.reducers, *reduced.totals, strict=True):
            reducer.applied(totals)

    def is_empty(self, reduced: Reduced) -> tf.Tensor:
        """Whether no replica had a micro-batch."""
        return self._first.layout.value(self._first.decode(reduced.totals[0][0]), COUNT)[0] == 0

    def flags(self, reduced: Reduced) -> tf.Tensor:
        """For each flag, whether any replica raised it."""
        return self._first.flags(reduced.totals[0][0]) > 0

    def not_finite(self, reduced: Reduced) -> tf.Tensor:
        """For each of `segments`, whether it is at fault."""
        pairs = zip(self.reducers, reduced.totals[0], strict=True)
        found = tf.concat([reducer.not_finite(total) for reducer, total in pairs], 0)
        return found & np.array([segment.must_be_finite for segment in self.segments])

    def rounded_to_zero(self, totals: list[Total]) -> tf.Tensor:
        pairs = zip(self.reducers, totals, strict=True)
        return tf.concat([reducer.rounded_to_zero(total) for reducer, total in pairs], 0)

    def with_fixed_shapes(self, totals: list[Total]) -> list[Total]:
        """XLA would compile the update again for each new number of rows."""
        return [reducer.fixed(total) for reducer, total in zip(self.reducers, totals, strict=True)]

    def values(self, local: int, totals: list[Total]) -> Values:
        """Each segment's value for the whole batch, from totals of fixed shapes."""
        values: Values = {}
        for reducer, total in zip(self.reducers, totals, strict=True):
            values |= zip(reducer.segments, reducer.values(total), strict=True)
            reducer.commit(local, total)
        per_weight = tf.math.reciprocal_no_nan(values[WEIGHT])
        size = examples_in(values[COUNT]) / self._usual_size
        for reducer in self.reducers:
            for segment in reducer.segments:
                if segment.merge is Merge.WEIGHTED and not reducer.is_mean:
                    values[segment] *= tf.cast(per_weight, values[segment].dtype)
                elif segment.merge is Merge.MEAN:
                    values[segment] /= size
                elif segment.merge is Merge.PLAIN_MEAN:
                    values[segment] /= values[COUNT][0]
                elif segment.merge is Merge.SCALED_SUM:
                    values[segment] *= size
        return values

    def _split(self, exponents: tf.Tensor) -> list[tf.Tensor | None]:
        sizes = [reducer.initial_exponents().size for reducer in self.reducers]
        if not any(sizes):
            return [None] * len(sizes)
        edges = np.cumsum([0, *sizes]).tolist()  # A GPU has no `tf.split` of int64.
        return [exponents[start:end] for start, end in itertools.pairwise(edges)]


def _time_of(tensors: Any) -> tf.Tensor:
    """The time at which `tensors` are all ready."""
    # Through `identity`: to depend on a function's call is not to wait for its results.
    ready = [tf.identity(tensor) for tensor in tf.nest.flatten(tensors)]
    with tf.control_dependencies(ready), tf.device("CPU:0"):
        if private.ops_are_deterministic():  # TensorFlow then refuses to run `tf.timestamp`.
            return tf.ensure_shape(tf.numpy_function(time.time, [], tf.float64), [])
        return tf.timestamp()
