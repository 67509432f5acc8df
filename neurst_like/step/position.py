"""Shows another thread where the compiled loop is, even if that never returns."""

import numpy as np
import tensorflow as tf

_UPDATING = -1


class Position:
    """The step that the loop has begun, for as long as no variable has been changed in it.

    The loop runs one iteration at a time, so when it records a step, the one before is complete.
    """

    def __init__(self, totals: np.ndarray) -> None:
        with tf.device("CPU:0"):
            self._index = tf.Variable(_UPDATING, False, dtype=tf.int64)
            self._totals = tf.Variable(totals, False)

    def record(self, index: tf.Tensor, totals: tf.Tensor) -> None:
        """In the graph, as step `index` of a block begins."""
        with tf.control_dependencies([self._totals.assign(totals, read_value=False)]):
            self._index.assign(index, read_value=False)

    def withdraw(self, verdict: tf.Tensor) -> tf.Tensor:
        """In the graph: returns the `verdict` that starts an update, once the record is gone."""
        with tf.control_dependencies([verdict]):
            withdrawn = self._index.assign(_UPDATING, read_value=False)
        with tf.control_dependencies([withdrawn]):
            return tf.identity(verdict)

    def index(self) -> int | None:
        """If it is the same before and after some variables are read, they are of that step."""
        index = int(self._index.numpy())
        return None if index == _UPDATING else index

    def totals(self) -> np.ndarray:
        """The running totals of the loss and the metrics, as that step began."""
        return self._totals.numpy()
