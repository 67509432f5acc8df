"""Sends an embedding's gradient as the rows that the step used."""

import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from neurst_like.step.core.layout import Segment
from neurst_like.step.core.phase import Values
from neurst_like.step.core.reducer import Exchange, Partial, Total, all_finite
from neurst_like.step.reducers.base import GatheredRows

_FIXED_COST = 1 << 15
"""What a gather costs however few rows it has, counted in values of an all-reduce."""


def is_smaller(table: Segment, rows: int) -> bool:
    """Whether sending `rows` rows with their ids costs under half of sending the table."""
    return 2 * (rows * (math.prod(table.shape[1:]) + 1) + _FIXED_COST) < table.size


class RowSum(GatheredRows):
    """Every replica gets all the step's rows, in the order of their micro-batches, and adds them.

    That order is the same for any replica count, so this is exact as it is.
    """

    def __init__(self, table: Segment) -> None:
        self._width = math.prod(table.shape[1:])
        super().__init__(self._width + 1, tf.float32)
        self.segments = (table,)

    def pack(self, values: Values) -> list[Any]:
        slices = values[self.segments[0]]
        return [(tf.cast(slices.indices, tf.int32), tf.reshape(slices.values, [-1, self._width]))]

    def add(self, partial: Partial | None, parts: list[Any]) -> Partial:
        ids, rows = parts[0]  # A gather keeps bits, so each id can travel as one more float.
        ids = tf.bitcast(ids, tf.float32)[:, tf.newaxis]
        return super().add(partial, [tf.concat([rows, ids], 1)])

    def reduce(self, partials: Sequence[Partial], exchange: Exchange) -> Sequence[Total]:
        """A total is the rows, and the whole gradient, whose shape suits XLA."""
        gathered = self.gathered(partials, exchange)
        return exchange.each(lambda _, rows: (rows[:, :-1], self._whole(rows)), gathered)

    def is_finite(self, total: Total) -> tf.Tensor:
        return all_finite(total[0]) if self.segments[0].must_be_finite else tf.constant(True)

    def values(self, total: Total) -> list[tf.Tensor]:
        return [total[1]]

    def _whole(self, gathered: tf.Tensor) -> tf.Tensor:
        (table,) = self.segments
        # A GPU adds repeated rows in any order, so its replicas would round apart. The host adds
        # them in turn. The device then makes the table by a gather, since under op determinism
        # TensorFlow would do a scatter on the host, and copy the whole table over.
        with tf.device("CPU:0"):
            ids, places = tf.unique(tf.bitcast(gathered[:, -1], tf.int32))
            count = tf.size(ids) + 1  # Row 0 stays zero, for the ids that the step didn't use.
            rows = tf.math.unsorted_segment_sum(gathered[:, :-1], places + 1, count)
            row_of_id = tf.scatter_nd(ids[:, tf.newaxis], tf.range(1, count), table.shape[:1])
        return tf.reshape(tf.gather(rows, row_of_id), table.shape)
