"""Makes `BatchNormalization(synchronized=True)` hold over our ranks.

Keras honours it under tf.distribute only.
"""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from neurst_like import private

DifferentiableSum = Callable[[tf.Tensor], tf.Tensor]

_Pooling = Callable[[], DifferentiableSum | None]

_poolings: list[_Pooling] = []


def synchronize(pooling: _Pooling) -> None:
    """From now on the layers pool their statistics by the sum that `pooling` gives, if any."""
    if not _poolings:
        private.adjust_batch_moments(pooled)
    if pooling not in _poolings:
        _poolings.append(pooling)


def pooled(
    layer: keras.Layer, inputs: tf.Tensor, mask: Any, mean: tf.Tensor, variance: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """The mean and the variance over all ranks' batches, given this rank's."""
    sum_ = next(filter(None, (pooling() for pooling in _poolings)), None)
    if not (layer.synchronized and sum_):
        return mean, variance
    # In float64, because the variance comes out as a difference of squares.
    wide_mean, wide_variance = tf.cast(mean, tf.float64), tf.cast(variance, tf.float64)
    if mask is None:
        count = tf.cast(tf.size(inputs, tf.int64) // tf.size(mean, tf.int64), tf.float64)
    else:
        count = tf.reduce_sum(tf.cast(mask, tf.float64))
    moments = tf.stack([tf.ones_like(wide_mean), wide_mean, wide_variance + wide_mean**2])
    sums = sum_(tf.math.multiply_no_nan(moments, count))
    first, second = tf.unstack(tf.math.divide_no_nan(sums[1:], sums[0]))
    return tf.cast(first, mean.dtype), tf.cast(tf.maximum(second - first**2, 0), variance.dtype)
