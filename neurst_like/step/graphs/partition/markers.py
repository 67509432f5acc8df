"""Lets traced code say what the graph can't show: that some ops are to see one micro-batch.

Between `enter` and `leave`, the partitioner copies ops as they are. Each marker is an identity
with a telling name, and its gradient is the opposite marker. `like` is a tensor whose first axis
has the batch's rows. If that is not split, the markers do nothing.
"""

import enum

import tensorflow as tf

SCOPE = "per_micro_batch"


class Marker(enum.StrEnum):
    ENTER_ROWS = "enter_rows"
    LEAVE_ROWS = "leave_rows"
    ENTER_WHOLE = "enter_whole"
    LEAVE_SUM = "leave_sum"
    EXAMPLE_NUMBERS = "example_numbers"


_PAIRS = [(Marker.ENTER_ROWS, Marker.LEAVE_ROWS), (Marker.ENTER_WHOLE, Marker.LEAVE_SUM)]
_OPPOSITES = dict([*_PAIRS, *(pair[::-1] for pair in _PAIRS)])


def enter_rows(tensor: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    """The micro-batch's rows of `tensor`."""
    return _marked(Marker.ENTER_ROWS, tensor, like)


def enter_whole(tensor: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    """A tensor that all micro-batches share, such as a weight."""
    return _marked(Marker.ENTER_WHOLE, tensor, like)


def leave_rows(tensor: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    """The tensor of which each micro-batch has computed its rows."""
    return _marked(Marker.LEAVE_ROWS, tensor, like)


def leave_sum(tensor: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    """The sum of the micro-batches' tensors."""
    return _marked(Marker.LEAVE_SUM, tensor, like)


def example_numbers(like: tf.Tensor) -> tf.Tensor:
    """For each row of `like`, the place of its example in the global batch."""
    return _identity(Marker.EXAMPLE_NUMBERS, tf.range(tf.shape(like)[0]), tf.stop_gradient(like))


def of(op: tf.Operation) -> Marker | None:
    """The marker that `op` is, if any. Its inputs are the tensor and `like`."""
    name = op.name.rpartition("/")[2] if op.type == "IdentityN" else ""
    return next((marker for marker in Marker if name.startswith(marker)), None)


def _marked(marker: Marker, tensor: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    @tf.custom_gradient
    def marked(tensor: tf.Tensor, like: tf.Tensor) -> tuple[tf.Tensor, object]:
        def gradient(upstream: tf.Tensor) -> tuple[tf.Tensor, None]:
            return _marked(_OPPOSITES[marker], tf.convert_to_tensor(upstream), like), None

        result = _identity(marker, tensor, like)
        if marker is Marker.ENTER_ROWS:  # Or a fixed batch size would be built into the ops.
            result = tf.compat.v1.placeholder_with_default(result, [None, *result.shape[1:]])
        return result, gradient

    if tf.executing_eagerly():
        return tensor
    with tf.name_scope(SCOPE):
        return marked(tensor, tf.stop_gradient(like))


def _identity(marker: Marker, tensor: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    return tf.identity_n([tensor, like], name=str(marker))[0]
