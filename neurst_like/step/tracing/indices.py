"""Keeps an index that is out of range, such as an `Embedding`'s id, from passing under XLA.

On a CPU, TensorFlow raises for it, where XLA takes the nearest row. So the row is made NaN, which
stops the step before the update, and `diagnosis` then names the index and its example. Integers
have no NaN, so `xla.should_help` leaves a gather of those to TensorFlow.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf


def checked_gather(
    stock: Callable[..., tf.Tensor],
    params: Any,
    indices: Any,
    axis: Any,
    batch_dims: int = 0,
    name: str | None = None,
) -> tf.Tensor:
    """In place of the op `GatherV2`."""
    rows = stock(params, indices, axis, batch_dims, name)
    if not _is_checked(rows) or (axis := tf.get_static_value(rows.op.inputs[2])) is None:
        return rows
    params, indices, _ = rows.op.inputs
    axis = int(axis) % params.shape.rank
    batch_dims += indices.shape.rank * (batch_dims < 0)
    size = params.shape[axis] or tf.shape(params, tf.int64)[axis]
    # The result's axes are those of `params`, with the indices' own in the place of `axis`.
    before = (slice(None),) * batch_dims + (tf.newaxis,) * (axis - batch_dims)
    after = (tf.newaxis,) * (params.shape.rank - axis - 1)
    return rows + _nan_unless(_is_below(indices, size), rows.dtype)[(*before, ..., *after)]


def checked_gather_nd(
    stock: Callable[..., tf.Tensor], *arguments: Any, **options: Any
) -> tf.Tensor:
    """In place of the op `GatherNd`."""
    rows = stock(*arguments, **options)
    if not _is_checked(rows) or rows.op.get_attr("bad_indices_policy") == b"IGNORE":
        return rows
    params, indices = rows.op.inputs
    depth = params.shape.rank + indices.shape.rank - 1 - rows.shape.rank
    is_row = tf.reduce_all(_is_below(indices, tf.shape(params, tf.int64)[:depth]), -1)
    after = (tf.newaxis,) * (params.shape.rank - depth)
    return rows + _nan_unless(is_row, rows.dtype)[(..., *after)]


def _is_checked(rows: tf.Tensor) -> bool:
    """Whether to check it. A gradient's gather only repeats the forward pass's indices."""
    if not tf.is_symbolic_tensor(rows) or "gradient_tape/" in rows.name:
        return False
    return rows.dtype.is_floating and rows.shape.rank is not None


def _is_below(indices: tf.Tensor, size: Any) -> tf.Tensor:
    indices = tf.cast(indices, tf.int64)
    return (indices >= 0) & (indices < size)


def _nan_unless(condition: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    return tf.cast(tf.where(condition, 0.0, np.nan), dtype)
