"""One number for each variable, by which ranks can tell whether they hold the same values."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf


def checksums(values: Sequence[Any]) -> tf.Tensor:
    """An int64 for each variable or tensor: the sum of its bits as 32-bit words, wrapping round.

    It runs at the speed of memory. Strings count as 0.
    """
    sums = [_checksum(tf.convert_to_tensor(value)) for value in values]
    return tf.cast(tf.stack(sums), tf.int64)


def _checksum(value: tf.Tensor) -> tf.Tensor:
    if value.dtype == tf.string:
        return tf.constant(0)
    if value.dtype.size < 4:
        value = tf.cast(value, tf.float32)
    return tf.reduce_sum(tf.bitcast(value, tf.int32))
