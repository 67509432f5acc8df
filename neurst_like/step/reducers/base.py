"""The plain reducers, on which the others build: a sum of floats, and a gather of rows."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from neurst_like.step.core.layout import ALIGNMENT, Layout
from neurst_like.step.core.phase import Values
from neurst_like.step.core.reducer import BucketSum, Exchange, Partial, Reducer, Total, all_finite


class FloatSum(BucketSum):
    """The plain all-reduce, and the base of the lossy ones, which override `reduce`."""

    def zero(self) -> Partial:
        return (tf.zeros([self.layout.size], self.layout.dtype),)

    def add(self, partial: Partial | None, parts: list[Any]) -> Partial:
        return (parts[0] if partial is None else partial[0] + parts[0],)

    def reduce(
        self, partials: Sequence[Partial], exchange: Exchange, flags: tf.Tensor | None = None
    ) -> Sequence[Total]:
        def buffer(_: int, partial: Partial) -> tf.Tensor:
            (flat,) = partial
            return flat if flags is None else tf.concat([flat, tf.cast(flags, flat.dtype)], 0)

        return exchange.sum(exchange.each(buffer, partials))

    def is_finite(self, total: Total) -> tf.Tensor:
        edges = [0]  # Of the stretches that must be finite, which are as few as may be.
        for segment, end in zip(self.segments, self.layout.starts[1:], strict=True):
            if segment.must_be_finite != bool(len(edges) % 2):
                edges.append(end - segment.rows * ALIGNMENT)
        if edges == [0]:
            return all_finite(total)
        edges.append(self.layout.size)
        sums = [tf.reduce_sum(total[a:b]) for a, b in zip(edges[::2], edges[1::2], strict=False)]
        return all_finite(sums)


class GatheredRows(Reducer):
    """Joins the micro-batches' rows, in their order, for every replica to get all of them."""

    takes_rows = True

    def __init__(self, width: int, dtype: tf.DType) -> None:
        self._row = tf.TensorSpec([width], dtype)

    def zero(self) -> Partial:
        return (tf.zeros([0, *self._row.shape], self._row.dtype),)

    def add(self, partial: Partial | None, parts: list[Any]) -> Partial:
        return (parts[0] if partial is None else tf.concat([partial[0], parts[0]], 0),)

    def gathered(self, partials: Sequence[Partial], exchange: Exchange) -> Sequence[tf.Tensor]:
        return exchange.gather([partial[0] for partial in partials])


class OrderedSum(GatheredRows):
    """Adds up a few values with the same bits on any replicas: all get each micro-batch's."""

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout.size, layout.dtype)
        self.segments = layout.segments
        self._layout = layout

    def pack(self, values: Values) -> list[Any]:
        return [self._layout.join([values[segment] for segment in self.segments])[tf.newaxis]]

    def reduce(self, partials: Sequence[Partial], exchange: Exchange) -> Sequence[Total]:
        return exchange.each(
            lambda _, rows: tf.reduce_sum(rows, 0), self.gathered(partials, exchange)
        )

    def is_finite(self, total: Total) -> tf.Tensor:
        return all_finite(total)

    def values(self, total: Total) -> list[tf.Tensor]:
        return self._layout.split(tf.ensure_shape(total, [self._layout.size]))
