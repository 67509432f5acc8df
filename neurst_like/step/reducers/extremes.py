"""Maxima and minima, which no sum can carry."""

from collections.abc import Sequence

import tensorflow as tf

from neurst_like.step.layout import Layout
from neurst_like.step.merging.rules import Merge
from neurst_like.step.reducers.base import GatheredRows, Partial, Reading, Total


class Extremes(GatheredRows):
    """Every replica gets each micro-batch's vector, and picks from them for itself."""

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout.size, layout.dtype)
        self.segments = layout.segments
        self._layout = layout

    def encode(self, part: tf.Tensor, exponents: tf.Tensor) -> Partial:
        return (part[tf.newaxis],)

    def read(self, total: Total) -> Reading:
        return Reading(tf.constant(True))

    def fixed(self, total: Total) -> Total:
        picked = []
        for segment, start in zip(self.segments, self._layout.starts, strict=False):
            rows = total[0][:, start : start + segment.size]
            if segment.merge is Merge.ARGMAX:
                best = tf.gather(rows, tf.argmax(rows[:, 0]))
            else:
                best = (tf.reduce_max if segment.merge is Merge.MAX else tf.reduce_min)(rows, 0)
            picked.append(tf.reshape(best, segment.shape))
        return picked

    def values(self, total: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        return list(total)

    def not_finite(self, total: Total) -> tf.Tensor:
        return tf.zeros([len(self.segments)], tf.bool)
