"""Scores that come from a confusion matrix, whose counts add up over batches and replicas."""

from collections.abc import Callable

import keras
import tensorflow as tf

from neurst_like import private

Formula = Callable[[tf.Tensor, tf.Tensor, tf.Tensor], tf.Tensor]
"""Takes, for each class, the weight of its hits, of its labels and of its predictions."""


def confusion_metrics(classes: int) -> list[keras.Metric]:
    """Accuracy, mean IoU and macro F1. Each takes labels and predicted class ids."""
    return [
        _Confusion("accuracy", classes, _accuracy),
        _Confusion("mean_iou", classes, lambda hits, a, b: _class_mean(hits, a + b - hits)),
        _Confusion("f1", classes, lambda hits, a, b: _class_mean(2 * hits, a + b)),
    ]


def _accuracy(hits: tf.Tensor, labelled: tf.Tensor, predicted: tf.Tensor) -> tf.Tensor:
    return tf.math.divide_no_nan(tf.reduce_sum(hits), tf.reduce_sum(labelled))


def _class_mean(above: tf.Tensor, below: tf.Tensor) -> tf.Tensor:
    """A class that is neither labelled nor predicted has no score, and doesn't count."""
    total = tf.reduce_sum(tf.math.divide_no_nan(above, below))
    return tf.math.divide_no_nan(total, tf.math.count_nonzero(below, dtype=total.dtype))


class _Confusion(keras.Metric):
    def __init__(self, name: str, classes: int, formula: Formula) -> None:
        super().__init__(name=name, dtype="float32")
        self._classes = classes
        self._formula = formula
        # Only the matrix's diagonal and margins are needed.
        self._counts = self.add_variable((3, classes), "zeros", name="counts")
        private.mark_higher_is_better(self)

    def update_state(self, y_true: tf.Tensor, y_pred: tf.Tensor, sample_weight: tf.Tensor) -> None:
        # Counting pixel by pixel, float32 would stop at 2 ** 24, which a batch of photos passes.
        weight = tf.cast(sample_weight, tf.float64)
        hits = weight * tf.cast(tf.equal(y_true, y_pred), weight.dtype)
        parts = (hits, y_true), (weight, y_true), (weight, y_pred)
        counts = [tf.math.unsorted_segment_sum(*part, self._classes) for part in parts]
        self._counts.assign_add(tf.cast(tf.stack(counts), self.dtype))

    def result(self) -> tf.Tensor:
        return self._formula(*tf.unstack(keras.ops.convert_to_tensor(self._counts)))
