"""Mends `keras.ops.add` in Keras 3.15, which adds a column to a square matrix as if it were a row.

It takes any operand with one axis longer than 1 for a bias. A model that adds a value to each
example would go wrong just when a micro-batch has as many examples as the tensor has columns, so
its result would follow the replica count.
"""

import functools
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras.src import backend

from neurst_like.private import patches

__all__: list[str] = []


def _add(stock: Any, x1: Any, x2: Any) -> Any:
    dense = tf.Tensor | tf.Variable | keras.Variable | np.ndarray
    if not (isinstance(x1, dense) and isinstance(x2, dense) and _is_mistaken_for_bias(x1, x2)):
        return stock(x1, x2)
    x1, x2 = backend.convert_to_tensor(x1), backend.convert_to_tensor(x2)
    dtype = keras.backend.result_type(x1.dtype, x2.dtype)
    return tf.add(tf.cast(x1, dtype), tf.cast(x2, dtype))


def _is_mistaken_for_bias(x1: Any, x2: Any) -> bool:
    first, second = tuple(x1.shape), tuple(x2.shape)
    long_axes = [size for size in second if size != 1]
    if len(first) < 2 or len(long_axes) != 1 or long_axes[0] not in (first[1], first[-1]):
        return False
    return not (long_axes[0] == second[-1] == first[-1] and len(second) <= len(first))


if keras.__version__.startswith("3.15."):
    patches.ADD.install(lambda stock: functools.partial(_add, stock))
