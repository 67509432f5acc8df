"""The reduce-scatter of gradients: each replica gets the sum of only the rows that it owns.

Clipping by norm needs more than those rows. So the optimizer is then given each such gradient as a
scalar, its norm, which every kind of norm clipping scales just as it would the gradient. The rows
come back in as a *direction*, the gradient over its norm, when the update is made.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import keras
import tensorflow as tf

from neurst_like import private
from neurst_like.step import xla
from neurst_like.step.layout import Layout, Segment, in_buckets
from neurst_like.step.merging.rules import Merge
from neurst_like.step.options import StepOptions
from neurst_like.step.reducers.base import (
    Exchange,
    FloatSum,
    Partial,
    Reading,
    Reducer,
    Total,
    all_finite,
)
from neurst_like.step.sharding.optimizer import Sharding
from neurst_like.step.sharding.rows import matrix_shape


class Scattered(NamedTuple):
    """How a gradient is scattered: the `rows` for each replica, and whether its norm is needed."""

    rows: int
    by_norm: bool


def scattered(
    sharding: Sharding, weights: Sequence[keras.Variable], options: StepOptions
) -> dict[int, Scattered]:
    """By their places in `weights`, those whose whole gradient no replica needs.

    The others' are all-reduced as usual. In exact mode that is all of them, so that their norms
    are added up in the same order as without sharding.
    """
    if options.exact or options.compression:
        return {}
    found = {}
    for index, weight in enumerate(weights):
        if sharding.is_split(weight) and weight.regularizer is None:
            updater = private.optimizer_for(sharding.optimizer, weight)
            by_norm = bool(options.clip_norm or updater.clipnorm or updater.global_clipnorm)
            if not (by_norm and (options.clip_value or updater.clipvalue)):
                found[index] = Scattered(len(sharding.owners[id(weight)][0]), by_norm)
    return found


@dataclasses.dataclass(frozen=True)
class ByOwner(Layout):
    """A bucket that has replica 0's rows of every segment, then replica 1's, and so on.

    Attributes:
        shares: The layout of one replica's part. The last replicas' may end in rows of zeros.
        by_norm: For each segment, whether it is to be given as a norm and a direction.
    """

    shares: Layout
    replicas: int
    by_norm: tuple[bool, ...]

    @property
    def size(self) -> int:
        return self.shares.size * self.replicas

    def join(self, tensors: Sequence[tf.Tensor]) -> tf.Tensor:
        columns = []
        for share, tensor in zip(self.shares.segments, tensors, strict=True):
            flat = tf.reshape(tf.cast(tensor, self.dtype), [-1])
            if padding := share.size * self.replicas - tensor.shape.num_elements():
                flat = tf.concat([flat, tf.zeros([padding], self.dtype)], 0)
            columns.append(tf.reshape(flat, [self.replicas, share.size]))
        return tf.reshape(tf.concat(columns, 1) if len(columns) > 1 else columns[0], [self.size])


def with_own_buckets(
    plan: Callable[[Sequence[Segment], tf.DType], list[Layout]],
    chosen: Mapping[int, Scattered],
    most_bytes: float,
    replicas: int,
    segments: Sequence[Segment],
    dtype: tf.DType,
) -> list[Layout]:
    """`plan`'s buckets, and after them some for the gradients that are `chosen`."""
    ours = [s for s in segments if s.kind == "gradient" and s.index in chosen]
    buckets = plan([s for s in segments if s.kind != "gradient" or s.index not in chosen], dtype)
    for bucket in in_buckets(ours, dtype, most_bytes, lambda _: True, grows=False)[1:]:
        shares = tuple(
            dataclasses.replace(s, shape=(chosen[s.index].rows, matrix_shape(s.shape)[1]))
            for s in bucket.segments
        )
        by_norm = tuple(chosen[segment.index].by_norm for segment in bucket.segments)
        buckets.append(ByOwner(bucket.segments, dtype, Layout(shares, dtype), replicas, by_norm))
    return buckets


class _Share(NamedTuple):
    """One replica's part of a summed bucket, and what all replicas learn of each whole segment.

    Attributes:
        measures: The sum of the squares where a norm is needed, and else the plain sum, which is
            cheaper and shows a NaN or an infinity just as well.
    """

    values: tf.Tensor
    measures: tf.Tensor


class ScatteredSum(FloatSum):
    """`reduce` gives each replica its share. `with_measures` then completes the totals."""

    layout: ByOwner

    def __init__(self, layout: ByOwner, use_xla: bool) -> None:
        super().__init__(layout)
        pairs = list(zip(layout.shares.segments, layout.by_norm, strict=True))
        self.segments = [
            *(dataclasses.replace(s, shape=()) if by_norm else s for s, by_norm in pairs),
            *(dataclasses.replace(s, kind="direction", merge=Merge.SUM) for s, n in pairs if n),
        ]
        self.measure = xla.compiled(self._measure, use_xla and any(layout.by_norm))

    def reduce(
        self, partials: Sequence[Partial], exchange: Exchange, flags: tf.Tensor | None = None
    ) -> Sequence[Total]:
        backend, length = exchange.backend, self.layout.shares.size
        if backend.topology.processes > 1:
            return [tf.ensure_shape(backend.transport.reduce_scatter(partials[0][0]), [length])]
        dealt = exchange.each(lambda _, partial: tf.split(partial[0], backend.size), partials)
        return exchange.each(lambda local: tf.add_n([shares[local] for shares in dealt]))

    def read(self, total: Total) -> Reading:
        return Reading(all_finite(total.measures))

    def values(self, total: Total) -> list[tf.Tensor]:
        gradients, directions = [], []
        for index, share in enumerate(self.layout.shares.split(total.values)):
            if self.layout.by_norm[index]:
                gradients.append(tf.cast(tf.sqrt(total.measures[index]), share.dtype))
                directions.append(share / tf.where(gradients[-1] > 0, gradients[-1], 1))
            else:
                gradients.append(share)
        return [*gradients, *directions]

    def not_finite(self, total: Total) -> tf.Tensor:
        directions = tf.zeros([sum(self.layout.by_norm)], tf.bool)
        return tf.concat([~tf.math.is_finite(total.measures), directions], 0)

    def _measure(self, values: tf.Tensor) -> tf.Tensor:
        def one(piece: tf.Tensor, by_norm: bool) -> tf.Tensor:
            if by_norm:  # The squares of the gradients that most need clipping overflow float32.
                return tf.reduce_sum(tf.square(tf.cast(piece, tf.float64)))
            return tf.cast(tf.reduce_sum(piece), tf.float64)

        return tf.stack(list(map(one, self.layout.shares.pieces(values), self.layout.by_norm)))


def with_measures(
    reducers: Sequence[Reducer], totals: Sequence[Sequence[Total]], exchange: Exchange
) -> list[Sequence[Total]]:
    """A collective, if any of `reducers` scatters: one small sum measures all their segments."""
    ours = {i: reducer for i, reducer in enumerate(reducers) if isinstance(reducer, ScatteredSum)}
    found = list(totals)
    if ours:
        own = exchange.each(
            lambda local: tf.concat([r.measure(totals[i][local]) for i, r in ours.items()], 0)
        )
        counts = [len(reducer.layout.segments) for reducer in ours.values()]
        sums = exchange.each(lambda _, whole: tf.split(whole, counts), exchange.sum(own))
        for place, index in enumerate(ours):
            found[index] = [_Share(v, s[place]) for v, s in zip(totals[index], sums, strict=True)]
    return found
