"""The ways in which a whole batch's value can follow from the values of its parts."""

import enum
from collections.abc import Sequence

import numpy as np
import tensorflow as tf


class Merge(enum.StrEnum):
    """A rule that combines the micro-batches of a step, or the steps of an epoch."""

    SUM = "sum"
    MEAN = "mean"  # Weighted by the number of examples in each part.
    PLAIN_MEAN = "plain mean"  # Each part counts alike, as for batch norm's statistics.
    WEIGHTED = "weighted"  # Summed, and then divided by the loss's total weight.
    SCALED_SUM = "scaled sum"  # A sum over the examples, times the number of examples.
    MAX = "maximum"
    MIN = "minimum"
    ARGMAX = "argmax"  # The vector whose first value is the largest.
    LAST = "last"

    @property
    def is_summed(self) -> bool:
        """Whether an all-reduce can carry it. The others need every part's value."""
        return self not in (Merge.MAX, Merge.MIN, Merge.ARGMAX, Merge.LAST)

    @property
    def power(self) -> int:
        """Each part is multiplied by its size to this power, and the sum divided likewise."""
        return {Merge.MEAN: 1, Merge.SCALED_SUM: -1}.get(self, 0)

    def combine(self, parts: Sequence[np.ndarray], sizes: Sequence[float]) -> np.ndarray:
        """In NumPy: the whole's value, from parts of `sizes` examples each."""
        if len(parts) == 1 or self is Merge.LAST:
            return parts[-1]
        if self is Merge.ARGMAX:
            return max(parts, key=lambda part: part[0])
        if self in (Merge.MAX, Merge.MIN):
            return (np.max if self is Merge.MAX else np.min)(parts, axis=0)
        shares = (np.array(sizes) / sum(sizes)) ** self.power
        with np.errstate(invalid="ignore"):
            return np.tensordot(shares, np.array(parts, np.float64), 1)

    def assigned(self, before: tf.Tensor, merged: tf.Tensor) -> tf.Tensor:
        """A weight's new value. Micro-batches whose values are summed give how they changed it."""
        dtype = tf.as_dtype(before.dtype)
        if not self.is_summed:
            return tf.cast(merged, dtype)
        if dtype.is_floating:
            return before + tf.cast(merged, dtype)
        return tf.cast(tf.cast(before, tf.int64) + tf.cast(tf.round(merged), tf.int64), dtype)
