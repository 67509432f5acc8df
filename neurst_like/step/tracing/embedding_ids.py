"""Keeps an id that is out of an `Embedding`'s range from passing under XLA.

On a CPU, Keras raises for it, where XLA takes the nearest row. So its vector is made NaN, which
stops the step before the update, and `diagnosis` then names the id and its example.
"""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf


def nan_if_out_of_range(
    stock: Callable[..., Any], layer: keras.layers.Embedding, inputs: Any
) -> Any:
    """In place of `Embedding.call`. As in Keras, a negative id counts from the end."""
    vectors = stock(layer, inputs)
    if not tf.is_symbolic_tensor(inputs):
        return vectors
    ids = tf.cast(inputs, tf.int64)
    is_row = (ids >= -layer.input_dim) & (ids < layer.input_dim)
    return vectors + tf.cast(tf.where(is_row, 0.0, np.nan), vectors.dtype)[..., tf.newaxis]
