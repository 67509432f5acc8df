"""Sends an embedding's gradient as the rows that the step used."""

import math

import tensorflow as tf

from neurst_like.step.layout import Segment
from neurst_like.step.reducers.base import GatheredRows, Partial, Reading, Total, all_finite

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

    def encode(self, part: Partial, exponents: tf.Tensor) -> Partial:
        ids, rows = part  # A gather keeps bits, so each id can travel as one more float.
        return (tf.concat([rows, tf.bitcast(ids, tf.float32)[:, tf.newaxis]], 1),)

    def read(self, total: Total) -> Reading:
        checked = self.segments[0].must_be_finite
        return Reading(all_finite(total[0][:, :-1]) if checked else tf.constant(True))

    def fixed(self, total: Total) -> Total:
        (table,) = self.segments
        # A GPU adds repeated rows in any order, so its replicas would round apart. The host adds
        # them in turn. The device then makes the table by a gather, since under op determinism
        # TensorFlow would do a scatter on the host, and copy the whole table over.
        with tf.device("CPU:0"):
            ids, places = tf.unique(tf.bitcast(total[0][:, -1], tf.int32))
            count = tf.size(ids) + 1  # Row 0 stays zero, for the ids that the step didn't use.
            rows = tf.math.unsorted_segment_sum(total[0][:, :-1], places + 1, count)
            row_of_id = tf.scatter_nd(ids[:, tf.newaxis], tf.range(1, count), table.shape[:1])
        return tf.reshape(tf.gather(rows, row_of_id), table.shape)

    def values(self, total: Total) -> list[tf.Tensor]:
        return [total]

    def not_finite(self, total: Total) -> tf.Tensor:
        return ~all_finite(total[0][:, :-1])[tf.newaxis]
