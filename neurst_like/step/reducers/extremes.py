"""Maxima and minima, which no sum can carry."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from neurst_like.step.core.layout import Layout
from neurst_like.step.core.merge import Merge
from neurst_like.step.core.phase import Values
from neurst_like.step.core.reducer import Exchange, Partial, Total
from neurst_like.step.reducers.base import GatheredRows


class Extremes(GatheredRows):
    """Every replica gets each micro-batch's vector, and picks from them for itself."""

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout.size, layout.dtype)
        self.segments = layout.segments
        self._layout = layout

    def pack(self, values: Values) -> list[Any]:
        return [self._layout.join([values[segment] for segment in self.segments])[tf.newaxis]]

    def reduce(self, partials: Sequence[Partial], exchange: Exchange) -> Sequence[Total]:
        return exchange.each(self._picked, self.gathered(partials, exchange))

    def is_finite(self, total: Total) -> tf.Tensor:
        return tf.constant(True)

    def values(self, total: Total) -> list[tf.Tensor]:
        return list(total)

    def _picked(self, _: int, vectors: tf.Tensor) -> list[tf.Tensor]:
        picked = []
        for segment, start in zip(self.segments, self._layout.starts, strict=False):
            rows = vectors[:, start : start + segment.size]
            if segment.merge is Merge.ARGMAX:  # With one more row, since a step may have no data.
                rows = tf.concat([rows, tf.fill([1, segment.size], rows.dtype.min)], 0)
                best = tf.gather(rows, tf.argmax(rows[:, 0]))
            else:
                best = (tf.reduce_max if segment.merge is Merge.MAX else tf.reduce_min)(rows, 0)
            picked.append(tf.reshape(best, segment.shape))
        return picked
