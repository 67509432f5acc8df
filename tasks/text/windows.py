"""Runs an encoder over lines of any length, a window at a time."""

from collections.abc import Callable

import tensorflow as tf

from neurst_like.tasks.text.tokenizer import with_end_marks


def states_of(
    encode: Callable[[tf.Tensor], tf.Tensor], ids: tf.RaggedTensor, max_length: int
) -> tf.RaggedTensor:
    """The encoder's output for each of `ids`, and then for each line's end mark.

    A line that is over `max_length` is read in windows that overlap by half. Each token takes its
    state from the window whose middle is nearest, so it has context on both sides.
    """
    size = max_length - 1  # Each window gets an end mark.
    stride, lengths = max(size // 2, 1), ids.row_lengths()
    last_starts = tf.maximum(lengths - size, 0)
    numbers = tf.ragged.range((last_starts + stride - 1) // stride + 1)
    line = numbers.value_rowids()
    starts = tf.minimum(numbers.values * stride, tf.gather(last_starts, line))
    firsts = tf.gather(ids.row_starts(), line) + starts
    taken = tf.ragged.range(firsts, firsts + tf.gather(tf.minimum(lengths, size), line))
    states = encode(with_end_marks(tf.gather(ids.values, taken).to_tensor()))

    places = tf.ragged.range(lengths + 1)
    line = places.value_rowids()
    nearest = tf.maximum(places.values - (size - stride) // 2, 0) // stride
    nearest = tf.minimum(nearest, tf.gather(numbers.row_lengths(), line) - 1)
    window = tf.gather(numbers.row_starts(), line) + nearest
    within = places.values - tf.gather(starts, window)
    return places.with_values(tf.gather_nd(states, tf.stack([window, within], 1)))
