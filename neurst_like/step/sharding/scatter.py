"""The reduce-scatter of gradients: each replica gets the sum of only the rows that it owns."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from neurst_like.step.core.clipping import squares_of
from neurst_like.step.core.layout import Layout, Segment, in_buckets
from neurst_like.step.core.order import Schedule
from neurst_like.step.core.phase import PartialGradient, Values
from neurst_like.step.core.reducer import Exchange, Partial, Reducer, all_finite
from neurst_like.step.graphs import xla
from neurst_like.step.reducers.exact import ExactSum, flushed
from neurst_like.step.sharding.rows import matrix_shape


class Scattered(NamedTuple):
    """How a gradient is scattered: the `rows` for each replica, and whether its norm is needed."""

    rows: int
    needs_norm: bool


class _Total(NamedTuple):
    """One replica's share of each bucket, and what all replicas learn of each whole segment.

    Attributes:
        measures: The sum of the squares where a norm is needed, and else the plain sum, which is
            cheaper and shows a NaN or an infinity just as well.
    """

    shares: Sequence[tf.Tensor]
    measures: tf.Tensor


class ScatteredSum(Reducer):
    """Each bucket has replica 0's rows of every segment, then replica 1's, and so on.

    The last replicas' shares may end in rows of zeros. One small sum then measures all segments.
    """

    def __init__(
        self,
        gradients: Mapping[Segment, Scattered],
        dtype: tf.DType,
        most_bytes: float,
        replicas: int,
        use_xla: bool,
    ) -> None:
        def share(segment: Segment) -> Segment:
            shape = gradients[segment].rows, matrix_shape(segment.shape)[1]
            return dataclasses.replace(segment, shape=shape)

        # As the backward pass makes them, and without the bucket that would have the loss.
        self._buckets = in_buckets(list(gradients), dtype, most_bytes, lambda _: True, False)[:0:-1]
        self._shares = [Layout(tuple(map(share, b.segments)), dtype) for b in self._buckets]
        self.segments = [segment for bucket in self._buckets for segment in bucket.segments]
        self._needs_norm = [gradients[segment].needs_norm for segment in self.segments]
        self._replicas = replicas
        self._measure = xla.compiled(self._measures, use_xla and any(self._needs_norm))

    def pack(self, values: Values) -> list[Any]:
        pairs = zip(self._buckets, self._shares, strict=True)
        return [self._by_owner([values[s] for s in b.segments], share) for b, share in pairs]

    def zero(self) -> Partial:
        return tuple(tf.zeros([share.size * self._replicas], share.dtype) for share in self._shares)

    def add(self, partial: Partial | None, parts: list[Any]) -> Partial:
        return tuple(parts if partial is None else map(tf.add, partial, parts))

    def reduce(self, partials: Sequence[Partial], exchange: Exchange) -> Sequence[_Total]:
        shares = list(zip(*self._scatter(partials, exchange), strict=True))
        measures = exchange.sum(exchange.each(lambda _, own: self._measure(own), shares))
        return list(map(_Total, shares, measures))

    def is_finite(self, total: _Total) -> tf.Tensor:
        checked = np.flatnonzero([segment.must_be_finite for segment in self.segments])
        return all_finite(tf.gather(total.measures, checked))

    def values(self, total: _Total) -> list[PartialGradient]:
        pairs = zip(self._shares, total.shares, strict=True)
        shares = [values for layout, flat in pairs for values in layout.split(flat)]
        each = zip(shares, tf.unstack(total.measures, len(shares)), self._needs_norm, strict=True)
        return [
            PartialGradient(share, None, measure if by_norm else None, tf.math.is_finite(measure))
            for share, measure, by_norm in each
        ]

    def _scatter(self, partials: Sequence[Partial], exchange: Exchange) -> list[Any]:
        """For each bucket, each local replica's share."""
        return [exchange.reduce_scatter(flats) for flats in zip(*partials, strict=True)]

    def _by_owner(self, tensors: Sequence[tf.Tensor], shares: Layout) -> tf.Tensor:
        columns = []
        for share, tensor in zip(shares.segments, tensors, strict=True):
            flat = tf.reshape(tf.cast(tensor, shares.dtype), [-1])
            if padding := share.size * self._replicas - tensor.shape.num_elements():
                flat = tf.concat([flat, tf.zeros([padding], shares.dtype)], 0)
            columns.append(tf.reshape(flat, [self._replicas, share.size]))
        joined = tf.concat(columns, 1) if len(columns) > 1 else columns[0]
        return tf.reshape(joined, [shares.size * self._replicas])

    def _measures(self, shares: Sequence[tf.Tensor]) -> tf.Tensor:
        def one(piece: tf.Tensor, by_norm: bool) -> tf.Tensor:
            return tf.cast(tf.reduce_sum(squares_of(piece) if by_norm else piece), tf.float64)

        pairs = zip(self._shares, shares, strict=True)
        pieces = [piece for layout, flat in pairs for piece in layout.pieces(flat)]
        return tf.stack(list(map(one, pieces, self._needs_norm)))


class ExactScatteredSum(ScatteredSum):
    """For one of exact mode's buckets, which is laid out by owner only when it is sent.

    So a micro-batch runs the same program as without sharding, and gives the same bits.
    """

    def __init__(
        self, inner: ExactSum, gradients: Mapping[Segment, Scattered], replicas: int
    ) -> None:
        super().__init__(gradients, inner.layout.dtype, math.inf, replicas, False)
        self._inner = inner

    def pack(self, values: Values) -> list[Any]:
        return self._inner.pack(values)

    def begin(self, replica: int, schedule: Schedule | None) -> Partial | None:
        return self._inner.begin(replica, schedule)

    def zero(self) -> Partial:
        return self._inner.zero()

    def add(self, partial: Partial | None, parts: list[Any]) -> Partial:
        return self._inner.add(partial, parts)

    def values(self, total: _Total) -> list[PartialGradient]:
        return [each._replace(values=flushed(each.values)) for each in super().values(total)]

    def _scatter(self, partials: Sequence[Partial], exchange: Exchange) -> list[Any]:
        def by_owner(flat: tf.Tensor) -> tf.Tensor:
            return self._by_owner(self._inner.layout.split(flat), self._shares[0])

        return [self._inner.shares(partials, exchange, by_owner)]
