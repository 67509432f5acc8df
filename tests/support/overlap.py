"""A model whose backward pass can't reach its first layer until a bucket has been summed."""

import time

import gin
import keras
import numpy as np
import tensorflow as tf

from neurst_like.contracts.backend import Backend


class Gate(keras.layers.Layer):
    def call(self, x):
        def wait(before, gradient):
            deadline = time.monotonic() + 20
            while Backend.current.crossings() < before + 2:
                assert time.monotonic() < deadline, "No bucket left during the backward pass."
                time.sleep(0.01)
            return gradient

        def count(_):
            return np.int64(Backend.current.crossings())

        @tf.custom_gradient
        def gate(x):
            before = tf.numpy_function(count, [x], tf.int64, stateful=False)
            with tf.control_dependencies([before]):
                y = tf.identity(x)
            return y, lambda g: tf.ensure_shape(
                tf.numpy_function(wait, [before, g], g.dtype, stateful=False), g.shape
            )

        return gate(x)

    def compute_output_shape(self, shape):
        return shape


@gin.configurable
def gated_model():
    later = [keras.layers.Dense(units) for units in (512, 512, 1)]
    return keras.Sequential([keras.Input((4,)), keras.layers.Dense(512), Gate(), *later])


@gin.configurable
def gated_data():
    return np.ones((16, 4), "float32"), np.ones((16, 1), "float32")
