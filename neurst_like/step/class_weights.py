"""Makes some classes count for more in the training loss."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from neurst_like.api.keras_terms import spread
from neurst_like.errors import ConfigError

ClassWeight = Mapping[int, float] | Sequence[float]


class ClassWeights:
    """Takes a list, or a dict by class id in which a class that is left out has weight 1."""

    def __init__(self, weights: ClassWeight) -> None:
        pairs = dict(enumerate(weights)) if isinstance(weights, list | tuple) else weights
        if not isinstance(pairs, Mapping) or not all(
            isinstance(key, int) and key >= 0 and isinstance(value, int | float) and value >= 0
            for key, value in pairs.items()
        ):
            raise ConfigError(
                f"class_weight = {weights!r} must give class ids weights of 0 or more, as in "
                "{0: 1.0, 1: 5.0}."
            )
        self._weights = pairs

    def __call__(self, y: Any, prediction: Any, weight: tf.Tensor | None) -> tf.Tensor:
        """`weight`, times that of each label. A mixed label is weighed by its shares."""
        _require_one_output(y, prediction)
        width = prediction.shape[-1] if prediction.shape.rank > 1 else 1
        table = np.ones(max(width, 2), np.float32)
        if max(self._weights, default=0) >= len(table):
            raise ConfigError(
                f"class_weight names class {max(self._weights)}, and the model has {len(table)}."
            )
        table[list(self._weights)] = list(self._weights.values())
        if y.shape.rank > 1 and y.shape.rank == prediction.shape.rank and y.shape[-1] == 1:
            y = y[..., 0]
        if y.shape.rank == prediction.shape.rank and width > 1:
            found = tf.reduce_sum(tf.cast(y, tf.float32) * table, -1)
        else:  # A label outside the classes is one that the task ignores.
            found = tf.gather(table, tf.clip_by_value(tf.cast(y, tf.int32), 0, len(table) - 1))
        return found if weight is None else found * spread(weight, found)

    def as_sample_weights(self, batch: Any) -> tuple[Any, tf.Tensor, tf.Tensor]:
        """A compiled model's batch, with the weights that Keras's `fit` would give it."""
        x, y, weight = keras.utils.unpack_x_y_sample_weight(batch)
        _require_one_output(y)
        if y.shape.rank > 1 and y.shape[-1] != 1:
            classes = tf.argmax(y, -1)
        else:
            labels = y[..., 0] if y.shape.rank > 1 else y
            classes = tf.cast(tf.round(labels) if y.dtype.is_floating else labels, tf.int64)
        table = np.ones(max(self._weights, default=0) + 2, np.float32)  # The last is any other's.
        table[list(self._weights)] = list(self._weights.values())
        other = len(table) - 1
        found = tf.gather(table, tf.where(classes < 0, np.int64(other), tf.minimum(classes, other)))
        return x, y, found if weight is None else found * spread(weight, found)


def _require_one_output(*values: Any) -> None:
    if not all(map(tf.is_tensor, values)):
        raise ConfigError(
            "class_weight needs labels, and a model with one output. Give sample weights."
        )
