"""Adds the replicas' sums up over the job, and reads the totals."""

import functools
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from neurst_like import private
from neurst_like.step.core.accumulation import CompiledPhase
from neurst_like.step.core.layout import COUNT, WEIGHT, Segment
from neurst_like.step.core.merge import Merge
from neurst_like.step.core.phase import PartialGradient, Values
from neurst_like.step.core.reducer import Exchange, Partial, Total, all_finite


class Reduced(NamedTuple):
    """The outcome of a phase's collectives. Every rank reads the same from it, but for `seconds`.

    Attributes:
        totals: For each reducer, each local replica's total.
        flags: For each stop flag, whether any replica raised it.
        seconds: From this process's having its own sums to its having everyone's.
    """

    totals: list[list[Total]]
    flags: list[tf.Tensor]
    is_finite: tf.Tensor
    seconds: tf.Tensor


def all_reduce(
    phase: CompiledPhase, sums: Sequence[Sequence[Partial]], flags: tf.Tensor | None
) -> Reduced:
    """A collective: sums what `accumulate` gave over the job, and `flags` along with the loss."""
    head = phase.loss_bucket
    partials = dict(zip(phase.reducers, zip(*sums, strict=True), strict=True))
    totals: dict[Any, list[Total]] = {}

    def merged(local: int, segment: Segment, value: tf.Tensor) -> tf.Tensor:
        flat = head.decode(totals[head][local])
        is_weighted = segment.merge is Merge.WEIGHTED
        return _divided(value, head.layout.value(flat, WEIGHT)) if is_weighted else value

    exchange = Exchange(
        phase.backend, lambda local: head.layout.value(partials[head][local][0], WEIGHT), merged
    )
    ready = _time_of(sums)
    for reducer, own in partials.items():
        totals[reducer] = list(
            head.reduce(own, exchange, flags) if reducer is head else reducer.reduce(own, exchange)
        )
    return Reduced(
        totals=list(totals.values()),
        flags=[] if flags is None else tf.unstack(head.flags(totals[head][0]) > 0, flags.shape[0]),
        is_finite=tf.reduce_all([reducer.is_finite(each[0]) for reducer, each in totals.items()]),
        seconds=_time_of(list(totals.values())) - ready,
    )


def is_empty(phase: CompiledPhase, reduced: Reduced) -> tf.Tensor:
    """Whether no replica had a micro-batch."""
    head = phase.loss_bucket
    total = reduced.totals[phase.reducers.index(head)][0]
    return head.layout.value(head.decode(total), COUNT)[0] == 0


def batch_values(phase: CompiledPhase, reduced: Reduced, local: int) -> Values:
    """Each segment's value for the whole batch, as one local replica has it."""
    values = _sums(phase, reduced, local)
    by = functools.partial(_divided, weight=values[WEIGHT])
    for segment in (s for r in phase.reducers if not r.is_merged for s in r.segments):
        if segment.merge is not Merge.WEIGHTED:
            continue
        if isinstance(value := values[segment], PartialGradient):
            squares = None if value.squares is None else by(by(value.squares))
            values[segment] = value._replace(values=by(value.values), squares=squares)
        else:
            values[segment] = by(value)
    return values


def first_fault(phase: CompiledPhase, reduced: Reduced, otherwise: int) -> tf.Tensor:
    """The index of the first segment that is not finite, among those of all the step's phases."""
    values = _sums(phase, reduced, 0)
    places = enumerate(phase.segments, sum(len(each.segments) for each in phase.earlier))
    checked = {index: values[segment] for index, segment in places if segment.must_be_finite}
    checked = {i: v for i, v in checked.items() if getattr(v, "values", v).dtype.is_floating}
    finite = [
        value.is_finite if isinstance(value, PartialGradient) else all_finite(value)
        for value in checked.values()
    ]
    first = tf.argmin(tf.cast(tf.stack([*finite, False]), tf.float32))
    return tf.gather(np.array([*checked, otherwise], np.int64), first)


def _sums(phase: CompiledPhase, reduced: Reduced, local: int) -> Values:
    values: Values = {}
    for reducer, totals in zip(phase.reducers, reduced.totals, strict=True):
        values |= zip(reducer.segments, reducer.values(totals[local]), strict=True)
    return values


def _divided(value: tf.Tensor, weight: tf.Tensor) -> tf.Tensor:
    return value * tf.cast(tf.math.reciprocal_no_nan(weight), value.dtype)


def _time_of(tensors: Any) -> tf.Tensor:
    """The time at which `tensors` are all ready."""
    # Through `identity`: to depend on a function's call is not to wait for its results.
    ready = [tf.identity(tensor) for tensor in tf.nest.flatten(tensors) if tensor is not None]
    with tf.control_dependencies(ready), tf.device("CPU:0"):
        if private.ops_are_deterministic():  # TensorFlow then refuses to run `tf.timestamp`.
            return tf.ensure_shape(tf.numpy_function(time.time, [], tf.float64), [])
        return tf.timestamp()
